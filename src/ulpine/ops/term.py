"""Exact values that remember how they were computed, so that a formula's allowance is derived and not guessed.

A record writes its formula once, over terms. Walking the formula with a `Rounding` gives the result's `slack`;
walking it with errors on the operands gives its `spread`. Neither walk happens until it is asked for.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ulpine.numerics.formats import FLOAT32, Array, DType, converted
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import in_range
from ulpine.ops.record import Call, Errors, Result

# A bound on each element's error, which broadcasts against the value.
Bound: TypeAlias = Array | float

# WGSL grants a quotient 2.5 ULP, and a ULP is at most 2u. That also covers multiplying by a rounded reciprocal.
DIVISION = 5

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Term:
    value: Array
    parents: tuple[Term, ...] = ()
    # From the parents' errors (None where a parent is exact, but never all of them) to this term's.
    carry: Callable[..., Bound] | None = None
    # The error that this step adds on exact parents, before its result is rounded. None: it only moves data.
    slack: Callable[[Rounding], Bound] | None = None
    operand: int | None = None  # which input of the node this is
    # In place of `carry`, where the own error and the carried ones are cheaper together: takes the `Rounding` first.
    joint: Callable[..., Bound] | None = None
    serial: int = field(default_factory=lambda: next(_serials))  # a parent is older than its child

    def __add__(self, other: Term) -> Term:
        return Term(self.value + other.value, (self, other), both, correctly_rounded)

    def __sub__(self, other: Term) -> Term:
        return Term(self.value - other.value, (self, other), both, correctly_rounded)

    def __mul__(self, other: Term) -> Term:
        def carry(own: Array | None, others: Array | None) -> Bound:
            reach = np.abs(self.value) if own is None else np.abs(self.value) + own
            return both(None if own is None else own * np.abs(other.value), None if others is None else others * reach)

        return Term(self.value * other.value, (self, other), carry, correctly_rounded)

    def __truediv__(self, other: Term) -> Term:
        value = self.value / other.value

        def carry(own: Array | None, others: Array | None) -> Bound:
            if others is None:
                return np.asarray(both(own) / np.abs(other.value))
            return np.asarray(both(own, others * np.abs(value)) / np.maximum(np.abs(other.value) - others, 0))

        return Term(value, (self, other), carry, lambda r: DIVISION * r.u * np.abs(value))

    def moved(self, move: Callable[[Array], Array]) -> Term:
        """The same elements in other places: a reshape, a slice, a gather, a padding with zeros."""
        return Term(move(self.value), (self,), move)

    def __getitem__(self, key: Any) -> Term:
        return self.moved(lambda x: np.asarray(x[key]))

    def broadcast(self, shape: Sequence[int]) -> Term:
        return self.moved(lambda x: np.broadcast_to(x, shape))

    def reshape(self, *shape: int) -> Term:
        return self.moved(lambda x: x.reshape(shape))

    def transpose(self, *axes: int) -> Term:
        return self.moved(lambda x: x.transpose(axes))

    def scaled(self, factor: float) -> Term:
        if abs(math.frexp(factor)[0]) != 0.5:
            return self * constant(factor, rounded=True)
        # A power of two rounds nothing.
        return self if factor == 1 else Term(self.value * factor, (self,), lambda error: error * abs(factor))

    def where(self, keep: Array, otherwise: float) -> Term:
        return Term(np.where(keep, self.value, otherwise), (self,), lambda error: np.where(keep, error, 0))

    def result(self, dtype: DType | None = None) -> Result:
        return Result(
            self.value,
            slack=lambda rounding: self.bound(rounding, ()),
            spread=lambda errors: np.broadcast_to(self.bound(None, errors), self.value.shape),
            dtype=dtype,
        )

    def bound(self, rounding: Rounding | None, errors: Errors) -> Bound:
        """This term's error if every step rounds (unless `rounding` is None) and the operands are off by `errors`."""
        steps = ancestry(self)
        last = _last_steps(steps)
        readers = Counter(parent for step in steps for parent in step.parents)
        known: dict[Term, Bound | None] = {}
        with np.errstate(all="ignore"):
            for step in steps:
                error = _inherited(step, known, errors, rounding)
                if rounding and step.slack:
                    error = both(error, step.slack(rounding))
                    if step not in last:  # storing the last result is the allowance's own business
                        error = error + rounding_of(step.value, rounding)
                known[step] = error
                for parent in step.parents:
                    readers[parent] -= 1
                    if not readers[parent]:
                        del known[parent]
        return both(known[self])


