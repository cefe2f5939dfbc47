"""Averaging, resizing and padding by copies. Each is a sparse matrix for each axis, and its gradient the transpose."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from ulpine.numerics.compare import distance
from ulpine.numerics.formats import FLOAT32, Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.aten.rule import each, number, open_choice, rule
from ulpine.ops.term import DIVISION, Term, underflow

_COORDINATE = 4  # roundings: of the scale, of the product, of the half-pixel shift, and of the fraction
_CUBIC = 32  # u: a cubic weight is a polynomial with terms of up to 12 that cancel


@dataclass(frozen=True)
class Taps:
    """For each place of a result along one axis, the places that it reads and their weights."""

    length: int  # of the operand
    places: Array
    weights: Array
    doubt: Array | None = None  # how many u of a coordinate's format each weight may be off

    def matrix(self, weights: Array) -> Any:
        weights, rows = np.broadcast_to(weights, self.places.shape), np.indices(self.places.shape)[0]
        used = weights != 0
        return sparse.csr_array((weights[used], (rows[used], self.places[used])), (len(self.places), self.length))


def _applied(matrices: Sequence[Any], x: Array) -> Array:
    for axis, matrix in enumerate(matrices, -len(matrices)):
        first = np.moveaxis(x, axis, 0)
        rows = matrix @ first.reshape(len(first), math.prod(first.shape[1:]))
        x = np.moveaxis(rows.reshape(len(rows), *first.shape[1:]), 0, axis)
    return x


def resampled(x: Term, axes: Sequence[Taps], backward: bool) -> Term:
    def matrices(weights: Callable[[Taps], Array]) -> list[Any]:
        return [taps.matrix(weights(taps)).T if backward else taps.matrix(weights(taps)) for taps in axes]

    if not backward and all(taps.places.shape[1] == 1 and (taps.weights == 1).all() for taps in axes):
        return x[(..., *np.ix_(*(taps.places[:, 0] for taps in axes)))]
    if x.value.dtype.kind != "f":
        raise ValueError("blends of integers are not known")
    sizes = matrices(lambda taps: np.abs(taps.weights))

    def slack(r: Rounding) -> Array:
        terms = math.prod(int((matrix != 0).sum(1).max(initial=1)) for matrix in sizes)
        share = r.sum_of(terms) + (2 * len(axes) + DIVISION + backward * terms) * r.u  # gradients are added in place
        u = r.u if r.u > FLOAT32.u else r.accumulator.u
        widened = matrices(lambda taps: np.abs(taps.weights) + (0 if taps.doubt is None else u * taps.doubt))
        plain = _applied(sizes, np.abs(x.value))
        moved = np.abs(_applied(widened, np.abs(x.value)) - plain) if any(t.doubt is not None for t in axes) else 0
        return np.asarray(share * plain + moved + terms * underflow(r))

    return Term(_applied(matrices(lambda taps: taps.weights), x.value), (x,), partial(_applied, sizes), slack)


def window_places(length: int, kernel: int, stride: int, pad: int, dilation: int, ceil_mode: bool) -> Array:
    """The places that each window of a pool covers, some of them outside the operand."""
    count = (length + 2 * pad - dilation * (kernel - 1) - 1 + ceil_mode * (stride - 1)) // stride + 1
    count -= ceil_mode and (count - 1) * stride >= length + pad
    return np.arange(count)[:, None] * stride - pad + np.arange(kernel) * dilation


def adaptive_places(length: int, count: int) -> Array:
    """As `window_places`, with −1 to fill up the shorter windows."""
    starts, ends = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
    places = starts[:, None] + np.arange((ends - starts).max(initial=0))
    return np.where(places < ends[:, None], places, -1)


def _average(rank: int, backward: bool, source: Term, x: Term, *settings: Any) -> Term:
    kernel, stride, pad, ceil_mode, counts_padding, divisor = settings
    axes = []
    for length, *window in zip(
        x.value.shape[-rank:], *(each(s, rank) for s in (kernel, stride or kernel, pad)), strict=True
    ):
        places = window_places(length, window[0], window[1], window[2], 1, ceil_mode)
        inside = (places >= 0) & (places < length)
        counted = places < length + window[2] if counts_padding else inside
        axes.append(Taps(length, places, inside / (1 if divisor else counted.sum(1, keepdims=True))))
    y = resampled(source, axes, backward)
    return y / number(divisor) if divisor else y


def _adaptive(lengths: Sequence[int], counts: Sequence[int]) -> list[Taps]:
    places = map(adaptive_places, lengths, counts)
    return [Taps(n, at, (at >= 0) / (at >= 0).sum(1, keepdims=True)) for n, at in zip(lengths, places, strict=True)]


def _padded(x: Term, pad: Sequence[int], mode: Any) -> list[Taps]:
    axes = []
    for length, before, after in zip(x.value.shape[::-1], pad[::2], pad[1::2], strict=False):
        places = np.pad(np.arange(length), (max(before, 0), max(after, 0)), mode)
        axes.append(Taps(length, places[max(-before, 0) : len(places) + min(after, 0), None], np.ones(())))
    return axes[::-1]


def _nearest(length: int, count: int, scale: float | None, half: float, reading: int) -> Taps:
    """Kernels differ: some copy an axis whose length stays or doubles, whatever the scale; some take it in float64."""
    if reading == 0 and not half and count in (length, 2 * length):
        scale = None
    step = 1 / scale if scale else length / count
    places = (np.arange(count) + half) * (step if reading == 2 else float(np.float32(step)))
    chosen = np.floor(places if reading == 2 else places.astype(np.float32)).astype(int)
    return Taps(length, np.minimum(chosen, length - 1)[:, None], np.ones(()))


def _by_nearest(
    half: float, x: Term, lengths: Sequence[int], counts: Sequence[int], scales: Any, backward: bool
) -> Term:
    def read(reading: int) -> Term:
        axes = [_nearest(*axis, half, reading) for axis in zip(lengths, counts, scales, strict=True)]
        return resampled(x, axes, backward)

    def choose(got: Array) -> Array:
        readings = (usual.value, read(1).value, read(2).value)
        return min(readings, key=lambda value: np.nan_to_num(distance(got, value)).sum())

    usual = read(0)
    return open_choice(usual, choose)


def _cubic(distances: Array, a: float) -> Array:
    d = np.abs(distances)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))


def _blend(kind: str, length: int, count: int, corners: bool, scale: float | None) -> Taps:
    is_cubic, is_smoothed = "cubic" in kind, kind.endswith("_aa")
    step = (length - 1) / max(count - 1, 1) * (count > 1) if corners else 1 / scale if scale else length / count
    centres = np.arange(count)[:, None] * step + (0 if corners and not is_smoothed else (step - 1) / 2)
    if count == length and not (is_cubic or is_smoothed):
        centres = np.arange(count)[:, None].astype(float)
    width = max(step, 1) if is_smoothed else 1
    reach = math.ceil((1 + is_cubic) * width) + 1  # one more, which a rounded coordinate may touch
    places = np.floor(centres).astype(int) + np.arange(1 - reach, reach + 1)
    distances = (places - centres) / width
    weights = _cubic(distances, -0.5 if is_smoothed else -0.75) if is_cubic else np.maximum(1 - np.abs(distances), 0)
    if is_smoothed:
        weights = weights * ((places >= 0) & (places < length))
        weights /= weights.sum(1, keepdims=True)
    near = np.abs(distances) < 1 + is_cubic + 2.0**-6
    doubt = near * ((1 + is_cubic) * _COORDINATE * (np.abs(centres) + 1) / width + is_cubic * _CUBIC)
    return Taps(length, np.clip(places, 0, length - 1), weights, doubt)


def _by_blending(kind: str, x: Term, lengths: Any, counts: Any, settings: Any, backward: bool) -> Term:
    corners, *scales = settings
    axes = [_blend(kind, n, m, corners, scale) for n, m, scale in zip(lengths, counts, scales, strict=True)]
    return resampled(x, axes, backward)


def _resize(name: str, method: Callable[..., Term]) -> None:
    rule(f"{name}.default")(lambda x, size, *rest: method(x, x.value.shape[2:], size, rest, False))
    rule(f"{name}_backward")(lambda gradient, size, shape, *rest: method(gradient, shape[2:], size, rest, True))


def _register(rank: int) -> None:
    def adaptive(x: Term, size: Sequence[int]) -> Term:
        return resampled(x, _adaptive(x.value.shape[-rank:], each(size, rank)), False)

    def adaptive_backward(gradient: Term, x: Term) -> Term:
        return resampled(gradient, _adaptive(x.value.shape[-rank:], gradient.value.shape[-rank:]), True)

    if rank > 1:
        rule(f"avg_pool{rank}d")(lambda x, *settings: _average(rank, False, x, x, *settings))
        rule(f"avg_pool{rank}d_backward")(partial(_average, rank, True))
        rule(f"_adaptive_avg_pool{rank}d")(adaptive)
        rule(f"_adaptive_avg_pool{rank}d_backward")(adaptive_backward)
    for name, mode in (("reflection", "reflect"), ("replication", "edge")):
        rule(f"{name}_pad{rank}d")(lambda x, pad, mode=mode: resampled(x, _padded(x, pad, mode), False))
        rule(f"{name}_pad{rank}d_backward")(lambda g, x, pad, mode=mode: resampled(g, _padded(x, pad, mode), True))
    _resize(f"upsample_nearest{rank}d", partial(_by_nearest, 0.0))
    _resize(f"_upsample_nearest_exact{rank}d", partial(_by_nearest, 0.5))


for _rank in (1, 2, 3):
    _register(_rank)
for _kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d", "bilinear2d_aa", "bicubic2d_aa"):
    _resize(f"{'_' * _kind.endswith('_aa')}upsample_{_kind}", partial(_by_blending, _kind))
