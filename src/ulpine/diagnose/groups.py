"""What a smallest failing group is guilty of: fewer bits, a skipped rounding, or a wrong rewrite."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx

from ulpine.diagnose.bench import Bench, Failure
from ulpine.diagnose.excuses import vanishes
from ulpine.diagnose.explain import NO_PATTERN, describe, explain, explains, without
from ulpine.diagnose.faults import Fault
from ulpine.diagnose.precision import is_varied
from ulpine.diagnose.ruling import worst_of
from ulpine.graph.cut import Piece
from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import BFLOAT16, FLOAT16, is_float
from ulpine.ops import has_products
from ulpine.ops.cast import limits
from ulpine.ops.node import Node

_NARROW_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def group_fault(bench: Bench, failure: Failure) -> Fault:
    nodes = failure.piece.graph.nodes
    evidence = (*describe(failure.ruling), "No smaller part of the group shows the fault.")
    if skipped := _skipped_rounding(bench, failure):
        cause = "the backend skips a rounding that the model asks for (a Cast or a quantiser), and keeps more bits"
        return Fault("imprecise", "skipped-rounding", tuple(skipped), cause, evidence, failure)
    if format := narrow_together(bench, failure):
        cause = f"the backend computes these nodes in {format} when they stand together"
        proof = f"Every value that they deliver lies on {format}'s grid, within that format's rounding."
        return Fault("imprecise", format, nodes, cause, (*evidence, proof), failure)
    if _needs_eighth_bit(bench, failure):
        cause = "the integer kernel is wrong on 8-bit weights, as on x86 without VNNI, where pairs of products saturate"
        proof = "The same nodes are right once the weights' codes are halved, as a quantiser's reduce_range does."
        product_first = tuple(sorted(nodes, key=lambda node: not has_products(node)))
        return Fault("wrong", "group", product_first, cause, (*evidence, proof), failure, "saturation")
    pattern, words = explain(bench, failure)
    cause = f"{len(nodes)} nodes are wrong only together, as by a faulty fusion or rewrite"
    return Fault(
        "wrong", "group", nodes, cause if pattern == NO_PATTERN else f"{cause}: {words}", evidence, failure, pattern
    )


def _needs_eighth_bit(bench: Bench, failure: Failure) -> bool:
    """Whether a product with signed 8-bit weights is right on 7 bits, whose pairs of products fit into 16."""
    graph = failure.piece.graph
    makers = (graph.producers.get(node.inputs[1]) for node in graph.nodes if has_products(node) and node.inputs[1:])
    names = [maker.inputs[0] for maker in makers if maker and maker.op == "DequantizeLinear"]
    codes = {name: graph.weights[name] for name in names if name in graph.weights}
    halved = {name: x // 2 for name, x in codes.items() if x.dtype == np.int8 and magnitude(x) > 64}
    return bool(halved) and vanishes(bench, failure.piece.with_operands(halved))


def _skipped_rounding(bench: Bench, failure: Failure) -> list[Node]:
    """The narrowing Casts or quantisers without which the group gives the backend's result."""
    graph = failure.piece.graph
    roundings = [[node] for node in graph.nodes if node.op == "Cast" and node.attrs["to"] in _NARROW_FLOATS]
    for node in graph.nodes:
        readers = graph.consumers.get(node.outputs[0], [])
        if node.op == "QuantizeLinear" and readers and all(reader.op == "DequantizeLinear" for reader in readers):
            roundings.append([node, *readers])
    choices = [*roundings, [node for rounding in roundings for node in rounding]] if len(roundings) > 1 else roundings
    return next((nodes for nodes in choices if explains(bench, _unrounded(failure.piece, nodes), failure)), [])


def _unrounded(piece: Piece, skipped: list[Node]) -> Piece:
    """The piece without these roundings. A skipped quantiser still clamps to the range of its codes."""
    plain = without(piece, skipped)
    nodes = list(plain.graph.nodes)
    for node in skipped:
        scale, zero = (piece.operands.get(name) for name in (*node.inputs, "", "")[1:3])
        if node.op == "QuantizeLinear" and scale is not None and zero is not None and scale.size == 1:
            low, high = ((code - zero.item()) * scale.item() for code in limits(zero.dtype))
            index = piece.graph.position[node]
            nodes[index] = replace(nodes[index], op="Clip", opset=6, attrs={"min": low, "max": high})
    return Piece(replace(plain.graph, nodes=tuple(nodes)), piece.feed)


def narrow_together(bench: Bench, failure: Failure) -> str:
    """The format on whose grid the outputs lie, and whose rounding explains them. The backend is then held to it."""
    got = worst_of(failure.ruling).got
    for format in (BFLOAT16, FLOAT16):  # the coarser grid first, since the finer one holds it
        if is_float(got.dtype) and got.dtype.itemsize > 2 and format.holds(got) and is_varied(got):
            narrow = replace(bench.arithmetic, storage=format)
            if explains(replace(bench, arithmetic=narrow), failure.piece, failure):
                bench.arithmetic = narrow
                return format.name
    return ""
