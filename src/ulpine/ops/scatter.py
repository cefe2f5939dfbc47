"""Writing updates into a tensor, or combining them with what is there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import Array, is_float, widen
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import alike, axis_of, bounded, in_range, integers, nearest, observed, required
from ulpine.ops.gather import element_index, tuple_index
from ulpine.ops.record import Call, Case, Result, Value, operator
from ulpine.ops.samples import pick
from ulpine.ops.samples import size as between
from ulpine.ops.sliding import sliding_axes
from ulpine.ops.specimens import Rng, filled, int64s, some_axis, some_shape, tensors
from ulpine.ops.term import DIVISION

_REDUCTIONS = ("none", "add", "mul", "max", "min")


def _combined(combine: np.ufunc, data: Array, places: Array, updates: Array) -> Array:
    result = data.flatten()
    combine.at(result, places, updates)
    return result.reshape(data.shape)


def _counts(shape: tuple[int, ...], places: Array) -> Array:
    return np.bincount(places, minlength=math.prod(shape)).reshape(shape)


def _gaps(got: Array, updates: Array) -> Array:
    """How far each update is from the backend's value, which is first brought into their range, lest all gaps tie."""
    wide = updates.astype(np.float64)
    reach = magnitude(wide)
    return np.asarray(np.nan_to_num(np.abs(np.clip(got.astype(np.float64), -reach, reach) - wide), nan=np.inf))


def _written(data: Array, places: Array, updates: Array) -> Result:
    result = data.flatten()
    result[places] = updates

    def choose(outputs: Sequence[Value]) -> Array:
        """Of several updates to one place, any may win."""
        chosen = result.copy()
        if (got := observed(outputs, 0, data.shape)) is not None:
            numeric = updates.dtype.kind not in "OUS"
            theirs = got.ravel()[places]
            gap = _gaps(theirs, updates) if numeric else np.ones(updates.shape)
            gap[(theirs == widen(updates)) | ((theirs != theirs) & (updates != updates))] = -1
            order = np.argsort(-gap, kind="stable")  # the last write wins
            chosen[places[order]] = updates[order]
        return chosen.reshape(data.shape)

    repeated = _counts(data.shape, places).max(initial=0) > 1
    return Result(result.reshape(data.shape), choose=choose if repeated else None)


