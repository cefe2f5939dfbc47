"""Random operators. A draw cannot be recomputed, so the kernel's own is accepted if it is a plausible one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from ulpine.numerics.formats import Array, format_of, is_float
from ulpine.ops.aten.pointwise import mul, where
from ulpine.ops.aten.rule import Choice, Updates, number, open_choice, rule
from ulpine.ops.randomness import deviation, follows
from ulpine.ops.term import Term

_SAMPLES = 2**14  # of a large draw, evenly spaced. They show shares that are off by 3%
Function = Callable[[Array], Array]


def _uniform(shape: Sequence[int]) -> Array:
    return np.random.default_rng(0).random(shape)


def _drawn(shape: Sequence[int], draw: Callable[[], Array], is_plausible: Callable[[Array], bool]) -> Choice:
    """Its own value is a mere placeholder, since a right draw is needed only to set beside a wrong one."""
    blank = Term(np.broadcast_to(np.zeros(()), shape))
    return open_choice(blank, lambda got: got if not got.size or is_plausible(got) else draw())


def _sample(x: Array) -> Array:
    return np.asarray(x.flat[:: x.size // _SAMPLES | 1])


def _continuous(shape: Sequence[int], cumulative: Function, inverse: Function) -> Choice:
    def is_plausible(got: Array) -> bool:
        low, high = inverse(np.array([0.0, 1.0])).astype(got.dtype)
        if not low <= got.min() <= got.max() <= high:
            return False
        return bool(low == high) or follows(_sample(got).astype(np.float64), cumulative, got.dtype)

    return _drawn(shape, lambda: inverse(_uniform(shape)), is_plausible)


def uniform(shape: Sequence[int], low: float = 0, high: float = 1) -> Choice:
    return _continuous(shape, lambda x: np.clip((x - low) / (high - low), 0, 1), lambda p: low + p * (high - low))


def normal(shape: Sequence[int], mean: Any = 0, spread: Any = 1) -> Term:
    def is_plausible(got: Array) -> bool:
        x, centre, width = (_sample(np.broadcast_to(a, shape)).astype(np.float64) for a in (got, mean, spread))
        blur = 2 * format_of(got.dtype).u * np.abs(x)
        telling = width > 64 * blur  # elsewhere the type's grid is coarser than the test
        scores = (x - centre)[telling] / width[telling]
        is_near = np.all(np.abs(x - centre) <= 9 * width + blur)
        return bool(is_near) and (not scores.size or _is_uniform(special.ndtr(scores), 1 / 64))

    return _drawn(shape, lambda: mean + spread * special.ndtri(_uniform(shape)), is_plausible)


def _is_uniform(shares: Array, grain: float) -> bool:
    stray = np.abs(np.sort(shares) * shares.size - np.arange(shares.size)).max()
    return bool(stray <= deviation(shares.size) + grain * shares.size + 1)


def _values(x: Any) -> Any:
    return x.value if isinstance(x, Term) else x


rule("rand", "held")(lambda shape, **_: uniform(shape))
rule("rand_like", "like")(lambda x, **_: uniform(x.value.shape))
rule("uniform", "like")(lambda x, low, high, **_: uniform(x.value.shape, low, high))
rule("randn", "held")(lambda shape, **_: normal(shape))
rule("randn_like", "like")(lambda x, **_: normal(x.value.shape))
rule("normal_", "like")(lambda x, mean, spread, **_: normal(x.value.shape, mean, spread))


@rule("normal")
def normal_around(mean: Any, spread: Any, shape: Sequence[int] | None = None, **_: Any) -> Term:
    mean, spread = _values(mean), _values(spread)
    return normal(shape or np.broadcast_shapes(np.shape(mean), np.shape(spread)), mean, spread)


@rule("exponential", "like")
def exponential(x: Term, rate: float, **_: Any) -> Term:
    return _continuous(x.value.shape, lambda t: -np.expm1(-rate * t), lambda p: -np.log1p(-p) / rate)


@rule("cauchy", "like")
def cauchy(x: Term, median: float, width: float, **_: Any) -> Term:
    def cumulative(t: Array) -> Array:
        return np.asarray(0.5 + np.arctan((t - median) / width) / np.pi)

    return _continuous(x.value.shape, cumulative, lambda p: median + width * np.tan(np.pi * (p - 0.5)))


@rule("log_normal", "like")
def log_normal(x: Term, mean: float, spread: float, **_: Any) -> Term:
    def cumulative(t: Array) -> Array:
        return np.asarray(special.ndtr((np.log(np.maximum(t, 0)) - mean) / spread))

    return _continuous(x.value.shape, cumulative, lambda p: np.exp(mean + spread * special.ndtri(p)))


def has_chance(got: Array, chance: Any, grain: float = 2.0**-23) -> bool:
    """`grain` is the step in which the kernel holds a chance."""
    ones, chance = got != 0, np.broadcast_to(chance, got.shape)
    is_possible = (got == ones).all() and not np.any(np.where(ones, chance == 0, chance == 1))
    grain = 2 * format_of(got.dtype).u if is_float(got.dtype) else grain
    stray = abs(np.count_nonzero(ones) - chance.sum(dtype=np.float64))
    return bool(is_possible and stray <= deviation(got.size) + grain * got.size)


@rule("bernoulli", "like")
def bernoulli(x: Term, chance: Any = None, **_: Any) -> Term:
    shape, chance = x.value.shape, np.asarray(x.value if chance is None else _values(chance), np.float64)
    return _drawn(shape, lambda: _uniform(shape) < chance, lambda got: has_chance(got, chance))


@rule("native_dropout")
def dropout(x: Term, rate: float, train: bool | None) -> list[Term]:
    if train is False or not rate:
        return [x, Term(np.ones(x.value.shape, bool))]
    kept = mul(x, number(1) / (number(1) - number(rate)) if rate < 1 else number(0))
    mask = _drawn(x.value.shape, lambda: _uniform(x.value.shape) >= rate, lambda got: has_chance(got, 1 - rate))
    return [open_choice(kept, lambda got: kept.value * got[1], takes_all=True), mask]


@rule("rrelu_with_noise")
def random_slopes(x: Term, _: Term, low: float, high: float, training: bool, **__: Any) -> Updates:
    is_sloped = x.value <= 0
    if not training:
        return Updates([where(Term(is_sloped), mul(x, number((low + high) / 2)), x)], {})
    drawn = uniform([int(is_sloped.sum())], low, high)

    def slopes(got: Array) -> Array:
        chosen = np.ones(got.shape)
        chosen[is_sloped] = drawn.choose(got[is_sloped])
        return chosen

    y = open_choice(mul(x, number((low + high) / 2)), lambda got: x.value * got[1], takes_all=True)
    return Updates(
        [replace(y, slack=lambda r: r.u * np.abs(x.value))], {1: open_choice(Term(np.ones(x.value.shape)), slopes)}
    )


def whole(shape: Sequence[int], *bounds: Any) -> Term:
    low, high = (0, *bounds)[-2:]

    def is_plausible(got: Array) -> bool:
        x = _sample(got).astype(np.float64)
        if not (low <= got.min() <= got.max() <= high - (not is_float(got.dtype)) and np.all(x == np.floor(x))):
            return False
        return _is_uniform((x - low + _uniform(x.shape)) / (high - low), 2.0**-7 * is_float(got.dtype))

    return _drawn(shape, lambda: np.floor(low + _uniform(shape) * (high - low)), is_plausible)


rule("randint", "held")(lambda *arguments, **_: whole(arguments[-1], *arguments[:-1]))
rule("randint_like", "like")(lambda x, *bounds, **_: whole(x.value.shape, *map(_values, bounds)))


@rule("random", "like")
def random(x: Term, *bounds: int | None, **_: Any) -> Term:
    dtype = x.value.dtype
    end = (
        2 if dtype.kind == "b" else 2 ** format_of(dtype).bits + 1 if is_float(dtype) else int(np.iinfo(dtype).max) + 1
    )
    return whole(x.value.shape, *(end if bound is None else bound for bound in bounds or [None]))


def _counts(shape: Sequence[int], cumulative: Function, draw: Callable[[], Array]) -> Term:
    def is_plausible(got: Array) -> bool:
        x = got.astype(np.float64)
        upto, below = cumulative(x), cumulative(x - 1)
        is_possible = bool(np.all((x == np.floor(x)) & (upto > below)))
        return is_possible and _is_uniform(_sample(below + (upto - below) * _uniform(shape)), 2.0**-7)

    return _drawn(shape, draw, is_plausible)


@rule("poisson")
def poisson(rates: Term) -> Term:
    def cumulative(counts: Array) -> Array:
        return np.where(counts < 0, 0, special.pdtr(counts, rates.value))

    return _counts(rates.value.shape, cumulative, lambda: np.random.default_rng(0).poisson(rates.value))


@rule("geometric", "like")
def geometric(x: Term, chance: float) -> Term:
    shape = x.value.shape
    return _counts(
        shape, lambda n: 1 - (1 - chance) ** np.maximum(n, 0), lambda: np.random.default_rng(0).geometric(chance, shape)
    )


def _through(shapes: Array, cumulative: Function, draw: Callable[[], Array]) -> Term:
    """A draw whose elements each have a distribution of their own. Small shapes give values that no float holds."""

    def is_plausible(got: Array) -> bool:
        shares = cumulative(got.astype(np.float64))
        return bool(np.all(got >= 0)) and _is_uniform(
            np.where(shapes < 0.5, _uniform(got.shape), shares).ravel(), 2.0**-5
        )

    return _drawn(shapes.shape, draw, is_plausible)


@rule("_standard_gamma")
def gamma(shapes: Term) -> Term:
    a = shapes.value
    return _through(a, lambda x: special.gammainc(a, x), lambda: special.gammaincinv(a, _uniform(a.shape)))


@rule("_sample_dirichlet")
def dirichlet(weights: Term) -> Term:
    """Each element has a beta distribution."""
    a, b = weights.value, weights.value.sum(-1, keepdims=True) - weights.value
    return _through(
        np.minimum(a, b), lambda x: special.betainc(a, b, x), lambda: special.betaincinv(a, b, _uniform(a.shape))
    )


@rule("randperm", "held")
def permutation(count: int, **_: Any) -> Term:
    def is_plausible(got: Array) -> bool:
        is_whole = np.array_equal(np.sort(got), np.arange(count).astype(got.dtype))
        half = got[: count // 2].astype(np.float64)
        return is_whole and (count < 2 or _is_uniform((half + 0.5) / count, 0))

    return _drawn([count], lambda: _uniform([count]).argsort(), is_plausible)


@rule("multinomial")
def multinomial(weights: Term, count: int, replacement: bool, **_: Any) -> Term:
    shares = weights.value / weights.value.sum(-1, keepdims=True)
    shape = (*shares.shape[:-1], count)

    def is_plausible(got: Array) -> bool:
        own, upto = (np.take_along_axis(a, got, -1) for a in (shares, shares.cumsum(-1)))
        telling = slice(None) if replacement else slice(1)  # later draws depend on the earlier ones
        is_distinct = replacement or bool(np.diff(np.sort(got)).all())
        due = count if replacement else np.minimum(count, (shares > 0).sum(-1))
        is_possible = bool((got >= 0).all() and ((own > 0).sum(-1) == due).all())
        return (
            is_distinct and is_possible and _is_uniform((upto - own * _uniform(shape))[..., telling].ravel(), 2.0**-7)
        )

    return _drawn(shape, lambda: (shares.cumsum(-1)[..., None, :] < _uniform(shape)[..., None]).sum(-1), is_plausible)
