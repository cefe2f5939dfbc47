"""ONNX Runtime's operators on weights of a few bits, with one scale for each block of them."""

from __future__ import annotations

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import BFLOAT16, FLOAT16, Array, widen
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import axis_of, bounded, declared
from ulpine.ops.quantize import scales
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import pick
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, filled
from ulpine.ops.summation import matmul
from ulpine.ops.term import Bound, Term, both, constant, in_blocks, operand, optional_operand

# Weights are dequantised this many at a time: a language model's largest matrix would take gigabytes in float64.
_AT_ONCE = 1 << 22
# The roundoff of the formats to which `accuracy_level` lets a kernel convert its factors.
_CONVERSIONS = {2: FLOAT16.u, 3: BFLOAT16.u}
_INT8_LEVEL = 4
# Errors are carried through a product at 5.2 deviations, which counts on bounds that overstate them. Those of
# quantising fill their bound, and a language model has 1e9 outputs: this makes it 7.3, passed once in 3e12.
_TAIL = 1.4
# What each code of bitsandbytes' FP4 and NF4 stands for, as a share of the largest weight in its block.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4_BELOW = (1, 0.696192801, 0.525073051, 0.394917488, 0.284441382, 0.18477343, 0.0910500363)
_NF4_ABOVE = (0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.44070983, 0.562617004, 0.722956836, 1)
_LEVELS = (np.array([*_FP4, *-_FP4]), np.array([*np.negative(_NF4_BELOW), 0, *_NF4_ABOVE]))