def _summed(data: Array, places: Array, updates: Array, *, mean: bool = False) -> Result:
    counts = _counts(data.shape, places)
    if not is_float(data.dtype) and mean:
        return Result((_combined(np.add, data.astype(object), places, updates) // (counts + 1)).astype(data.dtype))
    total = _combined(np.add, data, places, updates)
    if not is_float(data.dtype):
        return Result(total)
    divisor = counts + 1 if mean else 1
    value = total / divisor

    def slack(rounding: Rounding) -> Array:
        # The output itself is the accumulator, so every partial sum is rounded to its type.
        error = counts * rounding.u * _combined(np.add, np.abs(data), places, np.abs(updates)) / divisor
        return np.asarray(error + (DIVISION * rounding.u * np.abs(value) * (counts > 0) if mean else 0))

    return Result(value, slack)


def _scattered(call: Call, places: Array, updates: Array) -> Result:
    """The first operand with `updates` at `places`, which count through it in row-major order."""
    reduction = call.attr("reduction", "none")
    if updates.shape != places.shape:
        raise ValueError(f"the indices ask for updates of shape {list(places.shape)}, not {list(updates.shape)}")
    data, updates = alike(call.values[0], updates.ravel())
    places = places.ravel()
    if reduction == "none":
        return _written(data, places, updates)
    data, updates = widen(data), widen(updates)
    if reduction in ("add", "mean"):
        return _summed(data, places, updates, mean=reduction == "mean")
    if reduction == "mul":
        product = _combined(np.multiply, data, places, updates)
        if not is_float(data.dtype):
            return Result(product)
        return Result(product, lambda rounding: _counts(data.shape, places) * rounding.u * np.abs(product))
    extreme = _combined({"max": np.maximum, "min": np.minimum}[reduction], data, places, updates)
    if not is_float(data.dtype) or not np.isnan(extreme).any():
        return Result(extreme)

    def choose(outputs: Sequence[Value]) -> Array:
        """Nothing says whether a NaN wins or is passed over."""
        numbers = _combined(np.fmax if reduction == "max" else np.fmin, data, places, updates)
        return nearest(observed(outputs, 0, data.shape), (extreme, numbers))

    return Result(extreme, choose=choose)


def _element_cases(rng: Rng, reductions: Sequence[str] = _REDUCTIONS, opset: int = 21) -> Iterator[Case]:
    for reduction in reductions:
        x = filled(rng, some_shape(rng))
        axis = some_axis(rng, x.ndim)
        indices = rng.integers(0, x.shape[axis], [between(rng, 1, size) for size in x.shape])
        attrs = {"axis": axis} if reduction == "none" else {"axis": axis, "reduction": reduction}
        yield Case([x, indices - pick(rng, (0, x.shape[axis])), filled(rng, indices.shape)], attrs, opset=opset)


@operator("ScatterElements", cases=_element_cases)
@operator("Scatter", cases=lambda rng: _element_cases(rng, ["none"], 10))
def scatter_elements(call: Call) -> Result:
    data, indices, updates = call.values
    coordinates = element_index(data.shape, indices, call.attr("axis", 0))
    return _scattered(call, np.asarray(np.ravel_multi_index(coordinates, data.shape)), updates)


def _scatter_nd_cases(rng: Rng) -> Iterator[Case]:
    for reduction in _REDUCTIONS:
        x = filled(rng, some_shape(rng))
        sizes, count = np.array(x.shape[: between(rng, 1, x.ndim)]), between(rng, 1, 6)
        indices = rng.integers(pick(rng, (0 * sizes, -sizes)), sizes, [count, len(sizes)])
        yield Case([x, indices, filled(rng, [count, *x.shape[len(sizes) :]])], {"reduction": reduction})


@operator("ScatterND", cases=_scatter_nd_cases)
def scatter_nd(call: Call) -> Result:
    data, indices, updates = call.values
    rows, tail = tuple_index(data.shape, indices), data.shape[indices.shape[-1] :]
    places = np.add.outer(rows * math.prod(tail), np.arange(math.prod(tail)))
    return _scattered(call, places.reshape(rows.shape + tail), updates)


def _tensor_scatter_cases(rng: Rng) -> Iterator[Case]:
    for cache, mode in zip(tensors(rng, 3), ("linear", "circular"), strict=False):
        *outer, room, width = cache.shape
        count = between(rng, 1, room)
        starts = rng.integers(0, room - count + 1 if mode == "linear" else 2 * room, len(cache))
        yield Case([cache, filled(rng, [*outer, count, width]), starts], {"mode": mode}, opset=24)


@operator("TensorScatter", cases=_tensor_scatter_cases)
def tensor_scatter(call: Call) -> Result:
    past, update = alike(*call.values[:2])
    axis = axis_of(call.attr("axis", -2), past.ndim)
    starts = call.values[2] if call.has(2) else np.zeros(len(past), np.int64)
    positions = starts[:, None] + np.arange(update.shape[axis])
    if call.attr("mode", "linear") == "circular":
        positions %= past.shape[axis]
    present = past.copy()
    batches = np.arange(len(past))[:, None]
    np.moveaxis(present, axis, 1)[batches, in_range(positions, past.shape[axis])] = np.moveaxis(update, axis, 1)
    return Result(present)


def _unpool_cases(rng: Rng) -> Iterator[Case]:
    x, window = filled(rng, some_shape(rng, 4, 4)), {"kernel_shape": [2, 2], "strides": [2, 2]}
    indices = rng.permutation(4 * x.size)[: x.size].reshape(x.shape)
    yield Case([x, indices], window)
    yield Case([x, indices, int64s([*x.shape[:2], *(2 * length + 1 for length in x.shape[2:])])], window, (2,))


@operator("MaxUnpool", cases=_unpool_cases)
def max_unpool(call: Call) -> Result:
    x, indices, kernel = call.values[0], call.values[1], call.attr("kernel_shape")
    rank = len(kernel)
    strides, pads = call.attr("strides", [1] * rank), call.attr("pads", [0] * 2 * rank)
    lengths = [(x.shape[2 + i] - 1) * strides[i] + kernel[i] - pads[i] - pads[rank + i] for i in range(rank)]
    shape = bounded(integers(call, 2) or [*x.shape[:2], *lengths])
    return _written(np.zeros(shape, x.dtype), in_range(indices.ravel(), math.prod(shape)), x.ravel())


def _col2im_cases(rng: Rng) -> Iterator[Case]:
    for _ in range(2):
        image, block = rng.integers(5, 9, 2).tolist(), rng.integers(1, 4, 2).tolist()
        attrs = {name: rng.integers(1, 3, 2).tolist() for name in ("strides", "dilations")}
        attrs["pads"] = rng.integers(0, 2, 4).tolist()
        blocks = math.prod(axis.places for axis in sliding_axes(attrs, image, block))
        columns = filled(rng, [between(rng, 1, 2), between(rng, 1, 3) * math.prod(block), blocks])
        yield Case([columns, int64s(image), int64s(block)], attrs, (1, 2))


@operator("Col2Im", cases=_col2im_cases)
def col2im(call: Call) -> Result:
    columns, image, block = call[0], required(call, 1, "image_shape"), required(call, 2, "block_shape")
    batch, channels = len(columns), columns.shape[1] // math.prod(block)
    shape, rank = bounded([batch, channels, *image]), len(image)
    # Each element of the columns has a tap and a place on every axis, which together give its pixel.
    pixel, inside = np.zeros((), np.intp), np.ones((), bool)
    for index, axis in enumerate(sliding_axes(call.node.attrs, image, block)):
        others = [other for other in range(2 * rank) if other % rank != index]
        position = np.expand_dims(axis.positions().T, others)
        pixel, inside = pixel * axis.length + position, inside & (position >= 0) & (position < axis.length)
    planes = np.arange(batch * channels)[:, None] * math.prod(image)
    updates = columns.reshape(batch * channels, *pixel.shape)[:, inside]
    return _summed(np.zeros(shape, columns.dtype), (planes + pixel[inside]).ravel(), updates.ravel())