def ancestry(term: Term) -> list[Term]:
    seen, waiting = {term}, [term]
    while waiting:
        fresh = set(waiting.pop().parents) - seen
        seen |= fresh
        waiting.extend(fresh)
    return sorted(seen, key=lambda step: step.serial)


def _last_steps(steps: Sequence[Term]) -> set[Term]:
    """The steps that no arithmetic reads: their results are only moved into the final one."""
    read: set[Term] = set()
    for step in reversed(steps):
        if step.slack or step in read:
            read.update(step.parents)
    return set(steps) - read


def _inherited(step: Term, known: dict[Term, Bound | None], errors: Errors, rounding: Rounding | None) -> Bound | None:
    if step.operand is not None:
        return errors[step.operand] if step.operand < len(errors) else None
    found = ((known[parent], parent.value.shape) for parent in step.parents)
    given = [None if error is None else np.broadcast_to(error, shape) for error, shape in found]
    is_exact = all(error is None for error in given)
    if step.joint and (rounding or not is_exact):
        return step.joint(rounding, *given)
    return None if step.carry is None or is_exact else step.carry(*given)


def both(*bounds: Bound | None) -> Bound:
    """The sum of those bounds that are present."""
    present = [bound for bound in bounds if bound is not None and not (isinstance(bound, float) and bound == 0)]
    return sum(present[1:], present[0]) if present else 0.0


def correctly_rounded(_: Rounding) -> float:
    """The slack of a step whose only error is the rounding of its result."""
    return 0.0


def rounding_of(value: Array, r: Rounding) -> Array:
    """The error of rounding an inner step. An infinity stays what it is."""
    error = np.asarray(np.abs(value) * r.u)
    error += underflow(r)
    if error.size and not np.isfinite(error.max()):
        error[~np.isfinite(error)] = 0
    return error


def underflow(r: Rounding) -> float:
    """What a step may lose at the bottom of its range: float32's subnormals may be flushed, float16's are real."""
    return r.step.tiny * r.u if r.step.tiny > FLOAT32.tiny else r.step.tiny


def operand(call: Call, index: int) -> Term:
    return Term(converted(np.asarray(call.tensor(index)), np.float64), operand=index)


def looked_up(call: Call, index: int, rows: Array) -> Term:
    """Rows of an operand that is a table, which may be too large to widen as a whole."""
    table = Term(call.tensor(index), operand=index)
    checked = in_range(rows, len(table.value))
    return table.moved(lambda x: x[checked].astype(np.float64))


def optional_operand(call: Call, index: int) -> Term | None:
    return operand(call, index) if call.has(index) else None


def constant(value: Array | float, *, rounded: bool = False) -> Term:
    """A number of the formula itself; `rounded` if a backend cannot hold it exactly."""
    return Term(np.asarray(value, np.float64), slack=correctly_rounded if rounded else None)


def joined(terms: Sequence[Term], join: Callable[[Sequence[Array]], Array]) -> Term:
    """The elements of several terms in one tensor, placed by `join`."""

    def carry(*errors: Array | None) -> Array:
        return join([np.zeros(t.value.shape) if e is None else e for t, e in zip(terms, errors, strict=True)])

    return Term(join([term.value for term in terms]), tuple(terms), carry)


def concatenated(terms: Sequence[Term], axis: int) -> Term:
    return joined(terms, lambda parts: np.concatenate(parts, axis))