def _unpacked(packed: Array, bits: int) -> Array:
    """The codes in the bytes of the last axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise NoReferenceError(f"weights of {bits} bits are not known")
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return np.asarray(codes.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits))


def int8_error(peak: Array) -> Array:
    """What a factor may be off by in 8 bits: half a step, where 127 steps reach the `peak` that shares its scale."""
    return np.asarray(_TAIL * peak / 254)


def _activations(call: Call) -> Term:
    """The first factor, with the error that `accuracy_level` lets a kernel give it."""
    a, level, block = operand(call, 0), call.attr("accuracy_level", 0), call.attr("block_size")

    def slack(rounding: Rounding) -> Bound:
        size = np.abs(a.value)
        if level != _INT8_LEVEL:
            return _CONVERSIONS[level] * size
        depth = size.shape[-1]
        span = max(block, 128) if rounding.shader else block  # shaders take blocks of at least 128
        peaks = np.maximum.reduceat(size, np.arange(0, depth, span), -1)
        return int8_error(peaks.take(np.arange(depth) // span, -1))

    return Term(a.value, (a,), both, slack) if level == _INT8_LEVEL or level in _CONVERSIONS else a


def _weights(call: Call, columns: slice) -> Term:
    """Some columns of the dequantised (K, N) matrix."""
    depth, width, bits = call.attr("K"), call.attr("N"), call.attr("bits", 4)
    blocks = -(-depth // call.attr("block_size"))
    block_of = call.tensor(4)[:depth] if call.has(4) else np.arange(depth) // call.attr("block_size")
    weights = _unpacked(call.tensor(1).reshape(width, -1)[columns], bits)[:, :depth].astype(np.float64)
    if call.has(3):
        zero = call.tensor(3).reshape(width, -1)[columns]
        weights -= (_unpacked(zero, bits) if zero.dtype == np.uint8 else widen(zero)).take(block_of, 1)
    else:
        weights -= 2 ** (bits - 1)

    def times(scale: Array) -> Array:
        return np.asarray(weights * widen(scale.reshape(width, blocks)[columns]).take(block_of, 1)).T

    value, conversion = times(call.tensor(2)), _CONVERSIONS.get(call.attr("accuracy_level"), 0)
    return Term(
        value,
        (Term(call.tensor(2), operand=2),),
        lambda error: np.abs(times(error)),
        lambda rounding: (rounding.u + conversion) * np.abs(value),
    )


def _nbits_cases(rng: Rng) -> Iterator[Case]:
    for bits, level in ((2, 0), (4, 0), (8, 0), (4, _INT8_LEVEL)):
        block, depth, width = pick(rng, (16, 32)), 8 * between(rng, 2, 16), between(rng, 1, 24)
        blocks = -(-depth // block)
        a = filled(rng, [between(rng, 1, 2), between(rng, 1, 5), depth])
        zero = pick(rng, (None, filled(rng, [width, -(-blocks * bits // 8)], np.uint8)))
        operands = [a, filled(rng, [width, blocks, block * bits // 8], np.uint8), scales(rng, width, blocks), zero]
        operands += pick(rng, ([], [None, filled(rng, [width])]))
        attrs = {"K": depth, "N": width, "bits": bits, "block_size": block, "accuracy_level": level}
        yield Case(operands, attrs, tuple(range(1, len(operands))))


@operator("MatMulNBits", domain="com.microsoft", cases=_nbits_cases)
def matmul_nbits(call: Call) -> Result:
    if call.attr("weight_prepacked"):
        raise NoReferenceError("weights that are prepacked for one provider cannot be read")
    a, bias, width = _activations(call), optional_operand(call, 5), call.attr("N")
    if call.tensor(1).size == 0:  # an omitted projection
        return Result(np.zeros((*a.value.shape[:-1], width)) + (0 if bias is None else bias.value))

    def product(columns: slice) -> Term:
        return matmul(a, _weights(call, columns), None if bias is None else bias.moved(lambda x: x[columns]))

    return in_blocks(product, width, step=max(_AT_ONCE // call.attr("K"), 1))


def _bnb4_cases(rng: Rng) -> Iterator[Case]:
    for kind in range(len(_LEVELS)):
        block, depth, width = pick(rng, (16, 64)), between(rng, 9, 99), between(rng, 1, 24)
        a = filled(rng, [between(rng, 1, 2), between(rng, 1, 5), depth])
        operands = [a, filled(rng, [-(-depth * width // 2)], np.uint8), scales(rng, -(-depth * width // block))]
        yield Case(operands, {"K": depth, "N": width, "block_size": block, "quant_type": kind}, (1, 2))


@operator("MatMulBnb4", domain="com.microsoft", cases=_bnb4_cases)
def matmul_bnb4(call: Call) -> Result:
    depth, width = call.attr("K"), call.attr("N")
    codes = _unpacked(call.tensor(1).reshape(-1, 1), 4)[:, ::-1].reshape(-1)[: depth * width]  # the high bits first
    peaks = operand(call, 2).moved(lambda x: x.reshape(-1).repeat(call.attr("block_size"))[: codes.size])
    weights = (constant(_LEVELS[call.attr("quant_type")][codes], rounded=True) * peaks).reshape(width, depth)
    return matmul(operand(call, 0), weights.transpose(1, 0) if call.attr("transB", 1) else weights).result()


def _gather_cases(rng: Rng) -> Iterator[Case]:
    for bits in (4, 8):
        rows, blocks = between(rng, 2, 9), pick(rng, (2, 4))
        table = filled(rng, [rows, blocks * 16 * bits // 8], np.uint8)
        zero = pick(rng, ([], [filled(rng, [rows, blocks * bits // 8], np.uint8)]))
        operands = [table, rng.integers(0, rows, [2, 3]), scales(rng, rows, blocks), *zero]
        attrs = {"bits": bits, "block_size": 16, "gather_axis": 0, "quantize_axis": 1}
        yield Case(operands, attrs, (0, *range(2, len(operands))))
    for dtype in (ml_dtypes.int4, ml_dtypes.uint4):
        shape = [between(rng, 17, 40), between(rng, 17, 40)]
        blocked, gathered = between(rng, 0, 1), between(rng, 0, 1)
        grid = [-(-length // 16) if axis == blocked else length for axis, length in enumerate(shape)]
        table, zeros = (filled(rng, size, np.int8).astype(dtype) for size in (shape, grid))
        operands = [table, rng.integers(-17, 17, 5), scales(rng, *grid), *pick(rng, ([], [zeros]))]
        attrs = {"block_size": 16, "gather_axis": gathered, "quantize_axis": blocked}
        yield Case(operands, attrs, (0, *range(2, len(operands))))


@operator("GatherBlockQuantized", domain="com.microsoft", cases=_gather_cases)
def gather_block_quantized(call: Call) -> Result:
    table, indices = call.tensor(0), call.tensor(1)
    gathered = axis_of(call.attr("gather_axis", 0), table.ndim)
    blocked = axis_of(call.attr("quantize_axis", 1), table.ndim)
    bits, size = call.attr("bits", 4), table.shape[gathered]
    inside = ((indices >= -size) & (indices < size)).ravel()  # unlike Gather's, other indices select zeros
    rows = np.where(inside, indices.ravel(), 0) % size
    codes = table.take(rows, gathered)
    codes = _unpacked(codes, bits) if table.dtype == np.uint8 else codes
    positions = [rows if axis == gathered else np.arange(length) for axis, length in enumerate(codes.shape)]
    block = call.attr("block_size", 128)
    positions[blocked] = positions[blocked] // block if block else 0 * positions[blocked]

    def of_each_code(parameter: Array) -> Array:
        where = (at if length > 1 else at[:1] * 0 for at, length in zip(positions, parameter.shape, strict=True))
        return np.asarray(parameter[np.ix_(*where)].astype(np.float64))

    zero: Bound = 2 ** (bits - 1) if table.dtype == np.uint8 else 0
    if call.has(3):
        zero = of_each_code(_unpacked(call.tensor(3), bits) if table.dtype == np.uint8 else call.tensor(3))
    value = (codes.astype(np.float64) - zero) * of_each_code(call.tensor(2))
    np.moveaxis(value, gathered, 0)[~inside] = 0
    value = value.reshape(bounded([*codes.shape[:gathered], *indices.shape, *codes.shape[gathered + 1 :]]))
    return Result(value, lambda _: 0.0, dtype=declared(call, 2))  # one product, rounded once as it is stored
