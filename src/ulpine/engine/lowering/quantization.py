"""Quantising and dequantising, and products of quantised operands, which are summed exactly in 32-bit integers."""

from __future__ import annotations

import operator

import numpy as np

from ulpine.engine.ir import build
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.build import fold, pointwise
from ulpine.engine.ir.index import Point
from ulpine.engine.ir.scalar import Literal, Scalar, where
from ulpine.engine.ir.tensor import FLOAT, Constant, Tensor
from ulpine.engine.ir.types import INT32, Kind, kind_of
from ulpine.engine.lowering.casts import narrowed
from ulpine.engine.lowering.products import along_channels, convolve, matmul
from ulpine.engine.lowering.rule import MICROSOFT, Op, rule
from ulpine.numerics.formats import DType, is_float
from ulpine.ops.arguments import axis_of
from ulpine.ops.cast import limits
from ulpine.ops.sliding import sliding_axes

_UINT8 = np.dtype(np.uint8)


def code(steps: Scalar, zero: Scalar, dtype: DType, saturate: bool = True) -> Scalar:
    """The code of a real value that is given in steps of its scale."""
    if is_float(dtype):
        return narrowed(steps if isinstance(zero, Literal) and not zero.value else steps + zero, dtype, saturate)
    return fn.clamp(fn.nearest(steps) + zero.to("f32"), *limits(dtype)).to(kind_of(dtype))


