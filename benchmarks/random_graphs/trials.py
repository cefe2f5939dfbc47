"""One check of one random model, healthy or with a fault, and what came of it."""

from __future__ import annotations

import math
import time
import traceback
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from threadpoolctl import threadpool_limits

import ulpine
from benchmarks.random_graphs.faults import Fault, Planter
from benchmarks.random_graphs.kernels import Array
from benchmarks.random_graphs.models import Model, random_model
from benchmarks.random_graphs.planted import Planted
from benchmarks.random_graphs.precisions import PRECISIONS, Setup
from ulpine.backends import open_backend
from ulpine.backends.protocol import Feed
from ulpine.graph.load import load_model
from ulpine.graph.model import Graph, Port

FAMILIES = ("healthy", "fusion", "node", "state")
BYSTANDERS = 2  # how many other nodes a finding on a group or on state may name
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")  # part of the kernels beside them, so never bystanders

Outcome = Literal[
    "right",  # healthy and passed, or the fault was called `wrong` at its nodes
    "false alarm",
    "undecided",
    "misplaced",  # `wrong`, but not at the fault's nodes
    "misnamed",  # a fault was called `model-fault`, or an imprecision that the backend does not have
    "false pass",  # a fault above the claimed sensitivity passed; a pass that claims none counts too
    "below sensitivity",
    "not reached",  # the fault changes no bit of the untouched model's outputs
    "error",  # the check raised, or the fault could not be measured
]


