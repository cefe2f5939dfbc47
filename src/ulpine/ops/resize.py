"""Resize and Upsample."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from ulpine.numerics.formats import FLOAT32, Array, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import bounded, is_power_of_two, nearest, observed
from ulpine.ops.record import Call, Case, Result, Value, operator
from ulpine.ops.samples import FLOATS, normal, pick, size, sizes
from ulpine.ops.term import Term, operand

# A source coordinate takes a rounded scale, a sum, a quotient (up to 5u) and a difference. Runtimes compute it in
# float32 whatever the tensor's type, since scales are float32.
COORDINATE = 8 * FLOAT32.u


@dataclass(frozen=True)
class _Axis:
    """Where each output position along one axis reads the input."""

    index: int
    length: int
    scale: float
    source: Array
    doubt: Array  # how far float32 arithmetic may move each source coordinate

    def along(self, vector: Array, rank: int) -> Array:
        return vector.reshape(-1, *[1] * (rank - 1 - self.index))


def _targets(call: Call, axes: Sequence[int]) -> list[tuple[int, float]]:
    """The output's length and the scale along each of `axes`."""
    lengths = [call.values[0].shape[axis] for axis in axes]
    if call.has(3) and call[3].size:
        wanted = call[3].tolist()
        scales = [new / old if old else 1.0 for new, old in zip(wanted, lengths, strict=True)]
        policy = call.attr("keep_aspect_ratio_policy", "stretch")
        if policy == "stretch":
            return list(zip(wanted, scales, strict=True))
        common = min(scales) if policy == "not_larger" else max(scales)
        return [(math.floor(common * length + 0.5), common) for length in lengths]
    scales = call.attr("scales") or call[1 if call.opset < 11 else 2].tolist()
    # The product is taken in float32, as by shape inference and every runtime: 10 times float32(0.7) is 7, not 6.
    return [(int(np.float32(scale) * np.float32(old)), scale) for scale, old in zip(scales, lengths, strict=True)]


def _sources(mode: str, length: int, new: int, scale: float, start: float, end: float) -> Array:
    x = np.arange(new, dtype=np.float64)
    if mode == "asymmetric":
        return x / scale
    if mode == "tf_half_pixel_for_nn":
        return (x + 0.5) / scale
    if mode == "align_corners":
        return x * (length - 1) / max(new - 1, 1)
    if mode == "tf_crop_and_resize":
        share = x / (new - 1) if new > 1 else x + 0.5
        return (start + share * (end - start)) * (length - 1)
    if mode == "pytorch_half_pixel" and new == 1:
        return x
    if mode not in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"):
        raise ValueError(f"unknown coordinate_transformation_mode {mode!r}")
    offset = (length - new / scale) / 2 if mode == "half_pixel_symmetric" else 0
    return (x + 0.5) / scale - 0.5 + offset


def _transformation(call: Call) -> str:
    return str(call.attr("coordinate_transformation_mode", "half_pixel" if call.opset >= 11 else "asymmetric"))


def _resized_axes(call: Call) -> list[_Axis]:
    shape, mode = call.values[0].shape, _transformation(call)
    axes = [range(len(shape))[axis] for axis in call.attr("axes", range(len(shape)))]
    cropped = mode == "tf_crop_and_resize" and call.has(1) and call[1].size
    region = call[1].reshape(2, -1).T.tolist() if cropped else [[0, 1]] * len(axes)
    targets = _targets(call, axes)
    bounded([new for new, _ in targets] + [length for axis, length in enumerate(shape) if axis not in axes])
    resized = []
    for axis, (new, scale), (start, end) in zip(axes, targets, region, strict=True):
        length = shape[axis]
        if (new, scale, start, end) == (length, 1, 0, 1):
            continue
        source = _sources(mode, length, new, scale, start, end)
        reach = length if cropped or mode == "half_pixel_symmetric" else 1  # these subtract numbers of that size
        # A power of two scales exactly, so a tie is a tie for everyone, and the rounding mode decides it.
        divisor = new - 1 if mode == "align_corners" else scale
        exact = is_power_of_two(divisor) and mode != "tf_crop_and_resize" and new == length * scale
        resized.append(_Axis(axis, length, scale, source, (np.abs(source) + reach) * (0 if exact else COORDINATE)))
    return resized