def _laid_out(op: Op, index: int) -> Tensor:
    """A scale or zero point for a whole tensor, an axis or blocks, made to broadcast against the first operand."""
    x, given, block = op[0], op.optional(index), op.attr("block_size")
    if given is None or given.size == 1:
        return parameter(op, index)
    axis = axis_of(op.attr("axis", 1 if x.rank > 1 else 0), x.rank)
    if not block:
        return build.reshape(given, (x.shape[axis], *[1] * (x.rank - axis - 1)))
    if given.shape != (*x.shape[:axis], -(-x.shape[axis] // block), *x.shape[axis + 1 :]):
        raise ValueError(f"shape {given.shape} does not give one value to each block of {block} in {x.shape}")
    return build.view(x.shape, given.dtype, lambda p: given[*p[:axis], p[axis] // block, *p[axis + 1 :]])


def parameter(op: Op, index: int, trailing: int = 0) -> Tensor:
    """A scale or zero point. If it is a vector, it lies along the axis that has `trailing` others after it."""
    given = op.optional(index)
    if given is None:
        return build.full((), FLOAT, 0)
    if given.size == 1:
        return build.reshape(given, ())
    return build.reshape(given, given.shape + (1,) * trailing) if given.rank == 1 else given


@rule("QuantizeLinear")
@rule("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(op: Op) -> Tensor:
    dtype = op.dtype("output_dtype", _UINT8 if op.optional(2) is None else op[2].dtype)

    def formula(x: Scalar, scale: Scalar, zero: Scalar) -> Scalar:
        return code(x.to("f32") / scale.to("f32"), zero, dtype, op.attr("saturate", 1))

    return pointwise(formula, op[0], _laid_out(op, 1), _laid_out(op, 2), dtype=dtype)


@rule("DequantizeLinear")
@rule("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(op: Op) -> Tensor:
    def formula(x: Scalar, scale: Scalar, zero: Scalar) -> Scalar:
        # Narrow codes are centred as integers: in floats a driver may multiply the bracket out, and miss an exact 0.
        kind: Kind = "i32" if x.kind != "f32" and op[0].dtype.itemsize < 4 else "f32"
        return (x.to(kind) - zero.to(kind)).to("f32") * scale

    dtype, parameters = op.dtype("output_dtype", op[1].dtype), [_laid_out(op, 1), _laid_out(op, 2)]
    if not op[0].size or not all(isinstance(operand, Constant) for operand in op.tensors):
        return pointwise(formula, op[0], *parameters, dtype=dtype)
    codes, *given = map(op.contents, op.tensors)
    axis, block = op.attr("axis", 1 if codes.ndim > 1 else 0) % max(codes.ndim, 1), op.attr("block_size")
    # A parameter for blocks has the codes' rank already. `_laid_out` has checked every shape.
    shapes = [[*[1] * (codes.ndim - spread.rank), *spread.shape] for spread in parameters]
    parts = [
        part if block and part.size > 1 else part.reshape(shape)
        for part, shape in zip([*given, np.zeros((), codes.dtype)], shapes, strict=False)
    ]
    steps = tuple(block if block and other == axis else 1 for other in range(codes.ndim))
    return build.decoded(formula, dtype, [codes, *parts], steps)


@rule("DynamicQuantizeLinear")
def dynamic_quantize_linear(op: Op) -> list[Tensor]:
    x = op[0]
    lowest, highest = (build.reshape(fold(how, x, range(x.rank)), ()) for how in ("min", "max"))

    def step(low: Scalar, high: Scalar) -> Scalar:
        width = fn.maximum(high, 0) - fn.minimum(low, 0)
        return where(width.equals(0), 1, width / 255)

    scale = pointwise(step, lowest, highest)
    zero = pointwise(
        lambda low, s: code(-fn.minimum(low, 0) / s, Literal("f32", 0), _UINT8), lowest, scale, dtype=_UINT8
    )
    return [pointwise(lambda value, s, z: code(value / s, z, _UINT8), x, scale, zero, dtype=_UINT8), scale, zero]


def centred(codes: Tensor, zero: Tensor) -> Tensor:
    """Codes less their zero point."""
    dtype = FLOAT if codes.kind == "f32" else INT32
    spread = build.broadcast(zero, codes.shape)

    def element(point: Point) -> Scalar:
        return codes.at(point).to(kind_of(dtype)) - spread.at(point).to(kind_of(dtype))

    return build.view(codes.shape, dtype, element)


def integer_product(op: Op, a: int, a_zero: int, b: int, b_zero: int) -> Tensor:
    left = centred(op[a], parameter(op, a_zero, trailing=1))
    return matmul(left, centred(op[b], parameter(op, b_zero)), left.dtype)


def _convolution(op: Op, x: int, x_zero: int, w: int, w_zero: int) -> Tensor:
    weights = centred(op[w], parameter(op, w_zero, trailing=op[w].rank - 1))
    axes = sliding_axes(op.node.attrs, op[x].shape[2:], weights.shape[2:])
    return convolve(centred(op[x], parameter(op, x_zero)), weights, axes, op.attr("group", 1), INT32)


def _requantized(op: Op, total: Tensor, first_scale: Tensor, second_scale: Tensor) -> Tensor:
    dtype = op[7].dtype
    factor = pointwise(lambda a, b, y: a * b / y, first_scale, second_scale, parameter(op, 6), dtype=FLOAT)
    return pointwise(
        lambda t, f, zero: code(t.to("f32") * f, zero, dtype), total, factor, parameter(op, 7), dtype=dtype
    )


@rule("MatMulInteger")
def matmul_integer(op: Op) -> Tensor:
    return integer_product(op, 0, 2, 1, 3)


@rule("ConvInteger")
def conv_integer(op: Op) -> Tensor:
    return _convolution(op, 0, 2, 1, 3)


@rule("QLinearMatMul")
def qlinear_matmul(op: Op) -> Tensor:
    return _requantized(op, integer_product(op, 0, 2, 3, 5), parameter(op, 1, trailing=1), parameter(op, 4))


@rule("QLinearConv")
def qlinear_conv(op: Op) -> Tensor:
    total, bias = _convolution(op, 0, 2, 3, 5), op.optional(8)
    if bias is not None:
        total = pointwise(operator.add, total, along_channels(bias, total.rank))
    return _requantized(op, total, parameter(op, 1), parameter(op, 4, trailing=total.rank - 2))
