"""The tests of random numbers: what they catch, and how rarely they cry wolf."""

import numpy as np
import pytest
from scipy import stats

from tests.support.backends import Stepped
from ulpine.checkup.statistics import CHANCE, bernoulli_tests, normal_tests, uniform_tests
from ulpine.checkup.suites import RANDOM_FALSE_ALARM, cases_of
from ulpine.checkup.trial import try_case
from ulpine.graph.evaluate import declared_step
from ulpine.judge.options import Options
from ulpine.ops.randomness import FALSE_ALARM

N = 2**17
RNG = np.random.default_rng(0)
U, V = RNG.random((2, N))
Z, W = RNG.standard_normal((2, N))


def failing(tests):
    return {test.name for test in tests if not test.passes}


@pytest.mark.parametrize("seed", range(10))
def test_right_generators_pass(seed):
    rng = np.random.default_rng(seed)
    assert not failing(uniform_tests(*rng.uniform(5, 17, (2, N)).astype(np.float32), 5, 17))
    assert not failing(normal_tests(*rng.normal(10, 2, (2, N)).astype(np.float32), 10, 2))
    assert not failing(bernoulli_tests(*(rng.random((2, N)) < 0.25), 0.25))


@pytest.mark.parametrize(
    ("tests", "name"),
    [
        (normal_tests(8.9 + 2 * Z, 10 + 2 * W, 10, 2), "mean"),
        (normal_tests(1.03 * Z, W, 0, 1), "variance"),
        (normal_tests(np.clip(Z, -2.99, 2.99), W, 0, 1), "share within 3σ"),
        (normal_tests((U - 0.5) * 12**0.5, W, 0, 1), "share within 1σ"),
        (normal_tests(np.where(U < 0.01, np.nan, Z), W, 0, 1), "mean"),
        (uniform_tests(np.round(U * 24) / 24, V, 0, 1), "share in the worst of 16 bins"),
        (uniform_tests(np.repeat(U[::2], 2), V, 0, 1), "runs for each draw"),
        (uniform_tests(U, U, 0, 1), "correlation of two streams"),
        (uniform_tests(U, np.roll(U, 4099), 0, 1), "correlation of two streams"),
        (bernoulli_tests(U < 0.26, V < 0.25, 0.25), "mean"),
        (bernoulli_tests(np.where(U < 0.25, 1, 1e-9), V < 0.25, 0.25), "share of zeros and ones"),
    ],
)
def test_each_defect_fails_its_test(tests, name):
    assert name in failing(tests)


def test_a_wrong_mean_is_not_taken_for_dependence():
    assert "correlation of two streams" not in failing(normal_tests(Z + 1, W + 1, 0, 1))


def test_the_limits_are_beyond_the_exact_tails():
    found = {test.name: test for test in normal_tests(Z, W, 0, 1)}

    def outside(law, test):
        return law.cdf(N * (test.expected - test.limit)) + law.sf(N * (test.expected + test.limit))

    assert outside(stats.norm(0, N**0.5), found["mean"]) < CHANCE
    assert outside(stats.chi2(N), found["variance"]) < CHANCE
    for name, tries in (("share within 1σ", 1), ("share within 3σ", 1), ("share in the worst of 16 bins", 16)):
        assert tries * outside(stats.binom(N, found[name].expected), found[name]) < CHANCE


def test_the_stated_chance_covers_every_test_of_the_suite():
    backend = Stepped(lambda call, graph: declared_step(call))
    outcomes = [try_case("random", case, backend, Options(repeat=1)) for case in cases_of("random", 0)]
    assert {outcome.status for outcome in outcomes} == {"sound"}
    own = sum(len(outcome.statistics) for outcome in outcomes) * CHANCE
    judges = sum(len(outcome.result.nodes) for outcome in outcomes) * 3 * FALSE_ALARM
    assert 0 < own + judges <= RANDOM_FALSE_ALARM < 1e-6
