"""Whether weights look ruined: NaN, infinity, an absurd size, or one filler value where training would leave many."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from ulpine.inspection.weights import Weight
from ulpine.numerics.formats import Array, is_float

Kind: TypeAlias = Literal["nan", "infinity", "absurd", "filler"]

# Trained weights stay under about 1e4, and tables of rotary periods under 1e7. A variance may be the square of this.
_ABSURD = 1e8
_MASKED = -100.0  # the mildest value in use for "attend to nothing here", in Swin; others go down to −infinity
_MASKED_SHARE = 0.25  # a causal mask covers almost a half, and a ruined tensor seldom has one such value throughout
_DEAD = 1e-20  # weight decay takes unused channels below this, where many come to rest on one value
_FILLED_SHARE = 2 / 3  # binary weights are half one value
_LEAST_FILLED = 16  # elements; fewer may be alike by design
_SAMPLE = 4096
_CHUNK = 2**18  # elements, so that several passes over them stay in the cache


@dataclass(frozen=True)
class Problem:
    tensor: str
    dtype: str
    shape: tuple[int, ...]
    kind: Kind
    count: int  # of the elements that are so
    value: float  # the filler, or the largest


@dataclass(frozen=True)
class Health:
    tensors: int
    elements: dict[str, int]  # by type
    low: float | None  # of the float tensors that are neither masks nor literals, and have no problem
    high: float | None
    problems: tuple[Problem, ...]
    unread: tuple[str, ...]  # tensors of a type that could not be examined


def examine_weights(weights: Iterable[Weight]) -> Health:
    """A weight's values are not kept, since they may have been unpacked for this."""
    count, unread = 0, list[str]()
    elements: Counter[str] = Counter()
    problems: list[Problem] = []
    ends: list[float] = []
    for weight in weights:
        count += 1
        unread += [weight.name] * (weight.values is None)
        elements[weight.dtype] += math.prod(weight.shape)
        if weight.values is None or weight.is_literal or not weight.values.size or not is_float(weight.values.dtype):
            continue
        flat = weight.values.reshape(-1)
        extremes = _extremes(flat)
        if _is_mask(weight, flat, extremes):
            continue
        found = [*_excesses(weight, flat, extremes)] or [*_filler(weight, flat)]
        problems += [Problem(weight.name, weight.dtype, weight.shape, *problem) for problem in found]
        ends += [] if found else [float(extremes.min()), float(extremes.max())]
    low, high = min(ends, default=None), max(ends, default=None)
    return Health(count, dict(elements.most_common()), low, high, tuple(problems), tuple(unread))


def _chunks(flat: Array) -> Iterator[Array]:
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _wide_chunks(flat: Array) -> Iterator[Array]:
    return map(_widened, _chunks(flat))


def _widened(values: Array) -> Array:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return values.astype(np.float64)


def _extremes(flat: Array) -> Array:
    """Values among which are the least, the greatest, and a NaN if there is any.

    Floats of one sign are ordered as their bits are, and NumPy compares integers many times faster than narrow floats.
    """
    found, spare = [], -ml_dtypes.finfo(flat.dtype).bits % 8  # a 4-bit float lies in the low half of a byte
    for chunk in _chunks(flat):
        unsigned = chunk.view(np.uint8) << spare if spare else chunk.view(f"u{flat.itemsize}")
        for bits in (unsigned, unsigned.view(f"i{flat.itemsize}")):
            found.append((np.array([bits.min(), bits.max()]).view(unsigned.dtype) >> spare).view(flat.dtype))
    return _widened(np.concatenate(found))


def _limit(weight: Weight) -> float:
    return _ABSURD**2 if weight.is_variance or math.prod(weight.shape) == 1 else _ABSURD  # one number may be a counter


def _is_mask(weight: Weight, flat: Array, extremes: Array) -> bool:
    """Whether the tensor is one very negative value laid over ordinary ones."""
    masked = extremes.min()
    if not masked <= _MASKED or extremes.max() > _ABSURD:
        return False
    if "mask" in weight.name.lower():
        return True
    covered = zeros = others = 0
    for chunk in _wide_chunks(flat):
        covered += int((chunk == masked).sum())
        zeros += int((chunk == 0).sum())
        others += int(((chunk < -_ABSURD) & (chunk != masked)).sum())
    is_additive = zeros and covered + zeros == flat.size
    is_bias = masked < -_ABSURD and not others and _MASKED_SHARE <= covered / flat.size <= _FILLED_SHARE
    return bool(is_additive or is_bias)


def _excesses(weight: Weight, flat: Array, extremes: Array) -> Iterator[tuple[Kind, int, float]]:
    limit = _limit(weight)
    if np.abs(extremes).max() <= limit:
        return
    nans = infinite = absurd = 0
    largest = 0.0
    for chunk in _wide_chunks(flat):
        huge = chunk[np.isfinite(chunk) & (np.abs(chunk) > limit)]
        nans += int(np.isnan(chunk).sum())
        infinite += int(np.isinf(chunk).sum())
        absurd += huge.size
        largest = max(largest, float(huge.max(initial=0)), float(huge.min(initial=0)), key=abs)
    counts: list[tuple[Kind, int, float]] = [
        ("nan", nans, math.nan),
        ("infinity", infinite, math.inf),
        ("absurd", absurd, largest),
    ]
    yield from (entry for entry in counts if entry[1])


def _filler(weight: Weight, flat: Array) -> Iterator[tuple[Kind, int, float]]:
    if flat.size < _LEAST_FILLED or flat.itemsize == 1:  # quantised codes and their scales have few values to take
        return
    sample = flat if flat.size <= _SAMPLE else flat[np.random.default_rng(0).integers(flat.size, size=_SAMPLE)]
    sample = np.sort(_widened(sample))
    value = float(sample[sample.size // 2])  # a value that most elements have is the median
    if abs(value) < _DEAD or abs(value) == 1 or (sample == value).mean() < 0.5:
        return
    count = sum(int((chunk == value).sum()) for chunk in _wide_chunks(flat))
    if count >= _FILLED_SHARE * flat.size and not _is_by_design(weight, value, is_whole=count == flat.size):
        yield "filler", count, value


def _is_by_design(weight: Weight, value: float, *, is_whole: bool) -> bool:
    assert weight.values is not None
    stored = weight.values.dtype.type
    if sum(size > 1 for size in weight.shape) < 2:
        # Slopes, layer scales and biases start at a round number, and tables such as a detector's strides repeat.
        return not is_whole or float(stored(float(f"{value:.2g}"))) == value
    averages = (1 / math.prod(weight.shape[axis:]) for axis in range(1, len(weight.shape)))
    return is_whole and any(float(stored(share)) == value for share in averages)
