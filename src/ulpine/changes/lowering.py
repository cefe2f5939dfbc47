"""Every quantised operator as a float one between QuantizeLinear and DequantizeLinear, the only lossy nodes left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from ulpine.graph.model import Graph
from ulpine.numerics.formats import Array
from ulpine.ops.block_quantized import BNB4_LEVELS, INT8_LEVEL, unpacked
from ulpine.ops.node import Node
from ulpine.ops.quantized_layers import float_node

_MICROSOFT = "com.microsoft"
_NEWEST = 21  # the opset of the nodes that stand for an operator with a set of its own


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    origins: Mapping[Node, Node]  # the file's node, for each that stands for a part of one
    bits: Mapping[str, int]  # of codes that were unpacked into a wider type
    half_gaps: Mapping[str, Array]  # of codes that are not evenly spaced: half the way to the further neighbour

    def origin(self, node: Node) -> Node:
        return self.origins.get(node, node)

    def raised(self, nodes: Iterable[Node], tapped: Collection[str] = ()) -> list[Node]:
        """The nodes, with the file's own in place of each that is whole and of which no inner tensor is `tapped`."""
        nodes = list(nodes)
        missing = Counter(self.origins.values())
        missing.subtract(self.origins[node] for node in nodes if node in self.origins)
        for node in nodes:
            if any(name in tapped and name not in self.origin(node).writes for name in node.writes):
                missing[self.origin(node)] += 1
        chosen = [node if missing[self.origin(node)] else self.origin(node) for node in nodes]
        return list(dict.fromkeys(reversed(chosen)))[::-1]


def lowered(graph: Graph) -> Lowered:
    origins: dict[Node, Node] = {}
    bits: dict[str, int] = {}
    half_gaps: dict[str, Array] = {}
    weights = dict(graph.weights)
    nodes: list[Node] = []
    for node in graph.nodes:
        parts = _Parts(node, graph.opsets.get("", _NEWEST), weights, bits, half_gaps)
        if bodies := {name: lowered(body).graph for name, body in node.attrs.items() if isinstance(body, Graph)}:
            parts.nodes.append(replace(node, attrs={**node.attrs, **bodies}))
        elif node.op in _RULES and all(name in weights for name in _needs_constant(node)):
            _RULES[node.op](parts)
            parts.finish()
        origins.update(dict.fromkeys(parts.nodes, node))
        nodes += parts.nodes or [node]
    return Lowered(replace(graph, nodes=tuple(nodes), weights=weights, source=None), origins, bits, half_gaps)


def new_node(label: str, op: str, inputs: Iterable[str], outputs: Iterable[str], opset: int, **attrs: Any) -> Node:
    domain = attrs.pop("domain", "")
    proto = helper.make_node(op, list(inputs), list(outputs), label, domain=domain, **attrs)
    return Node(label, label, op, domain, opset, tuple(proto.input), tuple(proto.output), attrs, (), proto)


class _Parts:
    """The nodes that take the place of one. An operand is named by its index there, or by a tensor's name."""

    def __init__(
        self, node: Node, opset: int, weights: dict[str, Array], bits: dict[str, int], half_gaps: dict[str, Array]
    ) -> None:
        self.node, self.opset, self.weights, self.bits, self.half_gaps = node, opset, weights, bits, half_gaps
        self.nodes: list[Node] = []

    def name(self, operand: int | str) -> str:
        return operand if isinstance(operand, str) else (*self.node.inputs[operand : operand + 1], "")[0]

    def weight(self, index: int) -> Array:
        return self.weights[self.name(index)]

    def constant(self, value: Array) -> str:
        name = f"{self.node.label}/constant#{len(self.weights)}"
        self.weights[name] = value
        return name

    def add(self, op: str, *operands: int | str, **attrs: Any) -> str:
        label = f"{self.node.label}/{op}#{len(self.nodes)}"
        names = list(map(self.name, operands))
        while not names[-1]:
            names.pop()
        opset = attrs.pop("opset", 1 if "domain" in attrs else self.opset)
        outputs = [f"{label}:{index}" for index in range(3)] if op == "DynamicQuantizeLinear" else [label]
        self.nodes.append(new_node(label, op, names, outputs, opset, **attrs))
        return outputs[0]

    def real(self, codes: int | str, scale: int | str | None, zero: int | str, axis: int = -1, **attrs: int) -> str:
        """Without a scale, the codes less their zero point."""
        scale = self.constant(np.ones((), np.float32)) if scale is None else scale
        is_per_axis = any(self.weights.get(self.name(x), np.zeros(())).size > 1 for x in (scale, zero))
        return self.add("DequantizeLinear", codes, scale, zero, **({"axis": axis, **attrs} if is_per_axis else {}))

    def biased(self, total: str, bias: int) -> str:
        return self.add("Add", total, bias) if self.name(bias) else total

    def finish(self) -> None:
        last = self.nodes.pop()
        attrs = {"domain": last.domain, **last.attrs}
        self.nodes.append(new_node(last.label, last.op, last.inputs, self.node.outputs, last.opset, **attrs))


