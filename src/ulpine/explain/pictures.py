"""What a report needs in order to draw a finding: where in the tensor it is wrong, and the nodes around it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ulpine.judge.comparison import Comparison, passes, worst_of
from ulpine.judge.faults import Fault
from ulpine.judge.results import ErrorMap
from ulpine.judge.trace import Trace
from ulpine.numerics.formats import Array
from ulpine.ops.node import Node

_PLANE_CELLS = 64  # along each of two axes
_STRIP_CELLS = 128
_MOST_MEMBERS = 12  # of a group
_MOST_BRANCHES = 3  # from one node, each way


def error_maps(fault: Fault) -> tuple[ErrorMap, ...]:
    """The worst tensor seen along its last two axes, and then along each other axis. Axes of size 1 are skipped."""
    if fault.failure is None or passes(fault.failure.comparisons):
        return ()
    worst = worst_of(fault.failure.comparisons)
    if worst.misshapen:
        return ()
    axes = [axis for axis, size in enumerate(worst.got.shape) if size > 1]
    return tuple(_seen_along(worst, view) for view in (axes[-2:], *([axis] for axis in axes[:-2])))


def _seen_along(comparison: Comparison, axes: Sequence[int]) -> ErrorMap:
    """Each cell keeps the worst of its elements, so that a single wrong one is never lost."""
    shares = comparison.shares
    shares = shares.max(tuple(axis for axis in range(shares.ndim) if axis not in axes))
    for axis, size in enumerate(shares.shape):
        cells = min(size, _PLANE_CELLS if len(axes) == 2 else _STRIP_CELLS)
        shares = np.maximum.reduceat(shares, np.arange(cells) * size // cells, axis)
    return ErrorMap(comparison.name, comparison.got.shape, tuple(axes), tuple(map(_spelt, np.atleast_2d(shares))))


def _spelt(shares: Array) -> str:
    decades = np.log10(np.clip(shares, 1, 1e9)).astype(int).astype(str)
    return "".join(np.select([shares <= 1, np.isfinite(shares)], [".", decades], "!"))


def links_around(trace: Trace, fault: Fault) -> tuple[tuple[int, int], ...]:
    """The flow of data within two steps of the culprit, or one step of a group. Constants are left out."""
    graph = trace.graph

    def sources(node: Node) -> list[Node]:
        return [graph.producers[name] for name in node.reads if name in graph.producers and name not in trace.static]

    def readers(node: Node) -> list[Node]:
        return [reader for name in node.writes for reader in graph.consumers.get(name, ())]

    centre = fault.nodes[:1]
    if fault.kind == "group" and fault.failure:  # its nodes go on with those of its repeats
        members = {node.label for node in fault.failure.subgraph.graph.nodes}
        centre = tuple(node for node in fault.nodes if node.label in members)[:_MOST_MEMBERS]
    steps = 1 if len(centre) > 1 else 2
    near = {*centre, *_walk(centre, sources, steps), *_walk(centre, readers, steps)}
    links = {(node, reader) for node in near for reader in readers(node) if reader in near}
    return tuple(sorted((graph.position[node], graph.position[reader]) for node, reader in links))


def _walk(nodes: Iterable[Node], onward: Callable[[Node], list[Node]], steps: int) -> Iterator[Node]:
    for _ in range(steps):
        nodes = [other for node in nodes for other in onward(node)[:_MOST_BRANCHES]]
        yield from nodes
