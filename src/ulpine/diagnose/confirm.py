"""Confirming a suspect before it is accused: alone, and over a wider window."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from ulpine.diagnose.audit import Audit, relative_error
from ulpine.diagnose.bench import Bench, Failure, lone_call
from ulpine.diagnose.draws import draw_fault
from ulpine.diagnose.excuses import Excuse, excuse
from ulpine.diagnose.explain import describe, explain
from ulpine.diagnose.faults import Fault
from ulpine.diagnose.ruling import Ruling, passes, rule
from ulpine.diagnose.window import rule_over, windows
from ulpine.errors import NoReferenceError
from ulpine.graph.cut import cut
from ulpine.graph.evaluate import Typed, call_of, declared_step, evaluate
from ulpine.judge.options import Progress
from ulpine.ops import compute, record_of
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Result


@dataclass
class Confirmed:
    faults: list[Fault] = field(default_factory=list)
    in_context: list[Node] = field(default_factory=list)  # wrong in the exposed run, but not alone
    misread: set[str] = field(default_factory=set)  # tensors whose consumer read something else than was exposed


def confirm(bench: Bench, audit: Audit, progress: Progress) -> Confirmed:
    confirmed = Confirmed()
    guilty: set[Node] = set()
    for index, node in enumerate(audit.suspects):
        progress("confirming suspects", index, len(audit.suspects))
        if bench.arithmetic != bench.arithmetic.declared:  # a format proved since may explain it
            standing = bench.stand(audit.call(node), audit.got(node), audit.static)
            if standing.status != "suspect":
                audit.enter(node, standing)
                continue
        if not _settle(bench, audit, node, guilty, confirmed):
            guilty.add(node)
    return confirmed


def _settle(bench: Bench, audit: Audit, node: Node, guilty: set[Node], confirmed: Confirmed) -> bool:
    """Decides one suspect; true if it is cleared."""
    if _saturates_harmlessly(audit, node):
        audit.saturated.add(node)
        audit.results[node] = replace(audit.results[node], score=None, own_error=None, accumulated_error=None)
        audit.clear(node, "held in 32 bits, which changes nothing in the nodes that use it")
        return True
    piece = audit.cut([node])
    if node.has_bodies:  # its bodies round too: only an envelope can tell
        try:
            if inner := _faults_within(bench, audit, node):
                confirmed.faults += inner
                return False
            if not bench.is_wrong(piece, dict(zip(node.outputs, audit.got(node), strict=True))):
                audit.clear(node, "judged as a whole, bodies included")
                return True
        except NoReferenceError as error:
            audit.amend(node, "unjudged", str(error))
            return False
    if failure := bench.trial(piece, bench.is_wrong):
        fault = convict(bench, audit, failure)
        confirmed.faults += [fault] if fault else []
        return fault is None
    # It may have read the wrong result of a guilty node, or a right copy of it.
    for barred in (guilty | audit.opaque, audit.opaque) if guilty else (audit.opaque,):
        if cleared := _clear_by_window(bench, audit, node, barred):
            ruling, size = cleared
            audit.clear(node, f"right alone, and within rounding over a window of {size} nodes", ruling)
            confirmed.misread.update(node.reads)
            return True
    if record_of(node) is None or audit.withheld.intersection(node.reads):
        audit.amend(node, "unjudged", "it is right alone but not in the model, and the evidence there is incomplete")
    else:
        confirmed.in_context.append(node)
    return False


def _faults_within(bench: Bench, audit: Audit, node: Node) -> list[Fault]:
    """Runs each node of a Loop's, Scan's or If's bodies alone, on the operands of its last turn.

    A long loop's envelope can be as wide as its values, and a format can be proved only on a single node.
    """
    calls: dict[Node, Call] = {}

    def step(call: Call) -> list[Typed]:
        calls[call.node] = call
        return declared_step(call)

    piece, known = audit.cut([node]), set(bench.proofs)
    evaluate(piece.graph, piece.feed, step)
    faults = []
    for inner, call in calls.items():
        if inner.has_bodies or not inner.reads or record_of(inner) is None:
            continue
        values = {
            name: (value, dtype) for name, value, dtype in zip(inner.inputs, call.values, call.dtypes, strict=True)
        }
        failure = bench.trial(cut(replace(piece.graph, nodes=(inner,)), [inner], values, audit.static), bench.is_wrong)
        if not failure or _other_reading(bench, failure):
            continue
        if excused := excuse(bench, failure):
            if excused.imprecise:
                audit.formats[node] = excused.note, excused.proved
                audit.witnesses.setdefault(excused.note, replace(failure, test=bench.is_imprecise))
        else:
            pattern, words = explain(bench, failure)
            cause = f"{inner.label} ({inner.op}) in its body is wrong: {words}"
            audit.amend(node, "wrong", cause)
            faults.append(Fault("wrong", "node", (node,), cause, describe(failure.ruling), failure, pattern, (inner,)))
    for format in bench.proofs.keys() - known:
        audit.formats[node] = format, True
    return faults


def _saturates_harmlessly(audit: Audit, node: Node) -> bool:
    """Whether the node only makes a stand-in for infinity, such as a Slice's end of INT64_MAX, in 32 bits.

    It is harmless if the difference dies out: followed forward, it reaches no output of the model.
    """
    if len(node.outputs) != 1 or node.outputs[0] not in audit.static:
        return False
    (exact,), (got,), int32 = compute(audit.call(node)), audit.got(node), np.iinfo(np.int32)
    if exact.dtype != np.int64 or not np.array_equal(got, np.clip(exact.value, int32.min, int32.max)):
        return False
    differing: dict[str, Typed] = {node.outputs[0]: (exact.value, exact.dtype)}
    for later in audit.graph.nodes[audit.graph.position[node] + 1 :]:
        if not differing.keys().isdisjoint(later.reads):
            try:
                theirs, right = compute(audit.call(later)), compute(call_of(later, ChainMap(differing, audit.values)))
            except NoReferenceError:
                return False
            for name, a, b in zip(later.outputs, theirs, right, strict=False):
                if relative_error(a.value, b.value):
                    differing[name] = b.value, b.dtype
    return differing.keys().isdisjoint(port.name for port in audit.graph.outputs)


def convict(bench: Bench, audit: Audit, failure: Failure) -> Fault | None:
    """The fault of a node that fails alone; None if arithmetic excuses it."""
    (node,) = failure.piece.graph.nodes
    evidence = (*describe(failure.ruling), "It fails when run alone too.")
    if record_of(node) is None:
        audit.amend(node, "unjudged", "it disagrees with onnx.reference", failure.ruling)
        cause = f"{node.op} disagrees with onnx.reference, which is too often wrong itself to settle the matter"
        return Fault("undecided", "ambiguous", (node,), cause, evidence, failure)
    if not node.has_bodies:
        if doubt := _other_reading(bench, failure):
            audit.amend(node, "unjudged", doubt, failure.ruling)
            return Fault("undecided", "ambiguous", (node,), doubt, evidence, failure)
        if excused := excuse(bench, failure):
            enter_excuse(audit, node, excused)
            return None
    if node in audit.draws:
        fault = draw_fault(bench, failure)
    else:
        pattern, cause = explain(bench, failure)
        fault = Fault("wrong", "node", (node,), cause, evidence, failure, pattern)
    audit.amend(node, "wrong", fault.cause, failure.ruling)
    return fault


def enter_excuse(audit: Audit, node: Node, excused: Excuse) -> None:
    if excused.imprecise:
        audit.formats[node] = excused.note, excused.proved
        audit.amend(node, "imprecise", excused.note, excused.ruling)
    else:
        audit.clear(node, excused.note, excused.ruling)


def _other_reading(bench: Bench, failure: Failure) -> str:
    """The doubt about the specification, if the backend follows its other reading."""
    call, got = lone_call(failure.piece, failure.got)
    results = compute(call)
    doubt = next((result.doubt for result in results if result.other), "")
    if not doubt:
        return ""
    others = [Result(np.asarray(r.other(got)), r.slack, dtype=r.dtype) if r.other else r for r in results]
    return doubt if passes(rule(call, got, bench.arithmetic.allowance, others)) else ""


def _clear_by_window(bench: Bench, audit: Audit, node: Node, barred: Collection[Node]) -> tuple[Ruling, int] | None:
    for window in windows(audit.graph, node, barred):
        try:
            ruling = rule_over(window, audit.values, audit.got(node), bench.arithmetic, audit.static)
        except NoReferenceError:
            break
        if passes(ruling):
            return ruling, len(window)
    return None
