"""The result of fusion: which primitives each kernel computes, and at which of its coordinates."""

from __future__ import annotations

from dataclasses import dataclass, field

from ulpine.engine.ir.index import ZERO, Index, Point
from ulpine.engine.ir.tensor import Reduction, Tensor
from ulpine.engine.layout import Layouts


@dataclass(frozen=True)
class Stage:
    tensor: Tensor
    point: Point  # its element, in the kernel's coordinates; for a reduction, that of its source

    @property
    def written(self) -> Point:
        over = self.tensor.over if isinstance(self.tensor, Reduction) else ()
        return tuple(ZERO if axis in over else index for axis, index in enumerate(self.point))


@dataclass(frozen=True)
class Attention:
    """The groups that make a product's left operand as the softmax of another product."""

    scoring: Group
    scores: Tensor  # the stage of `scoring` that the softmax reads
    softmax: Group
    weights: Tensor  # the stage of `softmax` that the second product reads
    forgiving: bool  # a row of NaN weights counts as zeros, as PyTorch has it for a row that is wholly masked


@dataclass(eq=False)
class Group:
    """One kernel's work. Its coordinates are (element), (row, column), or (batch, row, column) for a contraction."""

    coordinates: Point
    stages: list[Stage] = field(default_factory=list)
    members: set[Tensor] = field(default_factory=set)  # the stages, and whatever else is computed here
    # Where no two threads touch the same element of a tensor: a thread's address in it, and how many are touched.
    anchors: dict[Tensor, tuple[Index, int]] = field(default_factory=dict)
    turn: int = 0
    attention: Attention | None = None
    siblings: list[Group] = field(default_factory=list)  # products of the same size, on the kernel's other workgroups

    @property
    def root(self) -> Tensor:
        return self.stages[0].tensor

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(coordinate.high + 1 for coordinate in self.coordinates)

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(tensor.node for tensor in sorted(self.members, key=lambda tensor: tensor.serial)))


@dataclass(frozen=True)
class Schedule:
    groups: list[Group]  # in running order
    layouts: Layouts
    stored: set[Tensor]  # the stages that are written to memory
    inlined: set[Tensor]  # computed by their one reader
