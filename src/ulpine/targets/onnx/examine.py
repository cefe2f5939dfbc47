"""Judging one model, on one set of inputs, on backends: the judge's result with workarounds and repros."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np
from threadpoolctl import ThreadpoolController

from ulpine.backends import open_backend
from ulpine.backends.protocol import Backend, Identity, Run
from ulpine.errors import BackendError, UlpineError
from ulpine.explain.findings import finding_of, place_of, result_of
from ulpine.explain.repro import with_repro
from ulpine.explain.views import nodes_named
from ulpine.explain.words import words
from ulpine.graph.branches import unfolded
from ulpine.graph.model import Graph
from ulpine.judge.checks.crashes import check_crash
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.comparison import Tensors
from ulpine.judge.context import Context
from ulpine.judge.faults import Failure, Fault, cause
from ulpine.judge.options import Options
from ulpine.judge.pipeline import judge
from ulpine.judge.reduce import smallest_failure
from ulpine.judge.results import Finding, NodeResult, Result
from ulpine.targets.dump import Dump, DumpTarget
from ulpine.targets.onnx.plain_ports import with_plain_ports
from ulpine.targets.onnx.repro import write_repro, write_state_repro
from ulpine.targets.onnx.target import BackendTarget


def examine(
    graph: Graph, feed: Tensors, backends: Sequence[Backend], options: Options, expected: Tensors | None = None
) -> list[Result]:
    """One result for each backend."""
    judged = unfolded(graph, feed)
    nodes_named(judged, options.show)
    results = []
    for backend in backends:
        start = time.perf_counter()
        # NaN and overflow are evidence here, not accidents. The judge has threads of its own, one to a node.
        with np.errstate(all="ignore"), _blas().limit(limits=1):
            result = _examine(graph, judged, feed, backend, options, expected or {})
        results.append(replace(result, seconds=time.perf_counter() - start))
    return results


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _examine(
    graph: Graph, judged: Graph, feed: Tensors, backend: Backend, options: Options, expected: Tensors
) -> Result:
    options.progress(f"running on {backend.spec}", 0, 0)
    unjudged = tuple(
        NodeResult(place_of(judged, node), "unjudged", note="the model did not run") for node in judged.nodes
    )
    try:
        identity = backend.identity()
    except BackendError as error:
        return Result(graph.name, backend.spec, None, (Finding("undecided", "backend", (), str(error)),), unjudged)
    blank = Result(graph.name, backend.spec, identity, (), unjudged)
    with ExitStack() as opened:
        if isinstance(backend, Dump):
            recording = DumpTarget(backend, graph, feed)
            judgement = judge(recording, options, expected)
            judgement = replace(judgement, outcome=judgement.outcome + Outcome.of(*recording.gaps()))
            finish = partial(_finished, judgement.context, backend, identity, _Remedies(backend, opened))
            return result_of(replace(blank, notes=recording.notes(judgement)), judgement, expected, finish)
        target = opened.enter_context(
            closing(BackendTarget(backend, identity.shader, graph, judged, feed, options.repeat))
        )
        try:
            judgement = judge(target, options, expected)
        except BackendError as error:
            return _refused(blank, target, backend, error, options)
        finish = partial(_finished, judgement.context, backend, identity, _Remedies(backend, opened))
        result = result_of(replace(blank, notes=tuple(target.notes)), judgement, expected, finish)
        if isinstance(run := target.whole_run, Run):
            return replace(result, on_cpu=run.on_cpu, backend_runs=target.builds)
        fault = replace(check_crash(target, run, options)[0], cause=cause("untouched-refused", why=str(run)))
        findings = (*result.findings, _crash_finding(blank, target, backend, fault, options))
        return replace(result, findings=findings, backend_runs=target.builds)


def _refused(blank: Result, target: BackendTarget, backend: Backend, error: BackendError, options: Options) -> Result:
    """The result on a model that does not run, with the faults of its start if the cause may lie there."""
    fault, start = check_crash(target, error, options)
    finding, result = _crash_finding(blank, target, backend, fault, options), blank
    if start is not None:
        part = _examine(start.graph, start.graph, start.feed, backend, replace(options, show=()), {})
        findings = tuple(finding for finding in part.findings if finding.verdict in ("wrong", "imprecise"))
        result = replace(part, findings=findings, nodes=(*part.nodes, *blank.nodes[len(part.nodes) :]), outputs=())
    result = replace(result, backend_runs=result.backend_runs + target.builds, sensitivity=None, effect="")
    if any(node.status == "wrong" and node.place in finding.places for node in result.nodes):
        return replace(result, notes=(words(cause("later-failure", why=str(error))),))
    return replace(result, findings=(*result.findings, finding))


def _crash_finding(blank: Result, target: BackendTarget, backend: Backend, fault: Fault, options: Options) -> Finding:
    finding = finding_of(target.model.graph, fault)
    if fault.failure is None or options.out is None or blank.identity is None:
        return finding
    return with_repro(finding, partial(write_repro, options.out, finding, fault.failure, backend, blank.identity, 1))


def _finished(
    context: Context, backend: Backend, identity: Identity, remedies: _Remedies, finding: Finding, fault: Fault
) -> Finding:
    if fault.kind == "state" and context.options.out and isinstance(target := context.target, BackendTarget):
        return with_repro(
            finding, partial(write_state_repro, context.options.out, finding, target.as_given, backend.spec, identity)
        )
    if fault.failure is None:
        return finding
    if fault.verdict != "model-fault":
        finding = replace(finding, workaround=remedies.cure(context, fault.failure))
    if (out := context.options.out) is None:
        return finding
    small = smallest_failure(context, fault.failure) if context.target.is_live else fault.failure
    plain = with_plain_ports(context, small)
    return with_repro(finding, partial(write_repro, out, finding, plain, backend, identity, context.repeat))


class _Remedies:
    """The backend's other settings, each started when it is first needed."""

    def __init__(self, backend: Backend, opened: ExitStack) -> None:
        self._backend = backend
        self._open = cache(lambda spec: opened.enter_context(closing(open_backend(spec))))

    def cure(self, context: Context, failure: Failure) -> str:
        """The first setting under which the failing subgraph comes out right."""
        subgraph = failure.subgraph
        quantised = any(getattr(x, "dtype", None) in (np.int8, np.uint8) for x in subgraph.operands.values())
        for remedy in self._backend.remedies():
            if quantised or not remedy.quantised_only:
                with suppress(UlpineError):
                    runs = self._open(remedy.spec).run(subgraph.graph, subgraph.feed, context.repeat).outputs
                    if context.is_right(subgraph, runs) and not any(failure.test(subgraph, got) for got in runs):
                        return f"{remedy.words} (--on {remedy.spec})"
        return ""
