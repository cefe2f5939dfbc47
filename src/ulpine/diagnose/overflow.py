"""NaN and infinities that a right backend makes because the model tells it to."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ulpine.diagnose.audit import Audit
from ulpine.diagnose.bench import Bench, Outputs, lone_call
from ulpine.diagnose.explain import shape_text
from ulpine.diagnose.faults import Fault, count
from ulpine.diagnose.influence import Influence, noticeable, weak_formulas
from ulpine.diagnose.patterns import index_of
from ulpine.diagnose.ruling import Ruling, rule
from ulpine.diagnose.views import summary
from ulpine.graph.cut import Piece, upstream
from ulpine.graph.evaluate import stored
from ulpine.judge.results import Verdict
from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import Array, format_of, is_float
from ulpine.ops import compute
from ulpine.ops.node import Node
from ulpine.ops.record import Value

_UNDERFLOW_REACH = 6  # nodes: from the square in a norm to its division


def overflow_faults(bench: Bench, audit: Audit, influence: Influence, outputs: Outputs, loss: float) -> list[Fault]:
    """The first nodes to make non-finite values from which the outputs suffer, plainly or behind a later node."""
    spoilt = [name for name, value in outputs.items() if _is_spoilt(value, audit.exact.get(name))]
    avoidable = spoilt and not any(_is_spoilt(influence.at_best.get(n), audit.exact.get(n)) for n in spoilt)
    if avoidable and (weak := weak_formulas(bench, audit, influence, loss)):
        return weak
    effects = {name: f"It reaches the output {name}." for name in spoilt} | _swallowed(audit)
    faults: dict[Node, Fault] = {}
    for name, effect in effects.items():
        for node in _origins(audit, _trail(audit, [name])):
            if node not in faults and upstream(audit.graph, node.reads).isdisjoint(faults):
                faults[node] = _fault(bench, audit, node, effect)
    if faults:
        return list(faults.values())
    if loss > noticeable(audit):
        hidden = [node for node in _origins(audit, set(audit.graph.nodes)) if _overflows(audit, node)]
        # Replayed, the overflow must do about the damage that is seen: the backend may hold more bits than it exposes.
        if hidden and loss / 2 <= influence.of(hidden) <= loss * 8:
            effect = f"A later node hides it, but the outputs are off by {loss:.2g} of their range."
            return [_fault(bench, audit, influence.foremost(hidden), effect)]
    return []


def _swallowed(audit: Audit) -> dict[str, str]:
    """The tensors whose NaN enters a node that has no defined result for it, on the way to an output."""
    live = upstream(audit.graph, [port.name for port in audit.graph.outputs])
    effects: dict[str, str] = {}
    for node in audit.graph.nodes:
        if node in live and audit.results[node].status == "sound" and _is_undefined_on_nan(audit, node):
            effect = f"It reaches {node.label} ({node.op}), whose result is then undefined."
            effects |= {name: effect for name in node.reads if _has_nan(audit.values[name][0])}
    return effects


def _is_undefined_on_nan(audit: Audit, node: Node) -> bool:
    return node in audit.opaque or (node.op in ("Cast", "QuantizeLinear") and audit.got(node)[0].dtype.kind in "iu")


def _has_nan(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype) and bool(np.isnan(value).any())


def _special(value: object) -> Array | None:
    """Where a tensor is not finite; None if nowhere."""
    if not isinstance(value, np.ndarray) or not is_float(value.dtype):
        return None
    special = ~np.isfinite(value)
    return special if special.any() else None


def _is_spoilt(value: Value, exact: Array | None) -> bool:
    """A −inf that float64 has too is a mask or the logarithm of an impossibility, and is meant."""
    special = _special(value)
    if special is None or exact is None or exact.shape != value.shape:
        return special is not None
    return bool((special & ~(np.isneginf(value) & np.isneginf(exact))).any())


def _trail(audit: Audit, names: list[str]) -> set[Node]:
    """The nodes through which non-finite values flow into these tensors."""
    trail: set[Node] = set()
    pending = list(names)
    while pending:
        node = audit.graph.producers.get(pending.pop())
        if node is not None and node not in trail:
            trail.add(node)
            pending += [name for name in node.reads if _special(audit.values.get(name, (None,))[0]) is not None]
    return trail


def _origins(audit: Audit, among: set[Node]) -> Iterator[Node]:
    """The blameless nodes, in order, that make NaN of other values or infinity of finite ones. Those that make only
    an exact −inf are masks, unless nothing else explains the damage."""
    masks, any_other = [], False
    for node in sorted(among - audit.opaque, key=audit.graph.position.__getitem__):
        made = [value for value in audit.got(node) if _special(value) is not None]
        audit.release([node])
        if not made or not node.reads or audit.results[node].status in ("wrong", "unjudged"):
            continue
        read = [value for name in node.reads if _special(value := audit.values[name][0]) is not None]
        makes_nan = any(map(_has_nan, made)) and not any(map(_has_nan, read))
        if makes_nan or _overflows(audit, node) or (not read and any(np.isposinf(x).any() for x in made)):
            any_other = True
            yield node
        elif not read:
            masks.append(node)
    if not any_other:
        yield from masks


def _overflows(audit: Audit, node: Node) -> bool:
    """Whether the node gives an infinity for a finite exact value."""
    ruling = rule(audit.call(node), audit.got(node), lambda *_: 0.0)
    floats = [c for c in ruling if is_float(c.got.dtype) and not c.misshapen]
    if node.op == "Cast":  # its record rounds by itself
        return any((np.isinf(c.got) & np.isfinite(audit.call(node)[0])).any() for c in floats)
    return any((np.isinf(c.got) & np.isfinite(c.exact)).any() for c in floats)


def _fault(bench: Bench, audit: Audit, node: Node, effect: str) -> Fault:
    def is_not_finite(piece: Piece, got: Outputs) -> Ruling | None:
        ruling = rule(*lone_call(piece, got), bench.arithmetic.allowance)
        return ruling if any(_special(comparison.got) is not None for comparison in ruling) else None

    call = audit.call(node)
    index, got = next((i, value) for i, value in enumerate(audit.got(node)) if _special(value) is not None)
    result = compute(call)[index]
    special = np.isnan(got) if np.isnan(got).any() else np.isinf(got)
    at = index_of(special)
    evidence = [f"{count(int(special.sum()), 'element')} of {got.size:,}, the first at {at}. {effect}"]
    for name, value in zip(node.inputs, call.values, strict=True):
        if isinstance(value, np.ndarray):
            offending = f"; {float(value[tuple(at)]):.6g} at that place" if value.shape == got.shape else ""
            evidence.append(f"Input {name}: {shape_text(value)}, {summary(value)}{offending}.")
    failure = None if node.has_bodies else bench.trial(audit.cut([node]), is_not_finite)
    what = "NaN" if np.isnan(got).any() else "infinity"
    declared, narrow = format_of(result.dtype or got.dtype), bench.arithmetic.storage or bench.arithmetic.factors
    verdict: Verdict = "model-fault"
    if narrow and _special(stored(result.value, result.dtype)) is None:
        verdict = "imprecise"
        cause = f"this {node.op} makes {what} in the backend's {narrow.name}, where {declared.name} would not"
    elif _overflows(audit, node):
        peak = magnitude(call[0] if node.op == "Cast" else result.value)
        cause = f"the model overflows {declared.name} at this {node.op}, reaching {peak:.3g}; the backend is right"
    elif source := _underflow_before(audit, node):
        cause = f"the model underflows {declared.name} at {source.label} ({source.op}), so this {node.op} makes {what}"
        return Fault(verdict, "overflow", (node, source), cause, tuple(evidence), failure)
    else:
        cause = f"the model makes {what} at this {node.op}: that is the exact result for its operands"
    return Fault(verdict, "overflow", (node,), cause, tuple(evidence), failure)


def _underflow_before(audit: Audit, node: Node) -> Node | None:
    """The nearest of the few nodes before this one that rounds a value to zero."""
    earlier = sorted(upstream(audit.graph, node.reads) - audit.opaque, key=audit.graph.position.__getitem__)
    for other in reversed(earlier[-_UNDERFLOW_REACH:]):
        for comparison in rule(audit.call(other), audit.got(other), lambda *_: 0.0):
            if is_float(comparison.dtype) and not comparison.misshapen:
                lost = (comparison.got == 0) & (comparison.exact != 0)
                if np.any(lost & (np.abs(comparison.exact) < format_of(comparison.dtype).tiny)):
                    return other
    return None
