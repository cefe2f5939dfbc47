"""NaN and infinities that a right backend makes because the model tells it to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ulpine.graph.cut import Subgraph, upstream
from ulpine.graph.evaluate import stored
from ulpine.judge.bounds.node import compare_node
from ulpine.judge.causes.patterns import index_of
from ulpine.judge.checks.accuracy import noticeable, weak_formulas
from ulpine.judge.checks.influence import Influence
from ulpine.judge.comparison import Comparisons, Tensors
from ulpine.judge.context import Context, lone_call
from ulpine.judge.faults import Cause, Fault, cause
from ulpine.judge.precision.arithmetic import Precision, is_float_tensor
from ulpine.judge.record import NodeCheck
from ulpine.judge.trace import Trace
from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import Array, format_of, is_float, widen
from ulpine.ops import compute
from ulpine.ops.node import Node
from ulpine.ops.record import Value
from ulpine.ops.traits import Trait, has, narrows

_UNDERFLOW_REACH = 6  # nodes: from the square in a norm to its division
_RUINOUS = 2.0**-4  # of the outputs' range: far more than the roundings before a conversion move them
_MOST_REPLAYS = 4


def check_nonfinite(context: Context, checks: Mapping[Node, NodeCheck], outputs: Tensors, loss: float) -> list[Fault]:
    """The first nodes to make non-finite values from which the outputs suffer, plainly or behind a later node."""
    trace, influence = context.trace, Influence(context)
    spoilt = [name for name, value in outputs.items() if _is_spoilt(value, trace.exact.get(name))]
    if spoilt:
        at_best = replace(context, precision=context.precision.as_declared()).monte_carlo(influence.model).in_own_types
        is_avoidable = not any(_is_spoilt(at_best.get(name), trace.exact.get(name)) for name in spoilt)
        if is_avoidable and (weak := weak_formulas(context, checks, loss)):
            return weak
    right = {node for node, check in checks.items() if check.outcome == "passed" and node not in trace.pinned}
    effects = {name: cause("reaches-output", name=name) for name in spoilt} | _swallowed(trace, checks)
    faults: dict[Node, Fault] = {}
    for name, effect in effects.items():
        for node in _origins(trace, right & _trail(trace, name)):
            if node not in faults and upstream(trace.graph, node.reads).isdisjoint(faults):
                faults[node] = _fault(context, node, effect)
    if not faults and loss > noticeable(context):
        hidden = [node for node in _origins(trace, right) if _overflows(trace, node)]
        # Replayed, the overflow must do about the damage that is seen: the backend may hold more bits than it exposes.
        if hidden and loss / 2 <= influence.of(hidden) <= loss * 8:
            return [_fault(context, influence.foremost(hidden), cause("hidden-overflow", loss=loss))]
    return list(faults.values()) or _hidden_in_conversions(context, right, loss)


def _hidden_in_conversions(context: Context, right: set[Node], loss: float) -> list[Fault]:
    """A conversion overflows in the float64 run too, so its damage shows only beside a run in which it saturates."""
    trace = context.trace
    nodes = [node for node in trace.in_order(right) if narrows(node) and _is_special(trace.results(node)[0])]
    spared = {node: {node.outputs[0]: _saturated(trace.results(node)[0])} for node in nodes if _overflows(trace, node)}

    def damage(*among: Node) -> float:
        return Influence(context).of_values({name: x for node in among for name, x in spared[node].items()})

    if not spared or (harm := damage(*spared)) <= max(_RUINOUS, 8 * loss):
        return []
    return [_fault(context, max(list(spared)[:_MOST_REPLAYS], key=damage), cause("hidden-overflow", loss=harm))]


def _saturated(x: Array) -> Array:
    return np.asarray(np.clip(widen(x), -format_of(x.dtype).largest, format_of(x.dtype).largest))


def _swallowed(trace: Trace, checks: Mapping[Node, NodeCheck]) -> dict[str, Cause]:
    """The tensors whose NaN enters a node that has no defined result for it, on the way to an output."""
    effects: dict[str, Cause] = {}
    for node in trace.in_order(upstream(trace.graph, [port.name for port in trace.graph.outputs])):
        first = trace.results(node)[0]
        is_open = node in trace.pinned or node in trace.open
        is_integer = isinstance(first, np.ndarray) and first.dtype.kind in "iu"
        if checks[node].outcome == "passed" and (
            is_open or (is_integer and has(node, Trait.CONVERTS | Trait.QUANTISES))
        ):
            effect = cause("reaches-undefined", label=node.label, op=node.op)
            effects |= {name: effect for name in node.reads if _has_nan(trace.values[name][0])}
    return effects


def _has_nan(value: Value) -> bool:
    return is_float_tensor(value) and bool(np.isnan(value).any())


def _is_special(value: Value) -> bool:
    return is_float_tensor(value) and not np.isfinite(value).all()


def _is_spoilt(value: Value, exact: Value) -> bool:
    """A −inf that float64 has too is a mask or the logarithm of an impossibility, and is meant."""
    if not _is_special(value) or exact is None or exact.shape != value.shape:
        return _is_special(value)
    return bool((~np.isfinite(value) & ~(np.isneginf(value) & np.isneginf(exact))).any())


def _trail(trace: Trace, name: str) -> set[Node]:
    """The nodes through which non-finite values flow into this tensor."""
    trail: set[Node] = set()
    pending = [name]
    while pending:
        node = trace.graph.producers.get(pending.pop())
        if node is not None and node not in trail:
            trail.add(node)
            pending += [read for read in node.reads if _is_special(trace.values.get(read, (None,))[0])]
    return trail


def _origins(trace: Trace, among: set[Node]) -> Iterator[Node]:
    """The nodes, in order, that make NaN of other values or infinity of finite ones. Those that make only an exact
    −inf are masks, unless nothing else explains the damage."""
    masks, any_other = [], False
    for node in trace.in_order(among):
        made = list(filter(_is_special, trace.results(node)))
        trace.release([node])
        if not made or not node.reads:
            continue
        read = [value for name in node.reads if _is_special(value := trace.values[name][0])]
        makes_nan = any(map(_has_nan, made)) and not any(map(_has_nan, read))
        if makes_nan or _overflows(trace, node) or (not read and any(np.isposinf(x).any() for x in made)):
            any_other = True
            yield node
        elif not read:
            masks.append(node)
    if not any_other:
        yield from masks


def _floats(trace: Trace, node: Node) -> Comparisons:
    comparisons = compare_node(trace.call(node), trace.results(node), Precision())
    return [c for c in comparisons if is_float(c.got.dtype) and not c.misshapen]


def _overflows(trace: Trace, node: Node) -> bool:
    """Whether the node gives an infinity for a finite exact value. A conversion's record rounds by itself."""
    exact = trace.call(node)[0] if has(node, Trait.CONVERTS) else None
    return any((np.isinf(c.got) & np.isfinite(c.exact if exact is None else exact)).any() for c in _floats(trace, node))


