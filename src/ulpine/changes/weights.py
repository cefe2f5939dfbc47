"""Finding the original's weight of which a weight is a rounding, so that the rest can be judged without that loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ulpine.changes.ideal import Rounded
from ulpine.changes.original import Original
from ulpine.judge.precision.arithmetic import is_small_whole
from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import FLOAT32, Array, converted

# Draws how far a tensor may be from what it stands for.
Doubt: TypeAlias = Callable[[np.random.Generator], Array]

_FEW = 16  # elements: so short a constant may be within a step of several of the original's
_SLACK = 4 * FLOAT32.u  # of the tool's own arithmetic, as a share of the weight
_GLANCE = 48  # rows and columns by which the weight's likeliest source is chosen
# GPTQ and its kin round some weights the other way, to cancel the error of others. Rounding to nearest errs by 0.58
# half steps in the root mean square, and a zero point that is off by one by 2.
_OPTIMISED_RMS, _OPTIMISED_MOST = 1.2, 4


@dataclass(frozen=True)
class Restored:
    value: Array
    source: str | None  # the original's weight, if the value is that and no multiple of it
    doubt: Doubt | None
    sources: tuple[str, ...] = ()  # the original's weights from which it was made


def uniform(half_step: Array, shape: tuple[int, ...]) -> Doubt:
    """As the judge's noise, each draw is half the bound or more."""

    def draw(rng: np.random.Generator) -> Array:
        share = rng.random(shape, np.float32) - np.float32(0.5)
        return np.asarray(half_step * (share + np.copysign(np.float32(0.5), share)))

    return draw


def restored(value: Array, rounded: Rounded, original: Original) -> Restored:
    """A value that rounds to this one. If the original has none, the value itself, with the doubt of its step."""
    value = converted(value, np.float32)
    found = _whole(value, rounded, original) or _by_parts(value, rounded, original)
    if found is None:
        if any(_is_shifted(value, rounded, weight) for _, weight in _nearest(value, original)):
            return Restored(value, None, None)
        return Restored(value, None, uniform(rounded.half_step, value.shape))
    if value.size < _FEW and not (is_small_whole(value) and rounded.codes is None):
        return Restored(found.value, found.source, uniform(2 * rounded.half_step, value.shape), found.sources)
    return found


def _whole(value: Array, rounded: Rounded, original: Original) -> Restored | None:
    half = rounded.half_step + _SLACK * finite_part(np.abs(value))
    nearest = list(_nearest(value, original))
    for name, weight in nearest:
        if np.all((np.abs(value - weight) <= half) | (value == weight)):
            return Restored(weight, name, None, (name,))
    if rounded.codes is not None and value.size >= _FEW:  # a symmetric range has no code for one of its ends
        half = half + _at_ends(rounded.codes) * rounded.half_step
        for name, weight in nearest:
            if np.all(np.abs(value - weight) <= half):
                return Restored(weight, name, None, (name,))
    if value.ndim < 2 or value.size < _FEW:
        return None
    for axis in (0, value.ndim - 1):
        for name, weight in _most_alike(value, axis, original):
            if found := _multiple(value, half, weight, axis):
                return Restored(found[0], None, found[1], (name,))
    return next((Restored(w, name, None, (name,)) for name, w in nearest if _is_optimised(value, rounded, w)), None)


def _by_parts(value: Array, rounded: Rounded, original: Original) -> Restored | None:
    """Fused attention and gated layers hold two or three of the original's weights side by side."""
    for count in (3, 2):
        if value.ndim and value.shape[-1] % count == 0 and value.size >= count * _FEW:
            halves = np.split(np.broadcast_to(rounded.half_step, value.shape), count, -1)
            codes = [None] * count if rounded.codes is None else np.split(rounded.codes, count, -1)
            found = map(_whole, np.split(value, count, -1), map(Rounded, halves, codes), [original] * count)
            parts = list(iter(lambda found=found: next(found, None), None))  # type: ignore[misc]
            if len(parts) == count:
                return _side_by_side(parts)
    return None


