"""A judgement as a `Result`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ulpine.explain.pictures import error_maps, links_around
from ulpine.explain.views import effect_of, nodes_named, output_results, views
from ulpine.explain.words import words
from ulpine.graph.model import Graph
from ulpine.judge.comparison import Tensors
from ulpine.judge.faults import Fault, cause
from ulpine.judge.pipeline import Judgement
from ulpine.judge.results import PRECEDENCE, Finding, NodeResult, Place, Result, Status
from ulpine.ops import record_of
from ulpine.ops.node import Node


def place_of(graph: Graph, node: Node) -> Place:
    return Place(node.name or node.label, node.label, node.op, graph.position[node])


def finding_of(graph: Graph, fault: Fault, allow: frozenset[str] = frozenset()) -> Finding:
    places = tuple(place_of(graph, node) for node in fault.nodes)
    places += tuple(Place(node.name or node.label, node.label, node.op, places[0].index) for node in fault.within)
    allowed = fault.verdict == "imprecise" and fault.kind in allow
    evidence = tuple(map(words, fault.evidence))
    return Finding(fault.verdict, fault.kind, places, words(fault.cause), evidence, allowed=allowed)


def result_of(
    blank: Result, judgement: Judgement, expected: Tensors, finish: Callable[[Finding, Fault], Finding]
) -> Result:
    """Fills in `blank`. `finish` adds what only the target can: a workaround and a repro."""
    context, outcome = judgement.context, judgement.outcome
    trace, options = context.trace, context.options
    position = trace.graph.position
    ordered = sorted(outcome.faults, key=lambda fault: min(map(position.__getitem__, fault.nodes), default=0))
    faults = sorted(_folded(ordered), key=lambda fault: PRECEDENCE.index(fault.verdict))
    findings = []
    for index, fault in enumerate(faults):
        options.progress("making repros", index, len(faults))
        maps = error_maps(fault) if trace.random.isdisjoint(fault.nodes) else ()  # no element of a draw is wrong
        finding = replace(finding_of(trace.graph, fault, options.allow), maps=maps, links=links_around(trace, fault))
        findings.append(finding if finding.allowed else finish(finding, fault))
    notes = list(outcome.notes)
    if wide := {node: check.ill_conditioned for node, check in outcome.nodes.items() if check.ill_conditioned}:
        notes.append(cause("ill-conditioned", elements=sum(wide.values()), nodes=list(wide)))
    undrawn = {name: trace.exact[name] for name in trace.outputs_free_of(trace.random) if name in trace.exact}
    outputs = tuple(output_results(judgement.outputs, undrawn, expected))
    nodes = tuple(_node_results(judgement))
    is_wrong = any(fault.verdict == "wrong" for fault in faults)
    sensitivities = [outcome.sensitivity, *(check.sensitivity for check in outcome.nodes.values())]
    return replace(
        blank,
        findings=tuple(findings),
        nodes=nodes,
        outputs=outputs,
        by_fallback=tuple(sorted({n.op for n in trace.graph.nodes if not record_of(n) and n not in trace.unknown})),
        stability=words(judgement.repeats).replace(" within rounding" * is_wrong, "") if judgement.repeats else "",
        notes=(*blank.notes, *map(words, notes)),
        views=tuple(views(trace, nodes_named(trace.graph, options.show))),
        sensitivity=float(f"{min(max(*sensitivities, 2.0**-23), 1):.1e}")
        if any(n.status != "unjudged" for n in nodes)
        else None,
        effect=effect_of(outputs, judgement.outputs, undrawn),
    )


def _folded(faults: Iterable[Fault]) -> list[Fault]:
    """One fault for all the repeats of each: the first, with the nodes of the others appended."""
    repeats: dict[object, list[Fault]] = {}
    for fault in faults:
        operators = tuple(sorted(node.op for node in (*fault.nodes, *fault.within)))
        repeats.setdefault((fault.verdict, fault.kind, operators, fault.cause.pattern), []).append(fault)
    folded = []
    for first, *others in repeats.values():
        nodes = tuple(dict.fromkeys(node for fault in (first, *others) for node in fault.nodes))
        more = (cause("repeats", others=len(others)),) if others else ()
        folded.append(replace(first, nodes=nodes, evidence=first.evidence + more))
    return folded


def _node_results(judgement: Judgement) -> Iterable[NodeResult]:
    trace, outcome = judgement.context.trace, judgement.outcome
    faults: dict[Node, list[Fault]] = {}
    for fault in outcome.faults:
        for node in fault.nodes:
            faults.setdefault(node, []).append(fault)
    for node in trace.graph.nodes:
        check, (first, dtype) = outcome.nodes[node], trace.values.get(node.outputs[0], (None, None))
        status, note = _standing(judgement, node, faults.get(node, ()))
        is_shown = isinstance(first, np.ndarray) and node.outputs[0] not in trace.estimated
        is_saturated = check.note is not None and check.note.topic == "saturated"
        yield NodeResult(
            place_of(trace.graph, node),
            status,
            first.shape if is_shown else None,
            np.dtype(dtype).name if is_shown else "",
            check.score,
            check.error,
            trace.accumulated[node] if is_shown and not is_saturated else None,
            note,
        )


def _standing(judgement: Judgement, node: Node, faults: Sequence[Fault]) -> tuple[Status, str]:
    check, kinds = judgement.outcome.nodes[node], judgement.context.precision[node].kinds
    note = words(check.note) if check.note else ""
    for fault in sorted(faults, key=lambda fault: PRECEDENCE.index(fault.verdict)):
        if fault.verdict == "wrong":
            return "wrong", "as one of a group" if fault.kind == "group" else words(fault.cause)
        if fault.verdict == "imprecise" and fault.kind != "overflow":
            return "imprecise", ", ".join(kinds) or fault.kind
    if check.outcome == "passed":
        return "sound", note
    return "unjudged", note or next((words(fault.cause) for fault in faults), "")
