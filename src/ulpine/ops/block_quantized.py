"""ONNX Runtime's operators on weights of a few bits, with one scale for each block of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import BFLOAT16, FLOAT16, Array, converted, widen
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import axis_of, bounded, declared
from ulpine.ops.blockwise import Matrix, times_matrix
from ulpine.ops.matmul import held
from ulpine.ops.quantize import scales
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import pick
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, filled
from ulpine.ops.term import Bound, Term, both, operand, optional_operand

# The roundoff of the formats to which `accuracy_level` lets a kernel convert its factors.
_CONVERSIONS = {2: FLOAT16.u, 3: BFLOAT16.u}
INT8_LEVEL = 4
# Errors are carried through a product at 5.2 deviations, which counts on bounds that overstate them. Those of
# quantising fill their bound, and a language model has 1e9 outputs: this makes it 7.3, passed once in 3e12.
_TAIL = 1.4
# What each code of bitsandbytes' FP4 and NF4 stands for, as a share of the largest weight in its block.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4_BELOW = (1, 0.696192801, 0.525073051, 0.394917488, 0.284441382, 0.18477343, 0.0910500363)
_NF4_ABOVE = (0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.44070983, 0.562617004, 0.722956836, 1)
BNB4_LEVELS = (np.array([*_FP4, *-_FP4]), np.array([*np.negative(_NF4_BELOW), 0, *_NF4_ABOVE]))


def unpacked(packed: Array, bits: int) -> Array:
    """The codes in the bytes of the last axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise NoReferenceError(f"weights of {bits} bits are not known")
    # Each byte becomes a word with a byte for each of its codes, which takes only passes that vectorise.
    count = 8 // bits
    words = packed.astype(f"<u{count}", order="C")
    for half in (count // 2, count // 4)[: count // 2]:
        words |= words << (8 - bits) * half
    words &= int.from_bytes(bytes([2**bits - 1] * count))
    return words.view(np.uint8)


def int8_error(peak: Array) -> Array:
    """What a factor may be off by in 8 bits: half a step, where 127 steps reach the `peak` that shares its scale."""
    return np.asarray(_TAIL * peak / 254)


def as_converted(a: Term, level: int, block: int) -> Term:
    """The first factor, with the error that an `accuracy_level` lets a kernel give it."""

    def slack(rounding: Rounding) -> Bound:
        size = np.abs(a.value)
        if level != INT8_LEVEL:
            return _CONVERSIONS[level] * size
        depth = size.shape[-1]
        span = max(block, 128) if rounding.shader else block  # shaders take blocks of at least 128
        peaks = np.maximum.reduceat(size, np.arange(0, depth, span), -1)
        return int8_error(peaks.take(np.arange(depth) // span, -1))

    return Term(a.value, (a,), both, slack) if level == INT8_LEVEL or level in _CONVERSIONS else a


@dataclass(frozen=True)
class Packed:
    """A quantised matrix. Each array has a row for each of its columns, cut into blocks along the second axis."""

    codes: Array  # (width, bytes)
    scales: Term  # (width, blocks)
    zeros: Array | None  # (width, bytes) if packed as the codes are, or else (width, blocks)
    bits: int
    depth: int
    block: int
    groups: Array | None = None  # the block of each row, if they are not in order

    def matrix(self, level: int = 0) -> Matrix:
        # The product with the scale is rounded, as is the scale, and `accuracy_level` may allow a conversion.
        conversion = _CONVERSIONS.get(level, 0)
        return Matrix(self.scales, self.depth, len(self.codes), self._columns, lambda r: 2 * r.u + conversion)

    def _columns(self, scales: Array, some: slice, dtype: type) -> Array:
        codes, scale = unpacked(self.codes[some], self.bits), converted(scales[some], dtype)
        count, blocks = scale.shape

        def of_each_code(parameter: Array) -> Array:
            return (parameter if self.groups is None else parameter.take(self.groups, 1))[:, :, None]

        if self.groups is not None:
            codes = codes[:, : self.depth, None]
        elif codes.shape[1] == blocks * self.block:
            codes = codes.reshape(count, blocks, self.block)
        else:
            raise ValueError(f"a column has {codes.shape[1]} weights, not {blocks} blocks of {self.block}")
        # Differences of codes are taken in the narrowest type that holds them.
        steps = codes.view(np.int8) if self.bits < 8 else codes.astype(np.int16)
        if self.zeros is None:
            steps -= 2 ** (self.bits - 1)
        elif self.zeros.dtype == np.uint8:
            steps -= of_each_code(unpacked(self.zeros[some], self.bits)[:, :blocks].astype(steps.dtype))
        else:
            steps = steps - of_each_code(widen(self.zeros[some]))
        weights: Array = steps.astype(dtype)
        weights *= of_each_code(scale)
        return weights.reshape(count, -1)[:, : self.depth].T


def _nbits_cases(rng: Rng) -> Iterator[Case]:
    for bits, level in ((2, 0), (4, 0), (8, 0), (4, INT8_LEVEL)):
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
    depth, width, block = (call.node.attrs[name] for name in ("K", "N", "block_size"))
    level, bias = call.attr("accuracy_level", 0), optional_operand(call, 5)
    a = as_converted(operand(call, 0), level, block)
    if call.tensor(1).size == 0:  # an omitted projection
        return Result(np.zeros((*a.value.shape[:-1], width)) + (0 if bias is None else bias.value))
    weights = Packed(
        codes=call.tensor(1).reshape(width, -1),
        scales=held(call, 2).reshape(width, -(-depth // block)),
        zeros=call.tensor(3).reshape(width, -1) if call.has(3) else None,
        bits=call.attr("bits", 4),
        depth=depth,
        block=block,
        groups=call.tensor(4)[:depth] if call.has(4) else None,
    )
    return times_matrix(a, weights.matrix(level), bias).result()


def _bnb4_cases(rng: Rng) -> Iterator[Case]:
    for kind in range(len(BNB4_LEVELS)):
        block, depth, width = pick(rng, (16, 64)), between(rng, 9, 99), between(rng, 1, 24)
        a = filled(rng, [between(rng, 1, 2), between(rng, 1, 5), depth])
        operands = [a, filled(rng, [-(-depth * width // 2)], np.uint8), scales(rng, -(-depth * width // block))]
        yield Case(operands, {"K": depth, "N": width, "block_size": block, "quant_type": kind}, (1, 2))


@operator("MatMulBnb4", domain="com.microsoft", cases=_bnb4_cases)
def matmul_bnb4(call: Call) -> Result:
    depth, width, block = (call.node.attrs[name] for name in ("K", "N", "block_size"))
    packed, levels = call.tensor(1).reshape(-1), BNB4_LEVELS[call.attr("quant_type")]
    pairs = np.stack([levels.repeat(16), np.tile(levels, 16)], 1)  # by byte, whose high bits come first

    def columns(peaks: Array, some: slice, dtype: type) -> Array:
        """Bytes and blocks run on from one column into the next."""
        start, stop, _ = some.indices(width)
        first, count = start * depth, (stop - start) * depth
        weights: Array = pairs.astype(dtype).take(packed[first // 2 : (first + count + 1) // 2], 0).reshape(-1)
        of_each = converted(peaks[first // block : -(-(first + count) // block)], dtype).repeat(block)
        return np.asarray(weights[first % 2 :][:count] * of_each[first % block :][:count]).reshape(-1, depth).T

    # The level is rounded, and so is its product with the peak.
    matrix = Matrix(held(call, 2).reshape(-1), depth, width, columns, lambda r: 2 * r.u)
    if not call.attr("transB", 1):  # as in training
        flipped = replace(matrix, depth=width, width=depth)
        matrix = replace(flipped, columns=lambda peaks, some, dtype: columns(peaks, slice(None), dtype).T[:, some])
    return times_matrix(operand(call, 0), matrix).result()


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
    codes = unpacked(codes, bits) if table.dtype == np.uint8 else codes
    positions = [rows if axis == gathered else np.arange(length) for axis, length in enumerate(codes.shape)]
    block = call.attr("block_size", 128)
    positions[blocked] = positions[blocked] // block if block else 0 * positions[blocked]

    def of_each_code(parameter: Array) -> Array:
        where = (at if length > 1 else at[:1] * 0 for at, length in zip(positions, parameter.shape, strict=True))
        return np.asarray(parameter[np.ix_(*where)].astype(np.float64))

    zero: Bound = 2 ** (bits - 1) if table.dtype == np.uint8 else 0
    if call.has(3):
        zero = of_each_code(unpacked(call.tensor(3), bits) if table.dtype == np.uint8 else call.tensor(3))
    value = (codes.astype(np.float64) - zero) * of_each_code(call.tensor(2))
    np.moveaxis(value, gathered, 0)[~inside] = 0
    value = value.reshape(bounded([*codes.shape[:gathered], *indices.shape, *codes.shape[gathered + 1 :]]))
    return Result(value, lambda _: 0.0, dtype=declared(call, 2))  # one product, rounded once as it is stored
