"""What an operator's record is: a float64 reference with its allowance and its test cases."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ulpine.numerics.formats import Array, DType, format_of, is_float, widen
from ulpine.numerics.rounding import Rounding
from ulpine.ops.node import Node

if TYPE_CHECKING:
    from ulpine.ops.traits import Trait

# A tensor, a map (a dict of Python numbers), a sequence (a list) of either, or None for an omitted input or an empty
# optional.
Value: TypeAlias = Any
# For each input, a bound on each element's error; None where the input is exact.
Errors: TypeAlias = Sequence[Array | None]
# Runs a graph attribute on (value, declared type) pairs and returns such pairs.
RunBody: TypeAlias = Callable[[Any, Sequence[tuple[Value, DType | None]]], list[tuple[Value, DType | None]]]


@dataclass(frozen=True)
class Call:
    """A node with its operands. A float operand may be wider than its declared type."""

    node: Node
    values: Sequence[Value]
    dtypes: Sequence[DType | None]  # declared; of the elements, for a sequence
    run_body: RunBody | None = None

    def __getitem__(self, index: int) -> Array:
        """An operand for arithmetic: floats in float64, other types as they are. Never write to it."""
        return widen(self.tensor(index))

    def tensor(self, index: int) -> Array:
        """An operand that must be given, in the type in which it is held."""
        if not self.has(index):
            raise ValueError(f"input {index} is missing")
        value: Array = self.values[index]
        return value

    def has(self, index: int) -> bool:
        return index < len(self.values) and self.values[index] is not None

    def optional(self, index: int) -> Array | None:
        return self[index] if self.has(index) else None

    def attr(self, name: str, default: Any = None) -> Any:
        return self.node.attrs.get(name, default)

    @property
    def opset(self) -> int:
        return self.node.opset


@dataclass(frozen=True)
class Result:
    """The exact value of one output, and how far a right backend may be from it.

    `slack` bounds each element's error before the result is stored; `allowance` adds that last rounding. Without
    `slack` the result must match exactly (a record that rounds, such as Cast, does so itself). For an integer result
    `slack` is the whole allowance, for example 1 where a quantised value is within rounding of a tie.

    `spread` bounds how far the value moves when the inputs are off by given errors. Without it the reference is rerun
    with each input at both ends of its error, which is right for pointwise, monotonic and data-moving operators.

    `choose` is for results that the specification leaves open (an unsorted TopK, a random draw). Given all of the
    backend's outputs, it returns the permitted value of this output that is nearest to the backend's. They are only a
    hint: they may be missing, come from other operands or be absurd, and they never move an element that is settled.

    `doubt` says why the specification has another reading here, and `other` gives the value under that reading. It
    too is given the backend's outputs.
    """

    value: Value
    slack: Callable[[Rounding], Array | float] | None = None
    spread: Callable[[Errors], Array] | None = None
    dtype: DType | None = None  # declared; by default a float result has the type of the first float operand
    choose: Callable[[Sequence[Value]], Array] | None = None
    doubt: str = ""
    other: Callable[[Sequence[Value]], Array] | None = None

    def allowance(self, rounding: Rounding) -> Array | float:
        """The largest error that `rounding` explains in each element."""
        if self.slack is None:
            return 0.0
        with np.errstate(all="ignore"):
            slack = self.slack(rounding)
            if not is_float(self.value.dtype):
                return slack
            stored = rounding.result
            # Processors and GPUs may flush float32 subnormals to zero. Those of float16 are real, and evenly spaced.
            floor = max(stored.tiny * stored.u, _FLUSHED) if stored.tiny > _FLUSHED else stored.tiny
            total = np.asarray(np.abs(widen(self.value)))
            total *= stored.u
            total += floor
            total += slack
            if total.size and not np.isfinite(total.max()):
                total[~np.isfinite(self.value)] = 0  # a NaN or an infinity must be matched
            return total


_FLUSHED = format_of(np.dtype(np.float32)).tiny


@dataclass(frozen=True)
class Case:
    """One node's worth of test: its operands, of which those at `constant` are weights, and its attributes."""

    inputs: Sequence[Array | None]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    constant: tuple[int, ...] = ()
    outputs: int = 1
    opset: int = 21
    domain_opset: int = 1  # of the record's own domain, if that is not the standard one


Reference: TypeAlias = Callable[[Call], Result | Sequence[Result]]
Cases: TypeAlias = Callable[[np.random.Generator], Iterable[Case]]


@dataclass(frozen=True)
class Record:
    op: str
    domain: str
    reference: Reference
    cases: Cases | None  # draws random shapes, attributes and values
    products: bool  # a sum of products of the first two operands, as TF32 and Winograd kernels compute
    random: Callable[[Call], bool] | None  # whether this call draws random numbers
    traits: Trait | None = None  # of a record that a node brings along


RECORDS: dict[tuple[str, str], Record] = {}


def operator(
    *ops: str,
    domain: str = "",
    cases: Cases | None = None,
    products: bool = False,
    random: Callable[[Call], bool] | None = None,
) -> Callable[[Reference], Reference]:
    """Registers the decorated reference as the record of each of `ops`, in all their opsets."""

    def register(reference: Reference) -> Reference:
        for op in ops:
            RECORDS[domain, op] = Record(op, domain, reference, cases, products, random)
        return reference

    return register