def _fault(context: Context, node: Node, effect: Cause) -> Fault:
    def is_not_finite(subgraph: Subgraph, got: Tensors) -> Comparisons | None:
        comparisons = compare_node(*lone_call(subgraph, got), context.precision[node])
        return comparisons if any(_is_special(comparison.got) for comparison in comparisons) else None

    trace, call = context.trace, context.trace.call(node)
    index, got = next((i, value) for i, value in enumerate(trace.results(node)) if _is_special(value))
    result = compute(call)[index]
    special = np.isnan(got) if np.isnan(got).any() else np.isinf(got)
    at = index_of(special)
    evidence = [cause("special-elements", count=int(special.sum()), size=got.size, at=at, effect=effect)]
    for name, value in zip(node.inputs, call.values, strict=True):
        if isinstance(value, np.ndarray):
            evidence.append(cause("input", name=[name], value=value, at=at if value.shape == got.shape else None))
    failure = None if node.has_bodies else context.failure(trace.cut([node]), is_not_finite)
    facts = {"op": node.op, "what": "NaN" if np.isnan(got).any() else "infinity"}
    declared, narrow = format_of(result.dtype or got.dtype).name, context.precision[node].format
    fault = Fault("model-fault", "overflow", (node,), cause("exact-non-finite", **facts), tuple(evidence), failure)
    if narrow and not _is_special(stored(result.value, result.dtype)):
        why = cause("narrow-overflow", narrow=narrow.name, declared=declared, **facts)
        return replace(fault, verdict="imprecise", cause=why)
    if _overflows(trace, node):
        peak = magnitude(call[0] if has(node, Trait.CONVERTS) else result.value)
        return replace(fault, cause=cause("overflow", declared=declared, op=node.op, peak=peak))
    if source := _underflow_before(trace, node):
        why = cause("underflow", declared=declared, label=source.label, source=source.op, **facts)
        return replace(fault, nodes=(node, source), cause=why)
    return fault


def _underflow_before(trace: Trace, node: Node) -> Node | None:
    """The nearest of the few nodes before this one that rounds a value to zero."""
    for other in reversed(trace.in_order(upstream(trace.graph, node.reads) - trace.pinned)[-_UNDERFLOW_REACH:]):
        for c in _floats(trace, other):
            if np.any((c.got == 0) & (c.exact != 0) & (np.abs(c.exact) < format_of(c.got.dtype).tiny)):
                return other
    return None
