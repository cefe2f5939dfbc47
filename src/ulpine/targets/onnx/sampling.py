"""The user's samples after the first: a few are all judged, and many are screened first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from ulpine.errors import BackendError, UsageError
from ulpine.explain.agreement import measure
from ulpine.graph.exact import ExactRunner
from ulpine.graph.given import names_text
from ulpine.graph.samples import Sample
from ulpine.judge.comparison import TOO_WIDE, Tensors
from ulpine.judge.options import Progress
from ulpine.judge.results import Finding, Result
from ulpine.ops.traits import Trait, has
from ulpine.targets.onnx.feeding import is_dump
from ulpine.targets.onnx.loading import Loaded, Loader
from ulpine.targets.onnx.screening import Probes, Screen, Screened, ahead, reference_run
from ulpine.targets.onnx.selection import USUAL, Selection
from ulpine.targets.onnx.tally import Tally
from ulpine.waiting import finished

ONE_RUN = "a dump holds the tensors of one run"
_FEW = 8  # samples, all of which get the full judge
_MOST_FAILING = 8  # samples that are judged and fail. Nothing can make the result a pass after the first


@dataclass(frozen=True)
class Sampling:
    samples: Sequence[Sample]
    main: Loaded  # which each tally has been judged on
    load: Loader
    judge: Callable[[Tally, Loaded], Result]
    progress: Progress
    judges_all: bool

    def run(self, tallies: Sequence[Tally]) -> None:
        others = [index for index, sample in enumerate(self.samples) if sample is not self.main.sample]
        running = []
        for tally in tallies:
            if is_dump(tally.backend) or tally.result.identity is None:
                reason = ONE_RUN if is_dump(tally.backend) else "the backend did not start"
                for index in others:
                    tally.leave_out(self.samples[index].name, reason)
            elif self.judges_all or len(self.samples) <= _FEW or not _is_comparable(tally.result):
                for index in others:
                    self._judge(tally, index)
            else:
                running.append(tally)
        if running:
            probes = Probes.of(self.main.made.graph, max((tally.result for tally in running), key=lambda r: r.judged))
            for tally, screened in zip(running, self._screen(running, probes), strict=True):
                self._judge_selected(tally, screened, probes)

    def _load(self, sample: Sample) -> Loaded:
        return self.main if sample is self.main.sample else self.load(sample)

    def _judge(self, tally: Tally, index: int) -> tuple[Loaded, Result] | None:
        try:
            loaded = self._load(self.samples[index])
        except UsageError as error:
            tally.leave_out(self.samples[index].name, str(error))
            return None
        return loaded, self.judge(tally, loaded)

    def _screen(self, tallies: Sequence[Tally], probes: Probes) -> list[dict[int, Screened]]:
        """One float64 run serves all the backends."""
        graph = self.main.made.graph
        exposed = ExactRunner(probes.exposed_in(graph))
        screens = [Screen(tally.backend, graph, probes, exposed, tally.result) for tally in tallies]
        found: list[dict[int, Screened]] = [{} for _ in tallies]

        def prepared(sample: Sample) -> tuple[Loaded, Tensors | None]:
            loaded = self._load(sample)
            # A sample that replaces an initialiser has a graph of its own.
            return loaded, reference_run(exposed, loaded.made.feed) if loaded.made.graph is graph else None

        with np.errstate(all="ignore"), threadpool_limits(1, "blas"), closing(ahead(prepared, self.samples)) as futures:
            for index, future in enumerate(futures):
                self.progress("running the samples", index, len(self.samples))
                try:
                    loaded, exact = finished(future).result()
                except UsageError as error:
                    for tally in tallies:
                        tally.leave_out(self.samples[index].name, str(error))
                    continue
                for screen, own in zip(screens, found, strict=True):
                    own[index] = screen(loaded, exact)
        return found

    def _judge_selected(self, tally: Tally, screened: dict[int, Screened], probes: Probes) -> None:
        first = next(index for index in screened if self.samples[index] is self.main.sample)
        kinds = {finding.kind for finding in tally.result.findings}
        is_quantised = "int8" in kinds or any(has(node, Trait.QUANTISES) for node in self.main.made.graph.nodes)
        selection, failing = Selection(screened, first, is_quantised), 0
        self._require_repeated(tally, self.main, tally.result, screened[first])
        for index in selection:
            selection.judged.add(index)
            if judged := self._judge(tally, index):
                self._require_repeated(tally, *judged, screened[index])
                failing += any(finding.verdict != "imprecise" for finding in judged[1].findings)
            if failing == _MOST_FAILING:
                break
        if left := selection.left():
            names = names_text(self.samples[index].name for index in left)
            tally.untried(
                f"the full judge on {len(left):,} more samples that were due, as {failing} had failed: {names}"
            )
        spared = [one for index, one in screened.items() if index not in selection.judged]
        for one in spared:
            tally.samples[one.result.name] = one.result
        if cleared := len(spared) - len(left):
            _tell_of_cheap_pass(tally, cleared, selection, probes, screened[first], len(self.main.made.graph.outputs))

    def _require_repeated(self, tally: Tally, loaded: Loaded, result: Result, screened: Screened) -> None:
        """What the cheap pass saw must not be lost because it does not show again, on a model that is built anew."""
        name, seen = loaded.sample.name, screened.result.error or 0.0
        if any(finding.verdict == "wrong" or finding.kind == "backend" for finding in result.findings):
            return
        why = screened.failure and f"the backend failed on it in the cheap pass, though not again: {screened.failure}"
        if not why and seen > max(USUAL * (tally.samples[name].error or 0.0), result.sensitivity or 0.0):
            graph, feed = loaded.made.graph, loaded.made.feed
            with suppress(BackendError):
                again = measure(
                    name, tally.backend.run(graph, feed).outputs[0], reference_run(ExactRunner(graph), feed) or {}
                ).error
                if seen <= USUAL * (again or 0.0):
                    return
            why = (
                f"after the samples before it, its outputs were {seen:.2g} of their range from float64; on a model "
                "that is built anew they are right. The backend may keep something of one run for the next"
            )
            tally.samples[name] = screened.result
        if why:
            tally.add_finding(Finding("undecided", "unstable", (), why, sample=name))


def _is_comparable(result: Result) -> bool:
    """Behind a random or an unknown node, one float64 run says nothing of a sample."""
    return all(output.max_abs is not None for output in result.outputs)


def _tell_of_cheap_pass(
    tally: Tally, count: int, selection: Selection, probes: Probes, first: Screened, outputs: int
) -> None:
    """A fault may shrink on its way to the next tensor that was seen, so the figure grows with the gaps."""
    limits = selection.limits()
    is_shown = np.zeros(len(limits), bool) if first.errors is None else ~np.isnan(first.errors)
    # An inner tensor that is all rounding, or a mask that overflows, shows nothing and does not count.
    seen = limits[2 * outputs :][(is_shown & (limits < TOO_WIDE))[2 * outputs :]]
    inner, widest = len(seen), max([*limits[:outputs], *seen])
    tally.coarsen(2 * widest * (probes.among + 1) / (inner + 1))
    where = f"the outputs and {inner:,} of {probes.among:,} inner tensors" if inner else "the outputs alone"
    tally.tried(f"{count:,} more by the cheap pass ({where}), none far worse than those")
