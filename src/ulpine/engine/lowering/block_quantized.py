"""ONNX Runtime's operators on weights of a few bits. They stay packed on the GPU, and are decoded as they are read."""

from __future__ import annotations

import operator

import numpy as np

from ulpine.engine.ir import build
from ulpine.engine.ir.build import packed
from ulpine.engine.ir.index import ZERO, Point, lookup
from ulpine.engine.ir.scalar import Literal, Scalar, apply, position, where
from ulpine.engine.ir.tensor import FLOAT, Constant, Tensor
from ulpine.engine.ir.types import INT32, UINT32, UnsupportedError
from ulpine.engine.lowering.elementwise import as_type
from ulpine.engine.lowering.movement import replaced
from ulpine.engine.lowering.products import matmul
from ulpine.engine.lowering.rule import MICROSOFT, Op, rule
from ulpine.ops.arguments import axis_of


def _words(x: Tensor) -> Tensor:
    """Bytes in fours along the last axis, where that needs no copy. One read then gives a thread many codes."""
    if isinstance(x, Constant) and x.value.flags.c_contiguous and x.shape[-1] % 4 == 0:
        return build.constant(x.value.view(UINT32))
    return x


def _codes(x: Tensor, axis: int, bits: int) -> Tensor:
    """The codes that are packed along an axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"weights of {bits} bits")
    count = 8 * x.dtype.itemsize // bits

    def element(point: Point) -> Scalar:
        word, shift = x.at(replaced(point, axis, point[axis] // count)), position(point[axis] % count * bits)
        return (apply("{} >> {}", word, shift.to("u32")) & ((1 << bits) - 1)).to("i32")

    return build.view(replaced(x.shape, axis, x.shape[axis] * count), INT32, element)


def _by_column(x: Tensor, columns: int, bits: int) -> Tensor:
    """An operand that has a row for each column of the product, transposed, and unpacked if it is of bytes."""
    shape = columns, x.size // columns
    rows = build.constant(x.value.reshape(shape)) if isinstance(x, Constant) else build.reshape(x, shape)
    return _codes(packed(_words(rows), (1, 0)), 0, bits) if x.dtype == np.uint8 else packed(rows, (1, 0))


def _decoded(code: Scalar, zero: Scalar, scale: Scalar) -> Scalar:
    # Centred as integers where possible: in floats a driver may multiply the bracket out, and miss an exact 0.
    centred = code.to("f32") - zero if zero.kind == "f32" else code.to("i32") - zero.to("i32")
    return centred.to("f32") * scale


@rule("MatMulNBits", domain=MICROSOFT)
def matmul_nbits(op: Op) -> Tensor:
    op.refuse(["weight_prepacked"], [4])
    depth, columns, bits, block = op.attr("K"), op.attr("N"), op.attr("bits", 4), op.attr("block_size")
    if not op[1].size:
        raise UnsupportedError("an omitted projection")
    codes, scales = _by_column(op[1], columns, bits), _by_column(op[2], columns, bits)
    zeros = _by_column(op[3], columns, bits) if op.optional(3) else build.full(scales.shape, INT32, 2 ** (bits - 1))
    if codes.shape[0] < depth or min(scales.shape[0], zeros.shape[0]) * block < depth:
        raise ValueError(f"its weights, scales or zero points do not reach a depth of {depth}")

    def element(point: Point) -> Scalar:
        of_block = point[0] // block, point[1]
        return _decoded(codes.at(point), zeros.at(of_block), scales.at(of_block))

    product = matmul(op[0], build.view((depth, columns), FLOAT, element), FLOAT)
    return as_type(build.pointwise(operator.add, product, op[5]) if op.optional(5) else product, op[0])


@rule("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(op: Op) -> Tensor:
    codes, indices, scales, zeros = op[0], op[1], op[2], op.optional(3)
    axis, blocked = axis_of(op.attr("gather_axis", 0), codes.rank), axis_of(op.attr("quantize_axis", 1), codes.rank)
    bits, default = op.attr("bits", 4), 0
    if codes.dtype == np.uint8:
        codes, default = _codes(_words(codes), codes.rank - 1, bits), 2 ** (bits - 1)
        zeros = zeros and _codes(zeros, codes.rank - 1, bits)
    size, block = codes.shape[axis], op.attr("block_size", 128) or codes.shape[blocked]

    def element(point: Point) -> Scalar:
        index = indices.at(point[axis : axis + indices.rank])
        at = (*point[:axis], lookup(where(index < 0, index + size, index), size), *point[axis + indices.rank :])

        def of_block(parameter: Tensor) -> Scalar:
            places = zip(replaced(at, blocked, at[blocked] // block), parameter.shape, strict=True)
            return parameter[[ZERO if length == 1 else place for place, length in places]]

        value = _decoded(codes.at(at), of_block(zeros) if zeros else Literal("i32", default), of_block(scales))
        return where((index >= -size) & (index < size), value, 0)  # unlike Gather's, other indices select zeros

    return build.compute((*codes.shape[:axis], *indices.shape, *codes.shape[axis + 1 :]), scales.dtype, element)
