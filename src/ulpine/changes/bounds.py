"""Whether two groups of nodes, run on the same tensors, differ by no more than their roundings allow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeGuard

import numpy as np

from ulpine.changes.ideal import Side, dequantises_inside, ideal_step
from ulpine.changes.weights import Doubt, uniform
from ulpine.errors import NoReferenceError
from ulpine.graph.evaluate import Typed
from ulpine.judge.bounds.montecarlo import MonteCarlo
from ulpine.judge.bounds.screen import scale_of, within_noise
from ulpine.judge.comparison import Comparison
from ulpine.judge.precision.arithmetic import Precision, PrecisionMap, is_float_tensor
from ulpine.numerics.compare import distance, finite_part, pooled, worst
from ulpine.numerics.formats import FLOAT32, Array, format_of
from ulpine.ops.mistakes import with_operand
from ulpine.ops.node import Node
from ulpine.ops.record import Call
from ulpine.ops.traits import Trait, has

# The mean deviation between two right runs of a sum or a fitted function, in roundings, as in the judge's screen.
_ROUNDINGS = 32
# Multiples of the deviation that draws give, for one element and on average: the judge's, for a root mean square.
_ELEMENTWISE, _ON_AVERAGE = 6.0, 2.0
_FIRST, _ALL = 2, 8  # draws
_HOPELESS = 30  # times the deviation of the first draws, on average


@dataclass(frozen=True)
class Region:
    """The nodes of one model between paired tensors and the tensor `name`."""

    side: Side
    nodes: Sequence[Node]
    name: str
    doubts: Mapping[str, Doubt]  # of the tensors that it reads
    keeps_types: bool = True  # whether the rounding of narrow types counts
    is_rounded: bool = True  # whether any does

    @property
    def value(self) -> Array:
        value: Array = self.side.values[self.name][0]
        return value

    @property
    def is_doubtful(self) -> bool:
        return bool(self.doubts) or self._has_bodies

    @property
    def _has_bodies(self) -> bool:
        return any(map(dequantises_inside, self.nodes))

    def doubted(self, index: int) -> Array | float:
        """The squared deviation under one draw of all doubts."""
        rng, values = np.random.default_rng(index), self.side.values
        drawn = {name: values[name][0] + doubt(rng) for name, doubt in self.doubts.items()}

        def step(call: Call) -> list[Typed]:
            """Weights inside a body are not restored."""
            if has(call.node, Trait.DEQUANTISES) and not is_float_tensor(codes := call.tensor(0)):
                call = with_operand(call, 0, codes.astype(np.float32) + uniform(np.asarray(0.5), codes.shape)(rng))
            return ideal_step(call)

        moved = self.side.rerun(self.nodes, self.name, drawn, step if self._has_bodies else ideal_step)
        return np.square(finite_part(distance(moved, self.value))).ravel() if _is_like(moved, self.value) else 0.0

    @cached_property
    def monte_carlo(self) -> MonteCarlo:
        return MonteCarlo(
            self.side.lossless(self.nodes, self.name, keeps_types=self.keeps_types), PrecisionMap(Precision())
        )

    def first_noise(self) -> float:
        """The mean deviation of a few runs of the judge's Monte Carlo."""
        with suppress(NoReferenceError):
            runs = self.monte_carlo.reruns(_FIRST) if self.nodes and self.is_rounded else []
            return max(
                (deviation(run[self.name], self.monte_carlo.exact[self.name]) for run in runs if run), default=0.0
            )
        return 0.0

    def bound(self) -> Comparison | None:
        with suppress(NoReferenceError):
            found = self.monte_carlo.bounds() if self.nodes and self.is_rounded else ()
            return found[0] if len(found) == 1 and found[0].exact.size == self.value.size else None
        return None


def _is_like(one: object, other: Array) -> TypeGuard[Array]:
    return isinstance(one, np.ndarray) and one.shape == other.shape


def deviation(got: Array, exact: Array) -> float:
    """The mean distance, each element's as a share of its own size plus the typical one."""
    if not _is_like(got, exact):
        return np.inf
    return float(np.minimum(distance(got, exact) / scale_of(exact), 1).mean()) if exact.size else 0.0


def screened(got: Array, exact: Array) -> float | None:
    """The sensitivity if the two are as near as two roundings in the type of `exact` are."""
    return within_noise({"": got}, {"": exact}, _limit(exact))


def _limit(exact: Array) -> float:
    is_wide = isinstance(exact, np.ndarray) and exact.dtype == np.float64
    return _ROUNDINGS * (format_of(exact.dtype) if is_wide else FLOAT32).u


def comparisons(got: Array, exact: Array, regions: Sequence[Region]) -> Iterator[Comparison]:
    """`got` beside `exact` under ever dearer bounds. It stops where no more draws could help."""
    is_numeric = is_float_tensor(exact) and is_float_tensor(got)
    floor = _limit(exact) * scale_of(exact) if is_numeric else np.zeros(exact.shape)
    spread, squares = floor, np.zeros(exact.size)
    doubting = [region for region in regions if region.is_doubtful]
    for count in range(1, _ALL + 1) if doubting else ():
        squares = squares + sum(region.doubted(count) for region in doubting)
        if count in (_FIRST, _ALL):
            means = (squares / count).reshape(exact.shape)
            spread = floor + np.maximum(np.sqrt(means), pooled(means, exact) if is_numeric else 0)
            yield _bounded(regions[0].name, got, exact, spread, [])
            if is_numeric and deviation(got, exact) > _HOPELESS * deviation(exact + spread, exact):
                break
    noise = sum(region.first_noise() for region in regions)
    if not is_numeric or deviation(got, exact) <= _HOPELESS * noise + _ON_AVERAGE * deviation(exact + spread, exact):
        yield _bounded(regions[0].name, got, exact, spread, [b for region in regions if (b := region.bound())])
    else:
        yield _bounded(regions[0].name, got, exact, spread + noise * scale_of(exact), [])


def _bounded(name: str, got: Array, exact: Array, spread: Array, bounds: Sequence[Comparison]) -> Comparison:
    bound, mean_bound, unbounded = _ELEMENTWISE * spread, _ON_AVERAGE * spread, np.zeros(exact.shape, bool)
    for own in bounds:
        bound = bound + np.broadcast_to(own.bound, own.exact.shape).reshape(exact.shape)
        mean_bound = mean_bound + (0 if own.mean_bound is None else own.mean_bound.reshape(exact.shape))
        unbounded = unbounded | (False if own.unbounded is None else own.unbounded.reshape(exact.shape))
    resolution = 0.0
    if is_float_tensor(exact):
        # An overflow in the model's own types is looked for apart, and excuses nothing here.
        unbounded = unbounded & ~np.isfinite(exact)
        size = finite_part(np.abs(exact))
        singly = 2 / worst(finite_part(size / bound)) if size.any() else 0.0
        resolution = min(singly, 1.5 * float(mean_bound.sum() / size.sum()) if size.size > 64 and singly else np.inf)
    mean = np.asarray(mean_bound) if is_float_tensor(exact) else None
    return Comparison(name, got, exact, exact.dtype, lambda: np.asarray(bound), None, unbounded, mean, resolution)
