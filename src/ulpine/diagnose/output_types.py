"""Outputs that come in another type than the model declares. Their values may be right, yet a caller misreads them."""

from __future__ import annotations

import numpy as np

from ulpine.diagnose.audit import Audit
from ulpine.diagnose.bench import Bench, Outputs, lone_call
from ulpine.diagnose.faults import Fault
from ulpine.diagnose.ruling import Ruling, rule
from ulpine.graph.cut import Piece
from ulpine.graph.evaluate import typed
from ulpine.numerics.formats import DType
from ulpine.ops.node import Node
from ulpine.ops.record import Value


def type_faults(bench: Bench, audit: Audit, outputs: Outputs) -> list[Fault]:
    """A fault for each such output, laid at the node from which the other type spreads."""

    def is_mistyped(piece: Piece, got: Outputs) -> Ruling | None:
        ruling = rule(*lone_call(piece, got), bench.arithmetic.allowance)
        return ruling if any(_stray_type(comparison.got, comparison.dtype) for comparison in ruling) else None

    faults = []
    for port in audit.graph.outputs:
        value, last = outputs.get(port.name), audit.graph.producers.get(port.name)
        # Where the file's declaration and its nodes disagree, the backend may follow either.
        declared = [t for t in (port.dtype, audit.values.get(port.name, (None, None))[1]) if t is not None]
        if not declared or not all(_stray_type(value, dtype) for dtype in declared):
            continue
        stray = _stray_type(value, declared[0])
        cause = f"the output {port.name} comes as {stray} where the model declares {declared[0].name}"
        if last is None or last in audit.opaque - audit.draws:
            faults.append(Fault("wrong", "type", (last,) if last else (), cause, pattern=stray))
            continue
        node = _origin(audit, last)
        failure = None if node.has_bodies else bench.trial(audit.cut([node]), is_mistyped)
        evidence = ("This node delivers another type than it declares when run alone too.",) if failure else ()
        audit.amend(node, "wrong", cause)
        faults.append(Fault("wrong", "type", (node,), cause, evidence, failure, stray))
    return faults


def _stray_type(value: Value, declared: DType | None) -> str:
    """The name of the value's type, unless that is the declared one. Text is text in any of NumPy's types for it."""
    dtype = typed(value)[1]
    if dtype is None or declared is None or dtype == declared or {dtype.kind, declared.kind} <= set("OUST"):
        return ""
    return np.dtype(dtype).name


def _origin(audit: Audit, node: Node) -> Node:
    while name := next((name for name in node.reads if _stray_type(*audit.values.get(name, (None, None)))), None):
        node = audit.graph.producers[name]
    return node
