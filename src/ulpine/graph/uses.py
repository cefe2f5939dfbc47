"""What a graph does with an input, as far as that tells which values and sizes it can take."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ulpine.graph.model import Graph
from ulpine.ops.node import Node

# Operators whose result holds the elements of these inputs, in the same shape or in another.
_SAME_SHAPE = {"Identity": (0,), "Cast": (0,), "CastLike": (0,), "DequantizeLinear": (0,), "QuantizeLinear": (0,)}
_MOVING = {
    **_SAME_SHAPE,
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand", "Tile"), (0,)),
    **dict.fromkeys(("Slice", "Split", "Gather", "Pad", "Abs", "Clip"), (0,)),
    "Concat": range(2**31),
    "Where": (1, 2),
}
# For each operator and the position of its indices: the position of the table, and the attribute naming its axis.
_LOOKUPS = {
    ("Gather", 1): (0, "axis"),
    ("GatherElements", 1): (0, "axis"),
    ("ScatterElements", 1): (0, "axis"),
    ("GatherBlockQuantized", 1): (0, "gather_axis"),
    ("EmbedLayerNormalization", 0): (2, ""),
    ("EmbedLayerNormalization", 1): (4, ""),
    ("QEmbedLayerNormalization", 0): (2, ""),
    ("QEmbedLayerNormalization", 1): (4, ""),
}
# For each operator, the operands whose values are sizes, axes, counts, coordinates or flags.
_STEERING: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("If", "ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split", "TopK", "OneHot", "Trilu"), (1,)),
    **dict.fromkeys(("CumSum", "Upsample", "GatherND", "ScatterND", "CenterCropPad", "AffineGrid", "Compress"), (1,)),
    **dict.fromkeys(("ReverseSequence", "SplitToSequence", "SequenceAt", "SequenceErase"), (1,)),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2"), (1,)),
    **dict.fromkeys(("ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"), (1,)),
    **dict.fromkeys(("Col2Im", "DFT", "MaxUnpool"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (4,)),
    **dict.fromkeys(("Dropout", "SequenceInsert", "RoiAlign", "TensorScatter"), (2,)),
    "Loop": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "NonMaxSuppression": (2, 3, 4),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "GroupQueryAttention": (5, 6),
}


@dataclass(frozen=True)
class Use:
    node: Node
    position: int
    scopes: tuple[Graph, ...]  # the node's graph, then those around it

    @property
    def hands_on(self) -> bool:
        """Whether the node only moves the elements, or reads none of them."""
        return self.position in _MOVING.get(self.node.op, ()) or self.node.op in ("Shape", "Size")

    def operand_shape(self, position: int) -> tuple[int | str | None, ...] | None:
        """The shape of another input of the node, where the file tells it."""
        name = self.node.inputs[position] if position < len(self.node.inputs) else ""
        for graph in self.scopes:
            while (producer := graph.producers.get(name)) and producer.op in _SAME_SHAPE and producer.inputs:
                name = producer.inputs[0]
            if name in graph.weights:
                return graph.weights[name].shape
            if producer and producer.op == "Constant":
                return getattr(producer.attrs.get("value"), "shape", None)
            for port in (*graph.inputs, graph.annotated.get(name)):
                if port and port.name == name:
                    return port.shape
        return None


def uses_of(graph: Graph, name: str, *, reshaped: bool) -> list[Use]:
    """Where the tensor's elements are read. With `reshaped`, they are followed through operators that move them."""
    return list(_follow((graph,), name, reshaped))


def is_length(name: str) -> bool:
    """Whether an integer input's name says that it holds lengths."""
    return bool(re.search(r"len(s|gths?)?(\b|_)", name.lower()))


def steering(graph: Graph) -> set[str]:
    """The tensors on whose values a size, a branch or a trip count depends."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        positions = _STEERING.get(node.op, ())
        found.update(name for position, name in enumerate(node.inputs) if position in positions)
        if node.op not in ("Shape", "Size") and not found.isdisjoint(node.writes):
            found.update(node.reads)
        for body in node.attrs.values():
            if isinstance(body, Graph):
                found.update(steering(body).intersection(node.captures))
    return found


def table_rows(uses: list[Use]) -> int | None:
    """The rows of the smallest table that these uses index: 1 if the file does not say, None if they index none."""
    sizes = []
    for use in uses:
        if (use.node.op, use.position) in _LOOKUPS:
            table, axis_name = _LOOKUPS[use.node.op, use.position]
            shape = use.operand_shape(table) or ()
            axis = use.node.attrs.get(axis_name, 0)
            rows = shape[axis] if -len(shape) <= axis < len(shape) else None
            sizes.append(rows if isinstance(rows, int) else None)
    return min(filter(None, sizes), default=1) if sizes else None


def demanded_size(uses: list[Use], axis: int, rank: int) -> int | None:
    """The size that a convolution's or a matrix product's weights demand of this axis."""
    for use in uses:
        weights = use.operand_shape(1) if use.position == 0 else None
        if not weights or len(weights) < 2:
            continue
        size = None
        if use.node.op == "Conv" and axis == 1 and isinstance(weights[1], int):
            size = weights[1] * use.node.attrs.get("group", 1)
        elif use.node.op == "MatMul" and axis == rank - 1:
            size = weights[-2]
        elif use.node.op == "Gemm" and axis == 1 and not use.node.attrs.get("transA"):
            size = weights[1] if use.node.attrs.get("transB") else weights[0]
        if isinstance(size, int):
            return size
    return None


def _follow(scopes: tuple[Graph, ...], start: str, reshaped: bool) -> Iterator[Use]:
    passing = _MOVING if reshaped else _SAME_SHAPE
    pending, seen = [start], {start}
    while pending:
        name = pending.pop()
        for node in scopes[0].consumers.get(name, ()):
            for body in node.attrs.values():
                if isinstance(body, Graph):
                    yield from _follow((body, *scopes), name, reshaped)
            for position in (index for index, operand in enumerate(node.inputs) if operand == name):
                yield Use(node, position, scopes)
                if position in passing.get(node.op, ()):
                    pending += [result for result in node.writes if result not in seen]
                    seen.update(node.writes)
