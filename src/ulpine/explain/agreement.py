"""How near outputs are to their reference: top-1, cosine and signal-to-noise ratio."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from ulpine.graph.data.decoder import is_present
from ulpine.judge.comparison import Tensors, pairs
from ulpine.judge.results import Agreement, SampleResult
from ulpine.numerics.compare import magnitude, unmasked
from ulpine.numerics.formats import Array, converted, is_float

_FEWEST_CLASSES = 10  # of an output whose name does not say what it holds
_SCORES = ("logit", "prob", "softmax")
_NOT_SCORES = ("embed", "pool", "hidden", "feat", "grad", "audio", "wave")


def measure(name: str, got: Tensors, reference: Tensors) -> SampleResult:
    """The figures of one sample, over the outputs that the reference has."""
    return sample_result(name, agreements(got, reference))


def agreements(got: Tensors, reference: Tensors) -> list[Agreement]:
    """An output that `got` lacks agrees in nothing."""
    return [
        agreement(*pair) for name, value in reference.items() for pair in pairs(name, got.get(name, np.zeros(0)), value)
    ]


def sample_result(name: str, outputs: Iterable[Agreement]) -> SampleResult:
    """A decoder's cache is no part of its answer. The top-1 is that of scores and labels, or else of the numbers."""
    every = list(outputs)
    answers = [one for one in every if one.kind != "cache"] or every
    classes = [one for one in answers if one.rows and one.kind in ("scores", "labels")]
    ranked = classes or [one for one in answers if one.rows]
    worst = max(ranked, key=lambda one: (one.changed / one.rows, one.kind == "scores"), default=None)
    return SampleResult(
        name,
        max((one.error for one in answers), default=None),
        _lowest([one.cosine for one in answers]),
        _lowest([one.snr for one in answers]),
        worst.rows if worst else 0,
        worst.changed if worst else 0,
        bool(classes),
    )


def _lowest(figures: Sequence[float | None]) -> float | None:
    return min((figure for figure in figures if figure is not None), default=None)


def looks_like_scores(name: str, x: Array) -> bool:
    if not x.ndim or not x.size or x.shape[-1] < 2:
        return False
    lower = name.lower()
    is_unnamed = x.ndim <= 2 and not any(word in lower for word in _NOT_SCORES)
    return any(word in lower for word in _SCORES) or (is_unnamed and x.shape[-1] >= _FEWEST_CLASSES)


@np.errstate(all="ignore")
def agreement(name: str, got: Array, reference: Array) -> Agreement:
    kind = _kind(name, reference)
    if got.shape != reference.shape:
        return Agreement(name, kind, math.inf, -1.0, -math.inf, 1, 1)
    if kind == "labels":
        changed = int(np.count_nonzero(got != reference))
        return Agreement(name, kind, float(changed > 0), rows=reference.size, changed=changed)
    mine, right = (_numbers(x) for x in (got, reference))
    return Agreement(name, kind, *_distances(mine, right), *(_top1(mine, right) if kind != "cache" else (0, 0, ())))


def _kind(name: str, x: Array) -> Literal["scores", "numbers", "labels", "cache"]:
    is_quantised = x.dtype.kind in "iu" and x.itemsize == 1
    if not (is_float(x.dtype) or is_quantised or x.dtype.kind == "c"):
        return "labels"
    return "cache" if is_present(name) else "scores" if looks_like_scores(name, x) else "numbers"


def _numbers(x: Array) -> Array:
    return converted(np.stack([x.real, x.imag]) if x.dtype.kind == "c" else x, np.float64)


def _distances(got: Array, reference: Array) -> tuple[float, float | None, float | None]:
    """The error, the cosine and the ratio. Where both hold the same NaN, infinity or mask, there is no signal."""
    if not reference.size:
        return 0.0, None, None
    same = (got == reference) | (np.isnan(got) & np.isnan(reference))
    signal = ~(same & ~np.isfinite(reference)) & (unmasked(reference) | unmasked(got))
    got, reference = got[signal], reference[signal]
    if not reference.size:
        return 0.0, None, None
    if not (np.isfinite(got).all() and np.isfinite(reference).all()):
        return math.inf, -1.0, -math.inf
    scale = max(magnitude(reference), magnitude(got)) or 1.0  # so that no square overflows
    got, reference = got / scale, reference / scale
    gap = got - reference
    if not (noise := float(gap @ gap)):
        return 0.0, 1.0, math.inf
    power, lengths = float(reference @ reference), np.linalg.norm(got) * np.linalg.norm(reference)
    cosine = float(np.clip(got @ reference / lengths, -1, 1)) if lengths else 0.0
    snr = 10 * (math.log10(power) - math.log10(noise)) if power else -math.inf
    return magnitude(gap) / (magnitude(reference) or 1.0), cosine, snr


def classes_last(x: Array) -> Array:
    """A map of scores has its classes first or last. Its sides are alike, or else longer than that axis."""
    if x.ndim < 4 or x.shape[1] < 2:
        return x
    is_last = x.shape[-1] > 1 and x.shape[-1] != x.shape[-2] and (x.shape[1] == x.shape[2] or x.shape[-1] < x.shape[1])
    return x if is_last else np.moveaxis(x, 1, -1)


def _top1(got: Array, reference: Array) -> tuple[int, int, tuple[int, ...]]:
    """Along the classes, or the last axis that is longer than 1. A row with a NaN agrees with none."""
    got, reference = classes_last(got), classes_last(reference)
    length = next((size for size in reversed(reference.shape) if size != 1), 1)
    if length < 2 or not reference.size:
        return 0, 0, ()
    mine, right = (x.reshape(-1, length) for x in (got, reference))
    top, best = (np.where(np.isnan(x).any(1), -1, x.argmax(1)) for x in (mine, right))
    changed = np.flatnonzero((top != best) | (top < 0))
    first = (int(changed[0]), int(top[changed[0]]), int(best[changed[0]])) if changed.size else ()
    return len(best), changed.size, first
