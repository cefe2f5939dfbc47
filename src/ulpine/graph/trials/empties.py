"""Feeds for nodes whose results were empty, as those behind a detector's threshold are on noise."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.graph.acceptance import Candidate
from ulpine.graph.branches import unfolded
from ulpine.graph.cut import static_names
from ulpine.graph.evaluate import Typed, declared_step, evaluate
from ulpine.graph.inputs import Made
from ulpine.graph.trials.trial import Trial
from ulpine.graph.uses import steering
from ulpine.numerics.formats import is_float
from ulpine.ops.record import Call

_FACTORS = (4, 32)
_GROWTH, _MODEST = 2, 2**18


def idle(main: Made, empty: Collection[str]) -> list[str]:
    """Of the labels of nodes whose results were empty, those that would compute on data. An empty shape is none."""
    if not empty:
        return []
    graph = unfolded(main.graph, main.feed)
    static = static_names(graph)
    fixed = {node.label for node in graph.nodes if static.issuperset(node.writes)}
    return [label for label in empty if label not in fixed]


def filling_trials(main: Made, labels: Collection[str], largest: int) -> Iterator[Trial]:
    """The main feed with larger values in the inputs that were made, if that gives some of these nodes work.

    Larger values can make tensors of any size, as a speech model's durations do. A trial is given up at the first
    that is far beyond the `largest` of the main feed, in elements.
    """
    ports = main.survey.ports
    foreseen = {name for name, port in ports.items() if 0 in (port.shape or ())}
    if all(not foreseen.isdisjoint(node.writes) for node in main.graph.nodes if node.label in labels):
        return
    steers = steering(main.graph)
    floats = {
        name: value
        for name, value in main.feed.items()
        if name not in main.recipe.given and isinstance(value, np.ndarray) and is_float(value.dtype)
        if value.size > 1 or name not in steers
    }
    for factor in _FACTORS if floats else ():
        candidate = Candidate(main.graph, {**main.feed, **{n: (x * factor).astype(x.dtype) for n, x in floats.items()}})
        if _fills(candidate, labels, max(_GROWTH * largest, _MODEST)):
            yield Trial(f"values {factor} times as large", candidate, "for nodes whose results were empty")


def _fills(candidate: Candidate, labels: Collection[str], most: int) -> bool:
    filled = []

    def step(call: Call) -> list[Typed]:
        results = declared_step(call)
        if any(getattr(value, "size", 0) > most for value, _ in results):
            raise NoReferenceError
        filled.append(call.node.label in labels and np.size(results[0][0]) > 0)
        return results

    try:
        evaluate(candidate.graph, candidate.feed, step)
    except NoReferenceError:
        return False
    return any(filled)
