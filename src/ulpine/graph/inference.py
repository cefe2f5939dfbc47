"""What can be known of one node's results without the contents of its large operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper, shape_inference

from ulpine.errors import NoReferenceError
from ulpine.graph.evaluate import declared_step
from ulpine.graph.model import Graph
from ulpine.limits import MOST_AXES
from ulpine.numerics.formats import Array, DType
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value

_SMALL = 2 * MOST_AXES  # elements; the pads of a tensor are the longest list that steers a shape
# The operators that shapes, counts and conditions are computed with.
_PLAIN = frozenset(
    {"Abs", "Add", "Ceil", "Clip", "Div", "Floor", "Mod", "Mul", "Neg", "Pow", "Reciprocal", "Round", "Sqrt", "Sub"}
    | {"And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "Where"}
    | {"Cast", "CastLike", "Constant", "Identity", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"}
    | {"Concat", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
)
_GROWING = frozenset({"ConstantOfShape", "Expand", "Max", "Min", "Range", "Tile"})  # small operands, any result
_SLIDING = frozenset({"Conv", "ConvInteger", "MaxPool", "AveragePool", "LpPool"})
_RECURRENT = frozenset({"RNN", "GRU", "LSTM"})
# onnx raises the last five for numbers and names that its C++ cannot hold.
_REFUSALS = (
    *(onnx.checker.ValidationError, shape_inference.InferenceError, defs.SchemaError),
    *(ValueError, TypeError, LookupError, RuntimeError, OverflowError),
)


@dataclass(frozen=True)
class Known:
    """What is known of a tensor. It can be hashed, so the contents are bytes."""

    dtype: DType | None = None
    shape: tuple[int | None, ...] | None = None
    content: bytes | None = None  # only of a small tensor

    @classmethod
    def of(cls, value: Value) -> Known:
        if not isinstance(value, np.ndarray):
            return cls()
        is_small = value.size <= _SMALL and value.dtype.kind in "biuf"
        return cls(value.dtype, value.shape, value.tobytes() if is_small else None)

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape, if all of it is known."""
        sizes = tuple(size for size in self.shape or () if size is not None)
        return sizes if sizes == self.shape else None

    @property
    def value(self) -> Array | None:
        return None if self.content is None else np.frombuffer(self.content, self.dtype).reshape(self.sizes)

    @property
    def number(self) -> float | None:
        value = self.value
        return value.item() if value is not None and value.size == 1 else None


class MisfitError(Exception):
    """A node does not accept operands of these shapes."""


def infer(model: Graph, node: Node, operands: Sequence[Known]) -> Sequence[Known]:
    """For a node without bodies. Raises `MisfitError`; of any other node that makes no sense, nothing is known."""
    is_standard = node.domain == ""
    if is_standard and node.op in ("Shape", "Size") and len(operands) == 1:
        return _measured(node, operands[0]) or _by_onnx(model, node, operands)
    values = [operand.value for operand in operands]
    can_compute = is_standard and all(v is not None for name, v in zip(node.inputs, values, strict=True) if name)
    if can_compute and node.op in _PLAIN:
        return _computed(node, values)
    results = _by_onnx(model, node, operands)
    if is_standard and results and (flaw := _overlooked(node, operands, results[0])):
        raise MisfitError(flaw)
    if can_compute and node.op in _GROWING and results and _is_small(results[0]):
        return _computed(node, values)
    return results


def _overlooked(node: Node, operands: Sequence[Known], result: Known) -> str:
    """What runtimes refuse, though onnx's shape inference lets it pass."""
    before = operands[0].sizes if operands else None
    if before is None:
        return ""
    if node.op in _RECURRENT and len(before) == 3:
        batch, axis = (before[0], 0) if node.attrs.get("layout") else (before[1], 1)
        states = [state.sizes for state in operands[5:7] if state.sizes and len(state.sizes) == 3]
        return next((f"a state for {s[axis]} sequences, not {batch}" for s in states if s[axis] != batch), "")
    if (after := result.sizes) is None:
        return ""
    if node.op == "Reshape" and math.prod(before) != math.prod(after):
        return f"{list(before)} cannot be reshaped to {list(after)}"
    if node.op in _SLIDING and len(before) == len(after) and _lacks_room(node, operands, before):
        return f"its window does not fit into {list(before)}"
    if node.op == "Pad" and node.attrs.get("mode") == "reflect" and len(operands) < 4:
        pads = node.attrs.get("pads", operands[1].value if len(operands) > 1 else None)
        if pads is not None and any(pad and pad >= size for pad, size in zip(pads, 2 * before, strict=False)):
            return f"{list(before)} is too small to reflect {max(pads)} elements"
    return ""


def _lacks_room(node: Node, operands: Sequence[Known], shape: Sequence[int]) -> bool:
    lengths, weights = shape[2:], operands[1].sizes if len(operands) > 1 else None
    kernel = node.attrs.get("kernel_shape") or (weights or ())[2:]
    if str(node.attrs.get("auto_pad")).startswith("SAME"):
        return False
    pads, dilations = node.attrs.get("pads") or [0] * 2 * len(lengths), node.attrs.get("dilations") or [1] * len(shape)
    axes = zip(lengths, pads, pads[len(lengths) :], kernel, dilations, strict=False)
    return any(length + start + end <= (taps - 1) * gap for length, start, end, taps, gap in axes)


def _is_small(known: Known) -> bool:
    return known.sizes is not None and math.prod(known.sizes) <= _SMALL


def _measured(node: Node, operand: Known) -> list[Known]:
    if operand.sizes is None or len(operand.sizes) > MOST_AXES:
        return []
    return _computed(node, [np.broadcast_to(False, operand.sizes)])


def _computed(node: Node, values: Sequence[Array | None]) -> list[Known]:
    call = Call(node, values, [None if value is None else value.dtype for value in values])
    try:
        return [Known.of(value) for value, _ in declared_step(call)]
    except NoReferenceError as error:
        raise MisfitError(str(error)) from error


def _by_onnx(model: Graph, node: Node, operands: Sequence[Known]) -> list[Known]:
    types, contents = {}, {}
    try:
        for name, operand in zip(node.inputs, operands, strict=True):
            if not name:
                continue
            if operand.dtype is None:
                return []
            types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(operand.dtype), operand.shape)
            if (value := operand.value) is not None:
                contents[name] = numpy_helper.from_array(value)
        schema = defs.get_schema(node.op, node.opset, node.domain)
        opsets = [helper.make_opsetid(*entry) for entry in model.opsets.items()]
        results = shape_inference.infer_node_outputs(schema, node.proto, types, contents, opset_imports=opsets)
        return [_from_type(results[name].tensor_type) if name in results else Known() for name in node.outputs]
    except _REFUSALS as error:
        _, is_about_shapes, words = str(error).rpartition("[ShapeInferenceError] ")
        if is_about_shapes:
            raise MisfitError(words.strip()) from error
        return []


def _from_type(tensor: onnx.TypeProto.Tensor) -> Known:
    if not tensor.elem_type:
        return Known()
    sizes = (
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None for axis in tensor.shape.dim
    )
    return Known(helper.tensor_dtype_to_np_dtype(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None)
