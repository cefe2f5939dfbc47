"""Results that change from run to run, or with what the built model has run before."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ulpine.errors import BackendError, NoReferenceError
from ulpine.graph.cut import expose
from ulpine.graph.evaluate import call_of
from ulpine.judge.bounds.screen import within_sample
from ulpine.judge.causes.patterns import extent_of, pattern_of
from ulpine.judge.checks.influence import Influence
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.comparison import Comparisons, Tensors, differ, failing, relative_error, worst_of
from ulpine.judge.context import Context
from ulpine.judge.faults import Cause, Fault, cause
from ulpine.judge.precision.proof import judge_node
from ulpine.judge.record import NodeCheck
from ulpine.ops.node import Node

# Runs of each subgraph once the target is known to vary: a fault of every third run then shows 96 times in 100.
_RUNS_WHEN_VARYING = 8


@dataclass(frozen=True)
class Determinism:
    context: Context  # which repeats each replay if the target varies
    summary: Cause | None
    outcome: Outcome = Outcome()  # noqa: RUF009  # it is frozen


def check_determinism(context: Context, known: Outcome, runs: Sequence[Tensors]) -> Determinism:
    """A node that failed in the trace and passed in a replay may vary too, though these `runs` do not."""
    trace = context.trace
    if trace.random and len(runs) > 1:
        rest = [node for node in trace.graph.nodes if node not in trace.pinned]
        again = context.target.replay(trace.cut(rest), len(runs)) if rest else ()
        runs = () if isinstance(again, BackendError) else again
    facts = {"runs": len(runs), "pinned": bool(trace.random)}
    steady = Determinism(context, cause("identical", **facts) if len(runs) > 1 else None)
    blamed = {node for fault in known.faults for node in fault.nodes}
    varies = any(differ(run, runs[0]) for run in runs[1:])
    if not varies and not any(check.outcome == "failed" and node not in blamed for node, check in known.nodes.items()):
        return steady
    first, wrong = _first_changed(context, known.nodes, max(len(runs), 3), warm=False)
    if not varies and not wrong:
        return steady
    context = replace(context, repeat=_RUNS_WHEN_VARYING)
    if not wrong:
        return Determinism(context, cause("vary", first=first, **facts))
    node, comparisons = wrong
    why = cause("unstable", why=pattern_of(worst_of(comparisons)))
    failure = context.failure(trace.cut([node])) or context.failure(trace.model)
    fault = Fault("wrong", "unstable", (node,), why, extent_of(comparisons), failure)
    return Determinism(context, cause("vary-wrongly", first=first), Outcome.of(fault))


def check_state(context: Context, outputs: Tensors, blamed: Collection[Node]) -> Outcome:
    """Whether the untouched `outputs` are wrong because of the inputs that the built model ran before."""
    trace = context.trace
    if not context.target.warmed or context.repeat > 1:
        return Outcome()
    fresh = context.target.rerun((), 1, warm=False)
    sample = {} if isinstance(fresh, BackendError) else fresh[0]
    sample = {name: sample[name] for name in trace.outputs_free_of(trace.random) if name in sample}
    if not differ(outputs, sample):
        return Outcome()
    unblamed = {node: NodeCheck("passed") for node in trace.graph.nodes if node not in blamed}
    nodes: tuple[Node, ...] = ()
    comparisons: Comparisons | None = None
    if wrong := _first_changed(context, unblamed, 1, warm=True)[1]:
        nodes, comparisons = (wrong[0],), wrong[1]
    elif within_sample(outputs, sample, trace.exact) is None:
        with suppress(NoReferenceError):
            bound = context.monte_carlo(Influence(context).model)
            sample = {name: sample[name] for name in trace.outputs_free_of(trace.pinned) if name in sample}
            is_right_when_fresh = not failing(bound.compare(sample))
            comparisons = failing(bound.compare({n: outputs[n] for n in sample})) if is_right_when_fresh else None
    if not comparisons:
        return Outcome()
    why = cause("state", why=pattern_of(worst_of(comparisons)))
    return Outcome.of(Fault("wrong", "state", nodes, why, (*extent_of(comparisons), cause("fresh-is-right"))))


def _first_changed(
    context: Context, checks: Mapping[Node, NodeCheck], repeat: int, *, warm: bool
) -> tuple[Node | None, tuple[Node, Comparisons] | None]:
    """Records the model anew. Gives the first node that changes, and the first of those that is wrong in a run."""
    trace = context.trace
    runs = context.target.rerun([port.name for port in expose(trace.graph).outputs], repeat, warm=warm)
    if isinstance(runs, BackendError):
        return None, None
    first = None
    scopes = [{name: (run.get(name, x), dtype) for name, (x, dtype) in trace.values.items()} for run in runs]
    drawn: set[str] = set()
    for node in trace.graph.nodes:
        if drawn.intersection(node.reads) or node in trace.random:
            drawn.update(node.writes)
            continue
        names = [name for name in node.writes if name in trace.values and name not in trace.estimated]
        if not any(relative_error(scope[name][0], trace.values[name][0]) for scope in scopes for name in names):
            continue
        first, check = first or node, checks.get(node)
        if check is None or check.note or node in trace.pinned or node.has_bodies:
            continue  # its own operands do not decide it
        for scope in (*(() if warm else [trace.values]), *scopes):
            with suppress(NoReferenceError):
                got = [scope[name][0] if name in scope else None for name in node.outputs]
                precision = context.precision
                judged = judge_node(call_of(node, scope), got, trace.static, precision[node], precision.formats)
                if not judged.passes:
                    return first, (node, judged.comparisons)
    return first, None
