"""Random operators. A draw cannot be recomputed, so the backend's own is accepted if it is a plausible one.

Each `value` is a draw that is the same on every call. Each `choose` returns the backend's draw if it lies in the
support and passes a test of its distribution, and otherwise that plain draw, which the backend's then fails to match.
The tests rest on inequalities that hold for every sample size.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ulpine.numerics.formats import Array, DType, format_of
from ulpine.ops.arguments import bounded, declared, observed, type_attr
from ulpine.ops.record import Call, Case, Result, Value, operator
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, filled, some_shape

# The chance that one test rejects a right draw. No node takes more than three tests, which keeps it under 1e-9.
FALSE_ALARM = 1e-10


def _always(_: Call) -> bool:
    return True


def _generator(call: Call) -> Rng:
    """Seeded by the node's outputs, so that two random nodes of one graph draw differently."""
    return np.random.default_rng(zlib.crc32(ascii(call.node.outputs).encode()))


def deviation(weight: float, tests: int = 1) -> float:
    """How far a sum of independent terms strays from its mean, given the sum of their squared ranges (Hoeffding).

    With the number of samples as `weight` it also bounds how far any cumulative count strays (Dvoretzky, Kiefer and
    Wolfowitz).
    """
    return math.sqrt(weight * math.log(2 * max(tests, 1) / FALSE_ALARM) / 2)


def _drawn(value: Array, dtype: DType, plausible: Callable[[Array], bool]) -> Result:
    def choose(outputs: Sequence[Value]) -> Array:
        got = observed(outputs, 0, value.shape)
        return got if got is not None and (got.size == 0 or plausible(got)) else value

    return Result(value, dtype=dtype, choose=choose)


def follows(draw: Array, cumulative: Callable[[Array], Array], dtype: DType) -> bool:
    """Whether a draw follows a continuous distribution, up to the grid of its type."""
    grid, ordered = format_of(dtype), np.sort(draw, axis=None)
    blur = 2 * grid.u * np.maximum(np.abs(ordered), grid.tiny)
    counts = np.arange(ordered.size)
    excess = counts + 1 - ordered.size * cumulative(ordered + blur)
    lack = ordered.size * cumulative(ordered - blur) - counts
    # A generator may fill only the significand, which leaves steps of 2u in probability.
    return bool(max(excess.max(), lack.max()) <= deviation(ordered.size) + 2 * grid.u * ordered.size)


def _layout(call: Call) -> tuple[tuple[int, ...], DType]:
    if call.node.op.endswith("Like"):
        return call.values[0].shape, type_attr(call, "dtype", declared(call, 0))
    return bounded(call.attr("shape")), type_attr(call, "dtype", np.float32)


def _draw_cases(like: bool, first: str, second: str) -> Callable[[Rng], Iterator[Case]]:
    def cases(rng: Rng) -> Iterator[Case]:
        for attrs in ({}, {first: rng.uniform(-3, 0), second: rng.uniform(0.5, 3)}):
            shape = [between(rng, 20, 60), between(rng, 20, 60)]
            yield Case([filled(rng, shape)], attrs) if like else Case([], {**attrs, "shape": shape})

    return cases


@operator("RandomUniform", cases=_draw_cases(False, "low", "high"), random=_always)
@operator("RandomUniformLike", cases=_draw_cases(True, "low", "high"), random=_always)
def random_uniform(call: Call) -> Result:
    shape, dtype = _layout(call)
    low, high = sorted((call.attr("low", 0.0), call.attr("high", 1.0)))
    margin = 2 * format_of(dtype).u * (abs(low) + abs(high))

    def plausible(got: Array) -> bool:
        inside = low - margin * (low != 0) <= got.min() and got.max() <= high + margin
        return inside and (low == high or follows(got, lambda x: np.clip((x - low) / (high - low), 0, 1), dtype))

    return _drawn(_generator(call).uniform(low, high, shape).astype(dtype), dtype, plausible)


@operator("RandomNormal", cases=_draw_cases(False, "mean", "scale"), random=_always)
@operator("RandomNormalLike", cases=_draw_cases(True, "mean", "scale"), random=_always)
def random_normal(call: Call) -> Result:
    shape, dtype = _layout(call)
    mean, scale = call.attr("mean", 0.0), abs(call.attr("scale", 1.0))

    def plausible(got: Array) -> bool:
        from scipy.special import ndtr

        # A normal variable passes z deviations with a chance under 2·exp(−z²/2).
        farthest = scale * math.sqrt(2 * math.log(2 * got.size / FALSE_ALARM)) + 2 * format_of(dtype).u * abs(mean)
        inside = bool(np.abs(got - mean).max() <= farthest)
        return inside and (scale == 0 or follows(got, lambda x: ndtr((x - mean) / scale), dtype))

    return _drawn(_generator(call).normal(mean, scale, shape).astype(dtype), dtype, plausible)


def _fair(hits: Array, chance: Array, grain: float) -> bool:
    """Whether independent events came about as their chances say: overall, and more often where they are likelier.

    `grain` is how far the backend's rounding can move a chance.
    """
    surprise = hits - chance
    for weights in (np.ones(surprise.shape), np.broadcast_to(chance - np.mean(chance), surprise.shape)):
        if abs(np.sum(weights * surprise)) > deviation(float(np.sum(weights**2))) + grain * np.abs(weights).sum():
            return False
    return True


