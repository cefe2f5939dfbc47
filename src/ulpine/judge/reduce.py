"""The reducer: it makes a failing subgraph smaller, in nodes and in shapes, for as long as a predicate holds."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TypeAlias, TypeVar

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import evaluate
from ulpine.judge.comparison import worst_of
from ulpine.judge.context import Context
from ulpine.judge.faults import Failure
from ulpine.numerics.formats import Array
from ulpine.ops.traits import resized

Axes: TypeAlias = tuple[tuple[str, int], ...]  # of operands; all of one length, and cut together
Step = TypeVar("Step")  # a node, or a call of a program

_SMALL_BYTES = 2048  # nobody minds a repro of this size
_MOST_RUNS = 80
_MOST_SECONDS = 30  # some runtimes take long to build even one node
_MOST_TIED = 7  # axes of one length among which every subset is tried


def fewest_nodes(nodes: Sequence[Step], fails: Callable[[list[Step]], bool]) -> list[Step]:
    """Drops ever shorter runs of nodes, from the end first, for as long as the rest fails."""
    nodes, size = list(nodes), len(nodes) // 2
    while size:
        before = len(nodes)
        for start in reversed(range(0, len(nodes), size)):
            if (rest := nodes[:start] + nodes[start + size :]) and fails(rest):
                nodes = rest
        if size > 1 or len(nodes) == before:
            size //= 2
    return nodes


def smallest_shapes(subgraph: Subgraph, fails: Callable[[Subgraph], bool]) -> Subgraph:
    """Shortens the operands' axes, the longest first, each to the least that still fails."""
    runs, deadline = 0, time.monotonic() + _MOST_SECONDS

    def may_go_on() -> bool:
        size = sum(getattr(value, "nbytes", 0) for value in subgraph.operands.values())
        return runs < _MOST_RUNS and time.monotonic() < deadline and size > _SMALL_BYTES

    def keeps(smaller: Subgraph) -> bool:
        nonlocal subgraph, runs
        runs += (is_valid := _is_valid(smaller))
        if is_valid and fails(smaller):
            subgraph = smaller
        return subgraph is smaller

    done: set[Axes] = set()
    while may_go_on() and (axes := next((tie for tie in _ties(subgraph) if tie not in done), None)):
        done.add(axes)
        # The shortest start that fails; then, for a fault that the data set off, the shortest end of that.
        whole, low, guess, start = subgraph, 0, 1, 0
        stop = whole.operands[axes[0][0]].shape[axes[0][1]]
        while stop - low > max(1, stop // 8) and may_go_on():
            low, stop = (low, guess) if keeps(_sliced(whole, axes, slice(guess))) else (guess, stop)
            guess = min(4 * low, (low + stop) // 2)
        while stop - start > 4 and may_go_on() and keeps(_sliced(whole, axes, slice((start + stop) // 2, stop))):
            start = (start + stop) // 2
    return subgraph


def smallest_failure(context: Context, failure: Failure) -> Failure:
    """The smallest variant that was seen twice to fail in the same way."""

    def fails(subgraph: Subgraph) -> bool:
        smaller = context.failure(subgraph, failure.test)
        return smaller is not None and is_alike(smaller, failure)

    return context.failure(smallest_shapes(failure.subgraph, fails), failure.test) or failure


def is_alike(one: Failure, other: Failure) -> bool:
    return worst_of(one.comparisons).misshapen == worst_of(other.comparisons).misshapen


def _ties(subgraph: Subgraph) -> Iterator[Axes]:
    """The smallest sets of axes that can be cut together, such as an input's channels and those of its filters."""
    by_length: dict[int, list[tuple[str, int]]] = {}
    for name, value in subgraph.operands.items():
        # A short integer vector is a shape or a list of axes, not data.
        if isinstance(value, np.ndarray) and not (value.dtype.kind == "i" and value.ndim == 1 and value.size <= 8):
            for axis, length in enumerate(value.shape):
                by_length.setdefault(length, []).append((name, axis))
    for length in sorted((length for length in by_length if length > 3), reverse=True):
        free = by_length[length]
        sizes = range(1, len(free) + 1) if len(free) <= _MOST_TIED else (1, 2, len(free))
        taken: set[tuple[str, int]] = set()
        for axes in (subset for size in sizes for subset in combinations(free, size)):
            if taken.isdisjoint(axes) and _is_valid(_sliced(subgraph, axes, slice(length - 1))):
                taken.update(axes)
                yield axes


def _sliced(subgraph: Subgraph, axes: Axes, part: slice) -> Subgraph:
    changed: dict[str, Array] = {}
    for name, axis in axes:
        whole = changed[name] if name in changed else subgraph.operands[name]
        changed[name] = np.ascontiguousarray(whole[(slice(None),) * axis + (part,)])
    cut = subgraph.with_operands(changed)
    nodes = tuple(resized(node, subgraph.operands, cut.operands) for node in cut.graph.nodes)
    return Subgraph(replace(cut.graph, nodes=nodes), cut.feed)


def _is_valid(subgraph: Subgraph) -> bool:
    try:
        outputs = evaluate(subgraph.graph, subgraph.feed)
    except NoReferenceError:
        return False
    return all(np.size(value) for value in outputs.values()) or not any(map(np.size, subgraph.feed.values()))
