"""The course of a check, from running the model to the findings. docs/judge.md explains each stage."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from ulpine.backends.protocol import Backend, Identity, Run
from ulpine.diagnose.agreement import agreement
from ulpine.diagnose.arithmetic import Arithmetic
from ulpine.diagnose.audit import Audit, audit, differ, place_of
from ulpine.diagnose.bench import Bench, Outputs
from ulpine.diagnose.confirm import confirm
from ulpine.diagnose.context import context_faults
from ulpine.diagnose.expected import expected_faults
from ulpine.diagnose.faults import Fault, count
from ulpine.diagnose.handover import hand_over
from ulpine.diagnose.influence import Influence, amplification, noticeable, weak_formulas
from ulpine.diagnose.localise import Search
from ulpine.diagnose.narrowing import precision_faults
from ulpine.diagnose.observe import Observer
from ulpine.diagnose.output_types import type_faults
from ulpine.diagnose.overflow import overflow_faults
from ulpine.diagnose.refusals import Refusal
from ulpine.diagnose.stability import stability
from ulpine.diagnose.thorough import thorough_faults
from ulpine.diagnose.views import nodes_named, output_results, views
from ulpine.diagnose.whole import whole_faults
from ulpine.errors import BackendError
from ulpine.graph.branches import unfolded
from ulpine.graph.cut import Piece
from ulpine.graph.model import Graph
from ulpine.judge.options import Options
from ulpine.judge.results import Finding, NodeResult, Result
from ulpine.ops import record_of
from ulpine.ops.record import Value


def examine(
    graph: Graph,
    feed: Mapping[str, Value],
    backends: Sequence[Backend],
    options: Options,
    expected: Mapping[str, Value] | None = None,
) -> list[Result]:
    """One result for each backend."""
    judged = Piece(unfolded(graph, feed), feed)
    nodes_named(judged.graph, options.show)
    results = []
    for backend in backends:
        start = time.perf_counter()
        # NaN and overflow are evidence here, not accidents. Two reference runs go side by side, each on half the cores.
        with np.errstate(all="ignore"), _half_the_threads():
            result = _examine(graph, judged, backend, options, expected or {})
        results.append(replace(result, seconds=time.perf_counter() - start))
    return results


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _half_the_threads() -> AbstractContextManager[object]:
    threads = max((library["num_threads"] for library in _blas().info()), default=1)
    limiter: AbstractContextManager[object] = _blas().limit(limits=max(1, threads // 2))
    return limiter


def _examine(graph: Graph, model: Piece, backend: Backend, options: Options, expected: Outputs) -> Result:
    """`graph` is the untouched model, and `model` the same with the branches that it takes laid open."""
    options.progress(f"running on {backend.spec}", 0, 0)
    try:
        identity = backend.identity()
    except BackendError as error:
        return _no_result(graph, backend, Finding("undecided", "backend", (), str(error)))
    bench = Bench(backend, Arithmetic(shader=identity.shader), options.seed)
    with Observer(bench, model, graph, options.repeat) as observer:
        try:
            found = audit(bench, model, observer.nodes(), options.progress)
        except BackendError as error:
            return _refused(bench, model, error, identity, options)
        untouched = observer.untouched()
    runs = untouched.outputs if isinstance(untouched, Run) else ()
    faults, steadiness, remarks = _find_faults(bench, found, graph, runs, options, expected)
    undrawn = {name: found.exact[name] for name in found.free_of(found.draws) if name in found.exact}
    findings = hand_over(bench, found, identity, faults, options)
    if not isinstance(untouched, Run):
        refusal = Refusal(bench, model, untouched, options).finding(identity)
        findings.append(replace(refusal, cause=f"the untouched model did not run: {refusal.cause}"))
    return Result(
        model=graph.name,
        backend=backend.spec,
        identity=identity,
        findings=tuple(findings),
        nodes=tuple(found.results.values()),
        outputs=tuple(output_results(runs[0], undrawn, expected)) if runs else (),
        on_cpu=untouched.on_cpu if isinstance(untouched, Run) else (),
        by_fallback=tuple(sorted({n.op for n in found.results if not record_of(n) and n not in found.opaque})),
        stability=steadiness,
        notes=(*observer.notes, *remarks),
        views=tuple(views(found, nodes_named(model.graph, options.show))),
        backend_runs=bench.runs,
    )


def _find_faults(
    bench: Bench, found: Audit, untouched: Graph, runs: Sequence[Outputs], options: Options, expected: Outputs
) -> tuple[list[Fault], str, list[str]]:
    """Every fault, what the repeats showed, and notes for the report."""
    influence = Influence(found)
    confirmed = confirm(bench, found, options.progress)
    steadiness = stability(bench, found, runs, confirmed.in_context)
    faults = confirmed.faults
    if unstable := steadiness.fault:
        faults = [unstable, *(fault for fault in faults if fault.nodes != unstable.nodes)]
    search = Search(bench, found, [node for fault in faults for node in fault.nodes])
    outputs = _furthest(runs, found, influence)
    faults += context_faults(bench, found, search, confirmed)
    if outputs is not None:
        faults += whole_faults(bench, found, search, influence, untouched, outputs, options.progress)
    if options.thorough:
        faults += thorough_faults(bench, found, search, options.progress)
    faults += search.faults
    wrong = any(fault.verdict == "wrong" for fault in faults)
    words = steadiness.words + (" within rounding" if steadiness.varies and not wrong else "") + steadiness.where
    faults += type_faults(bench, found, outputs or {}) + precision_faults(bench, found)
    notes, fixed = _of_cuts(search), found.free_of(found.opaque)
    if outputs is not None and not wrong:
        # Behind a random or unknown node, only the exposed run can be set beside float64.
        judged = {
            name: outputs[name] if name in fixed else found.values[name][0] for name in found.exact if name in outputs
        }
        loss = influence.distance(judged)
        damage = overflow_faults(bench, found, influence, judged, loss)
        if not damage and loss > noticeable(found):
            options.progress("tracing the outputs' error", 0, 0)
            damage = weak_formulas(bench, found, influence, loss)
            notes += [amplification(found, loss)] if not damage and not faults else []
        faults += damage
    if loose := [name for name in expected if name not in fixed]:
        notes.append(f"Not compared with --expected, since no one result is the right one there: {', '.join(loose)}.")
    faults += expected_faults(bench, found, influence, outputs or {}, {n: expected[n] for n in expected if n in fixed})
    return faults + _gaps(found, faults, runs), words, notes


def _of_cuts(search: Search) -> list[str]:
    """A note on the first group that fails only when cut out. The others tend to be its repeats."""
    return [
        f"The backend has a fault that this model does not reach. Cut out, {first.label} ({first.op}) and "
        f"{count(len(others), 'more node')} are wrong; behind the nodes that feed them, they are right."
        for first, *others in list(search.feeders)[:1]
    ]


def _furthest(runs: Sequence[Outputs], found: Audit, influence: Influence) -> Outputs | None:
    """The run that is least like the exposed one."""
    if not (others := [run for run in runs[1:] if differ(run, runs[0])]):
        return runs[0] if runs else None
    return max(
        [runs[0], *others], key=lambda run: (agreement(run, found.exposed, found.exact), influence.distance(run))
    )


def _gaps(found: Audit, faults: Sequence[Fault], runs: Sequence[Outputs]) -> list[Fault]:
    """What could not be judged, by reason, so that nothing is passed in silence."""
    named = {node for fault in faults if fault.kind == "ambiguous" for node in fault.nodes}
    gaps = [
        Fault("undecided", "unjudged", (node,), f"{node.op} could not be judged: {result.note}")
        for node, result in found.results.items()
        if result.status == "unjudged" and node not in named
    ]
    if missing := [port.name for port in found.graph.outputs for run in runs[:1] if port.name not in run]:
        cause = f"the backend left out {count(len(missing), 'output')} of the model: {', '.join(missing)}"
        gaps.append(Fault("undecided", "backend", (), cause))
    return gaps


def _refused(bench: Bench, model: Piece, error: BackendError, identity: Identity, options: Options) -> Result:
    """The result on a model that does not run, with the faults of its start if the cause may lie there."""
    refusal = Refusal(bench, model, error, options)
    result = replace(_no_result(model.graph, bench.backend), identity=identity)
    if refusal.start is not None:
        start = _examine(refusal.start.graph, refusal.start, bench.backend, replace(options, show=()), {})
        findings = tuple(finding for finding in start.findings if finding.verdict in ("wrong", "imprecise"))
        result = replace(result, findings=findings, nodes=(*start.nodes, *result.nodes[len(start.nodes) :]))
        bench.runs += start.backend_runs
    if any(node.status == "wrong" and node.place in refusal.places for node in result.nodes):
        result = replace(result, notes=(f"A later node fails on that wrong result: {error}",))
    else:
        result = replace(result, findings=(*result.findings, refusal.finding(identity)))
    return replace(result, backend_runs=bench.runs)


def _no_result(graph: Graph, backend: Backend, *findings: Finding) -> Result:
    nodes = tuple(NodeResult(place_of(graph, node), "unjudged", note="the model did not run") for node in graph.nodes)
    return Result(graph.name, backend.spec, None, findings, nodes)
