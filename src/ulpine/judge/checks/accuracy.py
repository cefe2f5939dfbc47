"""Why outputs are far from float64 although every node is within its bound."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ulpine.graph.cut import Subgraph
from ulpine.judge.bounds.node import compare_node, reference
from ulpine.judge.causes.patterns import extent_of
from ulpine.judge.checks.influence import Influence
from ulpine.judge.comparison import TOO_WIDE, Comparisons, Tensors, passes, worst_of
from ulpine.judge.context import Context, lone_call
from ulpine.judge.faults import Cause, Fault, cause
from ulpine.judge.record import NodeCheck
from ulpine.judge.trace import Trace
from ulpine.numerics.formats import FLOAT32, format_of, is_float
from ulpine.ops import has_products
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value
from ulpine.ops.traits import Trait, has

# Healthy float32 models end 2⁻²⁰ or so of their range from float64. Under 2⁻¹⁴ no loss is worth a user's attention.
_NOTICEABLE = 2.0**-14
_NARROW_ROUNDINGS = 16  # a healthy model in 16 bits ends a few of its roundings from float64
# A formula is weak if it errs this many times more than a sound one may, and so do the outputs.
_WEAK = 3.0
_MAJOR = 0.25  # the share of the outputs' error that makes a node worth naming
_RERUNS = 4


def noticeable(context: Context) -> float:
    """The least loss that the formats in force do not plainly account for."""
    dtypes = {dtype for _, dtype in context.trace.values.values() if dtype is not None and is_float(dtype)}
    formats = {*map(format_of, dtypes), *context.precision.formats}
    return max([_NOTICEABLE, *(_NARROW_ROUNDINGS * format.u for format in formats)])


def weak_formulas(context: Context, checks: Mapping[Node, NodeCheck], loss: float) -> list[Fault]:
    """The nodes whose formula is less accurate than their type warrants, if the outputs' `loss` is their doing."""
    trace, influence = context.trace, Influence(context)
    # Quantisers round off a smaller error, and their flips would be taken for its effect.
    least = 2.0**-9 if any(has(node, Trait.QUANTISES) for node in checks) else 0
    by_operator: dict[str, list[Node]] = {}
    for node, check in checks.items():
        is_plain = check.outcome == "passed" and not check.note and not context.precision[node].kinds
        if (
            is_plain
            and check.score
            and (check.error or 0) >= least
            and node not in trace.pinned
            and not has_products(node)
        ):
            if _weakness(context, trace.call(node), trace.results(node)):
                by_operator.setdefault(node.op, []).append(node)
            trace.release([node])
    major = [nodes for nodes in by_operator.values() if influence.of(nodes) >= _MAJOR * min(loss, 1)]
    if not major:
        return []
    strict = replace(context, precision=context.precision.changed(lenient=False))
    warranted = max(map(influence.distance, strict.monte_carlo(influence.model).reruns(_RERUNS)))
    if loss <= _WEAK * warranted:
        return []

    def is_weak(subgraph: Subgraph, got: Tensors) -> Comparisons | None:
        return _weakness(context, *lone_call(subgraph, got))

    faults = []
    for node in map(influence.foremost, major):
        comparisons = _weakness(context, trace.call(node), trace.results(node)) or ()
        evidence = (cause("harm", loss=loss, warranted=warranted, alone=influence.of([node])), *extent_of(comparisons))
        failure, facts = context.failure(trace.cut([node]), is_weak), {"op": node.op, "type": comparisons[0].dtype.name}
        if (checks[node].error or 0) > TOO_WIDE:
            faults.append(Fault("wrong", "node", (node,), cause("ruinous-formula", **facts), evidence, failure))
        else:
            faults.append(
                Fault("imprecise", "weak-formula", (node,), cause("weak-formula", **facts), evidence, failure)
            )
    return faults


def _weakness(context: Context, call: Call, got: Sequence[Value]) -> Comparisons | None:
    """The failed strict comparisons of a node that needs the lenient bound."""
    results, precision = reference(call), context.precision[call.node]
    comparisons = compare_node(call, got, replace(precision, lenient=False), results)
    if not comparisons or worst_of(comparisons).score <= _WEAK:
        return None
    return comparisons if passes(compare_node(call, got, precision, results)) else None


def amplification(trace: Trace, loss: float) -> Cause:
    """That the model itself magnifies rounding, and where most."""
    if loss == np.inf:
        return cause("finiteness")
    reached: dict[Node, float] = {}  # the largest error so far on any path to a node; a huge mask value may hide it
    steps = []
    for node, error in trace.accumulated.items():
        before = max([FLOAT32.u, *(reached[n] for n in filter(None, map(trace.graph.producers.get, node.reads)))])
        reached[node] = max(before, error) if error and error < np.inf else before
        steps.append((before, reached[node], node))
    before, after, node = max(steps, key=lambda step: step[1] / step[0])
    return cause("amplified", loss=loss, label=node.label, op=node.op, before=before, after=after)
