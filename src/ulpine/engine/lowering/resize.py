"""Resize and Upsample. Where each output reads, and with what weights, depends on shapes alone and is tabulated."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ulpine.engine.ir import build
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.index import Point, lookup
from ulpine.engine.ir.scalar import Scalar, where
from ulpine.engine.ir.tensor import FLOAT, Tensor
from ulpine.engine.lowering.elementwise import as_type
from ulpine.engine.lowering.movement import replaced, taken
from ulpine.engine.lowering.pools import pooled
from ulpine.engine.lowering.rule import Op, rule
from ulpine.numerics.formats import Array
from ulpine.ops.arguments import axis_of
from ulpine.ops.cast import limits


@dataclass(frozen=True)
class _Line:
    axis: int
    length: int  # of the input
    scale: float
    sources: Array  # the input coordinate of each output


def _listed(op: Op, index: int) -> list[float]:
    given = op.optional(index)
    return [] if given is None else [float(item) for item in op.contents(given).ravel()]


def _transformation(op: Op) -> str:
    return str(op.attr("coordinate_transformation_mode", "half_pixel" if op.opset >= 11 else "asymmetric"))


def _sizes_and_scales(op: Op, lengths: Sequence[int]) -> tuple[list[int], list[float]]:
    sizes, policy = op.integers(3), op.attr("keep_aspect_ratio_policy", "stretch")
    if not sizes:
        scales = op.attr("scales") or _listed(op, 2 if op.opset >= 11 else 1)
        return [int(size) for size in np.array(scales, np.float32) * np.array(lengths, np.float32)], scales
    scales = [size / length if length else 1 for size, length in zip(sizes, lengths, strict=True)]
    if policy == "stretch":
        return sizes, scales
    scale = (min if policy == "not_larger" else max)(scales)
    return [int(scale * length + 0.5) for length in lengths], [scale] * len(lengths)


def _mapping(mode: str, length: int, size: int, scale: float, region: Sequence[float]) -> tuple[float, float]:
    """The coordinate of the first output, and the step from one to the next."""
    step, (start, end) = 1 / scale if size else 0, region
    centred, across = (step - 1) / 2, (length - 1) / max(size - 1, 1)
    mappings = {
        "asymmetric": (0, step),
        "half_pixel": (centred, step),
        "pytorch_half_pixel": (centred if size > 1 else 0, step),
        "half_pixel_symmetric": (centred + (length - size * step) / 2, step),
        "tf_half_pixel_for_nn": (step / 2, step),
        "align_corners": (0, across),
        "tf_crop_and_resize": ((start if size > 1 else (start + end) / 2) * (length - 1), (end - start) * across),
    }
    if mode not in mappings:
        raise ValueError(f"the coordinate transformation {mode!r} is not known")
    return mappings[mode]


def _lines(op: Op) -> Iterator[_Line]:
    x, mode = op[0], _transformation(op)
    axes = [axis_of(axis, x.rank) for axis in op.attr("axes", range(x.rank))]
    ends = (mode == "tf_crop_and_resize" and _listed(op, 1)) or [0.0] * len(axes) + [1.0] * len(axes)
    sizes, scales = _sizes_and_scales(op, [x.shape[axis] for axis in axes])
    for number, (axis, size, scale) in enumerate(zip(axes, sizes, scales, strict=True)):
        if size < 0 or (size and not x.shape[axis]):
            raise ValueError(f"an axis of size {x.shape[axis]} cannot be resized to {size}")
        if (size, scale, ends[number :: len(axes)]) != (x.shape[axis], 1, [0, 1]):
            first, step = _mapping(mode, x.shape[axis], size, scale, ends[number :: len(axes)])
            # Rounding keeps a tie a tie, which the error of `step` would break.
            yield _Line(axis, x.shape[axis], scale, np.round(first + step * np.arange(size), 9))


def _nearest(op: Op, lines: Sequence[_Line]) -> Tensor:
    x, tables, repeats = op[0], {}, [1] * op[0].rank
    for line in lines:
        old_mode = "ceil" if line.scale < 1 else "floor"
        mode = op.attr("nearest_mode", "round_prefer_floor") if op.opset >= 11 else old_mode
        whole = np.floor(line.sources)
        rest = line.sources - whole
        upward = {"floor": False, "ceil": rest > 0, "round_prefer_floor": rest > 0.5, "round_prefer_ceil": rest >= 0.5}
        tables[line.axis] = places = (whole + upward[mode]).clip(0, line.length - 1)
        times = len(places) // max(line.length, 1)
        if times and np.array_equal(places, np.arange(line.length).repeat(times)):
            repeats[line.axis] = times
            del tables[line.axis]
    sizes = [size * times for size, times in zip(x.shape, repeats, strict=True)]
    repeated = build.view(sizes, x.dtype, lambda point: x[[i // n for i, n in zip(point, repeats, strict=True)]])
    return taken(repeated, tables) if tables else repeated


def _filter(op: Op, line: _Line) -> tuple[Array, Array]:
    """The positions that each output reads and their weights, both (outputs, taps)."""
    cubic, a = op.attr("mode") == "cubic", op.attr("cubic_coeff_a", -0.75)
    stretch = max(1 / line.scale, 1) if op.attr("antialias") else 1
    reach = math.ceil((1 + cubic) * stretch)
    places = np.floor(line.sources)[:, None] + np.arange(1 - reach, 1 + reach)
    d = np.abs(places - line.sources[:, None]) / stretch
    if cubic:
        weights = np.select([d < 1, d < 2], [(d - 1) * ((a + 2) * d * d - d - 1), a * (d - 1) * (d - 2) ** 2])
    else:
        weights = (1 - d).clip(0)
    confined = places.clip(0, line.length - 1)
    if op.attr("exclude_outside"):
        weights[confined != places] = 0
    totals = weights.sum(axis=1, keepdims=True)
    return confined.astype(np.int32), (weights / np.where(totals, totals, 1)).astype(np.float32)


def _interpolated(op: Op, x: Tensor, line: _Line) -> Tensor:
    places, weights = map(build.constant, _filter(op, line))

    def term(point: Point) -> Scalar:
        tap = point[line.axis], point[-1]
        source = replaced(point[:-1], line.axis, lookup(places.at(tap), line.length))
        return x.at(source).to("f32") * weights.at(tap)

    return pooled(build.view((*replaced(x.shape, line.axis, places.shape[0]), places.shape[1]), FLOAT, term), x.rank)


def _extrapolated(x: Tensor, line: _Line, fill: float) -> Tensor:
    outside = (line.sources < 0) | (line.sources > line.length - 1)
    spread = build.constant(outside.reshape(-1, *[1] * (x.rank - 1 - line.axis)))
    return build.pointwise(lambda value, beyond: where(beyond, fill, value), x, spread)


@rule("Resize", "Upsample")
def resize(op: Op) -> Tensor:
    x, lines = op[0], sorted(_lines(op), key=lambda line: line.scale)
    if op.attr("mode", "nearest") == "nearest" or not all(line.sources.size for line in lines):
        result = _nearest(op, lines)
    else:
        result = x
        for line in lines:
            result = _interpolated(op, result, line)
        if result.kind != x.kind:
            result = build.pointwise(lambda value: fn.clamp(fn.nearest(value), *limits(x.dtype)), result)
    if _transformation(op) == "tf_crop_and_resize":
        for line in lines:
            result = _extrapolated(result, line, op.attr("extrapolation_value", 0))
    return as_type(result, x)
