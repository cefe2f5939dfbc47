"""The primitives. Every ONNX operator becomes a few of these, and every kernel computes a few of these."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ulpine.engine.ir.index import Index, Point, variable, weighted
from ulpine.engine.ir.scalar import Literal, Load, Scalar, walk
from ulpine.engine.ir.thread import Thread
from ulpine.engine.ir.types import Kind, kind_of
from ulpine.numerics.formats import Array, DType

Shape: TypeAlias = tuple[int, ...]
Element: TypeAlias = Callable[[Point], Scalar]
FLOAT = np.dtype(np.float32)


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: DType
    serial: int = field(default_factory=itertools.count().__next__, init=False)  # later than all that it reads
    node: str = field(default="", init=False)  # the label of the ONNX node that made it

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> Kind:
        return kind_of(self.dtype)

    @cached_property
    def axes(self) -> Point:
        """A variable for each axis."""
        return tuple(variable(f"axis{axis}", size) for axis, size in enumerate(self.shape))

    def __getitem__(self, point: Sequence[Index | int] | Index | int) -> Scalar:
        """One element."""
        given = point if isinstance(point, tuple | list) else (point,)
        if len(given) != len(self.shape):
            raise ValueError(f"{len(given)} indices for a tensor of shape {self.shape}")
        return self.at(tuple([i if isinstance(i, Index) else weighted((i,), (1,)) for i in given]))

    def at(self, point: Point) -> Scalar:
        return Load(self.kind, self, point)

    def formulas(self) -> Iterable[Scalar]:
        """The expressions through which it reads other tensors."""
        return ()

    @cached_property
    def parts(self) -> tuple[Scalar, ...]:
        return tuple(walk(*self.formulas()))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(part for part in self.parts if isinstance(part, Load))

    @cached_property
    def sources(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(load.tensor for load in self.loads))


@dataclass(eq=False)
class Input(Tensor):
    name: str


@dataclass(eq=False)
class Constant(Tensor):
    """Laid out on the GPU in the row-major order of `value`: to pack weights, pass a transposed NumPy view."""

    value: Array

    def at(self, point: Point) -> Scalar:
        if self.size == 1:
            return Literal(self.kind, self.value.item())
        return super().at(point)


@dataclass(eq=False)
class View(Tensor):
    """Never stored: each reader evaluates `element` for itself."""

    element: Element

    def at(self, point: Point) -> Scalar:
        return self.element(point)

    def formulas(self) -> Iterable[Scalar]:
        return (self.element(self.axes),)


@dataclass(eq=False)
class Reshaped(View):
    """An ordinary view, marked so that a rule can go back to the axes in which the elements lie."""

    original: Tensor


@dataclass(eq=False)
class Decoded(View):
    """Weights that stay in a narrow type on the GPU, and are widened or dequantised as they are read."""

    transposed: Callable[[Sequence[int]], Tensor]  # the same weights, stored in another order of axes


@dataclass(eq=False)
class Map(Tensor):
    """Each element is a formula of its position. Fusion decides in which kernel, and whether it is stored."""

    element: Element
    row_major: bool = False  # otherwise its axes are laid out like those of what it reads

    def formulas(self) -> Iterable[Scalar]:
        formula = self.element(self.axes)
        if formula.kind != self.kind:
            raise ValueError(f"a formula of {formula.kind} for a tensor of {self.dtype}")
        return (formula,)


@dataclass(eq=False, kw_only=True)
class Softmax(Map):
    """The last step of a softmax. It is an ordinary map, marked so that attention can be recognised."""

    scores: Tensor
    over: tuple[int, ...]


@dataclass(eq=False)
class Reduction(Tensor):
    """`source` folded along the axes `over`, in any order. They remain, with a size of one."""

    source: Tensor
    over: tuple[int, ...]
    combine: Callable[[Scalar, Scalar], Scalar]
    identity: float

    def formulas(self) -> Iterable[Scalar]:
        return (self.source.at(self.source.axes),)


@dataclass(eq=False)
class Contraction(Tensor):
    """(batch, rows, depth) times (batch, depth, columns). Through its operands' views it is also a convolution."""

    left: Tensor
    right: Tensor
    interleaved: bool = False  # laid out as (rows, batch, columns), which puts the groups of a convolution together

    def formulas(self) -> Iterable[Scalar]:
        return self.left.at(self.left.axes), self.right.at(self.right.axes)


@dataclass(eq=False)
class Procedure(Tensor):
    """Written by `threads` independent threads that each run `body`, with loops and stores of its own choosing."""

    threads: int
    body: Callable[[Thread], None]
    reads: tuple[Tensor, ...]  # everything that `body` reads
    initial: Tensor | None = None  # its contents beforehand; without this, `body` must store every element

    def formulas(self) -> Iterable[Scalar]:
        read = self.reads if self.initial is None else (*self.reads, self.initial)
        return [tensor.at(tensor.axes) for tensor in read if tensor.size]
