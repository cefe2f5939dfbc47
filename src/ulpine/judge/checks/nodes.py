"""The verdict on each node that its first comparison did not settle."""

from __future__ import annotations

import logging
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import Typed, call_of, evaluate
from ulpine.judge.bounds.node import compare_node
from ulpine.judge.bounds.noise import kept
from ulpine.judge.causes.mutations import cause_of
from ulpine.judge.causes.patterns import extent_of
from ulpine.judge.checks.draws import draw_fault
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.checks.windows import dilution
from ulpine.judge.comparison import TOO_WIDE, Comparison, Comparisons, passes, relative_error, sensitivity_of, worst_of
from ulpine.judge.context import Context, is_lone, lone_call
from ulpine.judge.faults import Cause, Failure, Fault, cause
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.judge.precision.suspects import Suspect
from ulpine.judge.record import NodeCheck
from ulpine.judge.trace import Trace
from ulpine.numerics.compare import magnitude, worst
from ulpine.numerics.formats import Array
from ulpine.ops import compute, has_products, record_of
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Result
from ulpine.ops.traits import first_turns

# Steps back from a suspect. A spelled-out layer norm, the longest common fusion, is nine deep.
_DEPTHS = (1, 2, 3, 5, 8, 12)
_TURNS = (5, 2)  # the second already shows what one turn hands to the next
_PLAINLY = 8  # times its bound: an error this large with a known pattern is not that of another copy of an operand
_log = logging.getLogger(__name__)
_VAGUE = ("no-pattern", "slices", "border", "tail", "one-element", "last-element")


def check_nodes(context: Context, checks: Mapping[Node, NodeCheck], suspects: Sequence[Suspect]) -> Outcome:
    """A node stays `failed`, with no fault, if it is wrong in the trace and right when it is replayed."""
    settled, faults = dict(checks), list[Fault]()
    guilty: set[Node] = set()
    position = context.trace.graph.position
    for index, suspect in enumerate(sorted(suspects, key=lambda suspect: position[suspect.node])):
        context.options.progress("confirming suspects", index, len(suspects))
        is_span = len(suspect.subgraph.graph.nodes) > 1
        if suspect.node in guilty and not suspect.is_inner:
            continue
        try:
            if is_span:
                outcome = _span(context, suspect, settled, guilty)
            else:
                outcome = _node(context, suspect, settled[suspect.node], guilty)
        except NoReferenceError as error:
            outcome = Outcome(nodes={suspect.node: NodeCheck("unknown", cause("no-reference", why=str(error)))})
        faults += outcome.faults
        settled |= outcome.nodes
        guilty |= outcome.guilty
    for node, check in settled.items():
        _log.debug("%s: %s, score %s, sensitivity %.2g", node.label, check.outcome, check.score, check.sensitivity)
    return Outcome(tuple(faults), settled)


def convict(context: Context, failure: Failure, evidence: Cause) -> Fault:
    """The fault of a node that fails by itself, and that no arithmetic explains."""
    (node,), shown = failure.subgraph.graph.nodes, (*extent_of(failure.comparisons), evidence)
    if record_of(node) is None:
        return Fault("undecided", "ambiguous", (node,), cause("fallback", op=node.op), shown, failure)
    if is_lone(failure.subgraph) and (doubt := _other_reading(context, failure)):
        return Fault("undecided", "ambiguous", (node,), cause("other-reading", doubt=doubt), shown, failure)
    if node in context.trace.random:
        return draw_fault(context, failure, evidence)
    return Fault("wrong", "node", (node,), cause_of(context, failure), shown, failure)


def _node(context: Context, suspect: Suspect, check: NodeCheck, guilty: Collection[Node]) -> Outcome:
    trace, node = context.trace, suspect.node
    if _saturates_harmlessly(trace, node):
        return Outcome(nodes={node: NodeCheck("passed", cause("saturated"))})
    failure = None if suspect.replay == "passed" else suspect.failure(context)
    if failure and suspect.replay == "failed":
        fault = _unproved(suspect, failure) or convict(context, failure, cause("alone-too"))
        if not suspect.is_inner:
            return Outcome.of(fault)
        inner = fault.nodes[0]
        why = cause("in-body", label=inner.label, op=inner.op, why=fault.cause)
        return Outcome.of(*[replace(fault, nodes=(node,), cause=why, within=(inner,))][: fault.verdict == "wrong"])
    if suspect.is_inner:
        return Outcome()
    if check.outcome == "unknown":  # withheld, so that the replay is all there is
        return Outcome(nodes={node: NodeCheck.of(context.compare(suspect.subgraph, suspect.got), cause("in-span"))})
    comparisons = context.compare(suspect.subgraph, trace.tensors(suspect.subgraph))
    if passes(comparisons):
        return _passed(context, suspect, NodeCheck.of(comparisons))
    charge = convict(context, failure, cause("not-rerun")) if failure else None
    is_plain = charge and charge.cause.topic not in _VAGUE and worst_of(comparisons).score > _PLAINLY
    may_be_open = suspect.replay == "passed" and not is_float_tensor(worst_of(comparisons).got)
    if (may_be_open or not is_plain) and (cleared := _cleared_by_window(context, node, comparisons, guilty)):
        return Outcome(nodes={node: cleared})
    if failure and charge:
        return Outcome.of(_unproved(suspect, failure) or charge)
    return Outcome(nodes={} if record_of(node) else {node: NodeCheck("unknown", cause("incomplete"))})