_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _nearest(call: Call, axes: list[_Axis]) -> Result:
    def picks(axis: _Axis, shift: float) -> Array:
        old = "ceil" if axis.scale < 1 else "floor"  # before opset 11 had a name for it, as ONNX Runtime defined it
        rule = _NEAREST[call.attr("nearest_mode", "round_prefer_floor") if call.opset >= 11 else old]
        source = np.round(axis.source, 9) + shift * axis.doubt  # float64 must not break a true tie either
        return np.clip(rule(source), 0, axis.length - 1).astype(np.intp)

    options = []
    for axis in axes:
        middle, *ends = (picks(axis, shift) for shift in (0, -1, 1))
        options.append([middle, *(end for end in ends if not np.array_equal(end, middle))])

    def candidates() -> Iterator[Array]:
        for choice in np.ndindex(*map(len, options)):
            y = call.values[0]
            for axis, indices, index in zip(axes, options, choice, strict=True):
                y = y.take(indices[index], axis.index)
            yield _extrapolated(call, axes, y)

    def choose(outputs: Sequence[Value]) -> Array:
        return nearest(observed(outputs, 0, value.shape), candidates())

    value = next(candidates())
    return Result(value, choose=choose if any(len(indices) > 1 for indices in options) else None)


def _outside(call: Call, axes: list[_Axis], margin: float = 0) -> Array:
    """Which outputs read outside the input, where they are then given the extrapolation value."""
    outside = np.zeros((), bool)
    if _transformation(call) == "tf_crop_and_resize":
        for axis in axes:
            beyond = np.maximum(-axis.source, axis.source - (axis.length - 1)) > 1e-9 + margin * axis.doubt
            outside = outside | axis.along(beyond, call.values[0].ndim)
    return outside


def _extrapolated(call: Call, axes: list[_Axis], y: Array) -> Array:
    outside = _outside(call, axes)
    fill = np.asarray(call.attr("extrapolation_value", 0.0))
    return np.where(outside, fill.astype(y.dtype), y) if outside.any() else y


def cubic(distance: Array, a: float) -> Array:
    """Keys' cubic convolution kernel."""
    d = np.abs(distance)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))


# Horner's rule on the outer lobe of the cubic passes through numbers up to 6, each rounded, to reach a weight near 0.
CUBIC_WEIGHT = 16


def _weights(call: Call, axis: _Axis, source: Array) -> tuple[Array, Array]:
    """The input positions that each output reads, and their weights: both (outputs, taps)."""
    is_cubic = call.attr("mode") == "cubic"
    shrink = min(axis.scale, 1) if call.attr("antialias", 0) else 1
    radius = math.ceil((2 if is_cubic else 1) / shrink)
    positions = np.floor(axis.source)[:, None] + np.arange(-radius, radius + 2)  # with a spare tap at either end
    distance = (positions - source[:, None]) * shrink
    weights = cubic(distance, call.attr("cubic_coeff_a", -0.75)) if is_cubic else np.maximum(1 - np.abs(distance), 0)
    if call.attr("exclude_outside", 0):
        weights = weights * ((positions >= 0) & (positions < axis.length))
    whole = weights.sum(1, keepdims=True)
    return np.clip(positions, 0, axis.length - 1).astype(np.intp), weights / np.where(whole == 0, 1, whole)


