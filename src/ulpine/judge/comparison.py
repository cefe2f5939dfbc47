"""A delivered tensor beside its exact value and its bound."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ulpine.graph.evaluate import stored
from ulpine.numerics.compare import distance, largest_distance, magnitude, scores, worst
from ulpine.numerics.formats import Array, DType, format_of, is_float
from ulpine.ops.record import Value
from ulpine.threads import Lazy

Tensors: TypeAlias = Mapping[str, Value]

# A bound, or an error, of this share of the signal tells a right result from rubbish and little else.
TOO_WIDE = 0.25
# No bound lets a value overflow that lies further than this share from the end of its type's range.
_NEAR_OVERFLOW = 2.0**-4
# Left out of a mean error, since a flip at a tie is far larger than the noise around it.
_OUTLIERS = 8


@dataclass(frozen=True, eq=False)
class Comparison:
    name: str
    got: Array
    exact: Array
    dtype: DType  # declared
    find_bound: Callable[[], Array | float] = float  # called only if `got` is not the correctly rounded result
    largest: float | None = None  # the end of a narrower format that the result passed through
    unbounded: Array | None = None  # where any value passes: the result is open, or overflows in its own types
    mean_bound: Array | None = (
        None  # the errors, as shares of this, may be 1 on average; infinite where they don't count
    )
    resolution: float | None = None  # the sensitivity, where it does not follow from the bound

    @property
    def misshapen(self) -> bool:
        return self.got.shape != self.exact.shape

    @property
    def _range(self) -> float:
        return min(self.largest or np.inf, format_of(self.dtype).largest if is_float(self.dtype) else np.inf)

    @Lazy
    def gap(self) -> Array:
        return distance(self.got, self.exact, self._range)

    @Lazy
    def _widest_gap(self) -> float:
        return worst(self.gap) if "gap" in vars(self) else largest_distance(self.got, self.exact, self._range)

    @Lazy
    def bound(self) -> Array | float:
        return self.find_bound()

    @Lazy
    def _elementwise(self) -> Array:
        shares = scores(self.gap, self.bound)
        if is_float(self.got.dtype) and self._widest_gap > _NEAR_OVERFLOW * self._range:
            shares = np.where(~np.isfinite(self.got) & (self.gap > _NEAR_OVERFLOW * self._range), np.inf, shares)
        return shares if self.unbounded is None else np.where(self.unbounded, 0, shares)

    @Lazy
    def mean_score(self) -> float:
        if self.mean_bound is None:
            return 0.0
        shares = scores(self.gap, self.mean_bound)[np.isfinite(self.mean_bound)]
        return float(np.partition(shares, -_OUTLIERS)[:-_OUTLIERS].mean()) if shares.size > 4 * _OUTLIERS else 0.0

    @Lazy
    def fails_on_average(self) -> bool:
        """Whether the tensor as a whole is too far off, though no one element is."""
        return self.mean_score > 1 and worst(self._elementwise) <= 1

    @property
    def allowance(self) -> Array | float:
        """The bound that decides."""
        if self.mean_bound is not None and self.fails_on_average:
            return self.mean_bound
        return self.bound if self.unbounded is None else np.where(self.unbounded, np.inf, self.bound)

    @property
    def shares(self) -> Array:
        """Each element's error as a share of the allowance."""
        return scores(self.gap, self.allowance) if self.fails_on_average else self._elementwise

    @Lazy
    def score(self) -> float:
        """Above 1 is a violation; 0 for the correctly rounded result, which needs no bound."""
        if self.misshapen:
            return np.inf
        if _is_rounding_of(self.got, self.exact, self.dtype):
            return 0.0
        return max(worst(self._elementwise), self.mean_score)

    @property
    def passes(self) -> bool:
        return self.score <= 1

    @Lazy
    def _magnitude(self) -> float:
        return magnitude(self.exact)

    @Lazy
    def error(self) -> float:
        """The largest error as a share of the largest exact magnitude."""
        if self.misshapen:
            return np.inf
        return self._widest_gap / (self._magnitude or 1.0) if self._widest_gap else 0.0

    def sensitivity(self) -> tuple[float, int]:
        """The smallest relative fault that would fail, and the number of ill-conditioned elements left out of that."""
        if self.resolution is not None:
            return self.resolution, 0
        if self.misshapen or not is_float(self.dtype) or not self.score or not self._magnitude:
            return 0.0, 0
        bound = np.asarray(self.bound)
        if (widest := worst(bound)) <= TOO_WIDE * self._magnitude:
            return 2 * widest / self._magnitude, 0  # rounding may take back as much as the bound
        wide = np.broadcast_to(~(bound <= TOO_WIDE * self._magnitude), self.exact.shape)
        return 2 * worst(np.broadcast_to(bound, wide.shape)[~wide]) / self._magnitude, int(wide.sum())


Comparisons: TypeAlias = Sequence[Comparison]


def _is_rounding_of(got: Array, exact: Array, dtype: DType) -> bool:
    glance = got.flat[:64], exact.flat[:64]  # which rules out most tensors
    return all(np.array_equal(mine, stored(right, dtype)) for mine, right in (glance, (got, exact)))


def passes(comparisons: Comparisons) -> bool:
    return all(comparison.passes for comparison in comparisons)


def failing(comparisons: Comparisons) -> Comparisons | None:
    return None if passes(comparisons) else comparisons


def worst_of(comparisons: Comparisons) -> Comparison:
    return max(comparisons, key=lambda comparison: comparison.score)


def sensitivity_of(comparisons: Comparisons) -> float:
    return max((comparison.sensitivity()[0] for comparison in comparisons), default=0.0)


def pairs(name: str, got: Value, exact: Value) -> Iterator[tuple[str, Array, Array]]:
    """The tensors of two values side by side; none if either is missing. Unlike containers give unlike shapes."""
    if got is None or exact is None:
        return
    if isinstance(exact, np.ndarray | np.generic) and isinstance(got, np.ndarray | np.generic):
        yield name, np.asarray(got), np.asarray(exact)
    elif isinstance(exact, list) and isinstance(got, list) and len(got) == len(exact):
        for index, element in enumerate(zip(got, exact, strict=True)):
            yield from pairs(f"{name}[{index}]", *element)
    elif isinstance(exact, dict) and isinstance(got, dict) and got.keys() == exact.keys():
        yield name, np.array([got[key] for key in sorted(exact)]), np.array([exact[key] for key in sorted(exact)])
    elif isinstance(exact, list) and isinstance(got, list):
        yield name, np.zeros(len(got)), np.zeros(len(exact))
    else:
        yield name, np.zeros(0), np.zeros(())


def relative_error(got: Value, exact: Value) -> float:
    """The largest difference as a share of the largest exact magnitude."""
    return max((Comparison(name, g, e, g.dtype).error for name, g, e in pairs("", got, exact)), default=0.0)


def differ(one: Tensors, other: Tensors) -> bool:
    """Whether any tensor that two runs both gave is not the same in them."""
    return any(relative_error(value, other[name]) for name, value in one.items() if name in other)
