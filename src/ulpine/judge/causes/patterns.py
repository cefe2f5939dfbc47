"""What the wrong elements have in common: where they are, and what they hold."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from ulpine.judge.comparison import Comparison, Comparisons, worst_of
from ulpine.judge.faults import Cause, cause
from ulpine.numerics.compare import distance, scores, worst
from ulpine.numerics.formats import FLOAT32, Array, is_float

# A rule with a free parameter fits a handful of elements by chance.
_TELLING = 4
_NOTHING = 1e-20  # of the right values' size: what is left of zeros, or of pointers and counts read as floats


def pattern_of(failed: Comparison) -> Cause:
    """The cause as far as the tensors alone tell it."""
    if failed.misshapen:
        return cause("shape", got=failed.got.shape, exact=failed.exact.shape)
    seen = [found for found in (_content(failed) or _through_float(failed), _location(failed)) if found]
    return cause("all-of", parts=tuple(seen)) if len(seen) > 1 else seen[0] if seen else cause("no-pattern")


def has_sign_of_fault(pattern: Cause) -> bool:
    """Where rounding errors are largest follows from the data, so a mere place is no such sign."""
    return pattern.topic not in ("no-pattern", "slices", "border")


def extent_of(comparisons: Comparisons) -> tuple[Cause, ...]:
    """How wrong the worst tensor is."""
    if not comparisons or (failed := worst_of(comparisons)).misshapen or failed.passes:
        return ()
    at = index_of(failed.shares)
    got, exact, wrong = failed.got[tuple(at)], failed.exact[tuple(at)], int(np.count_nonzero(failed.shares > 1))
    facts = {"wrong": wrong, "size": failed.got.size, "at": at, "got": got, "exact": exact, "score": failed.score}
    return (Cause("on-average" if failed.fails_on_average else "elements", facts),)


def index_of(mask: Array) -> list[int]:
    """The position of the largest element."""
    return [int(i) for i in np.unravel_index(np.argmax(mask), mask.shape)]


def _location(comparison: Comparison) -> Cause | None:
    """None if the wrong elements are scattered, or everywhere."""
    bad = comparison.shares > 1
    total = int(bad.sum())
    if total == 1 and bad.size > 1:
        return cause("last-element") if bad.reshape(-1)[-1] else cause("one-element", at=index_of(bad))
    if not total:
        return None
    ranges = []
    for axis, size in enumerate(bad.shape):
        hit = np.flatnonzero(bad.any(tuple(other for other in range(bad.ndim) if other != axis)))
        # Scattered elements would crowd into these few indices with probability (share) ** total.
        if hit.size < size and hit[-1] - hit[0] + 1 == hit.size and (hit.size / size) ** (total - 1) <= 1e-3:
            ranges.append((axis, int(hit[0]), int(hit[-1])))
    if ranges:
        return cause("slices", shape=bad.shape, ranges=ranges)
    if bad.ndim >= 3 and min(bad.shape[2:]) >= 3 and total >= _TELLING:
        inner = bad[(slice(None),) * 2 + (slice(1, -1),) * (bad.ndim - 2)]
        if not inner.any() and (1 - inner.size / bad.size) ** total < 1e-3:
            return cause("border")
    first = np.flatnonzero(bad)[0]
    return cause("tail", count=total) if first + total == bad.size and first and total >= _TELLING else None


def _content(comparison: Comparison) -> Cause | None:
    """A rule that gives every wrong element's value."""
    bad = comparison.shares > 1
    if comparison.got.dtype.kind in "OUSc" or not bad.any():
        return None
    got, exact = comparison.got[bad].astype(np.float64), comparison.exact[bad].astype(np.float64)
    allowance = np.broadcast_to(comparison.bound, bad.shape)[bad]
    if np.isnan(got).all() or np.isinf(got).all():
        return cause("non-finite", what="NaN" if np.isnan(got[0]) else "infinity", exact=exact[0])
    if not np.isfinite(exact).any():
        return cause("finite", got=got[0], exact=exact[0])
    if not got.any():
        return cause("zeros")
    if np.median(np.abs(got)) <= _NOTHING * np.median(np.abs(exact)):
        return cause("unwritten")
    if got.size < _TELLING:
        return None
    if (got == got[0]).all() and np.unique(exact).size > 1:
        return cause("filler", value=got[0])
    # Errors within the bound, which fail only on average, would fit any rearrangement or offset.
    for found, rearranged in () if comparison.fails_on_average else _rearrangements(comparison.exact):
        if worst(scores(distance(got, rearranged[bad].astype(np.float64)), np.max(allowance))) <= 1:
            return found
    if not is_float(comparison.got.dtype):
        return cause("off-by-one") if (np.abs(got - exact) == 1).all() and comparison.got.itemsize < 8 else None
    return _factor_or_offset(comparison)


