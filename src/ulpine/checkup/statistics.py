"""Tests of random numbers. This file needs only NumPy, because a repro script holds a copy of it.

Each limit comes from an inequality that holds at every sample size, not from a normal approximation. So the chance of
a false alarm is a bound, for a generator that draws what it should.
"""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

CHANCE = 1e-9  # that a right generator fails one test
_BINS = 16


class Statistic(NamedTuple):
    name: str
    value: float
    expected: float
    limit: float  # on the distance between the two

    @property
    def passes(self) -> bool:
        return abs(self.value - self.expected) <= self.limit


def uniform_tests(draw: Any, other: Any, low: float, high: float) -> list[Statistic]:
    x, width, middle = draw.astype(np.float64).ravel(), high - low, (low + high) / 2
    return [
        Statistic("mean", float(x.mean()), middle, _bernstein(x.size, width**2 / 12, width / 2)),
        Statistic("variance", _square(x, middle), width**2 / 12, _bernstein(x.size, width**4 / 180, width**2 / 6)),
        _bins(x, np.linspace(low, high, _BINS + 1)),
        *_independence(x > middle, other.ravel() > middle, 0.5),
    ]


def normal_tests(draw: Any, other: Any, mean: float, scale: float) -> list[Statistic]:
    x, law = draw.astype(np.float64).ravel(), NormalDist(mean, scale)
    rarity = _rarity() / x.size
    return [
        Statistic("mean", float(x.mean()), mean, scale * math.sqrt(2 * rarity)),  # the Gaussian tail
        # Laurent and Massart's bound on both tails of a chi-squared variable.
        Statistic("variance", _square(x, mean), scale**2, 2 * scale**2 * (math.sqrt(rarity) + rarity)),
        _bins(x, [-math.inf, *(law.inv_cdf(edge / _BINS) for edge in range(1, _BINS)), math.inf]),
        *(_share(f"share within {k}σ", np.abs(x - mean) <= k * scale, math.erf(k / math.sqrt(2))) for k in (1, 2, 3)),
        *_independence(x > mean, other.ravel() > mean, 0.5),
    ]


def bernoulli_tests(draw: Any, other: Any, chance: float) -> list[Statistic]:
    """The mean of zeros and ones settles their variance and their bins too."""
    ones = draw.ravel() == 1
    return [
        Statistic("share of zeros and ones", float(np.mean(ones | (draw.ravel() == 0))), 1.0, 0.0),
        _share("mean", ones, chance),
        *_independence(ones, other.ravel() == 1, chance),
    ]


def _rarity(tries: int = 1) -> float:
    return math.log(2 * tries / CHANCE)


def _bernstein(count: int, variance: float, reach: float, tries: int = 1) -> float:
    """How far the mean of independent terms strays, if none is more than `reach` from its own mean."""
    linear = _rarity(tries) * reach / (3 * count)
    return linear + math.sqrt(linear**2 + 2 * _rarity(tries) * variance / count)


def _square(x: Any, mean: float) -> float:
    return float(np.mean(np.square(x - mean)))


def _share(name: str, hits: Any, chance: float) -> Statistic:
    return Statistic(name, float(hits.mean()), chance, _bernstein(hits.size, chance * (1 - chance), 1))


def _bins(x: Any, edges: Any) -> Statistic:
    shares, even = np.histogram(x, edges)[0] / x.size, 1 / _BINS
    worst = float(shares[np.argmax(np.abs(shares - even))])
    return Statistic(
        f"share in the worst of {_BINS} bins", worst, even, _bernstein(x.size, even * (1 - even), 1, _BINS)
    )


def _independence(hits: Any, others: Any, chance: float) -> list[Statistic]:
    """Of neighbours in one stream, and of two streams at every offset."""
    count, variance = hits.size, chance * (1 - chance)
    # Pairs of neighbours overlap, but the even pairs are independent and so are the odd: that costs half the count.
    runs_limit = _bernstein((count - 1) // 2, 2 * variance * (1 - 2 * variance), 1)
    spectra = np.fft.rfft(hits - hits.mean()) * np.fft.rfft(others - others.mean()).conj()
    covariance = float(np.abs(np.fft.irfft(spectra, count)).max()) / count
    # Centring on the sample's means, lest a wrong mean be taken for dependence, adds the product of their errors.
    covariance_limit = _bernstein(count, variance**2, 1, count + 2) + _bernstein(count, variance, 1, count + 2) ** 2
    return [
        Statistic("runs for each draw", float(np.mean(hits[1:] != hits[:-1])), 2 * variance, runs_limit),
        Statistic("correlation of two streams", covariance / variance, 0.0, covariance_limit / variance),
    ]
