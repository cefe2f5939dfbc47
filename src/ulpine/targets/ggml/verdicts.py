"""From the screen to the judge's verdict on every node: its replays, its hypotheses and its causes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ulpine.judge.causes.patterns import index_of
from ulpine.judge.checks.formats import check_formats
from ulpine.judge.checks.nodes import check_nodes
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.context import Context
from ulpine.judge.faults import Fault, cause
from ulpine.judge.options import Options
from ulpine.judge.precision.arithmetic import Precision, PrecisionMap, is_float_tensor
from ulpine.judge.precision.suspects import infer_precision
from ulpine.judge.record import NodeCheck
from ulpine.judge.trace import Trace
from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import FLOAT16
from ulpine.ops import compute, has_products
from ulpine.ops.ggml.blocks import is_blocks, unpacked
from ulpine.ops.ggml.table import Kernel, kernel_of, under
from ulpine.ops.node import Node
from ulpine.targets.ggml.precision import GgmlContext, fit
from ulpine.targets.ggml.proofs import check_steps, in_context, narrow_faults
from ulpine.targets.ggml.replay import Replayer
from ulpine.targets.ggml.runtime import Runtime
from ulpine.targets.ggml.screen import Screened, habit_of, precision_of

_MOST_STUDIED = 3  # wrong nodes of one operator and type. A faulty kernel fails in every layer and step


def context_of(runtime: Runtime, trace: Trace, options: Options) -> Context:
    entries: dict[Node, Precision] = {
        node: precision_of(node) for node in trace.graph.nodes if isinstance(node, Kernel)
    }
    precision = PrecisionMap(Precision(shader=runtime.identity().shader)).with_entries(entries)
    return GgmlContext(Replayer(runtime, trace.model), trace, precision, options)


def refitted(trace: Trace, screened: Sequence[Screened]) -> Iterator[Screened]:
    """The screen knew a product's arithmetic from a sample, and one that fails there is tried on the whole."""
    wrong: dict[Hashable, int] = {}
    for one in screened:
        call = under(trace.call(one.node), one.node.arithmetic)
        if one.check.outcome == "failed" and wrong.get(key := _family(call.node, trace), 0) < _MOST_STUDIED:
            found = fit(call, trace.results(one.node)[0], precision_of(one.node))
            is_wide = found.comparison.passes and found.arithmetic.is_wide
            habit = habit_of(found.arithmetic, found.comparison) if is_wide else None
            one = Screened(kernel_of(under(call, found.arithmetic)), NodeCheck.of([found.comparison]), habit)
            wrong[key] = wrong.get(key, 0) + (not found.comparison.passes)
        yield one


def settle(context: Context, screened: Sequence[Screened]) -> tuple[Context, Outcome]:
    """`context` has the nodes of `screened`. Afterwards each has its standing, and its precision is frozen."""
    outcome = Outcome(nodes={one.node: one.check for one in screened}) + check_steps(context, screened)
    failed = [one for one in screened if one.check.outcome == "failed"]
    position = context.trace.graph.position
    spoilt = next((position[one.node] for one in screened if one.check.outcome == "untried"), len(position))
    convicted: dict[Hashable, list[Fault]] = {}
    for number, one in enumerate(failed):
        context.options.progress("confirming suspects", number, len(failed))
        known = convicted.setdefault(_family(one.node, context.trace), [])
        if len(known) >= _MOST_STUDIED:
            outcome += Outcome.of(replace(known[0], nodes=(one.node,)))
            continue
        context, found = _judged(context, one)
        if any(fault.cause.topic == "narrow-overflow" for fault in found.faults) and position[one.node] > spoilt:
            # Some kernels turn a NaN into the largest number, which then overflows here.
            found = Outcome(nodes={one.node: NodeCheck("untried", cause("no-reference", why="it follows a NaN"))})
        known += [fault for fault in found.faults if fault.verdict == "wrong" and fault.failure]
        outcome += found
    passed = [one.node for one in screened if outcome.nodes[one.node].outcome == "passed"]
    return context, outcome + Outcome.of(*narrow_faults(context, passed), *check_formats(context, {}), *_gaps(outcome))


