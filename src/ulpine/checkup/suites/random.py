"""Random numbers, held to their distributions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ulpine.checkup import statistics
from ulpine.checkup.case import Case
from ulpine.checkup.outcomes import Outcome
from ulpine.checkup.sketch import Tensor, fed, node, piece_of
from ulpine.checkup.statistics import Statistic, bernoulli_tests, normal_tests, uniform_tests
from ulpine.explain.findings import place_of
from ulpine.judge.results import Finding
from ulpine.ops.record import Value

OPERATORS = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli")
_SHAPE = (256, 512)
_CHANCE = 0.25

_SCRIPT = """
outputs = run(str(HERE / "model.onnx"), dict(np.load(HERE / "inputs.npz")))
tests = {tests}(outputs["first"], outputs["second"], *{parameters!r})
for test in tests:
    print("pass" if test.passes else "FAIL", ascii(test))
sys.exit(0 if all(test.passes for test in tests) else 1)
"""


def cases(seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    chances = np.full(_SHAPE, _CHANCE, np.float32)
    for seeded in (True, False):
        # A seed is a float32 attribute, which holds integers up to 2²⁴.
        seeds = [{"seed": float(value)} if seeded else {} for value in rng.choice(2**24, 2, replace=False)]
        detail = "with seeds" if seeded else "without seeds"
        for like in ("", "Like"):
            operands, shape = ([fed(chances)], {}) if like else ([], {"shape": _SHAPE})
            draws = [node(f"RandomUniform{like}", *operands, low=5.0, high=17.0, **shape, **own) for own in seeds]
            yield _case(detail, draws, uniform_tests, 5.0, 17.0)
            draws = [node(f"RandomNormal{like}", *operands, mean=10.0, scale=2.0, **shape, **own) for own in seeds]
            yield _case(detail, draws, normal_tests, 10.0, 2.0)
        yield _case(detail, [node("Bernoulli", fed(chances), **own) for own in seeds], bernoulli_tests, _CHANCE)


def _case(detail: str, draws: Sequence[Tensor], tests: Callable[..., list[Statistic]], *parameters: float) -> Case:
    piece = piece_of(draws[0].named("first"), draws[1].named("second"))
    places = tuple(place_of(piece.graph, member) for member in piece.graph.nodes)

    def review(outcome: Outcome, outputs: Mapping[str, Value]) -> Outcome:
        if any(name not in outputs or outputs[name].shape != _SHAPE for name in ("first", "second")):
            return outcome  # the judge has said so already
        found = tuple(tests(outputs["first"], outputs["second"], *parameters))
        failures = [_in_words(statistic) for statistic in found if not statistic.passes]
        if not failures:
            return replace(outcome, statistics=found)
        finding = Finding("wrong", "distribution", places, failures[0], tuple(f"Also, {f}." for f in failures[1:]))
        return replace(outcome, status="wrong", result=replace(outcome.result, findings=(finding,)), statistics=found)

    script = inspect.getsource(statistics) + _SCRIPT.format(tests=tests.__name__, parameters=parameters)
    return Case(draws[0].op, f"{draws[0].op}: {detail}", piece, review, script)


def _in_words(statistic: Statistic) -> str:
    return f"the {statistic.name} is {statistic.value:.4g}, not {statistic.expected:.4g} ± {statistic.limit:.2g}"