def _passed(context: Context, suspect: Suspect, check: NodeCheck) -> Outcome:
    node, precision = suspect.node, context.precision[suspect.node]
    if node.has_bodies:
        if check.sensitivity > TOO_WIDE:
            return _by_first_turns(context, suspect)
        check = replace(check, note=cause("whole-body"))
    elif precision.accumulator:  # this bound is wide, but no fault is larger than the error that was seen
        check = replace(check, sensitivity=2 * (check.error or 0), ill_conditioned=0)
    elif precision.correlated or precision.transformed:
        check = replace(check, note=cause("correlated" if precision.correlated else "transformed"))
    return Outcome(nodes={node: check})


def _by_first_turns(context: Context, suspect: Suspect) -> Outcome:
    """Where a loop magnifies rounding until it has no useful bound, a shorter run of it takes its place."""
    node = suspect.node
    for count in _TURNS:
        short = suspect.subgraph.with_operands(changed := first_turns(node, suspect.subgraph.operands, count))
        for got in context.replay(short)[:1] if changed else ():
            comparisons = context.compare(short, got)
            if not passes(comparisons):
                failure = Failure(short, got, comparisons, context.is_wrong)
                return Outcome.of(convict(context, failure, cause("first-turns", count=count)))
            if sensitivity_of(comparisons) <= TOO_WIDE:
                return Outcome(nodes={node: NodeCheck.of(comparisons, cause("first-turns", count=count))})
    return Outcome(nodes={node: NodeCheck("unknown", cause("body-too-wide"))})


def _span(context: Context, suspect: Suspect, checks: Mapping[Node, NodeCheck], guilty: Collection[Node]) -> Outcome:
    """A delivered tensor, judged from the delivered ones before it."""
    trace, graph = context.trace, suspect.subgraph.graph
    nodes = (suspect.node, *(node for node in graph.nodes if node is not suspect.node))
    comparisons = context.compare(suspect.subgraph, suspect.got)
    between = [name for node in graph.nodes for name in node.writes if name not in trace.static][:-1]
    if not passes(comparisons):
        if any(node in guilty for node in nodes):
            return Outcome()
        failure = Failure(suspect.subgraph, suspect.got, comparisons, context.is_wrong)
        why = cause("span", count=len(nodes), why=cause_of(context, failure))
        evidence = (*extent_of(comparisons), cause("narrow-down", names=between))
        fault = _unproved(suspect, failure) or Fault("wrong", "group", nodes, why, evidence, failure)
        return Outcome.of(replace(fault, nodes=nodes, evidence=evidence))
    unsettled = [node for node in nodes if checks[node].outcome == "unknown"]
    sensitivity = sensitivity_of(comparisons) * dilution(trace, graph.nodes)
    sensitivity = max(sensitivity, _smallest_visible_fault(context, suspect.subgraph, unsettled, comparisons))
    rounds = any(is_float_tensor(x) for node in unsettled for x in trace.results(node))
    if rounds and all(c.mean_bound is None and not is_float_tensor(c.exact) for c in comparisons):
        sensitivity = 1  # labels and masks show next to nothing of the values that led to them
    if sensitivity > TOO_WIDE and unsettled:
        why = cause("too-far-apart", names=between)
        return Outcome.of(Fault("undecided", "unjudged", tuple(unsettled), why))
    passed = NodeCheck("passed", cause("in-span"), sensitivity=sensitivity)
    return Outcome(nodes=dict.fromkeys(unsettled, passed))


