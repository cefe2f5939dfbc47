"""The cheap test: is a run as near to the trace as two roundings of one computation are? Failing it accuses no one."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ulpine.judge.comparison import Tensors, pairs
from ulpine.judge.precision.arithmetic import Precision, coarsest
from ulpine.judge.trace import Trace
from ulpine.numerics.compare import distance, finite_part, unmasked
from ulpine.numerics.formats import BFLOAT16, FLOAT32, Array, converted, format_of, is_float
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has

# A deviation is measured against the element's size plus the tensor's typical one. So measured, a factor of 1 + e
# deviates by 0.4·e on average.
_OF_A_FACTOR = 0.4
# Monte Carlo, which has the last word, needs a fault about this much larger than the screen does.
_MARGIN = 2
# The largest of a million normal deviations is 8 times the limit on their mean; channels differ in size besides.
_TAIL = 16
# One rounding deviates by u/4 on average, and two runs round each node twice between them. The rest is margin.
_OF_ROUNDINGS = 0.6
_STRIDE = 17  # a large tensor's typical size is taken from a sample. A prime meets every channel
_INT8 = 2.0**-8
_QUANTISED_TAIL = 0.3  # one flipped code, where typical codes are 3
_SAMPLES_APART = 3  # two samples of a backend's rounding differ by √2 times their error
_CHAOS = 2.5  # behind many quantisers, one run's error depends that much on how early its first code flipped
ILL_CONDITIONED = 0.1  # a mean deviation at which rounding, not the signal, decides an element


def _typical_size(x: Array) -> float:
    """The mean magnitude of the elements that are neither zero, masked nor special."""
    x = x.reshape(-1)[:: _STRIDE if x.size > _STRIDE * 2**12 else 1]
    sizes = np.abs(x)
    total = float(sizes.sum())
    if not math.isfinite(total) or (x.size and x.min() < -1e3):
        sizes = finite_part(np.where(unmasked(x), sizes, 0))
        total = float(sizes.sum(dtype=np.float64))
    return total / max(int(np.count_nonzero(sizes)), 1)


def centred(x: Array) -> Array:
    """Values as signed floats: quantised codes have their zero point taken off."""
    if is_float(x.dtype):
        return x if x.dtype == np.float64 else converted(x, np.float32)
    return np.asarray(x.astype(np.float32) - np.float32(np.median(x.flat[:: max(x.size // 4096, 1)])))


def scale_of(x: Array) -> Array:
    """What each element's deviation is measured against."""
    x = centred(x)
    scale = np.asarray(finite_part(np.abs(x)))
    scale += max(_typical_size(x), FLOAT32.tiny)
    return scale


def expected_noise(trace: Trace, nodes: Iterable[tuple[Node, Precision]]) -> float:
    """The limit on the mean deviation between two right runs of these nodes, if they do not amplify rounding."""
    squares = [0.0]
    for node, precision in nodes:
        dtypes = (trace.values[name][1] for name in node.writes if name in trace.values)
        format = coarsest(precision.format, FLOAT32, *(format_of(t) for t in dtypes if t is not None and is_float(t)))
        # Sums and fitted functions err by many roundings in float32, and by a few in float16.
        noise = format.u * (32 if format is FLOAT32 else 1 if format.bits <= BFLOAT16.bits else 2)
        if precision.int8 or precision.accumulator or has(node, Trait.QUANTISES):
            noise = max(noise, _INT8 / 4 if precision.accumulator else _INT8)
        squares.append(0.0 if has(node, Trait.MOVES) and squares[1:] else noise**2)
    return _OF_ROUNDINGS * math.sqrt(sum(squares) + 2 * max(squares))


def resolution(limit: float) -> float:
    """The smallest relative fault that is found where a mean deviation of `limit` passes."""
    return _MARGIN * limit / _OF_A_FACTOR


def within_noise(got: Tensors, sample: Tensors, limit: float, *, quantised: bool = False) -> float | None:
    """The sensitivity of the test if `got` is within `limit` of every tensor of `sample`, else None."""
    for output, value in sample.items():
        if output not in got:
            return None
        for _, mine, theirs in pairs(output, got[output], value):
            tail = max(_TAIL * limit, _QUANTISED_TAIL if quantised else 0)
            if not _is_near(mine, theirs, limit, tail, has_codes=quantised):
                return None
    return resolution(limit)


def within_sample(got: Tensors, sample: Tensors, exact: Tensors, *, chaotic: bool = False) -> float | None:
    """Likewise, with the limit taken from how far `sample`, which was judged node by node, is from float64."""
    widest = 0.0
    for output, value in sample.items():
        if output not in got:
            return None
        exacts = {name: right for name, _, right in pairs(output, value, exact.get(output))}
        for name, mine, theirs in pairs(output, got[output], value):
            right = exacts.get(name, theirs)
            limit, own = (
                _measured(theirs, right) if is_float(theirs.dtype) and right.shape == theirs.shape else (0.0, 0.0)
            )
            limit *= _CHAOS if chaotic else 1
            if not _is_near(mine, theirs, limit, _TAIL * limit, own):
                return None
            widest = max(widest, limit)
    return resolution(widest)


def _measured(sample: Array, exact: Array) -> tuple[float, Array | float]:
    """The limit, and the deviations of the few elements that are far noisier than the rest and get their own."""
    deviations = finite_part(distance(sample, exact)) / scale_of(sample)
    active = deviations[(deviations > 0) & (deviations < ILL_CONDITIONED)]
    if not active.size:
        return (ILL_CONDITIONED if deviations.any() else 2 * FLOAT32.u), 0.0
    is_drowned = np.count_nonzero(deviations >= ILL_CONDITIONED) > active.size
    median = float(np.median(active[:: max(active.size // 4096, 1)]))  # which noisy elements do not raise
    usual = ILL_CONDITIONED if is_drowned else min(float(active.mean()), 2 * median)
    limit = _SAMPLES_APART * usual + 2 * FLOAT32.u
    return limit, np.where(deviations > _TAIL * usual, _SAMPLES_APART * deviations, 0)


def _has_same_bytes(one: Array, other: Array) -> bool:
    return all(a.tobytes() == b.tobytes() for a, b in ((one.flat[:1024], other.flat[:1024]), (one, other)))


def _is_near(
    got: Array, sample: Array, limit: float, tail: float, own: Array | float = 0.0, *, has_codes: bool = False
) -> bool:
    if got.shape != sample.shape:
        return False
    if got.dtype == sample.dtype and got.dtype.kind != "O" and _has_same_bytes(got, sample):
        return True
    if not is_float(sample.dtype):
        gap = distance(got, sample)
        if has_codes and sample.dtype.kind in "iu" and sample.itemsize == 1:
            return bool(gap.max() <= 2 and gap.mean() <= limit * np.abs(centred(sample)).mean() / _OF_A_FACTOR)
        if not (has_codes and sample.dtype == np.int32):  # the sums of an integer product are scaled later
            return not gap.any()
    wide = np.float64 if sample.dtype == np.float64 else np.float32
    mine, theirs = converted(got, wide), converted(sample, wide)
    deviations = np.asarray(np.abs(np.subtract(mine, theirs)))
    if not np.isfinite(deviations.max(initial=0)):
        deviations = distance(mine, theirs)
    deviations /= scale_of(theirs)
    if np.ndim(own):
        deviations = np.maximum(deviations - own, 0)
    return bool(deviations.max(initial=0) <= tail and deviations.sum() <= limit * max(int(np.count_nonzero(theirs)), 1))
