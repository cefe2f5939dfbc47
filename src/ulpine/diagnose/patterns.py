"""What the wrong elements have in common: where they are, and what they hold."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from ulpine.diagnose.ruling import Comparison
from ulpine.numerics.compare import distance, scores, worst
from ulpine.numerics.formats import Array, is_float

# A rule with a free parameter fits a handful of elements by chance.
_TELLING = 4


def location(comparison: Comparison) -> tuple[str, str] | None:
    """A name for where the wrong elements lie, and the same in words; None if they are scattered or everywhere."""
    bad = comparison.shares > 1
    total = int(bad.sum())
    if total == 1 and bad.size > 1:
        if bad.reshape(-1)[-1]:
            return "last", "only the last element is wrong"
        return "one", f"only one element is wrong, at {index_of(bad)}"
    places = []
    for axis, size in enumerate(bad.shape):
        hit = np.flatnonzero(bad.any(tuple(other for other in range(bad.ndim) if other != axis)))
        # Scattered elements would crowd into these few indices with probability (share) ** total.
        if hit.size == size or hit[-1] - hit[0] + 1 != hit.size or (hit.size / size) ** (total - 1) > 1e-3:
            continue
        noun = _noun(axis, bad.ndim)
        if hit[-1] == size - 1 and hit.size == 1:
            places.append(f"the last {noun}")
        elif hit[-1] == size - 1:
            tile = int(hit[0]) & -int(hit[0])  # the largest power of two that divides the first wrong index
            partial = f" (the partial last tile of {tile})" if tile > hit.size and tile >= 4 else ""
            places.append(f"the last {hit.size} {_plural(noun)}{partial}")
        else:
            places.append(f"{noun} {hit[0]}" if hit.size == 1 else f"{_plural(noun)} {hit[0]} to {hit[-1]}")
    if places:
        return "slice", f"wrong only in {' of '.join(reversed(places))}"
    if bad.ndim >= 3 and min(bad.shape[2:]) >= 3 and total >= _TELLING:
        inner = bad[(slice(None),) * 2 + (slice(1, -1),) * (bad.ndim - 2)]
        if not inner.any() and (1 - inner.size / bad.size) ** total < 1e-3:
            return "border", "wrong only at the border"
    flat = np.flatnonzero(bad)
    if flat[0] + total == bad.size and flat[0] and total >= _TELLING:
        return "tail", f"only the last {total:,} elements are wrong"
    return None


def content(comparison: Comparison) -> tuple[str, str] | None:
    """A name for a rule that gives every wrong element's value, and the same in words."""
    if comparison.got.dtype.kind in "OUSc":
        return None
    bad = comparison.shares > 1
    got, exact = comparison.got[bad].astype(np.float64), comparison.exact[bad].astype(np.float64)
    allowance = np.broadcast_to(comparison.allowance, bad.shape)[bad]
    if np.isnan(got).all() or np.isinf(got).all():
        what = "NaN" if np.isnan(got[0]) else "infinity"
        return "non-finite", f"it gives {what} where the exact result is {exact[0]:.6g}"
    if not np.isfinite(exact).any():
        return "finite", f"it gives finite values, such as {got[0]:.6g}, where the exact result is {exact[0]}"
    if not got.any():
        return "zeros", "the wrong elements are zero, as if they were never written"
    if got.size < _TELLING:
        return None
    if (got == got[0]).all() and np.unique(exact).size > 1:
        return "filler", f"the wrong elements all hold {got[0]:.6g}"
    for name, words, rearranged in _rearrangements(comparison.exact):
        if worst(scores(distance(got, rearranged[bad].astype(np.float64)), np.max(allowance))) <= 1:
            return name, words
    if not is_float(comparison.got.dtype):
        off_by_one = (np.abs(got - exact) == 1).all() and comparison.got.itemsize < 8
        return ("one-off", "the wrong elements are off by one") if off_by_one else None
    with np.errstate(all="ignore"):
        weights = np.maximum(allowance, np.finfo(np.float32).tiny) ** -2.0
        factor = float(np.sum(weights * got * exact) / np.sum(weights * exact * exact))
        offset = float(np.average(got - exact, weights=weights))
        # The backend rounds once more when it applies the factor or the offset.
        margin = 2 * allowance + np.abs(got) * 2.0**-23
        for short in (float(f"{factor:.{digits}g}") for digits in range(1, 9)):  # no more digits than the data support
            if np.all(np.abs(got - short * exact) <= margin * max(1, abs(short))) and short != 1:
                return "factor", f"the result is off by a constant factor of {short:.8g}"
        if np.all(np.abs(got - offset - exact) <= margin):
            return "offset", f"the result is off by a constant offset of {offset:.4g}"
    return None


def index_of(mask: Array) -> list[int]:
    """The position of the largest element."""
    return [int(i) for i in np.unravel_index(np.argmax(mask), mask.shape)]


def _rearrangements(exact: Array) -> Iterator[tuple[str, str, Array]]:
    long = [axis for axis, size in enumerate(exact.shape) if size > 1]
    for first, second in combinations(long, 2):
        words = f"the result is transposed: axes {first} and {second} are swapped"
        yield "transposed", words, exact.swapaxes(first, second).reshape(exact.shape)
    if len(long) > 2 and exact.ndim > 3:  # with fewer axes this is a swap
        yield "layout", "the values are stored with the channels last", np.moveaxis(exact, 1, -1).reshape(exact.shape)
        reordered = np.moveaxis(exact.reshape(len(exact), *exact.shape[2:], -1), -1, 1)
        yield "layout", "the values are reordered as if their channels had been stored last", reordered
    for axis in long:
        for step in (1, -1):
            words = f"the values are shifted by one {_noun(axis, exact.ndim)}"
            yield "shifted", words, np.roll(exact, step, axis)


def _noun(axis: int, rank: int) -> str:
    if rank >= 2 and axis >= rank - 2:
        return "row" if axis == rank - 2 else "column"
    if rank == 1:
        return "element"
    return {0: "batch item", 1: "channel"}.get(axis, f"axis-{axis} slice")


def _plural(noun: str) -> str:
    return f"{noun}s"
