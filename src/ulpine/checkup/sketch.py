"""Small graphs written as expressions, such as `node("Relu", fed(x) @ weight + 1.0)`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, helper

from ulpine.graph.cut import Subgraph
from ulpine.graph.model import Port
from ulpine.graph.proto import from_proto
from ulpine.graph.save import with_typed_outputs
from ulpine.numerics.formats import Array

OPSET = 17  # old enough for every release that can still be installed
_IR_VERSION = 8


@dataclass(frozen=True, eq=False)
class Tensor:
    """An input of the graph, or the first output of a node."""

    value: Array | None = None
    op: str = ""
    operands: tuple[Operand, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    outputs: int = 1
    name: str = ""

    def named(self, name: str) -> Tensor:
        return replace(self, name=name)

    def with_outputs(self, count: int) -> Tensor:
        """Those after the first become outputs of the graph."""
        return replace(self, outputs=count)

    def __add__(self, other: Operand) -> Tensor:
        return node("Add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return node("Sub", self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return node("Mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return node("Div", self, other)

    def __matmul__(self, other: Operand) -> Tensor:
        return node("MatMul", self, other)


# Anything but a Tensor is a weight: Python's floats become float32 and its integers int64. None omits an operand.
Operand: TypeAlias = Tensor | Array | np.generic | float | Sequence[float] | None


def fed(value: Array) -> Tensor:
    return Tensor(value)


def node(op: str, *operands: Operand, **attrs: Any) -> Tensor:
    return Tensor(None, op, operands, attrs)


def piece_of(*outputs: Tensor, opset: int = OPSET) -> Subgraph:
    draft = _Draft()
    ports = [*map(draft.name_of, outputs), *draft.side_outputs]
    model = helper.make_model(
        helper.make_graph(draft.nodes, "case", [], []),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=_IR_VERSION if opset <= OPSET else 10,
    )
    inputs = tuple(Port.like(*item) for item in draft.feed.items())
    graph = replace(from_proto(model), inputs=inputs, outputs=tuple(map(Port, ports)), weights=draft.weights)
    # Shapes are left to the backend, whose idea of them is under test too.
    typed = tuple(Port(port.name, port.dtype) for port in with_typed_outputs(graph).outputs)
    return Subgraph(replace(graph, outputs=typed), draft.feed)


class _Draft:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.feed: dict[str, Array] = {}
        self.weights: dict[str, Array] = {}
        self.side_outputs: list[str] = []
        self._names: dict[Tensor, str] = {}
        self._counts: Counter[str] = Counter()

    def name_of(self, operand: Operand) -> str:
        """Enters the operand and all that it depends on."""
        if operand is None:
            return ""
        if not isinstance(operand, Tensor):
            name = self._fresh("w")
            self.weights[name] = _weight(operand)
            return name
        if operand not in self._names:
            self._names[operand] = self._enter(operand)
        return self._names[operand]

    def _enter(self, tensor: Tensor) -> str:
        if tensor.value is not None:
            name = self._fresh("x")
            self.feed[name] = tensor.value
            return name
        reads = [self.name_of(operand) for operand in tensor.operands]
        name = tensor.name or self._fresh(f"{tensor.op}_")
        others = [f"{name}_{index}" for index in range(1, tensor.outputs)]
        self.side_outputs += others
        self.nodes.append(helper.make_node(tensor.op, reads, [name, *others], name, **tensor.attrs))
        return name

    def _fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem]}"


def _weight(operand: Operand) -> Array:
    value = np.asarray(operand)
    if isinstance(operand, np.ndarray | np.generic):
        return value
    return value.astype(np.float32 if value.dtype.kind == "f" else np.int64)
