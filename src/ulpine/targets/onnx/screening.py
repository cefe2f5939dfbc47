"""The cheap pass: each sample runs on a built model, and is set beside one float64 run, with no bounds.

Outputs alone would hide a fault that pooling or a saturated Softmax shrinks, so a second build shows inner tensors.
In low precision the error that they inherit would hide one too, so a second float64 run follows the backend's values.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import TypeVar

import numpy as np

from ulpine.backends.protocol import Backend
from ulpine.backends.runner import BackendRunner, Runner
from ulpine.errors import BackendError, NoReferenceError
from ulpine.explain.agreement import agreements, sample_result
from ulpine.graph.cut import static_names
from ulpine.graph.exact import ExactRunner
from ulpine.graph.model import Graph, Port
from ulpine.graph.samples import Sample
from ulpine.graph.trials.branches import turns_of
from ulpine.judge.comparison import Tensors, pairs, relative_error
from ulpine.judge.results import Result, SampleResult
from ulpine.numerics.formats import Array, is_float
from ulpine.targets.onnx.loading import Loaded
from ulpine.threads import CORES

T = TypeVar("T")

_THREADS = min(CORES, 4)  # each holds a float64 run
_MOST_PROBES = 256
_PROBE_ELEMENTS = 2**23  # of all inner tensors together
_COARSE = 2.0**-14  # an accumulated error that float32 does not reach in a healthy model
_MOST_FAILURES = 8  # in a row, after which a backend is spared the rest: each may cost a crash or a time limit


@dataclass(frozen=True, eq=False)
class Screened:
    result: SampleResult
    form: Hashable  # the shapes of its inputs, the branches that they take, and which outputs hold NaN or infinity
    # Relative errors against float64, NaN where there is none: of each output, each expected output, each inner tensor.
    errors: Array | None
    failure: str = ""  # of the backend


@dataclass(frozen=True)
class Probes:
    """The inner tensors that the cheap pass looks at."""

    names: Sequence[str] = ()
    among: int = 0

    @classmethod
    def of(cls, graph: Graph, result: Result) -> Probes:
        """Evenly spread, and counted from the end. `result` tells their types and sizes."""
        barred = static_names(graph) | {port.name for port in graph.outputs}
        firsts = {node.label: node.outputs[0] for node in graph.nodes if node.outputs and node.outputs[0]}
        sizes = {
            firsts[node.place.label]: prod(node.shape or ())
            for node in result.nodes
            if "float" in node.dtype and node.place.label in firsts and firsts[node.place.label] not in barred
        }
        for stride in range(1, len(sizes) + 1):
            names = list(sizes)[::-stride]
            if len(names) <= _MOST_PROBES and sum(map(sizes.__getitem__, names)) <= _PROBE_ELEMENTS:
                return cls(names, len(sizes))
        return cls((), len(sizes))

    def exposed_in(self, graph: Graph) -> Graph:
        return replace(graph, outputs=(*graph.outputs, *map(Port, self.names)), source=None)


def form_of(loaded: Loaded) -> Hashable:
    shapes = tuple((name, getattr(value, "shape", None)) for name, value in loaded.made.feed.items())
    return shapes, frozenset(turns_of(loaded.made))


def reference_run(run: Runner, feed: Tensors) -> Tensors | None:
    with suppress(NoReferenceError):
        return run(feed)
    return None


def ahead(work: Callable[[Sample], T], samples: Iterable[Sample]) -> Generator[Future[T], None, None]:
    """The work on each sample, in their order. Threads keep a few samples ahead, and no more, so memory stays flat."""
    pool, waiting = ThreadPoolExecutor(_THREADS), deque[Future[T]]()
    try:
        for sample in samples:
            waiting.append(pool.submit(work, sample))
            if len(waiting) > _THREADS:
                yield waiting.popleft()
        while waiting:
            yield waiting.popleft()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Screen:
    """The cheap pass on one backend."""

    def __init__(self, backend: Backend, graph: Graph, probes: Probes, reference: ExactRunner, result: Result) -> None:
        """`result` is that of a sample which has been judged."""
        self._graph, self._probes, self._reference = graph, probes, reference
        self._follows = any((node.accumulated_error or 0) > _COARSE for node in result.nodes)
        self._untouched: Runner = BackendRunner(backend, graph)
        self._exposed: Runner | None = BackendRunner(backend, probes.exposed_in(graph)) if probes.names else None
        self._has_exposed, self._failures = False, 0

    def __call__(self, loaded: Loaded, exact: Tensors | None) -> Screened:
        """`exact` is the float64 run with the inner tensors, if there is one."""
        blank = Screened(SampleResult(loaded.sample.name), form_of(loaded), None)
        if exact is None or self._failures >= _MOST_FAILURES:
            return blank
        try:
            got = self._untouched(loaded.made.feed)
        except BackendError as error:
            self._failures += 1
            return replace(blank, failure=str(error))
        self._failures = 0
        # A NaN that float64 makes too is no error, but may be the model's fault.
        blank = replace(blank, form=(blank.form, tuple(_non_finite(got))))
        outputs = [agreements(got, {port.name: exact[port.name]}) for port in self._graph.outputs]
        result = sample_result(loaded.sample.name, (one for output in outputs for one in output))
        if (inner := self._inner(loaded.made.feed)) is None:
            return replace(blank, result=result)
        right = exact
        if inner and self._follows:
            try:
                right = self._reference.following(loaded.made.feed, inner)
            except NoReferenceError:
                return replace(blank, result=result)
        errors = [
            *(max((one.error for one in output), default=np.nan) for output in outputs),
            *_errors(loaded.expected, exact, [port.name for port in self._graph.outputs]),
            *_errors(inner, right, self._probes.names),
        ]
        return replace(blank, result=result, errors=np.array(errors, np.float32))

    def _inner(self, feed: Tensors) -> Tensors | None:
        """Nothing, for a backend that cannot show them at all. None if it fails on this feed alone."""
        try:
            tensors = self._exposed(feed) if self._exposed else {}
        except BackendError:
            if self._has_exposed:
                return None
            self._exposed, tensors = None, {}
        self._has_exposed = True
        return tensors


def _non_finite(outputs: Tensors) -> Iterator[tuple[str, bool, bool, bool]]:
    for output, value in outputs.items():
        for _, x, _ in pairs(output, value, value):
            if is_float(x.dtype) and not np.isfinite(x).all():
                yield output, bool(np.isnan(x).any()), bool((x == np.inf).any()), bool((x == -np.inf).any())


def _errors(got: Tensors, exact: Mapping[str, object], names: Sequence[str]) -> Iterator[float]:
    return (min(relative_error(got[name], exact[name]), 1e30) if name in got else np.nan for name in names)
