"""Nodes that are wrong in the exposed run, and right when they run alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from ulpine.diagnose.audit import Audit
from ulpine.diagnose.bench import Bench, Failure
from ulpine.diagnose.confirm import Confirmed
from ulpine.diagnose.explain import describe, explain_values
from ulpine.diagnose.faults import Fault
from ulpine.diagnose.localise import Search
from ulpine.diagnose.ruling import worst_of
from ulpine.graph.cut import Piece, expose
from ulpine.ops.node import Node


def context_faults(bench: Bench, audit: Audit, search: Search, confirmed: Confirmed) -> list[Fault]:
    """Settles the nodes that are wrong in the exposed run and right alone."""
    faults = []
    convicted = [fault for fault in confirmed.faults if fault.verdict == "wrong"]
    final = {port.name for port in audit.graph.outputs}

    @cache
    def whole_failure() -> Failure | None:
        watched = Piece(expose(audit.graph), audit.model.feed)
        return bench.trial(audit.model, bench.is_wrong) or bench.trial(watched, bench.is_wrong)

    for node in confirmed.in_context:
        if node not in search.barred:
            search.exhaust(search.around(node))
        if node in search.barred:
            continue
        standing = bench.stand(audit.call(node), audit.got(node), audit.static)
        if standing.status != "suspect":  # by what the search has proved since
            audit.enter(node, standing)
        elif _reads_from(audit, node, [*convicted, *search.faults]):
            audit.clear(node, "right alone; it reads from a faulty node or group")
        elif final.isdisjoint(node.writes) and confirmed.misread.issuperset(node.writes):
            audit.clear(node, "only its exposed copy is wrong: the nodes after it read the right value")
        else:
            ruling = standing.ruling
            pattern, words = explain_values(worst_of(ruling))
            cause = f"{words}, though only within the whole model"
            evidence = (*describe(ruling), "It is right alone and among its neighbours.")
            audit.amend(node, "wrong", cause, ruling)
            search.barred.add(node)
            faults.append(Fault("wrong", "node", (node,), cause, evidence, whole_failure(), pattern))
    return faults


def _reads_from(audit: Audit, node: Node, faults: Sequence[Fault]) -> bool:
    """Whether accused nodes lie so near before this one that they may be fused with it, or write over its operand."""
    accused = {member for fault in faults if fault.failure for member in fault.failure.piece.graph.nodes}
    return any(audit.graph.producers.get(name) in accused for name in node.reads)
