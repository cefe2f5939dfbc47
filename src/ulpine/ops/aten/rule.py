"""The tables of aten's primitives and formulas, and what their entries share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from ulpine.numerics.compare import distance
from ulpine.numerics.formats import BFLOAT16, Array, is_float, widen
from ulpine.numerics.rounding import Rounding
from ulpine.ops.summation import Axes
from ulpine.ops.term import Bound, Term, both, constant

Formula = TypeVar("Formula", bound=Callable[..., Any])
Dims: TypeAlias = int | Sequence[int] | None
# How operands reach a rule, and which type its result has:
#   held      as they are held; a float result has their common type, and any other result NumPy's
#   wide      likewise, with floats in float64
#   like      as they are held; the result has the type of the first tensor
#   promoted  in their common type, which the result has too
#   float     likewise, but integers become floats
#   compared  in their common type; the result is boolean, or a place
#   summed    in the type of the result, which for integers is int64
Typing: TypeAlias = Literal["held", "wide", "like", "promoted", "float", "compared", "summed"]


@dataclass(frozen=True)
class Rule:
    """It takes the operator's arguments, with terms for tensors. A result that is None is left unspecified."""

    formula: Callable[..., Any]
    typing: Typing
    operands: slice  # the arguments that `typing` converts, numbers included


@dataclass(frozen=True, eq=False)
class Choice(Term):
    """A term with other right values. Given a kernel's result, `choose` gives the right one that is nearest."""

    choose: Callable[[Any], Array] = np.asarray
    takes_all: bool = False  # `choose` is given all the results of the kernel


@dataclass(frozen=True)
class Updates:
    """The results of a rule that also overwrites some of its arguments."""

    results: Sequence[Term | None]
    written: Mapping[int, Term]  # by the argument's position


# By the operator's name, or by "name.overload". An in-place operator goes by its functional name.
RULES: dict[str, Rule] = {}
FORMULAS: dict[str, Callable[..., Any]] = {}  # written in PyTorch


def rule(names: str, typing: Typing = "wide", operands: slice = slice(1)) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        RULES.update(dict.fromkeys(names.split(), Rule(formula, typing, operands)))
        return formula

    return register


def formula(names: str) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        FORMULAS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def open_choice(term: Term, choose: Callable[[Any], Array], takes_all: bool = False) -> Choice:
    return Choice(term.value, (term,), both, choose=choose, takes_all=takes_all)


def wide(x: Term) -> Term:
    return x.moved(widen) if is_float(x.value.dtype) and x.value.dtype != np.float64 else x


def number(value: Any) -> Term:
    """A Python number, which a kernel holds in the format of its steps."""
    if isinstance(value, complex):
        return Term(np.asarray(value), slack=lambda _: 0.0)
    return constant(value, rounded=math.isfinite(value) and math.frexp(value)[0] * 2**BFLOAT16.bits % 1 != 0)


def literal(value: float) -> Term:
    """A number that is stored, so that an integer stays one."""
    return Term(np.asarray(value)) if isinstance(value, int) else number(value)


def axes_of(x: Term, dims: Dims) -> Axes:
    """None and an empty list stand for all axes. A scalar takes 0 and −1, and has none."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.value.ndim)
    return tuple(sorted(dim % x.value.ndim for dim in listed)) if x.value.ndim else ()


def each(values: int | Sequence[int], count: int) -> list[int]:
    """One value for each axis, where a single one stands for all."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed


def pointwise(function: Callable[..., Any], slack: Callable[..., Bound] | None = None) -> Callable[..., Term]:
    """A function of several terms. `slack` takes the rounding, the exact result and the operands."""

    def apply(*terms: Term) -> Term:
        values = [term.value for term in terms]
        y = np.asarray(function(*values))

        def move(index: int, end: Array) -> Array:
            moved = np.asarray(function(*values[:index], end, *values[index + 1 :]))
            return np.where(moved != moved, 0, distance(moved, y))  # one end may leave the domain

        def carry(*errors: Array | None) -> Bound:
            uncertain = [(index, error) for index, error in enumerate(errors) if error is not None]
            return both(*(reduce(np.maximum, [move(i, end) for end in _ends(values[i], e)]) for i, e in uncertain))

        def own(r: Rounding) -> Bound:
            return slack(r, y, *values) if slack else 0.0

        return Term(y, terms, carry, own if slack and y.dtype.kind in "fc" else None)

    return apply


def _ends(x: Array, error: Array) -> list[Array]:
    if x.dtype == bool:
        return [x ^ (error > 0)]
    step = error.astype(x.dtype) if x.dtype.kind in "iu" else error
    return [x + step, x - step]
