"""The cases on one device. Each runs with every result kept, which forbids fusion, and then as a whole."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from ulpine.checkup.ggml.sketch import Case, Weights, subgraph_of
from ulpine.checkup.outcomes import Outcome, Status
from ulpine.checkup.trial import status_of
from ulpine.errors import BackendError, CrashError, NoReferenceError, UnsupportedError
from ulpine.explain.findings import place_of, result_of
from ulpine.graph.cut import Subgraph
from ulpine.graph.model import Port
from ulpine.judge.causes.mutations import cause_of
from ulpine.judge.causes.patterns import extent_of
from ulpine.judge.checks import outcome as judge
from ulpine.judge.comparison import Tensors, differ
from ulpine.judge.context import Context
from ulpine.judge.faults import Fault, cause
from ulpine.judge.options import Options
from ulpine.judge.pipeline import Judgement
from ulpine.judge.results import Finding, NodeResult, Result
from ulpine.targets.ggml.findings import Finisher, crash_of
from ulpine.targets.ggml.recording import trace_of
from ulpine.targets.ggml.replay import Replayer, kernels, quantised
from ulpine.targets.ggml.runtime import Runtime
from ulpine.targets.ggml.screen import screen
from ulpine.targets.ggml.verdicts import context_of, refitted, settle

SUITE = "operators"
_REPACKED = "CPU_REPACK"


def run_cases(cases: Sequence[Case], runtime: Runtime, options: Options) -> Iterator[Outcome]:
    with np.errstate(all="ignore"), ExitStack() as opened:
        trials = _Trials(runtime, Finisher(runtime, opened), replace(options, progress=Options.progress))
        for number, case in enumerate(cases):
            options.progress(f"testing {runtime.spec}", number, len(cases))
            yield trials.outcome(case, "")
            # A processor may repack the weights of some formats, and then has other kernels for them.
            if (
                runtime.device == "CPU"
                and case.last.op.startswith("MUL_MAT")
                and isinstance(case.last.sources[0], Weights)
            ):
                repacked = trials.outcome(replace(case, detail=f"{case.detail}, repacked"), _REPACKED)
                yield from [repacked] * (repacked.status != "unsupported")


class _Trials:
    def __init__(self, runtime: Runtime, finisher: Finisher, options: Options) -> None:
        self._runtime, self._finisher, self._options = runtime, finisher, options
        self._studied: dict[Hashable, Finding] = {}

    def outcome(self, case: Case, buffer: str) -> Outcome:
        start, runtime = time.perf_counter(), self._runtime
        blank = Result(f"{SUITE}/{case.name}", runtime.spec, runtime.identity(), (), ())
        subgraph = None
        try:
            if case.needs and not runtime.ask("has_function", case.needs):
                raise UnsupportedError(f"this build has no {case.needs}")
            subgraph = subgraph_of(case, runtime.device, partial(quantised, runtime=runtime), buffer)
            result = result_of(blank, judgement := self._judged(subgraph), {}, partial(self._finish, judgement.context))
            status: Status = "sound" if result.verdict == "model-fault" else result.verdict
        except NoReferenceError as error:
            status, result = "undecided", replace(blank, findings=(Finding("undecided", "unjudged", (), str(error)),))
        except BackendError as error:
            status, result = status_of(error), self._refused(blank, subgraph, error)
        return Outcome(SUITE, case.group, case.name, status, replace(result, seconds=time.perf_counter() - start))

    def _judged(self, subgraph: Subgraph) -> Judgement:
        nodes = kernels(subgraph)
        exposed = replace(subgraph.graph, outputs=tuple(Port(node.label) for node in nodes))
        runs = Replayer(self._runtime, subgraph).replay(Subgraph(exposed, subgraph.feed), self._options.repeat)
        if isinstance(runs, BackendError):
            raise runs
        # The run that differs from the first, if there is one, must be right too.
        for got in (runs[0], *(run for run in runs[1:] if differ(run, runs[0]))):
            context, outcome = self._each_node(subgraph, got)
            if outcome.guilty:
                break
        if len(nodes) > 1 and not outcome.guilty:
            outcome += self._fused(context, subgraph)
        return Judgement(context, outcome, {}, None)

    def _each_node(self, subgraph: Subgraph, got: Tensors) -> tuple[Context, judge.Outcome]:
        """Each node has operands of its own, as in a recording."""
        nodes, given, values = [], {**subgraph.feed, **got}, dict(got)
        for node in kernels(subgraph):
            nodes.append(replace(node, inputs=tuple(name and f"{name} ({node.label})" for name in node.inputs)))
            values |= {own: given[name] for own, name in zip(nodes[-1].inputs, node.inputs, strict=True) if name}
        trace = trace_of(SUITE, nodes, values, ())
        screened = list(refitted(trace, screen(trace, [None] * len(nodes), Options.progress)))
        trace = trace_of(SUITE, [one.node for one in screened], values, ())
        return settle(context_of(self._runtime, trace, self._options), screened)

    def _fused(self, context: Context, subgraph: Subgraph) -> judge.Outcome:
        proved = kernels(context.trace.model)
        linked = tuple(replace(own, inputs=node.inputs) for own, node in zip(proved, kernels(subgraph), strict=True))
        whole = Subgraph(replace(subgraph.graph, nodes=linked), subgraph.feed)
        if isinstance(runs := context.target.replay(whole), BackendError):
            raise runs
        if not context.is_wrong(whole, runs[0]) or not (failure := context.failure(whole)):
            return judge.Outcome()
        why = cause("group", count=len(linked), why=cause_of(context, failure))
        return judge.Outcome.of(Fault("wrong", "group", tuple(proved), why, extent_of(failure.comparisons), failure))

    def _finish(self, context: Context, finding: Finding, fault: Fault) -> Finding:
        """Only the first sighting of a fault gets a repro and a workaround."""
        key = fault.kind, *(() if fault.verdict == "imprecise" else (fault.nodes[0].op, fault.cause.topic))
        if key in self._studied:
            return replace(finding, repro=self._studied[key].repro)
        self._studied[key] = self._finisher.finish(context, finding, fault)
        return self._studied[key]

    def _refused(self, blank: Result, subgraph: Subgraph | None, error: BackendError) -> Result:
        finding = Finding("undecided", "backend", (), str(error))
        if subgraph is None:
            return replace(blank, findings=(finding,))
        if isinstance(error, CrashError):
            fault = Fault(
                "undecided", "backend", subgraph.graph.nodes, cause("refused", why=str(error)), (), crash_of(subgraph)
            )
            context = context_of(self._runtime, trace_of(SUITE, kernels(subgraph), subgraph.feed, ()), self._options)
            finding = self._finish(context, finding, fault)
        places = (place_of(subgraph.graph, node) for node in subgraph.graph.nodes)
        return replace(blank, findings=(finding,), nodes=tuple(NodeResult(place, "unjudged") for place in places))
