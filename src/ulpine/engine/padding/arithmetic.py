"""Elementwise operators, reductions, products and layers on padded tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ulpine.engine.attention import before_nan_guard
from ulpine.engine.ir import build
from ulpine.engine.ir.scalar import Load
from ulpine.engine.ir.tensor import Softmax, Tensor
from ulpine.engine.ir.types import UnsupportedError
from ulpine.engine.lowering import (
    activations,
    block_quantized,
    casts,
    elementwise,
    fused,
    generators,
    logic,
    movement,
    norms,
    pools,
    products,
    quantization,
    quantized_layers,
    randomness,
    ranking,
    reductions,
    scans,
)
from ulpine.engine.padding.rule import Padded, broadcast, is_open, is_same, pads, same
from ulpine.engine.padding.sizes import product
from ulpine.ops.arguments import axis_of

# What each reduction can take in any amount without changing its result; 0 for the others.
_NEUTRAL = {"ReduceProd": 1, "ReduceMax": -math.inf, "ReduceMin": math.inf, "ReduceLogSumExp": -math.inf}


@pads(elementwise.plain, elementwise.real_function, elementwise.variadic, elementwise.mean, elementwise.clip)
@pads(elementwise.modulo, elementwise.power, fused.biased_gelu, fused.quick_gelu, movement.identity)
@pads(activations.activation, activations.gated_linear, activations.parametric_relu)
@pads(logic.compare, logic.connect, logic.bit_shift, logic.is_nan, logic.is_inf, logic.select)
def pointwise(p: Padded) -> Tensor:
    p.op.refuse(["broadcast"])
    extents = broadcast(*map(p.of, p.op.tensors))
    divides = p.op.node.op in ("Div", "Mod", "Pow") and p.op[0].kind != "f32"  # a zero in the padding would be an error
    (y,) = p.lowered(p.op[0], p.masked(p.op[1], 1)) if divides else p.lowered()
    return p.sized(y, extents)


@pads(casts.cast, generators.trilu)
def like_the_first(p: Padded) -> Tensor:
    return p.sized(p.lowered()[0], p.of(p.op[0]))


@pads(randomness.dropout)
def dropout(p: Padded) -> list[Tensor]:
    if any(p.op.integers(2)):
        raise UnsupportedError("random numbers, which depend on the position")
    return [p.sized(y, p.of(p.op[0])) for y in p.lowered()]


@pads(quantization.quantize_linear, quantization.dequantize_linear)
def quantize(p: Padded) -> Tensor:
    x = p.op[0]
    p.require_fixed(*p.op.operands[1:])
    if any(parameter.size > 1 for parameter in p.op.tensors[1:]):
        axis = axis_of(p.op.attr("axis", 1 if x.rank > 1 else 0), x.rank)
        p.require_fixed(x if p.op.attr("block_size") else p.of(x)[axis : axis + 1])
    return like_the_first(p)


@pads(quantization.dynamic_quantize_linear)
def dynamic_quantize(p: Padded) -> list[Tensor]:
    codes, *parameters = p.lowered(p.masked(p.op[0], 0))  # its range holds zero in any case
    return [p.sized(codes, p.of(p.op[0])), *parameters]


@pads(reductions.reduction)
def reduction(p: Padded) -> Tensor:
    x, name, axes = p.op[0], p.op.node.op, reductions.reduced_axes(p.op)
    reduced = [extent for axis, extent in enumerate(p.of(x)) if axis in axes]
    terms = p.masked(x, name == "ReduceMin" if x.kind == "bool" else _NEUTRAL.get(name, 0), sorted(axes))
    extents = [
        1 if axis in axes else n for axis, n in enumerate(p.of(x)) if axis not in axes or p.op.attr("keepdims", 1)
    ]
    if name != "ReduceMean" or not is_open(reduced):
        return p.sized(p.lowered(terms)[0], extents)
    if x.kind != "f32":
        raise UnsupportedError("the mean of integers along an open axis")
    count = p.scalar(product(reduced), "f32")
    means = build.pointwise(lambda total: total / count, build.fold("sum", terms, axes), dtype=x.dtype)
    return p.sized(build.reshape(means, p.padding.capacities(extents)), extents)


@pads(reductions.softmax)
def softmax(p: Padded) -> Tensor:
    x = p.op[0]
    scores = p.masked(x, -math.inf, reductions.softmax_axes(p.op))
    if scores is not x:  # as a map, it can join the scores' kernel and still be recognised as attention
        scores = build.compute(x.shape, x.dtype, scores.at)
    return p.sized(p.lowered(scores)[0], p.of(x))


@pads(ranking.arg_extreme)
def arg_extreme(p: Padded) -> Tensor:
    old = p.of(p.op[0])
    axis = axis_of(p.op.attr("axis", 0), len(old))
    p.require_fixed(old[axis : axis + 1])
    return p.sized(p.lowered()[0], (*old[:axis], *[1] * p.op.attr("keepdims", 1), *old[axis + 1 :]))


@pads(scans.cumulative)
def cumulative(p: Padded) -> Tensor:
    if p.op.attr("reverse"):  # forwards, the padding comes last
        p.require_fixed(p.op[0])
    return like_the_first(p)


def _is_zero_past_its_depth(p: Padded, x: Tensor) -> bool:
    """True of a softmax along the last axis, but for rows that are NaN throughout, whose products are NaN anyway."""
    read = before_nan_guard(x.at(x.axes))
    if not isinstance(read, Load) or not isinstance(weights := read.tensor, Softmax) or len(weights.over) > 1:
        return False
    (axis,) = weights.over
    others = (index for other, index in enumerate(read.point) if other != axis)
    alone = not any(index.looks_up or x.axes[-1].terms[0][0] in index.atoms() for index in others)
    return alone and read.point[axis] is x.axes[-1] and is_same([p.of(weights)[axis]], p.of(x)[-1:])


@pads(products.mat_mul)
def mat_mul(p: Padded) -> Tensor:
    a, b = p.op.tensors
    left, right, inner = p.of(a), p.of(b), -min(b.rank, 2)
    if is_open(same([left[-1]], [right[inner]])):  # both need zeros, since the other's padding may be NaN
        a, b = a if _is_zero_past_its_depth(p, a) else p.masked(a, 0, [-1]), p.masked(b, 0, [inner])
    columns = right[-1:] if b.rank > 1 else ()
    return p.sized(p.lowered(a, b)[0], (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns))


def _by_entry(p: Padded, leading: int, others: Sequence[Tensor | None] = ()) -> list[Tensor]:
    """For an operator that treats each entry along the first operand's leading axes on its own."""
    extents = p.of(p.op[0])
    p.require_fixed(extents[leading:], *others)
    results = zip(p.lowered(), p.op.wanted, strict=False)
    return [p.sized(y, (*extents[:leading], *y.shape[leading:])) if wanted else y for y, wanted in results]


