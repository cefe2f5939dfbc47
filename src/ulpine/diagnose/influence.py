"""Why outputs are far from float64 although every node is within its allowance."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ulpine.diagnose.audit import Audit, relative_error
from ulpine.diagnose.bench import Bench, Outputs, lone_call
from ulpine.diagnose.envelope import Envelope, keep
from ulpine.diagnose.excuses import RUINED
from ulpine.diagnose.explain import describe
from ulpine.diagnose.faults import Fault
from ulpine.diagnose.ruling import Ruling, pairs, rule, worst_of
from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Piece
from ulpine.graph.evaluate import Step, Typed, declared_step, evaluate
from ulpine.numerics.compare import unmasked
from ulpine.numerics.formats import FLOAT32, format_of, is_float
from ulpine.ops import compute
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value

# Healthy float32 models end 2⁻²⁰ or so of their range from float64. Under 2⁻¹⁴ no loss is worth a user's attention.
_NOTICEABLE = 2.0**-14
_NARROW_ROUNDINGS = 16  # a healthy float16 model ends a few of its roundings from float64
# A formula is weak if it errs this many times more than a sound one may, and so do the outputs.
_WEAK = 3.0
# The share of the outputs' error that makes a node worth naming.
_MAJOR = 0.25


class Influence:
    """Replays chosen nodes' real errors in an otherwise exact run, to see what they do to the outputs."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit

    @cached_property
    def piece(self) -> Piece:
        """The model as far as the reference can run it, the other nodes replaced by what the backend made of them."""
        audit = self._audit
        if not audit.opaque:
            return audit.model
        piece = audit.cut(set(audit.graph.nodes) - audit.opaque)
        outputs = tuple(port for port in piece.graph.outputs if port.name in audit.exact)
        return Piece(replace(piece.graph, outputs=outputs), piece.feed)

    def distance(self, outputs: Outputs) -> float:
        """The largest relative error of any output, leaving out masked elements."""
        errors = [0.0]
        for name, value in self._audit.exact.items():
            for _, got, exact in pairs(name, outputs.get(name), value):
                data = unmasked(exact) if got.shape == exact.shape else ...
                errors.append(relative_error(got[data], exact[data]))
        return max(errors)

    @cached_property
    def at_best(self) -> Outputs:
        """The outputs when every node is correctly rounded to its declared type."""
        try:
            return evaluate(self.piece.graph, self.piece.feed, declared_step)
        except NoReferenceError:
            return {}

    def of(self, nodes: Collection[Node]) -> float:
        audit = self._audit

        def step(call: Call) -> list[Typed]:
            results = compute(call)
            if call.node not in nodes:
                return [keep(call, result, audit.static) for result in results]
            sides = zip(results, compute(audit.call(call.node)), audit.got(call.node), strict=False)
            return [(_replayed(result.value, own.value, got), result.dtype) for result, own, got in sides]

        return self._distance_by(step)

    def of_values(self, values: Outputs) -> float:
        """How far the outputs are off if these tensors take these values."""

        def step(call: Call) -> list[Typed]:
            kept = (keep(call, result, self._audit.static) for result in compute(call))
            return [(values.get(name, x), dtype) for name, (x, dtype) in zip(call.node.outputs, kept, strict=False)]

        return self._distance_by(step)

    def _distance_by(self, step: Step) -> float:
        try:
            return self.distance(evaluate(self.piece.graph, self.piece.feed, step))
        except NoReferenceError:
            return np.inf

    def foremost(self, nodes: Sequence[Node]) -> Node:
        """The one of these whose error moves the outputs most, by halving."""
        while len(nodes) > 1:
            nodes = max(nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :], key=self.of)
        return nodes[0]


def _replayed(value: Value, own: Value, got: Value) -> Value:
    """`value` with the error by which the backend's `got` missed `own`. A zero or an overflow stays what it was."""
    if not (isinstance(got, np.ndarray) and is_float(got.dtype) and got.shape == value.shape):
        return value
    with np.errstate(invalid="ignore"):
        moved = value + (got.astype(np.float64) - own)
    return np.where(np.isfinite(moved) & (got != 0), moved, got)


