"""A sample that is not finite spoils its own transform, in parts that depend on the algorithm."""

import numpy as np
import pytest

from tests.support.calls import accepts
from tests.support.graphs import normal


def signal(length, odd):
    x = normal(2, length, 1)
    x[0, 4] = odd
    return x


def summed(x):
    steps = np.arange(x.shape[1])
    angles = -2 * np.pi * np.outer(steps, steps) / len(steps)
    with np.errstate(invalid="ignore"):
        return np.concatenate([np.cos(angles) @ x, np.sin(angles) @ x], -1).astype(np.float32)


def by_butterflies(x):
    with np.errstate(invalid="ignore"):
        return np.fft.fft(x.astype(np.float64), axis=1).astype(np.complex64).view(np.float32)


@pytest.mark.parametrize("transform", [summed, by_butterflies])
@pytest.mark.parametrize("length", [12, 16])
@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_any_algorithm_is_right(transform, length, odd):
    x = signal(length, odd)
    assert accepts(transform(x), "DFT", x)


@pytest.mark.parametrize(("place", "value"), [((0, 3), 0), ((1, 3, 0), np.nan), ((1, 3, 0), 100)])
def test_a_spoilt_bin_must_show_it_and_other_transforms_must_not(place, value):
    x = signal(16, np.nan)
    got = summed(x)
    got[place] = value
    assert not accepts(got, "DFT", x)