@dataclass(frozen=True)
class Trial:
    precision: str
    seed: int
    family: str

    def __str__(self) -> str:
        return f"{self.precision}/{self.seed}/{self.family}"

    @classmethod
    def parse(cls, text: str) -> Trial:
        precision, seed, family = text.split("/")
        if precision not in PRECISIONS or family not in FAMILIES:
            raise ValueError(text)
        return cls(precision, int(seed), family)

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])

    @property
    def setup(self) -> Setup:
        setups = PRECISIONS[self.precision].setups
        drawn = setups[self.rng("setup").integers(len(setups))]
        return drawn if drawn.takes_faults or self.family == "healthy" else setups[0]

    def fault(self, model: Model, graph: Graph) -> Fault | None:
        ladder, planter = PRECISIONS[self.precision].ladder, Planter(model, graph, self.rng(self.family))
        if self.family == "fusion":
            return planter.fusion_fault(ladder[self.seed // len(PRECISIONS) % len(ladder)])
        if self.family == "node":
            return planter.node_fault(ladder)
        return planter.state_fault() if self.family == "state" else None


def trials_of(precision: str, seed: int) -> list[Trial]:
    healthy = Trial(precision, seed, "healthy")
    third = "state" if healthy.rng("family").random() < 0.3 else "node"
    return [healthy, replace(healthy, family="fusion"), replace(healthy, family=third)]


@dataclass(frozen=True)
class Record:
    trial: Trial
    setup: str
    nodes: int
    outcome: Outcome
    fault: Fault | None = None
    size: float | None = None  # of the fault, relative to the result of its nodes
    effect: float | None = None  # its largest change to an output, relative to that output's largest magnitude
    verdict: str = ""
    sensitivity: float | None = None
    said: str = ""  # the first finding that is not allowed, or the traceback
    seconds: float = 0.0


class Runner(ExitStack):
    """Keeps the real runtimes open from one trial to the next."""

    def __init__(self) -> None:
        super().__init__()
        self._opened: dict[str, ulpine.Backend] = {}

    def backend(self, setup: Setup) -> ulpine.Backend:
        if not isinstance(setup.backend, str):
            return setup.backend
        if setup.backend not in self._opened:
            self._opened[setup.backend] = self.enter_context(closing(open_backend(setup.backend)))
        return self._opened[setup.backend]

    def run(self, trial: Trial) -> tuple[Record, ulpine.Report | None]:
        setup = trial.setup
        model = random_model(trial.seed, setup.form)
        graph, healthy = load_model(model.proto), self.backend(setup)
        fault = trial.fault(model, graph)
        record = Record(trial, str(setup), len(graph.nodes), "not reached", fault)
        if fault is None and trial.family != "healthy":
            return record, None
        backend = Planted(healthy, fault) if fault else healthy
        # Given sizes keep a check quick. Without them Ulpine must choose its own, and find the faults that need others.
        leaves_sizes = model.is_small_by_default and (fault is None or fault.needs_search)
        shapes, start = None if leaves_sizes else model.sizes, time.perf_counter()
        try:
            report = ulpine.check(model.proto, backend, shapes=shapes, seed=trial.seed, allow=setup.uses)
        except Exception:
            return replace(record, outcome="error", said=traceback.format_exc()), None
        (result,) = report.results
        said = next((f"{f.verdict} ({f.kind}) {f.nodes}: {f.cause}" for f in result.findings if not f.allowed), "")
        seconds = time.perf_counter() - start
        record = replace(record, verdict=result.verdict, sensitivity=result.sensitivity, said=said, seconds=seconds)
        if fault is None:
            return replace(record, outcome={0: "right", 3: "undecided"}.get(result.exit_code, "false alarm")), report
        feeds = list(_untouched_feeds(backend.calls, graph))
        if not feeds or (fault.needs_search and (leaves_sizes or fault.kind == "stale-input")):
            feeds.append(_revealing_feed(model))
        try:
            size, effect = _measured(healthy, fault, graph, feeds)
        except ulpine.BackendError:  # these models take any size, so the runtime or the planting is at fault
            return replace(record, outcome="error", said=traceback.format_exc()), report
        outcome = outcome_of(result, fault, size) if effect else "not reached"
        return replace(record, outcome=outcome, size=size, effect=effect), report


def run_all(trials: Sequence[Trial]) -> list[Record]:
    with Runner() as runner, threadpool_limits(1):  # threads only slow matrices this small
        return [runner.run(trial)[0] for trial in trials]


def outcome_of(result: ulpine.Result, fault: Fault, size: float) -> Outcome:
    if result.exit_code == 0:
        return "false pass" if size > (result.sensitivity or 0) else "below sensitivity"
    if result.verdict != "wrong":
        return "undecided" if result.exit_code == 3 else "misnamed"
    places = {place for finding in result.findings if finding.verdict == "wrong" for place in finding.places}
    others = [place for place in places if place.label not in fault.labels and place.op not in _QUANTISERS]
    tolerated = BYSTANDERS if len(fault.labels) > 1 or fault.kind.startswith("stale") else 0
    return "right" if any(place.label in fault.labels for place in places) and len(others) <= tolerated else "misplaced"


def _untouched_feeds(calls: Sequence[tuple[Graph, Mapping[str, Array]]], model: Graph) -> Iterator[Mapping[str, Array]]:
    def outline(graph: Graph) -> tuple[set[str], ...]:
        return {n.label for n in graph.nodes}, {p.name for p in graph.inputs}, {p.name for p in graph.outputs}

    return (feed for graph, feed in calls if outline(graph) == outline(model))


def _revealing_feed(model: Model) -> Feed:
    """Awkward sizes, after a smaller run and one on other values. A fault is reached even if Ulpine never tried so."""
    sizes = {axis: size + (axis == "batch") for axis, size in model.sizes.items()}
    return Feed(model.feed(0, sizes), [model.feed(1, dict.fromkeys(sizes, 1)), model.feed(2, sizes)])


def _measured(backend: ulpine.Backend, fault: Fault, graph: Graph, feeds: Sequence[Mapping]) -> tuple[float, float]:
    """The fault's size, and its effect on the outputs."""
    # Planting a fault in a real runtime can undo a fusion, so the baseline has a harmless one in the same place.
    node = fault.victim(graph)
    harmless = backend if fault.kind == "stale-input" else Planted(backend, _Harmless(**vars(fault)))

    def change(graph: Graph) -> float:
        changes = [0.0]
        for feed in feeds:
            right, wrong = (b.run(graph, feed).outputs[0] for b in (harmless, Planted(backend, fault)))
            changes += [_relative_change(right[name], wrong[name]) for name in right]
        return max(changes)

    effect = change(graph)
    if fault.kind in ("factor", "noise"):
        return fault.error, effect
    return change(replace(graph, outputs=(Port(node.outputs[0]),), source=None)), effect


class _Harmless(Fault):
    def factor(self, shape: tuple[int, ...], first_shape: tuple[int, ...]) -> Array:
        return np.ones(shape, np.float32)


def _relative_change(right: Array, wrong: Array) -> float:
    right, wrong = right.astype(np.float64), wrong.astype(np.float64)
    changed = (right != wrong) & ~(np.isnan(right) & np.isnan(wrong))
    if not changed.any():
        return 0.0
    difference, scale = np.abs(right[changed] - wrong[changed]).max(), np.abs(right[np.isfinite(right)]).max(initial=0)
    return float(difference / scale) if np.isfinite(difference) and scale else math.inf