def noticeable(audit: Audit) -> float:
    """The least loss that the model's own types do not plainly account for."""
    floats = {dtype for _, dtype in audit.values.values() if dtype is not None and is_float(dtype)}
    return max([_NOTICEABLE, *(_NARROW_ROUNDINGS * format_of(dtype).u for dtype in floats)])


def weak_formulas(bench: Bench, audit: Audit, influence: Influence, loss: float) -> list[Fault]:
    """The nodes whose formula is less accurate than their type warrants, if the outputs' `loss` is their doing."""
    by_operator: dict[str, list[Node]] = {}
    for node, result in audit.results.items():
        rounded = result.status == "sound" and result.score and node not in audit.cleared and node not in audit.opaque
        if rounded and _weakness(bench, audit.call(node), audit.got(node)):
            by_operator.setdefault(node.op, []).append(node)
        audit.release([node])
    major = [nodes for nodes in by_operator.values() if influence.of(nodes) >= _MAJOR * min(loss, 1)]
    if not major:
        return []
    strict = replace(bench.arithmetic, lenient=False)
    warranted = max(map(influence.distance, Envelope(influence.piece, strict, bench.seed).reruns(2)))
    if loss <= _WEAK * warranted:
        return []
    damage = f"off by {loss:.2g} of their range" if loss < 1 else "ruined"
    harm = f"The outputs are {damage}, where rounding accounts for {warranted:.2g} at most."
    return [_weak_fault(bench, audit, influence, influence.foremost(nodes), harm) for nodes in major]


def _weak_fault(bench: Bench, audit: Audit, influence: Influence, node: Node, harm: str) -> Fault:
    def is_weak(piece: Piece, got: Outputs) -> Ruling | None:
        return _weakness(bench, *lone_call(piece, got))

    dtype, alone = audit.results[node].dtype, influence.of([node])
    share = f"{alone:.2g}" if alone < 1 else "their whole range"
    ruling = _weakness(bench, audit.call(node), audit.got(node)) or ()
    evidence = (f"{harm} This node's error alone moves them by {share}.", *describe(ruling))
    failure = bench.trial(audit.cut([node]), is_weak)
    if (audit.results[node].own_error or 0) > RUINED:
        cause = f"on these inputs {node.op} loses the whole of a result that {dtype} could keep"
        audit.amend(node, "wrong", cause)
        return Fault("wrong", "node", (node,), cause, evidence, failure)
    cause = f"{node.op} uses a weak formula: on these inputs it loses accuracy that {dtype} could keep"
    audit.amend(node, "imprecise", "a weak formula")
    return Fault("imprecise", "weak-formula", (node,), cause, evidence, failure)


def _weakness(bench: Bench, call: Call, got: list[object]) -> Ruling | None:
    """The failed strict ruling of a node that needs the lenient allowance."""
    strict = replace(bench.arithmetic, lenient=False)
    results = compute(call)
    ruling = rule(call, got, strict.allowance, results)
    if not ruling or worst_of(ruling).score <= _WEAK:
        return None
    return ruling if worst_of(rule(call, got, bench.arithmetic.allowance, results)).passes else None


def amplification(audit: Audit, loss: float) -> str:
    """Says that the model itself magnifies rounding, and where most."""
    if loss == np.inf:
        return (
            "The outputs are finite where float64 gives NaN or infinity, or the other way round. Each node is right on "
            "its own operands, so look for such values in the inputs and weights."
        )
    reached: dict[Node, float] = {}  # the largest error so far on any path to a node; a huge mask value may hide it
    steps = []
    for node, result in audit.results.items():
        parents = filter(None, map(audit.graph.producers.get, node.reads))
        before = max([FLOAT32.u, *(reached[parent] for parent in parents)])
        after = result.accumulated_error or 0.0
        reached[node] = max(before, after) if after < np.inf else before
        steps.append((before, reached[node], node))
    before, after, node = max(steps, key=lambda step: step[1] / step[0])
    return (
        f"The outputs are {loss:.2g} of their range from float64: the model magnifies rounding, which is no fault. "
        f"The steepest step is at {node.label} ({node.op}), from {before:.2g} to {after:.2g}."
    )