def _smallest_visible_fault(context: Context, span: Subgraph, nodes: Sequence[Node], comparisons: Comparisons) -> float:
    """The smallest fault of its products that the span's end would show. A saturated Sigmoid hides nearly all."""
    products, rng = list(filter(has_products, nodes)), np.random.default_rng(context.options.seed)

    def step(victim: Node, call: Call) -> list[Typed]:
        results = [kept(call, result, context.trace.static) for result in compute(call)]
        if call.node is not victim:
            return results
        return [(x * (1 + rng.uniform(0, 2 * TOO_WIDE, x.shape)), dtype) for x, dtype in results]

    scores = [np.inf]
    for victim in products[:: max(len(products) // 2, 1)][:2]:
        got = evaluate(span.graph, span.feed, partial(step, victim))
        scores.append(max((replace(c, got=got[c.name]).score for c in comparisons if c.name in got), default=np.inf))
    return TOO_WIDE / min(scores) if min(scores) else np.inf


def _unproved(suspect: Suspect, failure: Failure) -> Fault | None:
    if suspect.explanation is None or suspect.explanation.is_proved:
        return None
    claim = suspect.explanation.claim
    kinds = [kind for entry in claim.entries.values() for kind in entry.kinds]
    why = cause("unproved", hypothesis=kinds[-1] if kinds else claim.topic)
    return Fault("undecided", "ambiguous", (suspect.node,), why, extent_of(failure.comparisons))


def _other_reading(context: Context, failure: Failure) -> str:
    """The doubt about the specification, if the target follows its other reading."""
    call, got = lone_call(failure.subgraph, failure.got)
    results = compute(call)
    if not (doubt := next((result.doubt for result in results if result.other), "")):
        return ""
    others = [Result(np.asarray(r.other(got)), r.slack, dtype=r.dtype) if r.other else r for r in results]
    return doubt if passes(compare_node(call, got, context.precision[call.node], others)) else ""


def _cleared_by_window(context: Context, node: Node, own: Comparisons, guilty: Collection[Node]) -> NodeCheck | None:
    """A runtime may fuse several nodes and compute the exposed parts a second time, with other roundings. A node then
    reads another copy of its operand than the trace holds, and is right if it is so from further back."""
    trace, beyond = context.trace, {c.name: c.shares > 1 for c in own if not c.misshapen}
    # It may have read the wrong result of a guilty node, or a right copy of it.
    for barred in ({*guilty, *trace.pinned}, trace.pinned) if guilty else (trace.pinned,):
        for window in _windows_behind(trace, node, barred):
            subgraph = trace.cut(window, node.writes)
            bound = context.monte_carlo(subgraph)
            comparisons = bound.compare(trace.tensors(subgraph), any_choice=False)
            if passes(comparisons):
                check = NodeCheck.of(comparisons, cause("window", count=len(window)))
                # What counts is the bound at the elements that failed, however tight it is at the others.
                sensitivity = max((_widest(c, beyond[c.name]) for c in comparisons if c.name in beyond), default=1)
                if sensitivity <= TOO_WIDE:
                    return replace(check, sensitivity=sensitivity)
                # A flip at a near tie, or the integer of an infinity, is open. A live node was right in its replay.
                is_open = bound.has_steps or not any(map(is_float_tensor, trace.results(node)))
                return check if is_open and context.target.is_live else NodeCheck("unknown", cause("incomplete"))
    return None


def _widest(comparison: Comparison, where: Array) -> float:
    if where.shape != comparison.exact.shape:
        return 1.0
    bound = np.broadcast_to(comparison.allowance, where.shape)
    return 2 * worst(bound[where]) / (magnitude(comparison.exact) or 1)


def _windows_behind(trace: Trace, node: Node, barred: Collection[Node]) -> Iterator[set[Node]]:
    """Ever longer. No path passes more than two sums of products, as in fused attention: runtimes fuse no further."""
    sums = {node: int(has_products(node))}
    frontier, size = [node], 1
    for depth in range(1, _DEPTHS[-1] + 1):
        reached = []
        for reader in frontier:
            for parent in filter(None, map(trace.graph.producers.get, reader.reads)):
                passed = sums[reader] + has_products(parent)
                if parent not in sums and parent not in barred and passed <= 2:
                    sums[parent] = passed
                    reached.append(parent)
        frontier = reached
        if depth in _DEPTHS and len(sums) > size:
            size = len(sums)
            yield set(sums)


def _saturates_harmlessly(trace: Trace, node: Node) -> bool:
    """Whether the node only makes a stand-in for infinity, such as a slice's end of INT64_MAX, in 32 bits.

    It is harmless if the difference dies out: followed forward, it reaches no output of the model.
    """
    if len(node.outputs) != 1 or node.outputs[0] not in trace.static:
        return False
    (exact,), (got,), int32 = compute(trace.call(node)), trace.results(node), np.iinfo(np.int32)
    clipped = np.clip(exact.value, int32.min, int32.max) if exact.dtype == np.int64 else exact.value
    if np.array_equal(clipped, exact.value) or not np.array_equal(got, clipped):
        return False
    differing: dict[str, Typed] = {node.outputs[0]: (exact.value, exact.dtype)}
    for later in trace.graph.nodes[trace.graph.position[node] + 1 :]:
        if not differing.keys().isdisjoint(later.reads):
            right = compute(call_of(later, ChainMap(differing, dict(trace.values))))
            for name, theirs, mine in zip(later.outputs, compute(trace.call(later)), right, strict=False):
                if relative_error(theirs.value, mine.value):
                    differing[name] = mine.value, mine.dtype
    return differing.keys().isdisjoint(port.name for port in trace.graph.outputs)
