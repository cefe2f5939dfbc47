"""Writing ONNX nodes as Python expressions. Equal expressions become one node, so rules can share work unawares."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from onnx import NodeProto, helper

from ulpine.numerics.formats import Array, DType

INT64, BOOL = np.dtype(np.int64), np.dtype(bool)
_PREDICATES = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})

# The length of an axis: a number, or an int64 tensor of one element. Two that compare equal are equal in every run.
Size: TypeAlias = "int | Var"
Operand: TypeAlias = "Var | float | Array | None"


class Facts(Protocol):
    """What is known of the tensors of the graph that a builder adds to."""

    def dtype(self, name: str) -> DType: ...

    def axes(self, name: str) -> Sequence[int | tuple[str, int]]:
        """For each axis its length, or the tensor and the axis from which to read the length."""

    def contents(self, name: str) -> Array | None:
        """The tensor's value, if it is the same in every run."""


@dataclass(frozen=True)
class Origin:
    """Why a node was written: for a node of the user's model, and there for the gradients of some operands."""

    name: str
    label: str
    op: str
    operands: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Var:
    """A tensor. Only those of the original graph know their shape and contents."""

    builder: Builder
    name: str
    dtype: DType

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(self.builder.size, self.builder.facts.axes(self.name)))

    @property
    def rank(self) -> int:
        return len(self.builder.facts.axes(self.name))

    @property
    def contents(self) -> Array | None:
        return self.builder.facts.contents(self.name)

    def apply(self, op: str, *others: Operand, **attrs: Any) -> Var:
        """A node with this tensor as its first operand. Python numbers take this tensor's type."""
        return self.builder.node(op, [self, *others], self.dtype, **attrs)

    def like(self, value: Size | float | Array) -> Var:
        """A number, an array or a tensor in this tensor's type."""
        return value.to(self.dtype) if isinstance(value, Var) else self.builder.constant(value, self.dtype)

    def to(self, dtype: DType) -> Var:
        if dtype == self.dtype:
            return self
        return self.builder.node("Cast", [self], dtype, to=helper.np_dtype_to_tensor_dtype(dtype))

    def __add__(self, other: Var | float) -> Var:
        return self if other == 0 else self.apply("Add", other)

    def __sub__(self, other: Var | float) -> Var:
        return self if other == 0 else self.apply("Sub", other)

    def __mul__(self, other: Var | float) -> Var:
        return self if other == 1 else self.apply("Mul", other)

    def __truediv__(self, other: Var | float) -> Var:
        return self if other == 1 else self.apply("Div", other)

    __radd__, __rmul__ = __add__, __mul__
    __floordiv__ = __truediv__  # for sizes, which are not negative

    def __rsub__(self, other: float) -> Var:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Var:
        return self.like(other) / self

    __rfloordiv__ = __rtruediv__

    def __neg__(self) -> Var:
        return self.apply("Neg")

    def __matmul__(self, other: Var) -> Var:
        return self.apply("MatMul", other)

    def __lt__(self, other: Var | float) -> Var:
        return self.apply("Less", other)

    def __le__(self, other: Var | float) -> Var:
        return self.apply("LessOrEqual", other)

    def __gt__(self, other: Var | float) -> Var:
        return self.apply("Greater", other)

    def __ge__(self, other: Var | float) -> Var:
        return self.apply("GreaterOrEqual", other)

    def __and__(self, other: Var) -> Var:
        return self.apply("And", other)

    def equals(self, other: Var | float) -> Var:
        return self.apply("Equal", other)

    def where(self, condition: Var, otherwise: Var | float = 0) -> Var:
        """This tensor where the condition holds."""
        return self.builder.node("Where", [condition, self, otherwise], self.dtype)

    def reshape(self, shape: Iterable[Size]) -> Var:
        source = self.builder.reshaped.get(self, self)  # of two reshapes in a row, only the second is needed
        result = source.apply("Reshape", self.builder.vector(shape), allowzero=1)
        self.builder.reshaped[result] = source
        return result

    def expand(self, shape: Iterable[Size]) -> Var:
        return self.apply("Expand", self.builder.vector(shape))

    def transpose(self, order: Iterable[int]) -> Var:
        perm = [int(axis) for axis in order]
        return self if perm == sorted(perm) else self.apply("Transpose", perm=perm)

    def sum(self, axes: Iterable[int], keep: bool = True) -> Var:
        return self._reduced("ReduceSum", list(axes), keep)

    def mean(self, axes: Iterable[int]) -> Var:
        return self._reduced("ReduceMean", list(axes), True)

    def _reduced(self, op: str, axes: list[int], keep: bool) -> Var:
        return self.apply(op, self.builder.vector(axes), keepdims=int(keep)) if axes else self

    def slice(self, axes: Iterable[int], starts: Iterable[Size], ends: Iterable[Size]) -> Var:
        return self.apply("Slice", *map(self.builder.vector, (starts, ends, axes)))

    def pad(self, before: Sequence[Size], after: Sequence[Size], fill: float | None = None) -> Var:
        """`before` and `after` cover every axis."""
        pads = [*before, *after]
        return self if all(pad == 0 for pad in pads) else self.apply("Pad", self.builder.vector(pads), fill)


