"""What the judge needs to know of an operator besides its record. The judge itself knows no operator by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import Flag, auto

import numpy as np
from onnx import helper

from ulpine.numerics.formats import Array, is_float
from ulpine.ops import record_of
from ulpine.ops.cast import limits
from ulpine.ops.node import Node
from ulpine.ops.record import Call


class Trait(Flag):
    CONSTANT = auto()  # a weight written as a node
    MOVES = auto()  # copies elements, and computes none
    SCALES = auto()  # a relative error of an operand is about as large in the result
    ADDS = auto()  # a runtime may regroup across it
    WHOLE = auto()  # makes whole numbers of whole numbers, on any backend
    AVERAGES = auto()
    PROBABILITY = auto()  # its results lie between 0 and 1, and are read on that scale
    STEP = auto()  # a float result that jumps
    SELECTS = auto()  # gives the places of elements, by their order
    SHAPE = auto()  # reads only its operand's shape
    LOOKUP = auto()  # reads a few rows of a table
    CONVERTS = auto()
    QUANTISES = auto()
    DEQUANTISES = auto()
    BROADCASTS = auto()
    CONVOLVES = auto()
    MATRIX = auto()  # a matrix product with a rounded result
    COMPOUND = auto()  # matrix products are among its steps
    RECURS = auto()  # each step carries the errors of all before it
    BIAS = auto()  # its third operand is one


_OPERATORS = {
    Trait.CONSTANT: "Constant",
    Trait.MOVES: "Identity Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Gather Expand Tile Pad "
    "DepthToSpace SpaceToDepth",
    Trait.SCALES: "Mul Div Neg Abs Pow Sqrt Reciprocal Relu LeakyRelu Cast DequantizeLinear",
    Trait.ADDS: "Add Sub",
    Trait.WHOLE: "Add Sub Mul Sum Neg ReduceSum CumSum MatMul Range",
    Trait.AVERAGES: "ReduceMean GlobalAveragePool AveragePool ReduceMax GlobalMaxPool",
    Trait.PROBABILITY: "Sigmoid Softmax",
    Trait.STEP: "Floor Ceil Round Sign Hardmax",
    Trait.SELECTS: "ArgMax ArgMin Hardmax NonMaxSuppression TopK MaxPool",
    Trait.SHAPE: "Shape Size",
    Trait.LOOKUP: "Gather",
    Trait.CONVERTS: "Cast",
    Trait.QUANTISES: "QuantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul QGemm QLinearAdd QLinearMul "
    "DynamicQuantizeMatMul",
    Trait.DEQUANTISES: "DequantizeLinear",
    Trait.BROADCASTS: "Add Sub Mul Div Pow Min Max Sum Mean Where PRelu",
    Trait.CONVOLVES: "Conv ConvTranspose",
    Trait.MATRIX: "MatMul Gemm MatMulNBits MatMulBnb4 QLinearMatMul QGemm MatMulIntegerToFloat DynamicQuantizeMatMul",
    Trait.COMPOUND: "RNN GRU LSTM Attention MultiHeadAttention GroupQueryAttention LinearAttention MoE QMoE "
    "MatMulNBits MatMulBnb4 DeformConv",
    Trait.RECURS: "RNN GRU LSTM",
    Trait.BIAS: "Conv ConvTranspose Gemm",
}
_TRAITS: dict[str, Trait] = {}
for _trait, _names in _OPERATORS.items():
    for _op in _names.split():
        _TRAITS[_op] = _TRAITS.get(_op, Trait(0)) | _trait


def has(node: Node, traits: Trait) -> bool:
    """Whether the node has any of these traits."""
    own = node.record.traits if node.record else _TRAITS.get(node.op)
    return own is not None and bool(own & traits)


def is_random(call: Call) -> bool:
    record = record_of(call.node)
    return bool(record and record.random and record.random(call))


def summed_axis(call: Call) -> int:
    """Of the first factor of a matrix product."""
    return 0 if call.attr("transA") else -1


def ranks(node: Node) -> bool:
    return node.op in ("ArgMax", "ArgMin", "TopK")


def picked_scores(call: Call, indices: Array) -> Array | None:
    """The elements of its operand that these results of a ranking stand for, NaN for none; None for other nodes."""
    if not ranks(call.node) or indices.dtype.kind != "i":
        return None
    x, axis = call[0], call.attr("axis", -1 if call.node.op == "TopK" else 0)
    places = indices if indices.ndim == x.ndim else np.expand_dims(indices, axis)
    is_valid = (places >= 0) & (places < x.shape[axis])
    return np.where(is_valid, np.take_along_axis(x, np.where(is_valid, places, 0), axis), np.nan).reshape(indices.shape)


def with_bodies(node: Node) -> Iterator[Node]:
    """The node, and those inside it at any depth."""
    yield node
    for body in node.attrs.values():
        for inner in getattr(body, "nodes", ()):
            yield from with_bodies(inner)


def first_turns(node: Node, operands: Mapping[str, Array], count: int) -> dict[str, Array]:
    """The operands to change so that a loop ends after `count` turns; none if no operand decides that."""
    if node.op == "Loop" and node.inputs[0]:
        return {node.inputs[0]: np.asarray(np.minimum(operands[node.inputs[0]], count))}
    if node.op != "Scan" or node.opset < 9:
        return {}
    scanned = node.inputs[-node.attrs["num_scan_inputs"] :]
    axes = zip(scanned, node.attrs.get("scan_input_axes", [0] * len(scanned)), strict=True)
    return {name: operands[name].take(range(min(count, operands[name].shape[axis])), axis) for name, axis in axes}


def narrows(node: Node) -> bool:
    """Whether the node converts to a float of 16 bits."""
    if not has(node, Trait.CONVERTS) or node.attrs["to"] not in helper.get_all_tensor_dtypes():
        return False
    dtype = helper.tensor_dtype_to_np_dtype(node.attrs["to"])
    return is_float(dtype) and dtype.itemsize == 2


def signature(node: Node) -> tuple[object, ...]:
    """Equal for nodes of one operator with the same attributes."""
    return node.op, *(attribute.SerializeToString() for attribute in node.proto.attribute)


def skipped(node: Node, operands: Mapping[str, Array] | None = None) -> Node:
    """The node passing its first operand on, for the reference only. A quantiser still clamps, given `operands`."""
    scale, zero = ((operands or {}).get(name) for name in (*node.inputs, "", "")[1:3])
    if node.op == "QuantizeLinear" and scale is not None and zero is not None and scale.size == 1:
        low, high = ((code - zero.item()) * scale.item() for code in limits(zero.dtype))
        return replace(node, op="Clip", domain="", opset=6, inputs=node.inputs[:1], attrs={"min": low, "max": high})
    return replace(node, op="Identity", domain="", inputs=node.inputs[:1], record=None)


def resized(node: Node, before: Mapping[str, Array], after: Mapping[str, Array]) -> Node:
    """The node for operands that were cut shorter: a depthwise convolution has a group for each channel left."""
    groups = node.attrs.get("group", 1)
    if groups == 1 or node.inputs[1] not in before or len(before[node.inputs[1]]) != groups:
        return node
    proto = type(node.proto)()
    proto.CopyFrom(node.proto)
    groups = len(np.asarray(after[node.inputs[1]]))
    next(attribute for attribute in proto.attribute if attribute.name == "group").i = groups
    return replace(node, proto=proto, attrs={**node.attrs, "group": groups})