@np.errstate(all="ignore")
def _factor_or_offset(comparison: Comparison) -> Cause | None:
    """It must bring every wrong element within its bound, and take away most of their error."""
    bad = comparison.shares > 1
    got, exact = comparison.got[bad].astype(np.float64), comparison.exact[bad].astype(np.float64)
    bound = np.broadcast_to(comparison.bound, bad.shape)[bad]
    margin = 2 * bound + np.abs(got) * 2 * FLOAT32.u  # the backend rounds once more when it applies either

    def fits(residual: Array, gain: float = 1) -> bool:
        return bool(
            np.all(np.abs(residual) <= margin * gain) and np.abs(residual).sum() < np.abs(got - exact).sum() / 3
        )

    weights = np.maximum(bound, FLOAT32.tiny) ** -2.0
    factor = float(np.sum(weights * got * exact) / np.sum(weights * exact * exact))
    for short in (float(f"{factor:.{digits}g}") for digits in range(1, 9)):  # no more digits than the data support
        if fits(got - short * exact, max(1, abs(short))):
            return cause("factor", factor=short)
    offset = float(np.sum(weights * (got - exact)) / np.sum(weights))
    return cause("offset", offset=offset) if fits(got - offset - exact) else None


def _rearrangements(exact: Array) -> Iterator[tuple[Cause, Array]]:
    long = [axis for axis, size in enumerate(exact.shape) if size > 1]
    for first, second in combinations(long, 2):
        yield cause("transposed", first=first, second=second), exact.swapaxes(first, second).reshape(exact.shape)
    if len(long) > 2 and exact.ndim > 3:  # with fewer axes this is a swap
        yield cause("channels-last"), np.moveaxis(exact, 1, -1).reshape(exact.shape)
        yield cause("read-channels-last"), np.moveaxis(exact.reshape(len(exact), *exact.shape[2:], -1), -1, 1)
    for axis in long:
        for step in (1, -1):
            yield cause("shifted", axis=axis, rank=exact.ndim), np.roll(exact, step, axis)


def _through_float(failed: Comparison) -> Cause | None:
    """Integer results that a narrower or a floating type has cut down."""
    if failed.exact.dtype.kind not in "iu" or failed.got.dtype.kind not in "iu":
        return None
    bad = failed.shares > 1
    got, size = failed.got[bad], np.abs(failed.exact[bad].astype(np.float64))
    for dtype, bits in ((np.float32, 24), (np.float64, 53)):
        with np.errstate(invalid="ignore"):
            on_grid = np.array_equal(got.astype(dtype).astype(got.dtype), got)
        if on_grid and np.all(size > 2.0**bits) and np.all(failed.gap[bad] <= size * 2.0 ** (4 - bits)):
            return cause("through-float", type=np.dtype(dtype).name, bits=bits)
    is_32_bits = failed.exact.itemsize == 8 and np.array_equal(got.astype(np.int32), got) and np.all(size >= 2.0**31)
    return cause("int32") if is_32_bits else None
