"""Conversions to a narrower float and straight back, which a compiler may leave out.

Keeping more bits is within rounding. It is told only where the result is the rounding's own residue, and so is lost.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import Typed, declared_step, evaluate, exact_step
from ulpine.judge.comparison import TOO_WIDE, Comparison, relative_error
from ulpine.judge.precision.proof import SAME_SIZE
from ulpine.numerics.formats import is_float
from ulpine.ops.node import Node
from ulpine.ops.record import Call
from ulpine.targets.pytorch.sites import Site

_CAST = "aten._to_copy"


def skipped_roundings(
    subgraph: Subgraph, passed: Comparison, nodes: Sequence[Node], sites: Mapping[Node, Site]
) -> list[Node]:
    """Those among the `nodes` behind a tensor that passed."""
    graph = subgraph.graph
    casts = [
        node
        for node in nodes
        if node.op == _CAST
        and not sites[node].is_gradient
        and [reader.op for reader in graph.consumers.get(node.outputs[0], ())] == [_CAST]
    ]
    if not casts or not is_float(passed.dtype) or (passed.exact.any() and passed.sensitivity()[0] <= TOO_WIDE):
        return []

    def step(call: Call) -> list[Typed]:
        return declared_step(call) if call.node in casts else exact_step(call)

    rounded = evaluate(graph, subgraph.feed, step)[passed.name]
    lost = relative_error(passed.got, rounded)
    return (
        casts
        if lost > TOO_WIDE and SAME_SIZE * relative_error(passed.got - passed.exact + rounded, rounded) < lost
        else []
    )