def _family(node: Node, trace: Trace) -> Hashable:
    return node.op, *trace.call(node).dtypes


def _judged(context: Context, one: Screened) -> tuple[Context, Outcome]:
    node, trace = one.node, context.trace
    alone = trace.cut([node])
    if (judged := context.judge_alone(alone, trace.tensors(alone))).passes:  # in a format that the judge knows
        return context.assuming({node: judged.precision}), Outcome(nodes={node: NodeCheck.of(judged.comparisons)})
    context, suspects = infer_precision(context, {node: one.check})
    outcome = check_nodes(context, {node: one.check}, suspects)
    if outcome.nodes[node].outcome == "failed" and not outcome.faults:
        outcome += Outcome.of(in_context(context, node, suspects[0].got))
    return context, replace(outcome, faults=tuple(map(_with_overflow_named, outcome.faults)))


def _with_overflow_named(fault: Fault) -> Fault:
    """A product that gives NaN or infinity in just the rows whose activations or results float16 cannot hold."""
    if (
        not fault.failure
        or not has_products(node := fault.nodes[0])
        or (failed := fault.failure.comparisons[0]).misshapen
    ):
        return fault
    x, spoilt = fault.failure.subgraph.operands[node.inputs[1]], ~np.isfinite(failed.got).all(3)
    beyond = (np.abs(x).max(3) > FLOAT16.largest) | (np.abs(failed.exact).max(3) > FLOAT16.largest)
    if not spoilt.any() or (spoilt & ~beyond).any():
        return fault
    what = "NaN" if np.isnan(failed.got).any() else "infinity"
    return replace(fault, cause=cause("narrow-overflow", op=node.op, what=what, narrow="float16", declared="float32"))


def _gaps(outcome: Outcome) -> Iterator[Fault]:
    """Unknown is never a pass."""
    named = {node for fault in outcome.faults for node in fault.nodes}
    for node, check in outcome.nodes.items():
        if check.outcome in ("failed", "unknown") and node not in named:
            why = cause("unjudged", op=node.op, why=check.note or cause("incomplete"))
            yield Fault("undecided", "unjudged", (node,), why)


def check_finite(trace: Trace, known: Outcome, is_output_finite: bool) -> Outcome:
    """Behind right kernels, a NaN or an infinity that reaches the output, or leaves a node unjudged, is the model's."""
    untried = tuple(node for node, check in known.nodes.items() if check.outcome == "untried")
    if known.guilty or (is_output_finite and not untried):
        return Outcome()
    why = cause("outputs-unjudged", why="NaN or infinity is read, though no node gives any")
    return Outcome.of(_first_not_finite(trace, untried) or Fault("undecided", "unjudged", untried, why))


def _first_not_finite(trace: Trace, untried: Sequence[Node]) -> Fault | None:
    """A mask's −inf does not count."""
    for node in trace.graph.nodes:
        (got,), call = trace.results(node), trace.call(node)
        if is_float_tensor(got) and (special := np.isnan(got) | np.isposinf(got)).any():
            effect = cause("reaches-output", name="logits")
            if untried:
                effect = cause("reaches-undefined", label=untried[0].label, op=untried[0].op)
            evidence = [
                cause("special-elements", count=int(special.sum()), size=got.size, at=index_of(special), effect=effect)
            ]
            for name, x in zip(node.inputs, call.values, strict=True):
                evidence += (
                    [cause("input", name=[name], value=unpacked(x) if is_blocks(x) else x, at=None)] if name else []
                )
            exact = compute(call)[0].value
            why = cause("exact-non-finite", op=node.op, what="NaN" if np.isnan(got).any() else "infinity")
            if np.isfinite(exact[special]).all():
                why = cause("overflow", declared=got.dtype.name, op=node.op, peak=magnitude(exact))
            return Fault("model-fault", "overflow", (node,), why, tuple(evidence))
    return None
