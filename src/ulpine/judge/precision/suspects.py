"""Inferring the precision of the nodes that their own results did not settle. After this it is frozen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Subgraph, cut, upstream
from ulpine.graph.evaluate import Typed, declared_step, evaluate
from ulpine.judge.causes.mutations import cause_of
from ulpine.judge.causes.patterns import has_sign_of_fault
from ulpine.judge.comparison import Comparisons, Tensors, passes, sensitivity_of, worst_of
from ulpine.judge.context import Context, is_lone
from ulpine.judge.faults import Failure
from ulpine.judge.precision.arithmetic import Precision, is_float_tensor
from ulpine.judge.precision.infer import Explanation, explain_by_arithmetic
from ulpine.judge.precision.proof import NARROW_FORMATS, prove_as
from ulpine.judge.record import NodeCheck
from ulpine.numerics.compare import finite_part
from ulpine.ops import record_of
from ulpine.ops.node import Node
from ulpine.ops.record import Call

_SMALL_ERROR = 2.0**-5  # of the range. Float16 sums of some thousand terms stay within it
_STEADY = 0.7  # the correlation with the exact values at which an error is a factor, not noise


@dataclass(frozen=True)
class Suspect:
    """A node that failed in the trace, one of its body, or the span of withheld tensors that ends in it."""

    node: Node
    subgraph: Subgraph
    got: Tensors  # from a replay if that failed, else from the trace
    replay: Literal["failed", "passed", "unavailable"]
    explanation: Explanation | None = None
    is_inner: bool = False

    def failure(self, context: Context) -> Failure | None:
        comparisons = context.is_wrong(self.subgraph, self.got)
        return Failure(self.subgraph, self.got, comparisons, context.is_wrong) if comparisons else None


def infer_precision(context: Context, checks: Mapping[Node, NodeCheck]) -> tuple[Context, list[Suspect]]:
    trace = context.trace
    failed = [node for node, check in checks.items() if check.outcome == "failed"]
    withheld = [node for node, check in checks.items() if check.note and check.note.topic == "withheld"]
    inner = [(node, subgraph) for node in failed if node.has_bodies for subgraph in _body_nodes(context, node)]
    alone = [(node, trace.cut([node])) for node in (*failed, *(withheld if context.target.is_live else ()))]
    runs = context.target.replay_all([subgraph for _, subgraph in (*inner, *alone)])
    suspects = [
        Suspect(node, subgraph, got, "failed", is_inner=True)
        for (node, subgraph), got in zip(inner, runs, strict=False)
        if got is not None
    ]
    context, suspects = _inferred(context, suspects)
    outer = [
        Suspect(node, subgraph, got, "failed") if got is not None else _as_traced(context, node, subgraph)
        for (node, subgraph), got in zip(alone, runs[len(inner) :], strict=True)
        if got is not None or node not in withheld
    ]
    spans = [_as_traced(context, node, span) for node, span in _spans(context, withheld)]
    context, outer = _inferred(context, outer)
    context, spans = _inferred(context, spans)
    return _with_one_name(context), [*suspects, *outer, *spans]


def _with_one_name(context: Context) -> Context:
    """A node that fits two formats goes by the one that is allowed, or commoner."""
    trace, precision, allowed = context.trace, context.precision, context.options.allow
    counts = Counter(precision[node].format for node in trace.graph.nodes)
    known = [format for format in NARROW_FORMATS if format in context.known_formats]
    usual = max(known, key=lambda format: (format.name in allowed, counts[format]), default=None)
    entries = {}
    for node in trace.graph.nodes if usual else ():
        own, is_traced = precision[node], trace.estimated.isdisjoint((*node.reads, *node.writes))
        if usual and own.format not in (None, usual) and is_traced and not node.has_bodies:
            entries[node] = prove_as(trace.call(node), trace.results(node), own, usual) or own
    return context.assuming(entries)


def _as_traced(context: Context, node: Node, subgraph: Subgraph) -> Suspect:
    return Suspect(node, subgraph, context.trace.tensors(subgraph), "unavailable")


def _inferred(context: Context, suspects: Sequence[Suspect]) -> tuple[Context, list[Suspect]]:
    """All of them are judged under the same precision, so that their order does not matter."""
    entries: dict[Node, Precision] = {}
    failures: dict[int, Failure] = {}
    settled = list(suspects)
    for index, suspect in enumerate(suspects):
        first = suspect.subgraph.graph.nodes[0]
        with suppress(NoReferenceError):
            judged = context.judge_alone(suspect.subgraph, suspect.got) if is_lone(suspect.subgraph) else None
            comparisons = judged.comparisons if judged else context.compare(suspect.subgraph, suspect.got)
            if not passes(comparisons):
                if record_of(first) and first not in context.trace.random:
                    failures[index] = Failure(suspect.subgraph, suspect.got, comparisons, context.is_wrong)
                continue
            if judged and judged.precision != context.precision[first]:
                entries |= dict.fromkeys({first, suspect.node}, judged.precision)
            if suspect.replay == "failed":
                settled[index] = replace(suspect, replay="passed")
    explained = explain_by_arithmetic(context, list(failures.values()))
    for index, failure in failures.items():
        if (explanation := explained.get(failure)) and not explanation.is_proved:
            explanation = _without_probes(context, failure, explanation)
        settled[index] = replace(settled[index], explanation=explanation)
        if not explanation and settled[index].replay == "failed" and len(suspects) > 1:
            settled[index] = _by_itself(context, settled[index])
        if explanation and explanation.is_proved:
            entries |= explanation.claim.entries
            if settled[index].is_inner:
                entries[settled[index].node] = next(iter(explanation.claim.entries.values()))
    return context.assuming(entries), settled


def _by_itself(context: Context, suspect: Suspect) -> Suspect:
    """No node is accused on a build that it shared with others."""
    runs = context.replay(suspect.subgraph)
    wrong = [got for got in runs if not context.is_right(suspect.subgraph, [got])]
    return replace(suspect, got=wrong[0]) if wrong else replace(suspect, replay="passed") if runs else suspect


def _without_probes(context: Context, failure: Failure, explanation: Explanation) -> Explanation | None:
    """A fault's own pattern refutes a claim too. A recording has no probes, so other evidence may prove one."""
    judged = [context, *[context.assuming(explanation.claim.entries)] * is_lone(failure.subgraph)]
    is_flips = not is_float_tensor(worst_of(failure.comparisons).got)  # which lie where the near ties do
    if not is_flips and any(has_sign_of_fault(cause_of(under, failure)) for under in judged):
        return None
    if context.target.is_live or sensitivity_of(explanation.comparisons) == np.inf or _is_steady(failure.comparisons):
        return explanation
    named = {*context.options.allow, *(format.name for format in context.known_formats)}
    entries = explanation.claim.entries.values()
    is_half_sum = any(entry.accumulator for entry in entries) and worst_of(failure.comparisons).error <= _SMALL_ERROR
    if not is_half_sum and not all(entry.kinds and named.issuperset(entry.kinds) for entry in entries):
        return explanation
    unprobed = {node: replace(entry, proof="by-size") for node, entry in explanation.claim.entries.items()}
    return replace(explanation, claim=replace(explanation.claim, topic="by-size", entries=unprobed), is_proved=True)