class Builder:
    def __init__(self, facts: Facts, taken: Collection[str]) -> None:
        """`taken` holds the names of the graph's tensors and nodes."""
        self.facts = facts
        self.origin = Origin("", "", "")  # of the nodes that are written next
        self.any_filters = False  # whether the backend convolves with filters of varying size, as OpenVINO does not
        self.origins: dict[str, Origin] = {}  # by node name
        self.constants: dict[str, Array] = {}
        self.added_outputs: dict[str, str] = {}  # by label, a second output that a node of the graph must be given
        self.reshaped: dict[Var, Var] = {}  # for the result of each Reshape, its operand
        self._nodes: list[NodeProto] = []
        self._renamed: dict[str, str] = {}
        self._taken = set(taken)
        self._numbers: dict[str, int] = {}  # the last that `fresh` put after each name
        self._known: dict[Hashable, Var] = {}

    def tensor(self, name: str) -> Var:
        """A tensor of the original graph."""
        if name not in self._known:
            self._known[name] = Var(self, name, self.facts.dtype(name))
        return self._known[name]

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._numbers[wanted] = self._numbers.get(wanted, 1) + 1
            name = f"{wanted}_{self._numbers[wanted]}"
        self._taken.add(name)
        return name

    def constant(self, value: float | Sequence[Any] | Array, dtype: DType) -> Var:
        array = np.array(value, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._known:
            self._known[key] = Var(self, self.fresh(f"constant_{len(self.constants)}"), array.dtype)
            self.constants[self._known[key].name] = array
        return self._known[key]

    def node(self, op: str, operands: Sequence[Operand], dtype: DType, **attrs: Any) -> Var:
        """`dtype` is that of the result, unless the operator compares, and of any operand that is not a tensor yet."""
        inputs = ["" if x is None else (x if isinstance(x, Var) else self.constant(x, dtype)).name for x in operands]
        while not inputs[-1]:
            inputs.pop()
        key = op, tuple(inputs), repr(sorted(attrs.items()))
        if key in self._known:
            self._share(self._known[key].name)
        else:
            part = "".join(f"/grad_{operand.replace(' ', '_')}" for operand in self.origin.operands)
            name = self.fresh(f"{self.origin.label}{part}/{op}")
            self._write(helper.make_node(op, inputs, [name], name, **attrs))
            self._known[key] = Var(self, name, BOOL if op in _PREDICATES else dtype)
        return self._known[key]

    def define(self, name: str, value: Var) -> None:
        """Makes `value` the tensor of this name."""
        self._taken.add(name)
        if value.name in self.origins and value.name not in self._renamed:
            self._renamed[value.name] = name
        else:
            self._write(helper.make_node("Identity", [value.name], [name], self.fresh(f"{name}/Identity")))

    def finished(self) -> list[NodeProto]:
        """The nodes, with the names that were defined for their results."""
        for node in self._nodes:
            for names in (node.input, node.output):
                if not self._renamed.keys().isdisjoint(names):
                    names[:] = [self._renamed.get(name, name) for name in names]
        return self._nodes

    def _write(self, node: NodeProto) -> None:
        self._nodes.append(node)
        self.origins[node.name] = self.origin

    def _share(self, name: str) -> None:
        first = self.origins[name]
        if first.label == self.origin.label and first.operands:
            operands = tuple(dict.fromkeys(first.operands + self.origin.operands))
            self.origins[name] = Origin(first.name, first.label, first.op, operands)

    def size(self, axis: int | tuple[str, int]) -> Size:
        if isinstance(axis, int):
            return axis
        name, index = axis
        return self.node("Shape", [self.tensor(name)], INT64, start=index, end=index + 1)

    def vector(self, sizes: Iterable[Size]) -> Var:
        listed = list(sizes)
        if not any(isinstance(size, Var) for size in listed):
            return self.constant(listed, INT64)
        return self.concat([size if isinstance(size, Var) else self.constant([size], INT64) for size in listed], 0)

    def concat(self, parts: Sequence[Var], axis: int) -> Var:
        return parts[0] if len(parts) == 1 else parts[0].apply("Concat", *parts[1:], axis=axis)

    def count(self, size: Size) -> Var:
        """0, 1 and so on, `size` of them."""
        return self.node("Range", [0, size.reshape(()) if isinstance(size, Var) else size, 1], INT64)

    def zeros(self, shape: Iterable[Size], dtype: DType) -> Var:
        return self.constant(0, dtype).expand(shape)


def larger(size: Size, floor: int) -> Size:
    return size.apply("Max", floor) if isinstance(size, Var) else max(size, floor)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sorted(sizes, key=lambda size: isinstance(size, Var)):
        total = total * size
    return total


def along(size: Size, axis: int, rank: int) -> list[Size]:
    """The shape that is 1 everywhere but on one axis."""
    return [size if index == axis else 1 for index in range(rank)]
