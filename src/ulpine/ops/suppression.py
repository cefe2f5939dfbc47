"""NonMaxSuppression: keeping the best of boxes that overlap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ulpine.numerics.formats import Array, format_of
from ulpine.ops.arguments import declared, delivered
from ulpine.ops.record import Call, Case, Result, Value, operator
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, int64s


@dataclass(frozen=True)
class _Rule:
    most: int
    overlap: float
    least_score: float
    u: float


def _corners(boxes: Array, centred: bool) -> tuple[Array, Array]:
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        first, second = first - second / 2, first + second / 2
    return np.minimum(first, second), np.maximum(first, second)


def _overlaps(low: Array, high: Array, box: int, others: Array, u: float) -> tuple[Array, Array]:
    """The intersection over union of one box with others, and its rounding error."""
    sides = np.maximum(np.minimum(high[box], high[others]) - np.maximum(low[box], low[others]), 0)
    own, theirs = high[box] - low[box], high[others] - low[others]
    shared = sides.prod(1)
    union = own.prod() + theirs.prod(1) - shared
    ratio = np.where(shared > 0, shared / union, 0)
    # A side is the difference of two corners, each rounded, so it is off by up to 4u of the farthest coordinate.
    # An area is then off by that times the sum of its sides, and the ratio has four areas in it.
    farthest = np.maximum(np.abs(low[box]), np.abs(high[box])).max() + theirs.max(1)
    error = 4 * u * farthest * (own.sum() + theirs.sum(1) + 2 * sides.sum(1)) / union
    return ratio, np.where(shared > 0, error + 4 * u * ratio, 0)


def _select(low: Array, high: Array, scores: Array, rule: _Rule, theirs: Array | None) -> list[int]:
    """The boxes kept for one class. The backend's own, if given, settle equal scores and overlaps at the edge."""
    rank = np.full(len(scores), len(scores))
    eligible = scores > rule.least_score
    if theirs is not None:
        theirs = theirs[(theirs >= 0) & (theirs < len(scores))].astype(np.intp)
        rank[theirs] = np.arange(len(theirs))
    favoured = rank < len(scores)
    eligible |= favoured & (scores == rule.least_score)
    waiting = np.lexsort((rank, -scores))
    waiting = waiting[eligible[waiting]]
    kept: list[int] = []
    while waiting.size and len(kept) < rule.most:
        box, waiting = int(waiting[0]), waiting[1:]
        kept.append(box)
        ratio, error = _overlaps(low, high, box, waiting, rule.u)
        if theirs is not None:
            ratio = ratio + np.where(favoured[waiting], -error, error)
        waiting = waiting[~(ratio > rule.overlap)]
    return kept


def _cases(rng: Rng) -> Iterator[Case]:
    for centred in (0, 1):
        batch, classes, count = between(rng, 1, 2), between(rng, 1, 3), between(rng, 5, 40)
        origin, extent = rng.uniform(0, 10, (2, batch, count, 2))
        boxes = np.concatenate([origin, extent if centred else origin + extent], -1).astype(np.float32)
        scores = rng.random((batch, classes, count), np.float32)
        thresholds = [np.array([rng.uniform(0.1, 0.6)], np.float32) for _ in range(between(rng, 1, 2))]
        yield Case([boxes, scores, int64s([between(rng, 1, 20)]), *thresholds], {"center_point_box": centred}, (2, 3))


@operator("NonMaxSuppression", cases=_cases)
def non_max_suppression(call: Call) -> Result:
    (low, high), scores = _corners(call[0], bool(call.attr("center_point_box"))), call[1]
    most, overlap, least = (
        call[index].item() if call.has(index) and call[index].size else default
        for index, default in ((2, 0), (3, 0.0), (4, -np.inf))
    )
    rule = _Rule(int(most), overlap, least, format_of(declared(call, 0)).u)

    def selection(got: Array | None) -> Array:
        rows = []
        for image, label in np.ndindex(scores.shape[:2]):
            theirs = None if got is None else got[(got[:, 0] == image) & (got[:, 1] == label), 2]
            rows += [
                (image, label, box) for box in _select(low[image], high[image], scores[image, label], rule, theirs)
            ]
        return int64s(rows).reshape(-1, 3)

    def choose(outputs: Sequence[Value]) -> Array:
        got = delivered(outputs, 0)
        return selection(got if got is not None and got.shape[1:] == (3,) else None)

    return Result(selection(None), choose=choose)
