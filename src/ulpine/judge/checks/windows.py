"""Cutting a model into windows: runs of nodes whose inner tensors are no outputs, so that a runtime may fuse them.

Nodes get levels, counted back from the outputs, and a window is a connected band of levels. With as many phases as a
band has levels, every level ends a window once: a fused group is then seen before a later node can cover its error.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from ulpine.judge.trace import Trace
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has


def levels_of(trace: Trace, nodes: Sequence[Node]) -> dict[Node, int]:
    """A node that passes relative errors on unchanged shares the level of the one before it."""
    levels: dict[Node, int] = {}
    for node in reversed(nodes):
        readers = (reader for name in node.writes for reader in trace.graph.consumers.get(name, ()) if reader in levels)
        is_static = trace.static.issuperset(node.writes)  # it goes with its first reader
        steps = (levels[r] + (not is_static and not has(r, Trait.MOVES | Trait.SCALES)) for r in readers)
        levels[node] = max(steps, default=0)
    return levels


def partition(trace: Trace, levels: Mapping[Node, int], depth: int, phase: int) -> list[list[Node]]:
    def band(node: Node) -> int:
        return (levels[node] + phase) // depth

    bands = groupby(sorted(levels, key=band, reverse=True), band)
    return [window for _, members in bands for window in connected(trace, list(members))]


def connected(trace: Trace, nodes: Collection[Node]) -> list[list[Node]]:
    """The parts of several nodes that share a tensor. A lone node is left out."""
    members, seen, parts = set(nodes), set[Node](), []
    for first in trace.in_order(nodes):
        part, pending = [], [first]
        while pending:
            if (node := pending.pop()) in members and node not in seen:
                seen.add(node)
                part.append(node)
                pending += filter(None, map(trace.graph.producers.get, node.reads))
                shared = (*node.writes, *(name for name in node.reads if name not in trace.static))
                pending += (reader for name in shared for reader in trace.graph.consumers.get(name, ()))
        if part and len(trace.window(part).graph.nodes) > 1:
            parts.append(trace.in_order(part))
    return parts


def matching_groups(trace: Trace, group: Sequence[Node], among: Collection[Node]) -> Iterator[list[Node]]:
    """The other places where the same operators are joined in the same way, as in each block of a model."""
    graph, joined = trace.graph, trace.window(group).graph.nodes

    def neighbours(node: Node) -> dict[str, Node]:
        before = {str(index): graph.producers[name] for index, name in enumerate(node.reads) if name in graph.producers}
        readers = (reader for name in node.writes for reader in reversed(graph.consumers.get(name, ())))
        return {**before, **{reader.op: reader for reader in readers}}

    for start in (node for node in among if node.op == group[-1].op and node is not group[-1]):
        twins, pending = {group[-1]: start}, [group[-1]]
        while pending:
            theirs = neighbours(twins[node := pending.pop()])
            for way, mine in neighbours(node).items():
                twin = theirs.get(way)
                if mine in joined and mine not in twins and twin and twin in among and twin.op == mine.op:
                    twins[mine] = twin
                    pending.append(mine)
        if len(set(twins.values())) == len(joined):
            yield trace.in_order(twins[node] for node in group)


def dilution(trace: Trace, nodes: Iterable[Node]) -> int:
    """How much a fault may shrink on its way through these nodes, if their branches add up in equal parts."""
    return 1 + sum(has(node, Trait.ADDS) and trace.static.isdisjoint(node.reads) for node in nodes)