def _side_by_side(parts: list[Restored]) -> Restored:
    def draw(rng: np.random.Generator) -> Array:
        return np.concatenate([part.doubt(rng) if part.doubt else 0 * part.value for part in parts], -1)

    whole = np.concatenate([part.value for part in parts], -1)
    return Restored(whole, None, draw if any(p.doubt for p in parts) else None, sum((p.sources for p in parts), ()))


def _nearest(value: Array, original: Original) -> Iterator[tuple[str, Array]]:
    """The original's constant that is nearest to the value, and that to its transpose."""
    for is_transposed in (False, True)[: 1 + (value.ndim == 2)]:
        mine = value.T if is_transposed else value
        distances = {name: d for name, d in original.distances(mine).items() if name in original.side.static}
        if value.size == 1:  # beside zero, relative distances are all alike
            distances = {name: abs(float(original[name].item()) - value.item()) for name in distances}
        if distances:
            name = min(distances, key=distances.__getitem__)
            weight = original[name] if original[name].shape == mine.shape else original[name].reshape(mine.shape)
            yield name, converted(weight.T if is_transposed else weight, np.result_type(np.float32, weight.dtype))


def _most_alike(value: Array, axis: int, original: Original) -> list[tuple[str, Array]]:
    """The weight whose channels along this axis point most nearly the same way."""

    def directions(x: Array) -> Array:
        rows = np.moveaxis(x, axis, 0)[:_GLANCE, :_GLANCE]
        rows = rows.reshape(len(rows), -1).astype(np.float64)
        return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-300))

    constants = [(name, original[name]) for name in original.of_size(value) if name in original.side.static]
    laid_out = [(name, x) for name, w in constants for x in (w, w.T)[: 1 + (w.ndim == 2)] if x.shape == value.shape]
    mine = directions(value)
    best = sorted(laid_out, key=lambda entry: -np.abs((directions(entry[1]) * mine).sum(1)).sum())[:1]
    return [(name, converted(weight, np.float32)) for name, weight in best]


def _multiple(value: Array, half: Array, weight: Array, axis: int) -> tuple[Array, Doubt] | None:
    """The weight times the factor that puts every element within its half step: one factor, or one for each channel.

    That is how codes without their scale relate to a weight, and so does a weight with a norm folded into it.
    """
    others = tuple(index for index in range(value.ndim) if index != axis)
    ratio, reach = value / weight, half / np.abs(weight)
    low = np.fmax.reduce(ratio - reach, others, keepdims=True)
    high = np.fmin.reduce(ratio + reach, others, keepdims=True)
    if (most := np.fmax.reduce(low, None)) <= (least := np.fmin.reduce(high, None)):
        low, high = np.asarray(most), np.asarray(least)
    factor, width = (np.nan_to_num(x / 2, posinf=0, neginf=0) for x in (low + high, high - low))
    multiple = weight * factor
    if np.any(width < 0) or not np.all(np.abs(value - multiple) <= half + _SLACK * np.abs(value)):
        return None
    of_factor = uniform(width, factor.shape)
    return multiple, lambda rng: weight * of_factor(rng)


def _at_ends(codes: Array) -> Array:
    codes = codes if codes.dtype.kind in "iu" else codes.astype(np.float32)
    return np.asarray((codes == codes.min()) | (codes == codes.max()))


def _is_shifted(value: Array, rounded: Rounded, weight: Array) -> bool:
    """Whether it is a rounding of the weight, but for one offset. No rounding does that, so it gets no doubt."""
    errors = np.nan_to_num((value - weight) / rounded.half_step)
    return value.size >= _FEW and bool(errors.std() <= _OPTIMISED_RMS < abs(errors.mean()))


def _is_optimised(value: Array, rounded: Rounded, weight: Array) -> bool:
    if rounded.codes is None:
        return False
    errors = np.nan_to_num((value - weight) / rounded.half_step)
    is_clipped = _at_ends(rounded.codes) & (np.abs(weight) > np.abs(value)) & (weight * value > 0)
    is_small = np.sqrt(np.mean(np.square(errors))) <= _OPTIMISED_RMS
    return bool(is_small and np.abs(errors[~is_clipped]).max(initial=0) <= _OPTIMISED_MOST)