@pads(products.gemm, fused.fused_gemm)
def gemm(p: Padded) -> list[Tensor]:
    p.op.refuse(["transA"])
    if c := p.op.optional(2):
        same(p.of(p.op[0])[:1], broadcast(p.of(p.op[0])[:1], p.of(c)[:-1]))
    return _by_entry(p, 1, p.op.operands[1:])


@pads(block_quantized.matmul_nbits, quantization.matmul_integer)
@pads(quantized_layers.matmul_integer_to_float, quantized_layers.dynamic_quantize_matmul)
def quantized_product(p: Padded) -> list[Tensor]:
    x, name = p.op[0], p.op.node.op
    of_rows = {"MatMulInteger": [2], "MatMulIntegerToFloat": [2, 4]}.get(name, [])
    if name != "MatMulNBits" and (p.op[1].rank != 2 or any(y and y.size > 1 for y in map(p.op.optional, of_rows))):
        raise UnsupportedError("parameters for each row or each matrix")
    p.require_fixed(p.of(x)[-1:], *p.op.operands[1:])
    (y,) = p.lowered(p.masked(x, 0) if name == "DynamicQuantizeMatMul" else x)
    return [p.sized(y, (*p.of(x)[:-1], y.shape[-1]))]


@pads(norms.layer_normalization, norms.rms_normalization, fused.skip_normalization)
def layer_norm(p: Padded) -> list[Tensor]:
    x = p.op[0]
    same(p.of(x), broadcast(*map(p.of, p.op.tensors)))
    return _by_entry(p, axis_of(p.op.attr("axis", -1), x.rank))


@pads(norms.lp_normalization)
def lp_norm(p: Padded) -> Tensor:
    x = p.op[0]
    return p.sized(p.lowered(p.masked(x, 0, [axis_of(p.op.attr("axis", -1), x.rank)]))[0], p.of(x))


@pads(products.conv, fused.fused_conv, pools.max_pool, pools.average_pool, pools.lp_pool)
@pads(pools.global_average_pool, pools.global_max_pool, pools.global_lp_pool)
@pads(norms.batch_normalization, norms.group_normalization, norms.local_response_normalization)
@pads(quantization.conv_integer, quantization.qlinear_conv, movement.depth_to_space, movement.space_to_depth)
def by_image(p: Padded) -> list[Tensor]:
    p.op.refuse(["training_mode"], [3] * (p.op.node.op == "FusedConv"))
    if any(p.op.node.outputs[1:]):
        raise UnsupportedError("statistics or positions across the batch")
    return _by_entry(p, 1, p.op.operands[1:])
