"""Finding the nodes that a backend refuses or crashes on, in few runs: each may cost it a restart."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ulpine.backends.protocol import Identity
from ulpine.diagnose.audit import place_of
from ulpine.diagnose.bench import Bench, Failure
from ulpine.diagnose.envelope import Envelope
from ulpine.diagnose.repro import with_repro, write_repro
from ulpine.diagnose.ruling import Ruling
from ulpine.diagnose.shrink import shrink_while
from ulpine.errors import BackendError, HangError, NoReferenceError
from ulpine.graph.cut import Piece, cut, neighbourly_order, static_names, upstream
from ulpine.graph.evaluate import declared_step, evaluate, typed
from ulpine.graph.model import Port
from ulpine.judge.options import Options
from ulpine.judge.results import Finding
from ulpine.ops import record_of
from ulpine.ops.node import Node

_REACH = 32  # nodes before the last guilty one in which its accomplices are sought
_MOST_HINTS = 2


class Refusal:
    """Why a model does not run. Nodes are named only if they fail when cut out, while others run."""

    def __init__(self, bench: Bench, model: Piece, error: BackendError, options: Options) -> None:
        options.progress("finding what the backend fails on", 0, 0)
        self._bench, self._error, self._options = bench, error, options
        self._search = _Search(bench, model, error)
        # After a hang, each step of a search could take as long again.
        self._piece = None if isinstance(error, HangError) else self._search.smallest()
        nodes = self._piece.graph.nodes if self._piece else ()
        named_first = sorted(nodes, key=lambda node: node.label not in self._search.words)
        self.places = tuple(place_of(model.graph, node) for node in named_first)
        # The nodes before one that fails, though not alone: one of them may have handed it a wrong shape or index.
        self.start = self._search.start

    def finding(self, identity: Identity) -> Finding:
        finding = Finding("undecided", "backend", self.places, str(self._error))
        if self._piece is None:
            return finding
        where = "It fails on this node alone." if len(self.places) == 1 else "It fails on these nodes together."
        if invalid := _invalidity(self._piece):
            doubt = f"Ulpine cannot compute it either, so suspect the inputs or the model: {invalid}."
            return replace(finding, evidence=(where, doubt))
        finding = replace(finding, evidence=(where,))
        if self._options.out is None:
            return finding
        small = shrink_while(self._bench, self._piece, self._search.fails)
        failure = Failure(small, {}, _right_outputs(self._bench, small), lambda *_: None)
        write = partial(
            write_repro, self._options.out, finding, failure, self._bench.backend, identity, self._bench.repeat
        )
        return with_repro(finding, write)


class _Search:
    def __init__(self, bench: Bench, model: Piece, error: BackendError) -> None:
        self._bench = bench
        self._model = model
        self._error = error
        self._static = static_names(model.graph)
        self._order = [node for node in neighbourly_order(model.graph, self._static) if node.op != "Constant"]
        self._values = {name: typed(value) for name, value in model.operands.items()}
        self.words = {*re.findall(r"[\w/.#:-]*\w", str(error)), *re.findall(r"\w+", str(error))}  # names, operators
        self.start: Piece | None = None
        self._has_run = False  # anything at all

    def smallest(self) -> Piece | None:
        if len(self._order) < 2:
            return None
        try:
            nodes = self._hinted() or self._bisected()
            return self._cut(nodes) if nodes and self._runs_others(nodes) else None
        except NoReferenceError:  # for an operand
            return None

    def fails(self, piece: Piece) -> bool:
        """Whether the piece fails as the model did. A refusal is not taken for a crash, nor a crash for a refusal."""
        try:
            self._bench.run(piece)
        except BackendError as error:
            return type(error) is type(self._error)
        self._has_run = True
        return False

    def _hinted(self) -> list[Node]:
        """A node whose name or operator is in the backend's message, if it fails alone."""
        hinted = [node for node in self._order if node.op in self.words]
        hinted.sort(key=lambda node: node.label not in self.words)
        return next(([node] for node in hinted[:_MOST_HINTS] if self.fails(self._cut([node]))), [])

    def _bisected(self) -> list[Node]:
        """The shortest start of the model that fails ends in a guilty node. Others are kept only as it needs them."""
        order = [node for node in self._model.graph.nodes if node.op != "Constant"]
        count = bisect_left(range(1, len(order)), True, key=lambda size: self.fails(self._first(order[:size])))
        last = order[count]
        if self.fails(self._cut([last])):
            return [last]
        position = self._model.graph.position
        if count:
            self.start = self._before(last)
        nodes = [node for node in self._order[: self._order.index(last) + 1] if position[node] <= position[last]]
        nodes = nodes[-_REACH:]
        self._require(nodes)
        first = bisect_left(range(len(nodes) - 1), True, key=lambda index: not self.fails(self._cut(nodes[index:])))
        nodes = nodes[first - 1 :] if first else []
        for node in nodes[1:-1]:
            rest = [other for other in nodes if other is not node]
            nodes = rest if self.fails(self._cut(rest)) else nodes
        return nodes

    def _runs_others(self, guilty: Collection[Node]) -> bool:
        """A backend that runs nothing, or no file of this version, fails on any node that it is given."""
        ops = {node.op for node in guilty}
        others = {node.op: node for node in reversed(self._order) if node.op not in ops}
        for node in sorted(others.values(), key=self._order.index)[:_MOST_HINTS]:
            with suppress(NoReferenceError):
                if not self._has_run:
                    self.fails(self._cut([node]))
        return self._has_run

    def _first(self, nodes: Sequence[Node]) -> Piece:
        """These first nodes on the model's own inputs, which takes no run of the reference."""
        graph = self._model.graph
        members = upstream(graph, (name for node in nodes for name in node.writes))
        return cut(graph, members, self._values, self._static)

    def _before(self, node: Node) -> Piece:
        """All earlier nodes, in their places. Shapes and constants are no outputs of it: they only steer."""
        graph = self._model.graph
        piece = cut(graph, graph.nodes[: graph.position[node]], self._values, self._static)
        outputs = tuple(port for port in piece.graph.outputs if port.name not in self._static)
        return Piece(replace(piece.graph, outputs=outputs or piece.graph.outputs), piece.feed)

    def _cut(self, nodes: Sequence[Node]) -> Piece:
        own = {name for node in nodes for name in node.writes}
        self._compute([name for node in nodes for name in node.reads if name not in own])
        return cut(self._model.graph, nodes, self._values, self._static)

    def _require(self, nodes: Sequence[Node]) -> None:
        """Computes in one go the operands that any part of these nodes will need."""
        with suppress(NoReferenceError):
            self._compute([name for node in nodes for name in node.reads])

    def _compute(self, names: Sequence[str]) -> None:
        graph = self._model.graph
        if missing := [name for name in dict.fromkeys(names) if name not in self._values]:
            piece = cut(graph, upstream(graph, missing, stop=self._values), self._values, self._static)
            wanted = replace(piece.graph, outputs=tuple(map(Port, missing)))
            self._values.update((name, typed(x)) for name, x in evaluate(wanted, piece.feed, declared_step).items())


def _invalidity(piece: Piece) -> str:
    """Why the reference rejects the operands of nodes that it knows; empty if it does not."""
    try:
        if all(map(record_of, piece.graph.nodes)):
            evaluate(piece.graph, piece.feed)
    except NoReferenceError as error:
        return str(error)
    return ""


def _right_outputs(bench: Bench, piece: Piece) -> Ruling:
    try:
        return Envelope(piece, bench.arithmetic, bench.seed).widest()
    except NoReferenceError:
        return ()
