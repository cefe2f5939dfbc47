"""Outputs that come in another type than the model declares. Their values may be right, yet a caller misreads them."""

from __future__ import annotations

import numpy as np

from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import typed
from ulpine.judge.bounds.node import compare_node
from ulpine.judge.comparison import Comparisons, Tensors
from ulpine.judge.context import Context, lone_call
from ulpine.judge.faults import Fault, cause
from ulpine.numerics.formats import DType
from ulpine.ops.record import Value


def check_types(context: Context, outputs: Tensors) -> list[Fault]:
    """A fault for each such output, laid at the node from which the other type spreads."""

    def is_mistyped(subgraph: Subgraph, got: Tensors) -> Comparisons | None:
        comparisons = compare_node(*lone_call(subgraph, got), context.precision.declared)
        return comparisons if any(_stray_type(c.got, c.dtype) for c in comparisons) else None

    trace, faults = context.trace, []
    for port in trace.graph.outputs:
        value, node = outputs.get(port.name), trace.graph.producers.get(port.name)
        # Where the file's declaration and its nodes disagree, the backend may follow either.
        declared = [t for t in (port.dtype, trace.values.get(port.name, (None, None))[1]) if t is not None]
        if not declared or not all(_stray_type(value, dtype) for dtype in declared):
            continue
        why = cause("type", name=[port.name], got=_stray_type(value, declared[0]), declared=declared[0].name)
        while node and (stray := [n for n in node.reads if _stray_type(*trace.values.get(n, (None, None)))]):
            node = trace.graph.producers[stray[0]]
        is_plain = node is not None and not node.has_bodies and node not in trace.unknown | trace.choices
        failure = context.failure(trace.cut([node]), is_mistyped) if node and is_plain else None
        faults.append(
            Fault("wrong", "type", (node,) if node else (), why, (cause("type-alone"),) * bool(failure), failure)
        )
    return faults


def _stray_type(value: Value, declared: DType | None) -> str:
    """The name of the value's type, unless that is the declared one. Text is text in any of NumPy's types for it."""
    dtype = typed(value)[1]
    if dtype is None or declared is None or dtype == declared or {dtype.kind, declared.kind} <= set("OUST"):
        return ""
    return np.dtype(dtype).name