def _needs_constant(node: Node) -> list[str]:
    places = {
        "MatMulNBits": (1, 2, 3, 4),
        "MatMulBnb4": (1, 2),
        "GatherBlockQuantized": (0, 2, 3),
        "DynamicQuantizeLSTM": (1, 2, 8, 9, 10, 11),
    }
    return [name for index, name in enumerate(node.inputs) if name and index in places.get(node.op, ())]


def _integer(op: str, axis: int, p: _Parts) -> None:
    p.add(op, p.real(0, None, 2, -2), p.real(1, None, 3, axis), **p.node.attrs)


def _linear(op: str, axis: int, p: _Parts) -> None:
    """QLinearConv, QLinearMatMul and QGemm, whose bias is in units of the product of the two scales."""
    bias, output = (6, 7) if op == "Gemm" else (8, 6)
    axis = 0 if p.node.attrs.get("transB") else axis
    operands, attrs = [p.real(0, 1, 2, -2), p.real(3, 4, 5, axis)], dict(p.node.attrs)
    if p.name(bias):
        operands.append(p.add("DequantizeLinear", bias, p.add("Mul", 1, 4), axis=-1))
        attrs |= {"beta": attrs.get("alpha", 1.0)} if op == "Gemm" else {}
    total = p.add(op, *operands, **attrs)
    if p.name(output):
        p.add("QuantizeLinear", total, output, output + 1)


def _layer(inputs: Iterable[int], output: int, p: _Parts) -> None:
    inner = float_node(p.node)
    attrs = {name: value for name, value in inner.attrs.items() if name not in ("opset", "channels_last")}
    operands = [p.real(index, index + 1, index + 2) for index in inputs if p.name(index)]
    condition = [0] if inner.op == "Where" else []
    if is_last := p.node.attrs.get("channels_last"):
        operands = [p.add("Transpose", operands[0], perm=[0, 3, 1, 2])]
    result = p.add(inner.op, *condition, *operands, opset=inner.opset, **attrs)
    p.add("QuantizeLinear", p.add("Transpose", result, perm=[0, 2, 3, 1]) if is_last else result, output, output + 1)


def _to_float(p: _Parts) -> None:
    total = p.add("MatMul", p.real(0, None, 4, -2), p.real(1, None, 5))
    p.biased(p.add("Mul", total, p.add("Mul", 2, 3)), 6)


def _dynamic(p: _Parts, operand: int) -> str:
    p.add("DynamicQuantizeLinear", operand)
    return p.add("DequantizeLinear", *p.nodes[-1].outputs)


def _dynamic_matmul(p: _Parts) -> None:
    p.biased(p.add("MatMul", _dynamic(p, 0), p.real(1, 2, 3)), 4)


def _attention(p: _Parts) -> None:
    p.add("Attention", p.real(0, 3, 6), p.real(1, 4, 7), 2, 5, 8, domain=_MICROSOFT, **p.node.attrs)


def _embedding(p: _Parts) -> None:
    tables = [p.real(index, index + 6, index + 11) if p.name(index) else "" for index in range(2, 7)]
    p.add("EmbedLayerNormalization", 0, 1, *tables, 7, domain=_MICROSOFT, **p.node.attrs)


def _lstm(p: _Parts) -> None:
    def matrix(index: int) -> str:
        codes = p.weight(index).swapaxes(1, 2)
        scale, zero = (p.constant(p.weight(6 + 2 * index + i).reshape(len(codes), -1, 1)) for i in (0, 1))
        return p.real(p.constant(codes), scale, zero, 2, block_size=codes.shape[2])

    p.add("LSTM", _dynamic(p, 0), matrix(1), matrix(2), *range(3, 8), **p.node.attrs)