@operator("Bernoulli", cases=lambda rng: [Case([rng.random((40, 50), np.float32)])], random=_always)
def bernoulli(call: Call) -> Result:
    chance, dtype = call[0], type_attr(call, "dtype", declared(call, 0))

    def plausible(got: Array) -> bool:
        possible = np.where(got == 1, chance > 0, (got == 0) & (chance < 1))
        return bool(possible.all()) and _fair(got, chance, 2 * format_of(declared(call, 0)).u)

    return _drawn(np.asarray(_generator(call).random(chance.shape) < chance).astype(dtype), dtype, plausible)


def _multinomial_cases(rng: Rng) -> Iterator[Case]:
    yield Case([filled(rng, some_shape(rng, 2, 2))], {"sample_size": between(rng, 200, 900)})


@operator("Multinomial", cases=_multinomial_cases, random=_always)
def multinomial(call: Call) -> Result:
    logits, dtype = call[0], type_attr(call, "dtype", np.int32)
    rows, classes = logits.shape
    _, samples = bounded([rows, call.attr("sample_size", 1)])
    cumulative = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
    cumulative /= cumulative[:, -1:]

    def plausible(got: Array) -> bool:
        if got.dtype.kind not in "iu" or got.min() < 0 or got.max() >= classes:
            return False
        if np.isneginf(np.take_along_axis(logits, got, 1)).any():
            return False
        counts = np.array([np.bincount(row, minlength=classes) for row in got])
        stray = counts.cumsum(1) - samples * cumulative
        grain = 4 * format_of(declared(call, 0)).u * samples
        in_each_row = np.abs(stray).max() <= deviation(samples, rows) + grain
        return bool(in_each_row and np.abs(stray.sum(0)).max() <= deviation(got.size, classes) + grain * rows)

    rng = _generator(call)
    draws = [np.searchsorted(row, rng.random(samples), "right") for row in cumulative]
    return _drawn(np.array(draws, dtype).reshape(rows, samples), dtype, plausible)


def _drop_ratio(call: Call) -> float:
    """The share of elements that a Dropout drops: none unless it is told to train."""
    if not (call.has(2) and call[2].item()):
        return 0.0
    return float(call[1].item()) if call.has(1) else 0.5


def _dropout_cases(rng: Rng) -> Iterator[Case]:
    x, ratio = filled(rng, [between(rng, 20, 60), 50]), np.array(rng.uniform(0.1, 0.8), np.float32)
    yield Case([x], {"ratio": 0.3}, opset=10)
    yield Case([x, ratio], constant=(1,), outputs=2)
    for outputs in (1, 2):
        yield Case([x, ratio, np.array(True)], constant=(1, 2), outputs=outputs)


@operator("Dropout", cases=_dropout_cases, random=lambda call: _drop_ratio(call) != 0)
def dropout(call: Call) -> list[Result]:
    ratio, shape = _drop_ratio(call), call.values[0].shape
    if ratio:
        return _dropped(call, ratio)
    mask = np.broadcast_to(np.ones((), bool if call.opset >= 10 else declared(call, 0)), shape)
    # Only opset 12 says what the mask holds outside training.
    return [Result(call.values[0]), Result(mask, None if call.opset >= 12 else lambda _: np.inf)]


def _dropped(call: Call, ratio: float) -> list[Result]:
    if not 0 < ratio < 1:
        raise ValueError(f"the ratio {ratio} is outside [0, 1)")
    scaled = np.asarray(call[0] / (1 - ratio))
    plain = np.asarray(_generator(call).random(scaled.shape) >= ratio)
    grid = format_of(declared(call, 0))

    def choose_mask(outputs: Sequence[Value]) -> Array:
        mask, telling = observed(outputs, 1, scaled.shape), np.ones(scaled.shape, bool)
        if mask is None and (got := observed(outputs, 0, scaled.shape)) is not None:
            # A zero says nothing of the mask where the input was zero, or small enough to be flushed.
            telling = np.isfinite(scaled) & (np.abs(call[0]) >= grid.tiny)
            mask = (got != 0) & ~(np.isnan(got) & np.isinf(scaled))
        if mask is None or not _fair(mask[telling].astype(np.float64), np.array(1 - ratio), 2 * grid.u):
            return plain
        return mask.astype(bool)

    def choose(outputs: Sequence[Value]) -> Array:
        got = observed(outputs, 0, scaled.shape)
        # Dropping an infinity or a NaN gives zero by selection and NaN by multiplication.
        dropped = 0 if got is None else np.where(np.isnan(got) & ~np.isfinite(scaled), np.nan, 0)
        return np.where(choose_mask(outputs), scaled, dropped)

    # The scale takes a subtraction and a division.
    output = Result(np.where(plain, scaled, 0), lambda rounding: 2 * rounding.u * np.abs(scaled), choose=choose)
    return [output, Result(plain, choose=choose_mask)]
