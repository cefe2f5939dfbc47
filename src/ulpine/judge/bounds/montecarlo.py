"""The bound of many nodes, found by rerunning the reference under noise of the size of each node's rounding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Subgraph, static_names, upstream
from ulpine.graph.evaluate import Step, Typed, evaluate, stored
from ulpine.judge.bounds.node import extreme_choices, is_contender, permitted
from ulpine.judge.bounds.noise import Noise, kept, with_clamped_masks
from ulpine.judge.bounds.screen import ILL_CONDITIONED, centred, scale_of
from ulpine.judge.comparison import Comparison, Comparisons, Tensors, pairs, passes
from ulpine.judge.precision.arithmetic import PrecisionMap, coarsest, is_float_tensor, rounded, store_error
from ulpine.numerics.compare import distance, finite_part, worst
from ulpine.numerics.formats import FLOAT32, Array, DType, Format, format_of, is_float
from ulpine.ops import compute
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Result, Value
from ulpine.ops.traits import Trait, has, narrows, picked_scores
from ulpine.threads import CORES

# Reruns are added in these steps until the outputs are explained. A rerun crosses a step that a right backend can
# cross at even odds or better, so sixteen all miss it once in 65,000 times.
_RERUNS = (2, 4, 8, 16)
# Multiples of the mean deviation that noise gives. Noise is nearly twice as large as real rounding, so that the first
# is eleven real deviations, which leaves room for the scatter of sixteen samples; the second is over three.
_ELEMENTWISE, _ON_AVERAGE = 7.5, 2.5
_FLIPS = 1.5  # times the largest deviation seen: a rare jump is lost in a mean
# More reruns widen a bound by a few times at most, so an excess like this in many elements is final.
_HOPELESS, _MANY = 30.0, 8
_HOPELESS_ON_AVERAGE = 4.0
_BUSY = 2**14  # elements: a step of this size has flips in every rerun, so that further ones bring no surprise
_TIED = 0.05  # a step that flips this share of its elements has ties throughout, as in rows that equal their mean
_LARGE = 2**18  # bytes of operands from which threads pay


class MonteCarlo:
    """How far from float64 a right backend's outputs can be. `choices` settles results that are left open."""

    def __init__(
        self, subgraph: Subgraph, precision: PrecisionMap, seed: int = 0, choices: Mapping[str, Typed] | None = None
    ) -> None:
        self._subgraph, self._seed, self._choices = subgraph, seed, choices or {}
        self._precision = precision.fused(subgraph.graph.nodes)
        self._static = static_names(subgraph.graph)
        self._dtypes: dict[str, DType | None] = {}
        self._steps: dict[Node, tuple[Call, Sequence[Result]]] = {}  # as in the exact run
        self.is_open = False  # whether some result is left open; known once `exact` is
        self._reruns: list[Tensors] = []
        self._is_tied = False

    @property
    def has_steps(self) -> bool:
        """Whether some node can turn a rounding error into a jump. It is known once `exact` is."""
        return bool(self._steps)

    @cached_property
    def exact(self) -> Tensors:
        def step(call: Call) -> list[Typed]:
            results = compute(call)
            self.is_open |= any(result.choose for result in results)
            results = self._chosen(call, results)
            if _is_step(call, results) and not self._static.issuperset(call.node.writes):
                self._steps[call.node] = call, results
            self._dtypes.update(zip(call.node.outputs, (result.dtype for result in results), strict=False))
            return [kept(call, result, self._static) for result in results]

        return evaluate(self._subgraph.graph, self._subgraph.feed, step)

    def compare(self, got: Tensors, *, any_choice: bool = True) -> Comparisons:
        """The outputs in `got` beside float64. With `any_choice`, elements that depend on an open one are not held."""
        comparisons = self._compare(got, [])
        is_steady = all(np.size(results[0].value) >= _BUSY for _, results in self._steps.values())
        for count in _RERUNS:
            if passes(comparisons) and count > _RERUNS[0]:
                return comparisons
            if count == _RERUNS[1] and (part := self._behind({c.name for c in comparisons if not c.passes})):
                return [*(c for c in comparisons if c.passes), *part.compare(got, any_choice=any_choice)]
            if count > _RERUNS[1] and is_steady and any(map(_is_hopeless, comparisons)):
                break
            comparisons = self._compare(got, self.reruns(count))
        if not any(self._reruns):
            raise NoReferenceError("rounding alone can derail this graph, so its outputs have no bound")
        if passes(comparisons):
            return comparisons
        return self._compare(got, self._reruns, [self.in_own_types], self._other_choices if any_choice else ())

    def bounds(self) -> Comparisons:
        """The exact outputs with the bounds that all reruns give, for judging where Ulpine is not."""
        return self._compare(self.exact, self.reruns(_RERUNS[-1]), [self.in_own_types], self._other_choices)

    def reruns(self, count: int) -> list[Tensors]:
        """The outputs under `count` draws of noise. A run that the noise derails (an index out of range) has none."""
        self.exact  # noqa: B018  # which finds the steps
        noises = [
            Noise(self._seed, index, self._precision, self._static, self._steps, self._chosen)
            for index in range(len(self._reruns), count)
        ]
        if sum(getattr(x, "nbytes", 0) for x in self._subgraph.operands.values()) < _LARGE:
            self._reruns += map(self._rerun, noises)
        else:
            with ThreadPoolExecutor(CORES) as pool:
                self._reruns += pool.map(self._rerun, noises)
        self._is_tied |= any(noise.most_flipped > _TIED for noise in noises)
        return self._reruns[:count]

    @cached_property
    def in_own_types(self) -> Tensors:
        """The outputs when every node really rounds to its formats. Noise does not show overflow and underflow."""

        def narrowed(value: Value, format: Format | None) -> Value:
            return rounded(value, format) if format and is_float_tensor(value) else value

        def step(call: Call) -> list[Typed]:
            precision = self._precision[call.node]
            call = replace(call, values=[narrowed(value, precision.operands) for value in call.values])
            results = self._chosen(call, compute(call))
            return [(stored(narrowed(r.value, precision.storage), r.dtype), r.dtype) for r in results]

        return self._rerun(step)

    @cached_property
    def _other_choices(self) -> list[Tensors]:
        def step(sign: int, call: Call) -> list[Typed]:
            results = extreme_choices(compute(call), sign) if sign else compute(call)
            return [kept(call, result, self._static) for result in results]

        return [self._rerun(partial(step, sign)) for sign in (1, -1, 0) if self.is_open]

    def _chosen(self, call: Call, results: Sequence[Result]) -> list[Result]:
        return list(permitted(results, [self._choices.get(name, (None,))[0] for name in call.node.outputs]))

    def _behind(self, names: set[str]) -> MonteCarlo | None:
        """The bounds of just these outputs, if most of the graph can be left out of their reruns."""
        graph = self._subgraph.graph
        needed = upstream(graph, names)
        if not needed or not names <= self.exact.keys() or len(needed) > len(graph.nodes) // 2:
            return None
        nodes = tuple(node for node in graph.nodes if node in needed)
        outputs = tuple(port for port in graph.outputs if port.name in names)
        part = Subgraph(replace(graph, nodes=nodes, outputs=outputs, source=None), self._subgraph.feed)
        return MonteCarlo(part, self._precision, self._seed, self._choices)

    @np.errstate(all="ignore")
    def _rerun(self, step: Step) -> Tensors:
        try:
            return evaluate(self._subgraph.graph, self._subgraph.feed, step)
        except NoReferenceError:
            return {}

    def _compare(
        self, got: Tensors, noisy: Sequence[Tensors], narrow: Sequence[Tensors] = (), chosen: Sequence[Tensors] = ()
    ) -> Comparisons:
        comparisons = []
        for output, whole in self.exact.items():
            last = self._subgraph.graph.producers.get(output)
            storage = self._precision[last].storage if last else None
            for name, mine, exact in pairs(output, got.get(output), whole):
                dtype = self._dtypes.get(output)
                if storage and is_float_tensor(mine) and (mine == -storage.largest).any():
                    exact = with_clamped_masks(exact, storage)
                plain = Comparison(name, mine, exact, exact.dtype if dtype is None else dtype)
                samples = [list(_samples(runs, output, name, whole)) for runs in (noisy, narrow, chosen)]
                comparisons.append(self._bounded(plain, output, *samples))
        return comparisons

    def _bounded(
        self, plain: Comparison, output: str, noisy: list[Array], narrow: list[Array], chosen: list[Array]
    ) -> Comparison:
        """The bound follows from the samples alone. Of the tensor under test, only its type is looked at."""
        exact, last = plain.exact, self._subgraph.graph.producers.get(output)
        if any(sample.shape != exact.shape for sample in (*noisy, *narrow, *chosen)):  # rounding decides even the shape
            return replace(plain, exact=plain.got, resolution=np.inf)
        if plain.misshapen or not noisy or not exact.size or exact.dtype.kind in "OUSc":
            return plain
        mean, largest, unbounded = np.zeros(exact.shape), np.zeros(exact.shape), np.zeros(exact.shape, bool)
        for deviation in (finite_part(distance(sample, exact)) for sample in noisy):
            mean += deviation / len(noisy)
            largest = np.maximum(largest, deviation)
        for deviation in (distance(sample, exact) for sample in narrow):
            unbounded |= np.isinf(deviation)
            mean = np.where(deviation > _ELEMENTWISE * mean, np.maximum(finite_part(deviation), mean), mean)
        is_signal = is_float(plain.dtype) or any(has(node, Trait.QUANTISES) for node in self._steps)
        if not is_signal or exact.dtype == bool or (last and has(last, Trait.SELECTS) and not is_float(plain.dtype)):
            moved = np.logical_or.reduce([mean > 0, *(distance(sample, exact) > 0 for sample in chosen)])
            if (
                last is not None and last in self._steps
            ):  # one index is no nearer than another, but the scores that they pick are
                call = self._steps[last][0]
                scores = [x for s in (exact, *noisy, *narrow, *chosen) if (x := picked_scores(call, s)) is not None]
                margin = max((worst(distance(x, scores[0])) for x in scores), default=0)
                moved &= is_contender(call, plain.got, exact, _ELEMENTWISE * margin)
            return replace(plain, unbounded=unbounded | moved, resolution=0.0)
        storage = self._precision[last].storage if last else None
        rounding: Array | float = 0.0
        if is_float(plain.dtype):
            delivered = format_of(plain.got.dtype) if is_float(plain.got.dtype) else None
            format = coarsest(format_of(plain.dtype), delivered, storage)
            rounding = store_error(exact, format) + FLOAT32.tiny
        scale = scale_of(exact)
        counted = np.isfinite(centred(exact)) & (mean < ILL_CONDITIONED * scale) & ((mean > 0) | (centred(exact) != 0))
        # An element's own few samples may fall short, so it gets at least what is usual. The median keeps noisy
        # elements from widening their neighbours' bounds; flips are too sparse to have one.
        shares = (mean / scale)[counted]
        usual = 0.0 if not shares.size else float(shares.mean() if self._steps else np.median(shares))
        mean = np.maximum(mean, usual * scale)
        # One flip sets off others further on, and many add up, at places that no rerun can foretell.
        rounds = any(has(node, Trait.QUANTISES | Trait.CONVERTS) for node in self._steps)
        anywhere = len(self._steps) > 1 or rounds or self._is_tied
        jump = np.maximum(largest, worst(largest[mean < scale])) if anywhere else largest
        bound = np.asarray(np.maximum(_ELEMENTWISE * mean, _FLIPS * jump) + rounding)
        for deviation in (distance(sample, exact) for sample in chosen):
            is_open = deviation > bound / _ELEMENTWISE
            unbounded |= np.isinf(deviation)
            bound = np.where(is_open, np.maximum(bound, _ELEMENTWISE * worst(finite_part(deviation))), bound)
            counted &= ~is_open
        counted &= ~unbounded
        mean_bound = np.where(counted, _ON_AVERAGE * mean + rounding / 2, np.inf)
        return replace(
            plain,
            find_bound=lambda: bound,
            largest=storage.largest if storage else None,
            unbounded=unbounded,
            mean_bound=mean_bound,
            resolution=_resolution(np.abs(centred(exact)), counted, bound, mean_bound),
        )