def _nbits(p: _Parts) -> None:
    depth, width, block = (p.node.attrs[name] for name in ("K", "N", "block_size"))
    bits, scales = p.node.attrs.get("bits", 4), p.weight(2).reshape(width, -1)
    zeros = p.weight(3).reshape(width, -1) if p.name(3) else np.full(scales.shape, 2 ** (bits - 1), np.float32)
    zeros = unpacked(zeros, bits)[:, : scales.shape[1]] if zeros.dtype == np.uint8 else zeros
    if p.name(4):  # each row names its block
        scales, zeros, block = scales[:, p.weight(4)[:depth]], zeros[:, p.weight(4)[:depth]], 1
    codes = p.constant(np.ascontiguousarray(unpacked(p.weight(1).reshape(width, -1), bits)[:, :depth].T))
    p.bits[codes] = bits
    matrix = p.real(codes, p.constant(scales.T), p.constant(zeros.T), 0, block_size=block)
    p.biased(p.add("MatMul", _dynamic(p, 0) if p.node.attrs.get("accuracy_level") == INT8_LEVEL else 0, matrix), 5)


def _bnb4(p: _Parts) -> None:
    depth, width, block = (p.node.attrs[name] for name in ("K", "N", "block_size"))
    levels = BNB4_LEVELS[p.node.attrs["quant_type"]].astype(np.float32)
    gaps = np.diff(grid := np.unique(levels))
    halves = np.maximum(np.r_[gaps, 0], np.r_[0, gaps])[np.searchsorted(grid, levels)] / 2
    packed = p.weight(1).reshape(-1)

    def matrix(flat: Array) -> Array:
        rows = flat[: depth * width].reshape(width, depth)
        return rows.T if p.node.attrs.get("transB", 1) else rows

    index = matrix(np.stack([packed >> 4, packed & 15], 1).reshape(-1))
    codes = p.constant(levels[index])
    p.bits[codes], p.half_gaps[codes] = 4, halves[index].astype(np.float32)
    p.add("MatMul", 0, p.real(codes, p.constant(matrix(p.weight(2).reshape(-1).repeat(block))), "", 0, block_size=1))


def _gather(p: _Parts) -> None:
    table, scales, attrs = p.weight(0), p.weight(2), p.node.attrs
    bits, codes, zeros = attrs.get("bits", 4), p.name(0), p.name(3)
    if table.dtype == np.uint8:
        middle = np.full(scales.shape, 2 ** (bits - 1), np.uint8)
        codes = p.constant(unpacked(table, bits))
        zeros = p.constant(unpacked(p.weight(3), bits)[..., : scales.shape[-1]] if zeros else middle)
        p.bits[codes] = bits
    axis = attrs.get("quantize_axis", 1)
    table_name = p.real(codes, 2, zeros, axis, block_size=attrs.get("block_size", 128) or p.weights[codes].shape[axis])
    p.add("Gather", table_name, 1, axis=attrs.get("gather_axis", 0))


_UNARY = ("Softmax", "Sigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool")
_RULES: dict[str, Callable[[_Parts], None]] = {
    "MatMulInteger": partial(_integer, "MatMul", -1),
    "ConvInteger": partial(_integer, "Conv", 0),
    "QLinearMatMul": partial(_linear, "MatMul", -1),
    "QLinearConv": partial(_linear, "Conv", 0),
    "QGemm": partial(_linear, "Gemm", -1),
    **{f"QLinear{op}": partial(_layer, [0], 3) for op in _UNARY},
    **{f"QLinear{op}": partial(_layer, [0, 3], 6) for op in ("Add", "Mul")},
    "QLinearWhere": partial(_layer, [1, 4], 7),
    "QLinearConcat": lambda p: _layer(range(2, len(p.node.inputs), 3), 0, p),
    "MatMulIntegerToFloat": _to_float,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embedding,
    "DynamicQuantizeLSTM": _lstm,
    "MatMulNBits": _nbits,
    "MatMulBnb4": _bnb4,
    "GatherBlockQuantized": _gather,
}
