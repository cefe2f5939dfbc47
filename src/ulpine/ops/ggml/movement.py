"""Operators that move elements, and may change their type."""

from __future__ import annotations

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import Array, DType, format_of, is_float, widen
from ulpine.ops.arguments import in_range
from ulpine.ops.ggml.blocks import is_blocks, unpacked
from ulpine.ops.ggml.pointwise import repeated
from ulpine.ops.ggml.table import kernel_of, operator
from ulpine.ops.record import Call, Result
from ulpine.ops.traits import Trait


def _same(call: Call, value: Array, index: int = 0) -> Result:
    return Result(value, dtype=call.dtypes[index])


def _values(x: Array) -> Array:
    return unpacked(x) if is_blocks(x) else x


def _converted(call: Call, x: Array, dtype: DType, *, where: Array | bool = True) -> Result:
    """Vulkan may round a narrowing conversion either way."""
    source = call.dtypes[0]
    assert source is not None
    if dtype.names:
        raise NoReferenceError("Ulpine has no reference for quantising on the device")
    if not is_float(dtype):
        return Result(x.astype(dtype), dtype=dtype)
    if is_float(source) and source.itemsize <= dtype.itemsize and dtype in (source, np.float32):
        return Result(x, dtype=dtype)
    format, value = format_of(dtype), widen(x).astype(np.float64, copy=False)
    return Result(value, lambda _: where * format.u * np.maximum(np.abs(value), format.tiny), dtype=dtype)


@operator("VIEW", traits=Trait.MOVES)
def view(call: Call) -> Result:
    """`start` and `strides` count elements of the operand, laid out without gaps."""
    flat, shape, strides = call.tensor(0).reshape(-1), kernel_of(call).shape, call.attr("strides")
    if call.attr("start") + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) >= flat.size:
        raise ValueError("the view reaches past its tensor")
    flat = np.ascontiguousarray(flat[call.attr("start") :])
    return _same(call, np.lib.stride_tricks.as_strided(flat, shape, [step * flat.itemsize for step in strides]).copy())


@operator("CPY", "CONT", "DUP", traits=Trait.MOVES)
def copy(call: Call) -> Result:
    return _converted(call, _values(call.tensor(0)).reshape(kernel_of(call).shape), kernel_of(call).dtype)


@operator("GET_ROWS", sources=2, traits=Trait.MOVES | Trait.LOOKUP)
def get_rows(call: Call) -> Result:
    table, ids = call.tensor(0), call.tensor(1)[0]
    outer, inner = (np.arange(size).reshape(-1, *[1] * (2 - axis)) for axis, size in enumerate(ids.shape[:2]))
    rows = table[outer, inner, in_range(ids, table.shape[2])]
    if not is_blocks(rows):
        return Result(widen(rows), dtype=kernel_of(call).dtype)
    # A scale times a code less an offset, in float32 and in any order. Both are of the size of the block's largest.
    value = unpacked(rows).astype(np.float64)
    peaks = np.abs(value).reshape(*rows.shape, -1).max(4, initial=0)
    reach = np.repeat(peaks, value.shape[3] // rows.shape[3], 3)
    return Result(value, lambda r: 4 * r.u * reach, dtype=kernel_of(call).dtype)


@operator("SET_ROWS", sources=3, traits=Trait.MOVES)
def set_rows(call: Call) -> Result:
    """The third operand is what the destination held before."""
    rows, before = call[0], call.tensor(2)
    if is_blocks(before):
        return _converted(call, rows, before.dtype)
    ids = in_range(repeated(call.tensor(1)[0], rows.shape[:3]), before.shape[2])
    at = np.arange(rows.shape[0])[:, None, None], np.arange(rows.shape[1])[:, None], ids
    value, written = widen(before).copy(), np.zeros((*before.shape[:3], 1), bool)
    if rows.shape[3] != value.shape[3]:
        raise ValueError("its rows do not fit its destination")
    value[at], written[at] = rows, True
    return _converted(call, value, kernel_of(call).dtype, where=written)


@operator("CONCAT", sources=2, parameters="dim:i", traits=Trait.MOVES)
def concat(call: Call) -> Result:
    return _same(call, np.concatenate([call[0], call[1]], 3 - call.attr("dim", 0)))


@operator("REPEAT", traits=Trait.MOVES)
def repeat(call: Call) -> Result:
    return _same(call, repeated(call[0], kernel_of(call).shape).copy())


@operator("PAD", parameters=" ".join(f"left_{n}:i right_{n}:i" for n in range(4)) + " circular:i", traits=Trait.MOVES)
def pad(call: Call) -> Result:
    """What the result has beyond the left padding and the operand is the right padding, which old builds leave out."""
    x, lefts = call[0], [call.attr(f"left_{axis}", 0) for axis in (3, 2, 1, 0)]
    sides = [(left, whole - own - left) for left, own, whole in zip(lefts, x.shape, kernel_of(call).shape, strict=True)]
    return _same(call, np.pad(x, sides, "wrap") if call.attr("circular", 0) else np.pad(x, sides))


@operator("FILL", parameters="value:f", traits=Trait.SHAPE)
def fill(call: Call) -> Result:
    return _same(call, np.full(call.tensor(0).shape, call.attr("value", 0.0)))


@operator("DIAG", traits=Trait.MOVES)
def diagonal(call: Call) -> Result:
    return _same(call, np.where(np.eye(call[0].shape[3], dtype=bool), call[0], 0))


@operator("TRI", parameters="kind:i", traits=Trait.MOVES)
def triangle(call: Call) -> Result:
    row, column = np.indices(call[0].shape[2:])
    return _same(
        call, np.where((column >= row, column > row, column <= row, column < row)[call.attr("kind", 0)], call[0], 0)
    )


@operator("DIAG_MASK_INF", parameters="n_past:i", traits=Trait.MOVES)
def causal_mask(call: Call) -> Result:
    row, column = np.indices(call[0].shape[2:])
    return _same(call, np.where(column > row + call.attr("n_past", 0), -np.inf, call[0]))


@operator("SET", sources=2, parameters="nb1:i nb2:i nb3:i offset:i inplace:i", traits=Trait.MOVES)
def set_part(call: Call) -> Result:
    value, part = np.array(call[0], order="C"), call[1]
    size = np.dtype(kernel_of(call).dtype).itemsize
    steps = [call.attr(name) // size for name in ("nb3", "nb2", "nb1")]
    places = np.tensordot([*steps, 1], np.indices(part.shape), 1) + call.attr("offset", 0) // size
    value.reshape(-1)[places] = part
    return _same(call, value)
