"""Seeded faults of a node, of a fusion and of a built model's state. They know nodes by their labels alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from benchmarks.random_graphs.kernels import Array
from benchmarks.random_graphs.models import Model
from ulpine.graph.model import Graph
from ulpine.ops.node import Node

TILE = 8
_PRODUCTS = ("Conv", "MatMul", "Gemm", "ConvInteger", "MatMulInteger")
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


@dataclass(frozen=True)
class Fault:
    """Of kind `stale-input`, the built model keeps the first value of each shape for an input that the node reads.

    Any other kind multiplies the result of the last node by `factor`.
    """

    kind: str  # factor, noise, element, channel, tile, stale-size or stale-input
    labels: tuple[str, ...]  # of one node, or of a fused group in the model's order
    error: float = 0.0  # relative, for the first three kinds
    place: float = 0.0  # from 0 to 1: where the element or channel lies
    axis: int = -1  # of the channel or tile

    def __str__(self) -> str:
        return f"{self.kind}{f' {self.error:g}' if self.error else ''} at {' + '.join(self.labels)}"

    @property
    def needs_search(self) -> bool:
        """Whether it shows only at some sizes, or after other runs."""
        return self.kind in ("tile", "stale-size", "stale-input")

    def victim(self, graph: Graph) -> Node | None:
        """The node that goes wrong in this graph. A group's does so only if it can be fused."""
        members = [node for node in graph.nodes if node.label in self.labels]
        is_whole = len(members) == len(self.labels)
        last = next((node for node in members if node.label == self.labels[-1]), None)
        return last if is_whole and _can_fuse(graph, members, last) else None

    def on_operand(self, node: Node) -> bool:
        """A fused quantiser goes wrong before it rounds."""
        return self.kind == "channel" or node.op == "QuantizeLinear"

    def factor(self, shape: tuple[int, ...], first_shape: tuple[int, ...]) -> Array:
        factor = np.ones(shape, np.float32)
        if self.kind == "factor":
            factor += self.error
        elif self.kind == "noise" and factor.size:
            draws = np.random.default_rng(0).standard_normal(shape)
            factor += self.error * draws / np.sqrt(np.mean(draws**2))  # of its stated size on one element too
        elif self.kind == "element" and factor.size:
            factor.flat[int(self.place * factor.size)] += self.error
        elif self.kind == "stale-size":
            factor.flat[math.prod(first_shape) :] = 0
        elif self.kind in ("channel", "tile") and factor.size and factor.ndim >= -self.axis:
            lines = np.moveaxis(factor, self.axis, 0)
            if self.kind == "channel":
                lines[int(self.place * len(lines))] = 0
            else:
                lines[len(lines) // TILE * TILE :] = 0
        return factor


def _can_fuse(graph: Graph, members: Sequence[Node], last: Node) -> bool:
    outputs = {port.name for port in graph.outputs}
    inner = [name for node in members if node is not last for name in node.writes]
    return all(name not in outputs and not set(graph.consumers.get(name, ())).isdisjoint(members) for name in inner)


class Planter:
    """Draws faults for one model, on the path from its first input to its outputs."""

    def __init__(self, model: Model, graph: Graph, rng: np.random.Generator) -> None:
        self.model, self.graph, self.rng = model, graph, rng
        inferred = onnx.shape_inference.infer_shapes(model.proto).graph
        self.types = {port.name: port.type.tensor_type for port in (*inferred.value_info, *inferred.output)}
        self.path: list[Node] = []
        reached = {graph.inputs[0].name}
        for node in graph.nodes:
            if node.op != "Shape" and not reached.isdisjoint(node.inputs):
                self.path.append(node)
                reached.update(node.writes)
        # A DequantizeLinear is part of the kernel that reads it.
        floats = [node for node in self.path if self.types[node.outputs[0]].elem_type in _FLOATS]
        self.floats = [node for node in floats if node.op != "DequantizeLinear"]

    def node_fault(self, errors: Sequence[float]) -> Fault:
        kind = self._pick(["factor", "element", "channel", "tile"])
        products = [node for node in self.path if node.op in _PRODUCTS]
        if kind == "channel" and products:
            node = self._pick(products)
            return Fault(kind, (node.label,), place=self.rng.random(), axis=-3 if "Conv" in node.op else -1)
        labels = (self._pick(self.floats).label,)
        if kind == "tile":
            return Fault(kind, labels, axis=self._pick([-1, -2]))
        if kind == "element":
            return Fault(kind, labels, 10 * self._pick(errors), self.rng.random())
        return Fault("factor", labels, self._pick(errors))

    def fusion_fault(self, error: float) -> Fault | None:
        """None if no two nodes of the model can be fused."""
        by_label = {node.label: node for node in self.graph.nodes}
        patterns = [[by_label[n] for n in p] for p in self.model.patterns if by_label.keys() >= set(p)]
        groups = [group for group in patterns if all(self._is_inside(node, group) for node in group[:-1])]
        if not groups or self.rng.random() < 0.65:
            ends = [*self.floats, *(node for node in self.path if node.op == "QuantizeLinear")]
            size = self.rng.integers(2, 6)
            groups = [group for end in ends if len(group := self._grown(end, size)) > 1]
        if not groups:
            return None
        return Fault(self._pick(["factor", "noise"]), tuple(node.label for node in self._pick(groups)), error)

    def state_fault(self) -> Fault:
        if self.model.sizes and self.rng.random() < 0.5:
            return Fault("stale-size", (self._pick(self.floats).label,))
        return Fault("stale-input", (self.path[0].label,))

    def _grown(self, end: Node, size: int) -> list[Node]:
        group = [end]
        while len(group) < size:
            feeders = [node for node in self.path if node not in group and self._is_inside(node, group)]
            if not feeders:
                break
            group.append(self._pick(feeders))
        return sorted(group, key=self.graph.position.__getitem__)

    def _is_inside(self, node: Node, group: Sequence[Node]) -> bool:
        """Whether only the group needs the node's results."""
        readers = {reader for name in node.writes for reader in self.graph.consumers.get(name, ())}
        is_output = any(port.name in node.writes for port in self.graph.outputs)
        return bool(readers) and readers <= set(group) and not is_output

    def _pick(self, options: Sequence):
        return options[self.rng.integers(len(options))]
