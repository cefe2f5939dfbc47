"""Cutting tensors, joining them and padding them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.ops.arguments import alike, axis_of, bounded, integers, required
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import pick
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, filled, int64s, some_axes, some_axis, some_shape, tensors


def _viewed(x: Array, window: Sequence[slice]) -> Array:
    return x[tuple(window)] if window else x


def _concat_cases(rng: Rng) -> Iterator[Case]:
    for x in tensors(rng):
        axis = some_axis(rng, x.ndim)
        shapes = [list(x.shape) for _ in range(between(rng, 1, 3))]
        for shape in shapes:
            shape[axis] = between(rng, 1, 5)
        yield Case([x, *(filled(rng, shape, x.dtype) for shape in shapes)], {"axis": axis})


@operator("Concat", cases=_concat_cases)
def concat(call: Call) -> Result:
    parts = alike(*call.values)
    # Exporters join an empty placeholder of any other shape, such as a cache before the first token.
    filled_parts = [part for part in parts if part.size]
    return Result(np.concatenate(filled_parts or parts, call.attr("axis", 1)))


def pieces(x: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    """Consecutive views of these sizes along an axis."""
    axis = axis_of(axis, x.ndim)
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"parts of sizes {list(sizes)} do not make up an axis of size {x.shape[axis]}")
    before = [slice(None)] * axis
    return [_viewed(x, [*before, slice(start, end)]) for start, end in pairwise(accumulate(sizes, initial=0))]


def _split_cases(rng: Rng) -> Iterator[Case]:
    sizes = some_shape(rng, 2, 4)
    x = filled(rng, [between(rng, 1, 4), sum(sizes), between(rng, 1, 4)])
    yield Case([x, int64s(sizes)], {"axis": pick(rng, (1, -2))}, (1,), len(sizes))
    yield Case([x], {"axis": 1, "split": sizes}, outputs=len(sizes), opset=11)
    yield Case([filled(rng, [3 * between(rng, 1, 4), 2])], outputs=3, opset=13)
    yield Case([filled(rng, [2, between(rng, 5, 12)])], {"axis": 1, "num_outputs": 3}, outputs=3)


@operator("Split", cases=_split_cases)
def split(call: Call) -> list[Result]:
    x, axis, sizes = call.values[0], call.attr("axis", 0), integers(call, 1, "split")
    if not sizes:
        count, length = call.attr("num_outputs", len(call.node.outputs)), x.shape[axis]
        chunk = -(-length // count)
        sizes = [min(chunk, max(length - index * chunk, 0)) for index in range(count)]
    return [Result(piece) for piece in pieces(x, axis, sizes)]


def _slice_cases(rng: Rng) -> Iterator[Case]:
    for x in tensors(rng):
        axes = some_axes(rng, x.ndim)
        steps = [pick(rng, (1, 2, -1, -2)) for _ in axes]
        starts = [between(rng, -x.shape[axis], x.shape[axis] - 1) for axis in axes]
        ends = [pick(rng, (between(rng, -7, 7), 2**63 - 1 if step > 0 else -(2**63))) for step in steps]
        yield Case([x, *map(int64s, (starts, ends, axes, steps))], constant=(1, 2, 3, 4))
    yield Case([filled(rng, [5, 6])], {"starts": [between(rng, 0, 2), -4], "ends": [1000, -1]}, opset=9)


@operator("Slice", cases=_slice_cases)
def strided_slice(call: Call) -> Result:
    x, starts, ends = call.values[0], required(call, 1, "starts"), required(call, 2, "ends")
    axes = integers(call, 3, "axes") or range(len(starts))
    steps = integers(call, 4) or [1] * len(starts)
    window = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Python clamps as the specification does, except that a backward start before the front selects nothing.
        window[axis_of(axis, x.ndim)] = slice(max(start, -x.shape[axis]), end, step)
    return Result(_viewed(x, window))


def _padded(x: Array, widths: Sequence[tuple[int, int]], mode: str, fill: Array | None = None) -> Array:
    """`x` with this much more before and after on each axis. A negative width crops, and does so first."""
    shape = bounded([size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)])
    kept = [slice(max(-before, 0), max(size + after, 0)) for size, (before, after) in zip(x.shape, widths, strict=True)]
    x = _viewed(x, kept)
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    if mode != "constant":
        if mode not in ("reflect", "edge", "wrap"):
            raise ValueError(f"the mode {mode!r} is not known")
        return np.asarray(np.pad(x, added, mode)) if x.ndim else x  # type: ignore[call-overload]
    x, fill = alike(x, np.array("" if x.dtype == object else 0).astype(x.dtype) if fill is None else fill)
    result = np.full(shape, fill.reshape(()), x.dtype)
    result[tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, added, strict=True))] = x
    return result


def _pad_cases(rng: Rng) -> Iterator[Case]:
    for mode in ("constant", "reflect", "edge", "wrap"):
        x = filled(rng, [size + 2 for size in some_shape(rng)])
        yield Case([x, rng.integers(0, 3, 2 * x.ndim)], {"mode": mode}, (1,))
    x = filled(rng, [size + 2 for size in some_shape(rng)])
    axes = some_axes(rng, x.ndim)
    yield Case([x, rng.integers(-1, 4, 2 * len(axes)), filled(rng, []), int64s(axes)], constant=(1, 2, 3))
    yield Case([x], {"pads": rng.integers(0, 3, 2 * x.ndim).tolist(), "value": 1.5}, opset=10)


@operator("Pad", cases=_pad_cases)
def pad(call: Call) -> Result:
    x, pads = call.values[0], required(call, 1, "pads")
    axes = integers(call, 3)
    listed = range(x.ndim) if axes is None else axes
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(listed, pads[: len(listed)], pads[len(listed) :], strict=True):
        widths[axis_of(axis, x.ndim)] = (before, after)
    fill = call.values[2] if call.has(2) and call.values[2].size else None
    if call.attr("value"):
        fill = np.array(call.attr("value")).astype(call.dtypes[0])
    mode = call.attr("mode", "constant")
    if mode == "constant" or min(pads, default=0) >= 0:
        return Result(_padded(x, widths, mode, fill))

    def cropped_last(_: object) -> Array:
        grown = _padded(x, [(max(before, 0), max(after, 0)) for before, after in widths], mode)
        return _padded(grown, [(min(before, 0), min(after, 0)) for before, after in widths], "constant")

    doubt = "the specification does not say whether elements that are cropped away may still be copied into the padding"
    return Result(_padded(x, widths, mode), doubt=doubt, other=cropped_last)


def _center_cases(rng: Rng) -> Iterator[Case]:
    for x in tensors(rng):
        axes = some_axes(rng, x.ndim)
        yield Case([x, rng.integers(1, 9, len(axes))], {"axes": axes}, (1,))


@operator("CenterCropPad", cases=_center_cases)
def center_crop_pad(call: Call) -> Result:
    x = call.values[0]
    widths = [(0, 0)] * x.ndim
    for axis, size in zip(call.attr("axes", range(x.ndim)), required(call, 1, "shape"), strict=True):
        growth = size - x.shape[axis]
        before = growth // 2 if growth > 0 else -(-growth // 2)  # the odd element is added or dropped at the end
        widths[axis] = (before, growth - before)
    return Result(_padded(x, widths, "constant"))


def _trilu_cases(rng: Rng) -> Iterator[Case]:
    for x in tensors(rng, 2):
        yield Case([x, pick(rng, (None, int64s(between(rng, -4, 4))))], {"upper": between(rng, 0, 1)}, (1,))


@operator("Trilu", cases=_trilu_cases)
def trilu(call: Call) -> Result:
    x, diagonal = call.values[0], call[1].item() if call.has(1) else 0
    rows, columns = x.shape[-2:]
    offsets = np.arange(columns) - np.arange(rows)[:, None]
    kept = offsets >= diagonal if call.attr("upper", 1) else offsets <= diagonal
    return Result(np.where(kept, x, np.zeros((), x.dtype)))