def _interpolated(call: Call, x: Term, axis: _Axis) -> Term:
    positions, weights = _weights(call, axis, axis.source)

    def blend(values: Array, shares: Array) -> Array:
        y = np.zeros((*values.shape[: axis.index], len(shares), *values.shape[axis.index + 1 :]))
        for tap in np.flatnonzero(shares.any(0)):
            part = values.take(positions[:, tap], axis.index)
            part *= axis.along(shares[:, tap], values.ndim)
            y += part
        return y

    def slack(r: Rounding) -> Array:
        # A wrong coordinate moves the result along the slope between neighbours, on either side of a knot.
        error: Any = 0.0
        if axis.doubt.any():
            for side in (-1, 1):
                moved = _weights(call, axis, axis.source + side * axis.doubt)[1]
                error = np.maximum(error, np.abs(blend(x.value, moved - weights)))
        # A weight is a difference from 1, so its error is absolute, and it may be multiplied by another axis's.
        absolute = (CUBIC_WEIGHT if call.attr("mode") == "cubic" else 2) * r.u * np.abs(weights).max(initial=0)
        shares = (r.sum_of(weights.shape[1]) + 2 * r.u) * np.abs(weights)
        shares[:, 1:-1] += absolute
        error = error + blend(np.abs(x.value), shares)
        return np.where(np.isnan(error), np.inf, error)  # a neighbour of weight 0 that is not finite may be read or not

    return Term(blend(x.value, weights), (x,), lambda error: blend(error, np.abs(weights)), slack)


def _cropped(call: Call, axes: list[_Axis], y: Term) -> Result:
    """y with the extrapolation value where it reads outside the input. On the very edge, either is right."""
    filled = _extrapolated(call, axes, y.value)
    on_edge = _outside(call, axes, -1) != _outside(call, axes, 1)
    fill = call.attr("extrapolation_value", 0.0)

    def choose(outputs: Sequence[Value]) -> Array:
        inside, outside = (np.where(on_edge, side, filled) for side in (y.value, fill))
        return nearest(observed(outputs, 0, filled.shape), (filled, inside, outside))

    return replace(y.result(), value=filled, choose=choose if on_edge.any() else None)


def _resize_cases(rng: Generator) -> Iterator[Case]:
    for dtype, mode in (*((np.float32, mode) for mode in ("nearest", "linear", "cubic")), (np.float16, "linear")):
        x = normal(rng, [size(rng, 1, 2), size(rng, 1, 5), *sizes(rng, 2, 4, 14)], dtype)
        transformation = pick(rng, ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"))
        attrs: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": transformation}
        if mode == "nearest":
            attrs["nearest_mode"] = pick(rng, list(_NEAREST))
        if mode == "cubic":
            attrs |= {"cubic_coeff_a": pick(rng, (-0.75, -0.5)), "exclude_outside": size(rng, 0, 1)}
        if mode != "nearest" and transformation == "half_pixel":
            attrs["antialias"] = size(rng, 0, 1)
        if rng.random() < 0.5:
            scales = np.array([1, 1, *(pick(rng, (0.5, 0.7, 1.5, 2, 3)) for _ in range(2))], np.float32)
            yield Case([x, None, scales], attrs, (2,))
        else:
            yield Case([x, None, None, np.array([*x.shape[:2], *sizes(rng, 2, 2, 25)], np.int64)], attrs, (3,))


def _upsample_cases(rng: Generator) -> Iterator[Case]:
    for dtype, mode in zip(FLOATS, ("linear", "nearest"), strict=True):
        scales = np.array([1, 1, *sizes(rng, 2, 2, 3)], np.float32)
        yield Case([normal(rng, sizes(rng, 4, 2, 6), dtype), scales], {"mode": mode}, (1,), opset=9)


@operator("Resize", cases=_resize_cases)
@operator("Upsample", cases=_upsample_cases)
def resize(call: Call) -> Result:
    axes = _resized_axes(call)
    if call.attr("mode", "nearest") == "nearest" or not axes:
        return _nearest(call, axes)
    y = operand(call, 0)
    for axis in sorted(axes, key=lambda axis: axis.scale):  # shrink first: there is less left to do
        y = _interpolated(call, y, axis)
    dtype = call.values[0].dtype
    if is_float(dtype):
        return _cropped(call, axes, y)
    # The specification does not say how an integer is rounded, and runtimes use fixed-point weights.
    limits = np.iinfo(dtype)
    rounded = np.clip(np.rint(_extrapolated(call, axes, y.value)), limits.min, limits.max)
    return Result(rounded.astype(dtype), lambda _: 1.0)
