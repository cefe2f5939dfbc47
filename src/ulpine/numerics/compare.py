"""Comparing a backend's tensor with the exact one, element by element."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from ulpine.numerics.formats import Array, converted, is_float

_BLOCK = 2**16  # elements: half a megabyte of float64 stays in a core's cache
_PEERS = 10  # binades: one element in a thousand is by chance this much smaller than its like
_LOWEST_EXPONENT = -1074
_MASK = -9e3  # the mildest in use is −10⁴
_LONG_AXIS = 16  # a deviation from 16 samples is under half the true one once in a thousand


def distance(got: Array, exact: Array, largest: float = np.inf) -> Array:
    """|got − exact| in float64: 0 where both are the same NaN or infinity, infinite where only one is special.

    An infinity in `got` stands for everything past `largest`, the end of the type's range, so an overflow that the
    exact value calls for is no error.
    """
    if got.dtype.kind == exact.dtype.kind == "c":
        return np.asarray(np.hypot(distance(got.real, exact.real), distance(got.imag, exact.imag)))
    if not is_float(exact.dtype) or not is_float(got.dtype):
        unequal = np.asarray(got != exact)
        if exact.dtype.kind in "OUS" or not unequal.any():
            return unequal.astype(np.float64)
        # Distinct 64-bit integers may be equal as floats.
        wide = np.complex128 if "c" in (got.dtype.kind, exact.dtype.kind) else np.float64
        return np.asarray(np.maximum(np.abs(got.astype(wide) - exact.astype(wide)), unequal))
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.asarray(np.subtract(_without_half(got), _without_half(exact), dtype=np.float64))
        np.abs(gap, out=gap)
        if gap.size and not np.isfinite(gap.max()):
            odd = ~np.isfinite(gap)
            g, e = got[odd].astype(np.float64), exact[odd].astype(np.float64)
            short = np.where(np.isinf(g) & np.isfinite(e), np.maximum(largest - np.sign(g) * e, 0), np.inf)
            gap[odd] = np.where((g == e) | (np.isnan(g) & np.isnan(e)), 0, short)
    return gap


def _without_half(x: Array) -> Array:
    return converted(x, np.float32) if x.dtype == np.float16 else x


def largest_distance(got: Array, exact: Array, largest: float = np.inf) -> float:
    """The largest `distance`, taken a block at a time so that no large tensor is made for it."""
    if got is exact:
        return 0.0
    if not (got.flags.c_contiguous and exact.flags.c_contiguous):
        return worst(distance(got, exact, largest))
    got, exact = got.reshape(-1), exact.reshape(-1)
    blocks = (slice(start, start + _BLOCK) for start in range(0, got.size, _BLOCK))
    return max((_largest_in_block(got[block], exact[block], largest) for block in blocks), default=0.0)


def _largest_in_block(got: Array, exact: Array, largest: float) -> float:
    if exact.dtype == np.float64 and is_float(got.dtype):
        gap = _without_half(got).astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            gap -= exact
        if math.isfinite(top := float(np.abs(gap, out=gap).max())):
            return top
    return worst(distance(got, exact, largest))


def scores(gap: Array, allowance: Array | float) -> Array:
    """Each element's error as a share of its allowance: above 1 is a violation. An infinite allowance admits all."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        share = np.asarray(gap / allowance)
        np.abs(share, out=share)  # or an allowance of −0 would admit all
    if share.size and np.isnan(share.max()):
        odd = np.isnan(share)
        share[odd] = np.where((gap == 0) | np.isposinf(allowance), 0, np.inf)[odd]
    return share


def worst(x: Array) -> float:
    """The largest element, or 0 for an empty tensor."""
    return float(x.max()) if x.size else 0.0


def magnitude(x: Array) -> float:
    """The largest finite magnitude, or 0 if there is none."""
    if not x.size or x.dtype.kind in "OUS":
        return 0.0
    x = np.abs(x) if x.dtype.kind == "c" else x
    x = x if x.dtype.kind in "iu" or x.dtype in (np.float32, np.float64) else converted(x, np.float32)
    top = max(-float(x.min()), float(x.max()))
    return top if np.isfinite(top) else worst(np.abs(x[np.isfinite(x)]))


def finite_part(x: Array) -> Array:
    """`x` with zeros in place of NaN and infinities; `x` itself if it has none."""
    finite = np.isfinite(x)
    return x if finite.all() else np.where(finite, x, 0)


def pooled(squares: Array, exact: Array) -> Array:
    """A steady estimate of each element's deviation from noisy squared samples of it.

    It is the smallest of several averages: along each long axis, and over all elements whose exact values are not far
    larger. So neither a row of large values nor a mask of −10⁹ lends its noise to small values.
    """
    if not squares.size:
        return squares
    lines = [squares.mean(axis, keepdims=True) for axis, size in enumerate(squares.shape) if size >= _LONG_AXIS]
    sizes = finite_part(np.asarray(exact, np.float64))
    ranks = np.subtract(np.frexp(sizes)[1].ravel(), _LOWEST_EXPONENT, dtype=np.intp)  # from 1 up
    ranks[sizes.ravel() == 0] = 0  # an exact zero says nothing of the size of what was summed
    totals, counts = (np.bincount(ranks, weights, ranks.max() + _PEERS + 1) for weights in (squares.ravel(), None))
    totals[0] = counts[0] = 0
    means = (totals.cumsum() / np.maximum(counts.cumsum(), 1))[_PEERS:]
    means[0] = squares.mean()
    peers = means[ranks].reshape(squares.shape)
    return np.asarray(np.sqrt(reduce(np.minimum, lines, peers)))


def unmasked(exact: Array) -> Array:
    """Where a tensor holds data, as against the huge negative values with which logits are masked."""
    data = np.asarray(~(exact <= _MASK)) if is_float(exact.dtype) else np.ones(exact.shape, bool)
    return data if data.any() and magnitude(exact[data]) < -_MASK / 16 else np.ones(exact.shape, bool)