def _resolution(size: Array, counted: Array, bound: Array, mean_bound: Array) -> float:
    """The smallest factor on the whole tensor that fails. There is none if rounding decides most of its elements."""
    if np.count_nonzero(counted) < np.count_nonzero(finite_part(size)) / 4:
        return np.inf
    if not size[counted].any():
        return 0.0
    with np.errstate(divide="ignore", invalid="ignore"):
        singly = 2 / np.nanmax((size / bound)[counted])
        together = 1.5 / np.nanmean((size / mean_bound)[counted]) if np.count_nonzero(counted) > 64 else np.inf
    return float(min(singly, together))


def _samples(runs: Sequence[Tensors], output: str, name: str, exact: object) -> Iterator[Array]:
    return (sample for run in runs for own, sample, _ in pairs(output, run.get(output), exact) if own == name)


def _is_step(call: Call, results: Sequence[Result]) -> bool:
    if has(call.node, Trait.STEP | Trait.QUANTISES) or narrows(call.node):
        return True
    from_floats = any(map(is_float_tensor, call.values)) and not has(call.node, Trait.SHAPE)
    return from_floats and any(result.dtype is not None and not is_float(result.dtype) for result in results)


def _is_hopeless(comparison: Comparison) -> bool:
    if comparison.misshapen or comparison.mean_score > _HOPELESS_ON_AVERAGE:
        return True
    return int(np.count_nonzero(comparison.shares > _HOPELESS)) >= _MANY
