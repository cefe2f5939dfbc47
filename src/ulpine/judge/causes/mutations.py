"""A mistake is named only if the reference, made to commit it, gives the target's result."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import Typed, evaluate, exact_step
from ulpine.judge.causes.patterns import index_of, pattern_of
from ulpine.judge.comparison import Comparison, passes, sensitivity_of, worst_of
from ulpine.judge.context import Context, is_lone, lone_call
from ulpine.judge.faults import Cause, Failure, cause
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.judge.precision.proof import judge_node
from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import Array
from ulpine.ops.mistakes import channel_dropped, padding_switched, saturates_pairs, with_operand
from ulpine.ops.node import Node
from ulpine.ops.record import Call
from ulpine.ops.traits import Trait, has, skipped
from ulpine.ops.undefined import has_nan

_MOST_NODES = 16  # each guess at a group costs a reference run
_NUDGE = 2.0**-12


def cause_of(context: Context, failure: Failure) -> Cause:
    failed = worst_of(failure.comparisons)
    if has_nan(failed.got) and not has_nan(failed.exact):  # which many a mistake would give
        return pattern_of(failed)
    mistake = _of_node(context, failure) if is_lone(failure.subgraph) else _of_group(context, failure)
    if mistake and failed.misshapen:
        return cause("all-of", parts=(pattern_of(failed), mistake))
    return mistake or _pattern(context, failure)


def _pattern(context: Context, failure: Failure) -> Cause:
    """A faulty node proves no format, yet it is likely to round as the others do, which would cover its pattern."""
    found = pattern_of(worst_of(failure.comparisons))
    for format in context.precision.formats if found.topic == "no-pattern" and is_lone(failure.subgraph) else ():
        (node,) = failure.subgraph.graph.nodes
        assumed = context.assuming({node: replace(context.precision[node], operands=format, storage=format)})
        if comparisons := assumed.is_wrong(failure.subgraph, failure.got):
            return pattern_of(worst_of(comparisons))
    return found


def is_result_without(context: Context, failure: Failure, nodes: Collection[Node], *, clamping: bool = False) -> bool:
    """Whether the target's result is a right one for the subgraph with these nodes passing their first operand on."""
    graph, operands = failure.subgraph.graph, failure.subgraph.operands if clamping else None
    variant = replace(graph, nodes=tuple(skipped(node, operands) if node in nodes else node for node in graph.nodes))
    try:
        comparisons = context.monte_carlo(Subgraph(variant, failure.subgraph.feed)).compare(failure.got)
    except NoReferenceError:
        return False
    return passes(comparisons) and sensitivity_of(comparisons) < np.inf


def _of_group(context: Context, failure: Failure) -> Cause | None:
    graph = failure.subgraph.graph
    for node in graph.nodes[:_MOST_NODES]:
        if node.inputs and is_result_without(context, failure, [node]):
            is_bias = has(node, Trait.ADDS) and node.inputs[1] in graph.weights
            return cause("skipped-bias" if is_bias else "skipped-in-group", op=node.op)
    return _scaled_inside(context, failure)


def _scaled_inside(context: Context, failure: Failure) -> Cause | None:
    """An inner node whose result, times some factor, takes away nearly all of the error."""
    subgraph, failed = failure.subgraph, worst_of(failure.comparisons)
    if failed.misshapen or not is_float_tensor(failed.got) or failed.got.size < _MOST_NODES:
        return None
    error = finite_part(-_missing(failed)).ravel()
    for node in subgraph.graph.nodes[:_MOST_NODES] if pattern_of(failed).topic == "no-pattern" else ():

        def step(call: Call, node: Node = node) -> list[Typed]:
            is_scaled = call.node is node
            return [(x * (1 + _NUDGE) if is_scaled and is_float_tensor(x) else x, t) for x, t in exact_step(call)]

        with suppress(NoReferenceError, KeyError, ValueError):
            slope = (
                finite_part(evaluate(subgraph.graph, subgraph.feed, step)[failed.name] - failed.exact).ravel() / _NUDGE
            )
            excess = float(error @ slope / (slope @ slope))
            if np.linalg.norm(error - excess * slope) < np.linalg.norm(error) / 10:
                return cause("inner-factor", node=node, factor=1 + float(f"{excess:.2g}"))
    return None


def _of_node(context: Context, failure: Failure) -> Cause | None:
    (call, got), failed = lone_call(failure.subgraph, failure.got), worst_of(failure.comparisons)
    precision, static = context.precision[call.node], failure.subgraph.graph.weights
    is_numeric = not failed.misshapen and failed.exact.dtype.kind not in "OUSc"
    if is_numeric and saturates_pairs(call, _missing(failed), index_of(failed.shares)):
        return cause("saturation")
    for found, variant in _mistakes(call, failed if is_numeric else None):
        with suppress(NoReferenceError):
            judged = judge_node(variant, got, static, precision, context.precision.formats)
            if judged.passes and all(c.error < failed.error / 3 for c in judged.comparisons if c.name == failed.name):
                return found
    return None


def _mistakes(call: Call, failed: Comparison | None) -> Iterator[tuple[Cause, Call]]:
    node = call.node
    if failed and (dropped := channel_dropped(call, _missing(failed), index_of(failed.shares))):
        yield cause("channel", channel=dropped[0], of=dropped[1]), dropped[2]
    if switched := padding_switched(call):
        yield cause("padding-counted" if switched[0] else "padding-left-out"), switched[1]
    for name in node.attrs:
        others = {key: value for key, value in node.attrs.items() if key != name}
        yield cause("attribute", name=name), replace(call, node=replace(node, attrs=others))
    for index, value in enumerate(call.values):
        if index and is_float_tensor(value):
            found = cause("bias") if index == 2 and has(node, Trait.BIAS) else cause("operand", index=index)
            yield found, with_operand(call, index, np.zeros_like(value))
        if failed and has(node, Trait.BROADCASTS) and 1 < np.size(value) < failed.exact.size:
            yield cause("broadcast", index=index), with_operand(call, index, np.resize(value, failed.exact.shape))
    if call.has(0):
        yield cause("skipped"), Call(skipped(node), call.values[:1], call.dtypes[:1])


def _missing(failed: Comparison) -> Array:
    return np.asarray(failed.exact.astype(np.float64) - failed.got.astype(np.float64))
