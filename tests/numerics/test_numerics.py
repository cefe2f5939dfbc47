import ml_dtypes
import numpy as np
import pytest

from ulpine.numerics.compare import distance, pooled, scores
from ulpine.numerics.formats import BFLOAT16, FLOAT32, TF32
from ulpine.numerics.rounding import Rounding


def test_rounding_to_bf16_agrees_with_ml_dtypes_on_any_bits():
    x = np.random.default_rng(0).integers(0, 2**32, 200_000, np.uint32).view(np.float32)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(BFLOAT16.round(x), x.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize(("mode", "steps"), [("even", 0), ("away", 1), ("truncate", 0)])
def test_a_tie_follows_the_mode(mode, steps):
    assert TF32.round(np.float32(-1 - 2**-11), mode) == -1 - steps * 2**-10


def test_special_values_must_be_matched():
    got = np.float32([np.nan, np.inf, np.nan, 1, np.inf, np.inf, -np.inf])
    exact = np.array([np.nan, np.inf, 1, np.nan, 1e39, 1, 1e39])
    shares = scores(distance(got, exact, FLOAT32.largest), 1.0)
    assert (shares <= 1).tolist() == [True, True, False, False, True, False, False]


def test_large_integers_that_are_equal_as_floats_still_differ():
    assert distance(np.int64([2**60 + 1]), np.int64([2**60])) > 0


def test_pooling_keeps_a_quiet_row_apart_from_a_loud_one():
    squares = np.ones((20, 20))
    squares[0] = 1e-12
    assert pooled(squares, np.ones((20, 20)))[0].max() == pytest.approx(1e-6)


def test_pooling_keeps_data_apart_from_a_mask():
    assert pooled(np.array([1e-14, 1e-14, 1e4]), np.array([1, -2, -1e9]))[:2] == pytest.approx(1e-7)


@pytest.mark.parametrize("terms", [3, 32, 400])
def test_the_bound_on_a_sum_holds_in_its_worst_order_and_is_not_slack(terms):
    x = np.random.default_rng(terms).random((terms, 20_000), np.float32) * np.float32(1e-4)
    x[0] += 1
    error = np.abs(np.cumsum(x, 0)[-1] - x.sum(0, np.float64)).max()
    assert 0.25 < error / Rounding.declared(FLOAT32).sum_of(terms) < 1


def test_an_allowance_of_negative_zero_admits_nothing():
    assert scores(np.array([0.0, 1.0]), -0.0).tolist() == [0, np.inf]
