"""Making a failing piece small while it still fails."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from typing import TypeAlias

import numpy as np

from ulpine.diagnose.bench import Bench, Failure
from ulpine.diagnose.ruling import worst_of
from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Piece
from ulpine.graph.evaluate import evaluate
from ulpine.numerics.formats import Array
from ulpine.ops.node import Node

Axes: TypeAlias = tuple[tuple[str, int], ...]  # of operands; all of one length, and cut together

_SMALL_BYTES = 2048  # nobody minds a repro of this size
_MOST_RUNS = 80
_MOST_SECONDS = 30  # some runtimes take long to build even one node
_MOST_TIED = 7  # axes of one length among which every subset is tried


def size_of(piece: Piece) -> int:
    return sum(value.nbytes for value in piece.operands.values() if isinstance(value, np.ndarray))


def shrink(bench: Bench, failure: Failure) -> Failure:
    """The smallest variant that was seen to fail in the same way."""
    smallest = failure

    def fails(piece: Piece) -> bool:
        nonlocal smallest
        smaller = bench.trial(piece, failure.test)
        if smaller is None or worst_of(smaller.ruling).misshapen != worst_of(failure.ruling).misshapen:
            return False
        smallest = smaller
        return True

    shrink_while(bench, failure.piece, fails)
    return smallest


def shrink_while(bench: Bench, piece: Piece, fails: Callable[[Piece], bool]) -> Piece:
    """Shortens the operands' axes, the longest first, each to the least that still `fails`."""
    shrinker = _Shrinker(bench, piece, fails)
    done: set[Axes] = set()
    while shrinker.may_go_on() and (axes := next((a for a in _ties(shrinker.piece) if a not in done), None)):
        done.add(axes)
        shrinker.shorten(axes)
    return shrinker.piece


class _Shrinker:
    def __init__(self, bench: Bench, piece: Piece, fails: Callable[[Piece], bool]) -> None:
        self.piece = piece
        self._fails = fails
        self._bench = bench
        self._last_run = bench.runs + _MOST_RUNS
        self._deadline = time.monotonic() + _MOST_SECONDS

    def may_go_on(self) -> bool:
        in_budget = self._bench.runs < self._last_run and time.monotonic() < self._deadline
        return in_budget and size_of(self.piece) > _SMALL_BYTES

    def shorten(self, axes: Axes) -> None:
        """Finds the shortest prefix that fails; then, for a fault that the data set off, the shortest end of that."""
        piece = self.piece
        length = piece.operands[axes[0][0]].shape[axes[0][1]]
        low, stop = 0, length
        guess = 1
        while stop - low > max(1, stop // 8) and self.may_go_on():
            low, stop = (low, guess) if self._keeps(_slice(piece, axes, slice(guess))) else (guess, stop)
            guess = min(4 * low, (low + stop) // 2)
        start = 0
        while stop - start > 4 and self.may_go_on():
            if not self._keeps(_slice(piece, axes, slice((start + stop) // 2, stop))):
                break
            start = (start + stop) // 2

    def _keeps(self, piece: Piece) -> bool:
        if not (_is_valid(piece) and self._fails(piece)):
            return False
        self.piece = piece
        return True


def _ties(piece: Piece) -> Iterator[Axes]:
    """The smallest sets of axes that can be cut together, such as a Conv's input channels and those of its filters."""
    by_length: dict[int, list[tuple[str, int]]] = {}
    for name, value in piece.operands.items():
        # A short integer vector is a shape or a list of axes, not data.
        if isinstance(value, np.ndarray) and not (value.dtype.kind == "i" and value.ndim == 1 and value.size <= 8):
            for axis, length in enumerate(value.shape):
                by_length.setdefault(length, []).append((name, axis))
    for length in sorted((length for length in by_length if length > 3), reverse=True):
        free = by_length[length]
        sizes = range(1, len(free) + 1) if len(free) <= _MOST_TIED else (1, 2, len(free))
        taken: set[tuple[str, int]] = set()
        for axes in (subset for size in sizes for subset in combinations(free, size)):
            if taken.isdisjoint(axes) and _is_valid(_slice(piece, axes, slice(length - 1))):
                taken.update(axes)
                yield axes


def _slice(piece: Piece, axes: Axes, part: slice) -> Piece:
    changed: dict[str, Array] = {}
    for name, axis in axes:
        whole = changed[name] if name in changed else piece.operands[name]
        changed[name] = np.ascontiguousarray(whole[(slice(None),) * axis + (part,)])
    cut = piece.with_operands(changed)
    nodes = tuple(_regrouped(node, piece.operands, cut.operands) for node in cut.graph.nodes)
    return Piece(replace(cut.graph, nodes=nodes), cut.feed)


def _regrouped(node: Node, before: Mapping[str, Array], after: Mapping[str, Array]) -> Node:
    """A depthwise convolution has a group for each channel, however many are left."""
    groups = node.attrs.get("group", 1)
    if groups == 1 or node.inputs[1] not in before or len(before[node.inputs[1]]) != groups:
        return node
    proto = type(node.proto)()
    proto.CopyFrom(node.proto)
    groups = len(after[node.inputs[1]])
    next(attribute for attribute in proto.attribute if attribute.name == "group").i = groups
    return replace(node, proto=proto, attrs={**node.attrs, "group": groups})


def _is_valid(piece: Piece) -> bool:
    try:
        outputs = evaluate(piece.graph, piece.feed)
    except NoReferenceError:
        return False
    return all(np.size(value) for value in outputs.values()) or not any(map(np.size, piece.feed.values()))
