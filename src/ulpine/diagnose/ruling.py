"""Ruling on what a backend delivered, given the exact value and its allowance."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ulpine.graph.evaluate import stored
from ulpine.numerics.compare import distance, largest_distance, magnitude, scores, worst
from ulpine.numerics.formats import Array, DType, format_of, is_float
from ulpine.ops import compute
from ulpine.ops.record import Call, Result, Value


@dataclass(frozen=True, eq=False)
class Comparison:
    """One tensor from a backend beside its exact value."""

    name: str
    got: Array
    exact: Array
    dtype: DType  # declared
    allow: Callable[[], Array | float]
    largest: float | None = None  # past this an infinity is right, as it is past the end of the declared type

    @property
    def misshapen(self) -> bool:
        return self.got.shape != self.exact.shape

    @property
    def _range(self) -> float:
        return min(self.largest or np.inf, format_of(self.dtype).largest if is_float(self.dtype) else np.inf)

    @cached_property
    def gap(self) -> Array:
        return distance(self.got, self.exact, self._range)

    @cached_property
    def allowance(self) -> Array | float:
        return self.allow()

    @cached_property
    def shares(self) -> Array:
        return scores(self.gap, self.allowance)

    @cached_property
    def score(self) -> float:
        """The worst error as a share of its allowance; 0 for the correctly rounded result, which needs none."""
        if self.misshapen:
            return np.inf
        if np.array_equal(self.got, stored(self.exact, self.dtype)):
            return 0.0
        return worst(self.shares)

    @property
    def passes(self) -> bool:
        return self.score <= 1

    @cached_property
    def error(self) -> float:
        """The largest error as a share of the largest exact magnitude."""
        if self.misshapen:
            return np.inf
        largest = worst(self.gap) if "gap" in vars(self) else largest_distance(self.got, self.exact, self._range)
        return largest / (magnitude(self.exact) or 1.0) if largest else 0.0


Ruling: TypeAlias = Sequence[Comparison]


def passes(ruling: Ruling) -> bool:
    return all(comparison.passes for comparison in ruling)


def worst_of(ruling: Ruling) -> Comparison:
    return max(ruling, key=lambda comparison: comparison.score)


def pairs(name: str, got: Value, exact: Value) -> Iterator[tuple[str, Array, Array]]:
    """The tensors of two values side by side. Sequences of unequal length give two tensors of unequal shape."""
    if isinstance(exact, np.ndarray) and isinstance(got, np.ndarray):
        yield name, got, exact
    elif isinstance(exact, list) and isinstance(got, list):
        if len(got) != len(exact):
            yield name, np.zeros(len(got)), np.zeros(len(exact))
        else:
            for index, element in enumerate(zip(got, exact, strict=True)):
                yield from pairs(f"{name}[{index}]", *element)


def permitted(results: Sequence[Result], got: Sequence[Value]) -> Iterator[Result]:
    """The results; where the specification leaves a choice, with the choice nearest to the backend's."""
    for result, mine in zip(results, got, strict=False):
        if result.choose and mine is not None:
            # Outputs of a wrong shape match no choice, and are left to fail against the plain value.
            with np.errstate(all="ignore"), suppress(ValueError, IndexError):
                result = replace(result, value=np.asarray(result.choose(got)), choose=None)
        yield result


def rule(
    call: Call,
    got: Sequence[Value],
    allowance: Callable[[Call, Result], Array | float],
    results: Sequence[Result] | None = None,
    largest: float | None = None,
) -> Ruling:
    """Compares each delivered output of a node with the exact one. `results` saves computing them again."""
    ruling = []
    for index, result in enumerate(permitted(compute(call) if results is None else results, got)):
        for name, mine, exact in pairs(call.node.outputs[index], got[index], result.value):
            single = result if isinstance(result.value, np.ndarray) else Result(exact, dtype=result.dtype)
            dtype = exact.dtype if result.dtype is None else result.dtype
            ruling.append(Comparison(name, mine, exact, dtype, _lazily(allowance, call, single), largest))
    return ruling


def _lazily(
    allowance: Callable[[Call, Result], Array | float], call: Call, result: Result
) -> Callable[[], Array | float]:
    return lambda: allowance(call, result)