def _is_steady(comparisons: Comparisons) -> bool:
    failed = worst_of(comparisons)
    exact = finite_part(failed.exact.astype(np.float64)).ravel()
    error = finite_part(failed.got.astype(np.float64).ravel() - exact)
    return bool(exact.size > 16 and abs(error @ exact) > _STEADY * np.linalg.norm(error) * np.linalg.norm(exact))


def _body_nodes(context: Context, node: Node) -> Iterator[Subgraph]:
    """Each node of the bodies, on the operands of its last turn. A long loop's bound can be as wide as its values."""
    calls: dict[Node, Call] = {}

    def step(call: Call) -> list[Typed]:
        calls[call.node] = call
        return declared_step(call)

    whole = context.trace.cut([node])
    with suppress(NoReferenceError):
        evaluate(whole.graph, whole.feed, step)
    for inner, call in calls.items():
        if not inner.has_bodies and inner.reads and record_of(inner):
            values = dict(zip(inner.inputs, zip(call.values, call.dtypes, strict=True), strict=True))
            yield cut(replace(whole.graph, nodes=(inner,)), [inner], values, context.trace.static)


def _spans(context: Context, withheld: Sequence[Node]) -> Iterator[tuple[Node, Subgraph]]:
    """For each delivered tensor, the nodes back to the delivered ones before it."""
    trace = context.trace
    known = trace.values.keys() - trace.estimated
    for node in withheld:
        if delivered := known.intersection(node.writes):
            members = {node, *upstream(trace.graph, node.reads, stop=known)}
            if trace.pinned.isdisjoint(members):
                yield node, trace.cut(members, delivered)
