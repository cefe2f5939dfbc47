"""The narrower arithmetic that was proved, each kind told once for all its nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ulpine.graph.cut import Subgraph
from ulpine.judge.bounds.node import compare_node
from ulpine.judge.comparison import Comparisons, Tensors, failing
from ulpine.judge.context import Context, is_lone, lone_call
from ulpine.judge.faults import Failure, Fault, Topic, cause
from ulpine.ops import has_products
from ulpine.ops.node import Node

_WITNESSES = 3  # nodes that are tried for a repro
_PROOFS: dict[str, Topic] = {"float16-accumulation": "exact-sums", "int8": "exact-int8"}
_CAUSES: dict[str, Topic] = {"float16-accumulation": "float16-accumulation", "int8": "int8"}


def check_formats(context: Context, witnesses: Mapping[str, Failure]) -> list[Fault]:
    """`witnesses` are groups that show a kind which no lone node need show."""
    declared = replace(context, precision=context.precision.as_declared())

    def is_imprecise(subgraph: Subgraph, got: Tensors) -> Comparisons | None:
        if not is_lone(subgraph):
            return declared.is_wrong(subgraph, got)
        call, results = lone_call(subgraph, got)
        precision = declared.precision[call.node]
        return failing(
            compare_node(call, results, replace(precision, narrow_steps=True), static=subgraph.graph.weights)
        )

    by_kind: dict[str, list[Node]] = {}
    for node in context.trace.graph.nodes:
        for kind in context.precision[node].kinds:
            by_kind.setdefault(kind, []).append(node)
    faults = []
    for kind, nodes in by_kind.items():
        # A sum of products is the likeliest to keep its format when it is cut out.
        tried = sorted(nodes, key=lambda node: (context.precision[node].proof != "residual", not has_products(node)))
        proof = context.precision[tried[0]].proof
        failure = None
        if kind not in context.options.allow:  # otherwise no repro is written
            lone = (context.failure(context.trace.cut([node]), is_imprecise) for node in tried[:_WITNESSES])
            failure = next(filter(None, lone), witnesses.get(kind))
        dtype = context.trace.values[tried[0].writes[0]][1]
        why = cause(_CAUSES.get(kind, "format"), format=kind, declared=dtype.name if dtype else "")
        count = sum(context.precision[node].proof == proof for node in nodes)
        evidence = cause(
            proof if proof in ("by-size", "noise-like") else _PROOFS.get(kind, proof), format=kind, count=count
        )
        faults.append(
            Fault("imprecise", kind, tuple(nodes), why, (evidence,), failure and replace(failure, test=is_imprecise))
        )
    return faults
