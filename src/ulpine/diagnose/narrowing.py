"""The narrower formats that a backend was proved to use, each told once for all its nodes."""

from __future__ import annotations

from ulpine.diagnose.audit import Audit
from ulpine.diagnose.bench import Bench
from ulpine.diagnose.faults import Fault, count
from ulpine.ops import has_products

_WITNESSES = 3  # nodes that are tried for a repro


def precision_faults(bench: Bench, audit: Audit) -> list[Fault]:
    for format, node in bench.proofs.items():
        if node in audit.results and all(format != name for name, _ in audit.formats.values()):
            audit.formats[node] = format, True  # seen only when the node was cut out, yet later rulings relied on it
    return [_fault(bench, audit, format) for format in dict.fromkeys(name for name, _ in audit.formats.values())]


def _fault(bench: Bench, audit: Audit, format: str) -> Fault:
    nodes = [node for node, (name, _) in audit.formats.items() if name == format]
    nodes.sort(key=audit.graph.position.__getitem__)
    proved = [node for node in nodes if audit.formats[node][1]]
    # A sum of products is the likeliest to keep its format when it is cut out.
    witnesses = sorted(proved or nodes, key=lambda node: not has_products(node))[:_WITNESSES]
    trials = (bench.trial(audit.cut([node]), bench.is_imprecise) for node in witnesses)
    failure = audit.witnesses.get(format) or next(filter(None, trials), None)
    if format == "float16-accumulation":
        cause = "sums are accumulated in float16, where float32 is usual"
        proof = "The error is within that of float16 partial sums, and vanishes on operands whose sums are exact."
    elif format == "int8":
        cause = "the backend rounds the activations to 8 bits on a scale of its own, which the model does not ask for"
        proof = "The error is within that of 8-bit activations, and vanishes on inputs that 8 bits hold exactly."
    else:
        declared = audit.results[witnesses[0]].dtype
        cause = f"the backend computes in {format} where the model declares {declared}"
        if "int" in declared:
            cause = f"the backend takes the steps to this {declared} result in {format}"
        where = f"at {count(len(proved), 'node')}" if proved else "on a plain MatMul"
        proof = (
            f"Proved {where}: with the operands rounded to {format}, the residual "
            f"collapses to rounding. All nodes were then judged within {format}."
        )
    return Fault("imprecise", format, tuple(nodes), cause, (proof,), failure)
