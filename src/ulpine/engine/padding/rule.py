"""What a padding rule is given, and how it is registered."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeAlias, TypeVar

import numpy as np

from ulpine.engine.ir import build
from ulpine.engine.ir.index import Point
from ulpine.engine.ir.scalar import Literal, Scalar, position, where
from ulpine.engine.ir.tensor import Constant, Input, Shape, Tensor
from ulpine.engine.ir.types import INT32, Kind, UnsupportedError
from ulpine.engine.lowering.rule import Op, Rule
from ulpine.engine.padding.capacities import Opening
from ulpine.engine.padding.sizes import MOST_SENT, Extent, Size, Tape
from ulpine.engine.plan import IN_USE
from ulpine.numerics.formats import DType

Extents: TypeAlias = tuple[Extent, ...]  # a tensor's true shape. Its `shape` holds the capacities.


def is_open(extents: Iterable[Extent]) -> bool:
    return any(isinstance(extent, Size) for extent in extents)


class Padding:
    """The open sizes of one trace."""

    def __init__(self, opening: Opening) -> None:
        self.opening, self.tape = opening, Tape(opening.sizes)
        self.extents: dict[Tensor, Extents] = {}  # of the tensors that have an open axis
        self.in_use = Input((MOST_SENT,), INT32, IN_USE)

    def input(self, name: str, dtype: DType) -> Tensor:
        pairs = zip(self.opening.shapes[name], self.opening.variables[name], strict=True)
        extents = tuple(size if number is None else self.tape.variables[number] for size, number in pairs)
        shape = self.capacities(extents)
        tensor = Input(shape, dtype, name) if all(shape) else build.constant(np.empty(shape, dtype))
        if is_open(extents):
            self.extents[tensor] = extents
        return tensor

    def settled(self, extents: Iterable[Extent]) -> Extents:
        """With the sizes below 2 fixed, since operators treat those differently."""
        return tuple(self.tape.pinned(extent) if extent < 2 else extent for extent in extents)

    def capacities(self, extents: Iterable[Extent]) -> Shape:
        shape = []
        for extent in self.settled(extents):
            shape.append(self.opening.capacity(self.tape.traced(extent)) if isinstance(extent, Size) else extent)
            if not 0 <= extent <= shape[-1]:  # this test is what keeps a later run within the capacity
                raise ValueError("a size is negative")
        return tuple(shape)

    def places(self, x: Tensor) -> tuple[int | None, ...]:
        """For `Transfer.in_use`."""
        return tuple(self.tape.send(e) if isinstance(e, Size) else None for e in self.extents.get(x, ()))


@dataclass(frozen=True)
class Padded:
    """A node some of whose operands are padded, or list open sizes."""

    op: Op
    plain: Rule
    padding: Padding

    def of(self, x: Tensor) -> Extents:
        return self.padding.extents.get(x, x.shape)

    def lowered(self, *operands: Tensor | None) -> list[Tensor]:
        """The ordinary rule's results, with these in place of the first operands."""
        made = self.plain(replace(self.op, operands=[*operands, *self.op.operands[len(operands) :]]))
        return [made] if isinstance(made, Tensor) else list(made)

    def sized(self, x: Tensor, extents: Iterable[Extent]) -> Tensor:
        """`x`, known from now on to have this true shape."""
        settled = self.padding.settled(extents)
        if x.shape != self.padding.capacities(settled) or (is_open(settled) and not x.size):
            raise UnsupportedError("a result that is not padded as others of its size")
        known = self.padding.extents.get(x)
        if known is not None and is_same(known, settled):
            return x
        if known is not None or (is_open(settled) and (x.node or isinstance(x, Input | Constant))):
            x = build.view(x.shape, x.dtype, x.at)  # other nodes know it under another shape
        if is_open(settled):
            self.padding.extents[x] = settled
        return x

    def require_fixed(self, *parts: Tensor | Extents | None) -> None:
        if any(is_open(self.of(part) if isinstance(part, Tensor) else part or ()) for part in parts):
            raise UnsupportedError(f"{self.op.node.op} along an open axis")

    def scalar(self, extent: Extent, kind: Kind = "i32") -> Scalar:
        if isinstance(extent, Size):
            return self.padding.in_use[self.padding.tape.send(extent)].to(kind)
        return Literal(kind, extent)

    def masked(self, x: Tensor, fill: float, axes: Iterable[int] | None = None) -> Tensor:
        """A view with `fill` in the padding of these axes, by default of all."""
        extents = self.of(x)
        chosen = [axis % x.rank for axis in (range(x.rank) if axes is None else axes) if is_open([extents[axis]])]
        if not chosen or not x.size:
            return x

        def element(point: Point) -> Scalar:
            real = (position(point[axis]) < self.scalar(extents[axis]) for axis in chosen)
            return where(reduce(operator.and_, real), x.at(point), fill)

        return self.sized(build.view(x.shape, x.dtype, element), extents)


def is_same(first: Sequence[Extent], second: Sequence[Extent]) -> bool:
    """Whether the sizes are equal, and open in the same places."""
    pairs = zip(first, second, strict=True)
    return len(first) == len(second) and all(isinstance(a, Size) == isinstance(b, Size) and a == b for a, b in pairs)


def same(first: Sequence[Extent], *others: Sequence[Extent]) -> Extents:
    """The sizes, which must agree. So must their capacities, which a fixed size does not with an open one."""
    if any(tuple(first) != tuple(other) for other in others):
        raise ValueError("its operands' sizes differ")
    if not all(is_same(first, other) for other in others):
        raise UnsupportedError("an open size that equals a fixed one")
    return tuple(first)


def broadcast(*shapes: Sequence[Extent]) -> Extents:
    result: list[Extent] = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        result += same(*([[extent] for extent in column if extent != 1] or [[1]]))
    return tuple(reversed(result))


PaddingRule: TypeAlias = Callable[[Padded], Tensor | Sequence[Tensor]]
R = TypeVar("R", bound=PaddingRule)
RULES: dict[Rule, PaddingRule] = {}


def pads(*rules: Rule) -> Callable[[R], R]:
    """Registers the decorated function for the operators of these lowering rules.

    It passes each result through `Padded.sized`, and raises `UnsupportedError` for a form that it cannot pad.
    """

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(rules, function))
        return function

    return register
