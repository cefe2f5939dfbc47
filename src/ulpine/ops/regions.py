"""Pooling over regions of interest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from ulpine.numerics.formats import Array
from ulpine.ops.arguments import in_range
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.resize import COORDINATE
from ulpine.ops.samples import normal, pick, size, sizes, uniform
from ulpine.ops.sampling import linear_taps, sampled
from ulpine.ops.summation import mean
from ulpine.ops.term import Term, concatenated, operand


def _boxes(rng: Generator, count: int) -> Array:
    corner = uniform(rng, [count, 2], 0, 6)
    return np.concatenate([corner, corner + uniform(rng, [count, 2], 1, 8)], 1)


def _align_cases(rng: Generator) -> Iterator[Case]:
    for transformation in ("half_pixel", "output_half_pixel"):
        attrs = {
            "coordinate_transformation_mode": transformation,
            "output_height": size(rng, 1, 4),
            "output_width": size(rng, 1, 4),
            "sampling_ratio": size(rng, 0, 2),
            "spatial_scale": pick(rng, (1.0, 0.5, 0.7)),
        }
        yield Case([normal(rng, [2, 3, *sizes(rng, 2, 8, 12)]), _boxes(rng, 3), rng.integers(0, 2, 3)], attrs)


def _clamped_taps(coordinate: Array, length: int) -> list[tuple[Array, Array]]:
    """Up to one element outside, the edge is read; beyond that, zero."""
    near = (coordinate >= -1) & (coordinate <= length)
    return [(place, weight * near) for place, weight in linear_taps(np.clip(coordinate, 0, length - 1), length)]


def _sample_line(call: Call, ends: Term, bins: int) -> Term:
    """The coordinates of a box's samples along one axis: (bins, samples in a bin)."""
    scale = call.attr("spatial_scale", 1.0)
    default = "half_pixel" if call.opset >= 16 else "output_half_pixel"
    shift = 0.5 if call.attr("coordinate_transformation_mode", default) == "half_pixel" else 0
    start, end = ends.value * scale - shift
    extent = end - start if shift else max(end - start, 1)
    # A count cannot be off by rounding, so it is derived in the runtimes' own float32.
    narrow = np.diff(ends.value.astype(np.float32) * np.float32(scale) - np.float32(shift))[0]
    samples = call.attr("sampling_ratio", 0) or max(int(np.ceil((narrow if shift else max(narrow, 1)) / bins)), 0)
    line = start + (np.arange(bins * samples) + 0.5) * extent / max(bins * samples, 1)
    reach = abs(start) + abs(end) + 1
    return Term(
        line.reshape(bins, samples),
        (ends,),
        lambda error: float(error.max()) * scale,
        lambda r: reach * max(COORDINATE, 4 * r.u),
    )


def _aligned(call: Call, within_sample: np.ufunc) -> Term:
    x, boxes = operand(call, 0), operand(call, 1)
    channels, height, width = x.value.shape[1], call.attr("output_height", 1), call.attr("output_width", 1)
    pooled = [Term(np.zeros((0, channels, height, width)))]
    for number, image in enumerate(in_range(call[2], len(x.value))):
        rows, columns = _sample_line(call, boxes[number, 1::2], height), _sample_line(call, boxes[number, ::2], width)
        shape = (*rows.value.shape, *columns.value.shape)
        if 0 in shape:
            pooled.append(Term(np.zeros((1, channels, height, width))))
            continue
        coordinates = [line.broadcast(shape).reshape(1, -1) for line in (rows[:, :, None, None], columns)]
        samples = sampled(x[image : image + 1], coordinates, _clamped_taps, combine=within_sample)
        samples = samples.reshape(1, channels, *shape)
        if call.attr("mode", "avg") == "avg":
            pooled.append(mean(samples, (3, 5)).reshape(1, channels, height, width))
        else:
            pooled.append(samples.moved(lambda values: values.max((3, 5))))
    return concatenated(pooled, 0)


@operator("RoiAlign", cases=_align_cases)
def roi_align(call: Call) -> Result:
    if call.attr("mode", "avg") == "avg":
        return _aligned(call, np.add).result()
    return replace(
        _aligned(call, np.maximum).result(),
        doubt="ONNX's test takes the largest weighted neighbour of each sample, but its text interpolates first",
        other=lambda _: _aligned(call, np.add).value,
    )


def _pool_cases(rng: Generator) -> Iterator[Case]:
    boxes = np.concatenate([rng.integers(0, 2, (3, 1)).astype(np.float32), _boxes(rng, 3)], 1)
    attrs = {"pooled_shape": sizes(rng, 2, 1, 4), "spatial_scale": pick(rng, (1.0, 0.5))}
    yield Case([normal(rng, [2, 3, *sizes(rng, 2, 8, 12)]), boxes], attrs)


def _bins(first: int, last: int, count: int) -> list[slice]:
    # Bin edges are defined by Caffe's float32 arithmetic.
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(count))
    starts, ends = np.floor(edges[:-1]).astype(int) + first, np.ceil(edges[1:]).astype(int) + first
    return [slice(max(start, 0), max(end, 0)) for start, end in zip(starts, ends, strict=True)]


@operator("MaxRoiPool", cases=_pool_cases)
def max_roi_pool(call: Call) -> Result:
    x, (height, width) = call[0], call.attr("pooled_shape")
    scaled = call[1][:, 1:].astype(np.float32) * np.float32(call.attr("spatial_scale", 1.0))
    corners = np.trunc(scaled.astype(np.float64) + np.copysign(0.5, scaled)).astype(int)
    y = np.zeros((len(corners), x.shape[1], height, width))
    for number, (left, top, right, bottom) in enumerate(corners):
        for i, rows in enumerate(_bins(top, bottom, height)):
            for j, columns in enumerate(_bins(left, right, width)):
                region = x[int(call[1][number, 0]), :, rows, columns]
                y[number, :, i, j] = region.max((1, 2)) if region.size else 0
    return Result(y)
