"""Finding the nodes that a target refuses or crashes on, in few runs: each may cost it a restart."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from ulpine.errors import BackendError, HangError, NoReferenceError
from ulpine.graph.cut import Subgraph, cut, neighbourly_order, static_names, upstream
from ulpine.graph.evaluate import declared_step, evaluate, typed
from ulpine.graph.model import Port
from ulpine.judge.bounds.montecarlo import MonteCarlo
from ulpine.judge.faults import Failure, Fault, cause
from ulpine.judge.options import Options
from ulpine.judge.precision.arithmetic import Precision, PrecisionMap
from ulpine.judge.reduce import fewest_nodes, smallest_shapes
from ulpine.judge.target import Target
from ulpine.ops import record_of
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has

_REACH = 32  # nodes before the last guilty one in which its accomplices are sought
_MOST_HINTS = 2


def check_crash(target: Target, error: BackendError, options: Options) -> tuple[Fault, Subgraph | None]:
    """Nodes are named only if they fail when cut out, while others run.

    Also gives the nodes before one that fails, though not alone: one of them may have handed it a wrong shape or index.
    """
    options.progress("finding what the backend fails on", 0, 0)
    fault, search = Fault("undecided", "backend", (), cause("refused", why=str(error))), _Search(target, error)
    # After a hang, each step of a search could take as long again.
    if isinstance(error, HangError) or (subgraph := search.smallest()) is None:
        return fault, search.start
    nodes = tuple(sorted(subgraph.graph.nodes, key=lambda node: node.label not in search.words))
    fault = replace(fault, nodes=nodes, evidence=(cause("fails-alone" if len(nodes) == 1 else "fails-together"),))
    try:
        if all(map(record_of, nodes)):
            evaluate(subgraph.graph, subgraph.feed)
    except NoReferenceError as invalid:
        return replace(fault, evidence=(*fault.evidence, cause("invalid", why=str(invalid)))), search.start
    if options.out is not None:
        fault = replace(fault, failure=unanswered(smallest_shapes(subgraph, search.fails), target.shader))
    return fault, search.start


def unanswered(subgraph: Subgraph, shader: bool) -> Failure:
    """The failure to run a subgraph at all, with the outputs that it should have given if they are known."""
    try:
        return Failure(subgraph, {}, MonteCarlo(subgraph, PrecisionMap(Precision(shader))).bounds(), lambda *_: None)
    except NoReferenceError:
        return Failure(subgraph, {}, (), lambda *_: None)


class _Search:
    def __init__(self, target: Target, error: BackendError) -> None:
        self._target, self._graph, self._error = target, target.model.graph, error
        self._static = static_names(self._graph)
        self._order = [node for node in neighbourly_order(self._graph, self._static) if not has(node, Trait.CONSTANT)]
        self._values = {name: typed(value) for name, value in target.model.operands.items()}
        self.words = {*re.findall(r"[\w/.#:-]*\w", str(error)), *re.findall(r"\w+", str(error))}  # names, operators
        self.start: Subgraph | None = None
        self._has_run = False  # anything at all

    def smallest(self) -> Subgraph | None:
        try:
            nodes = (self._hinted() or self._bisected()) if len(self._order) > 1 else []
            return self._cut(nodes) if nodes and self._runs_others(nodes) else None
        except NoReferenceError:  # for an operand
            return None

    def fails(self, subgraph: Subgraph) -> bool:
        """Whether it fails as the model did. A refusal is not taken for a crash, nor a crash for a refusal."""
        runs = self._target.replay(subgraph)
        self._has_run |= not isinstance(runs, BackendError)
        return type(runs) is type(self._error)

    def _hinted(self) -> list[Node]:
        """A node whose name or operator is in the target's message, if it fails alone."""
        hinted = [node for node in self._order if node.op in self.words]
        hinted.sort(key=lambda node: node.label not in self.words)
        return next(([node] for node in hinted[:_MOST_HINTS] if self.fails(self._cut([node]))), [])

    def _bisected(self) -> list[Node]:
        """The shortest start of the model that fails ends in a guilty node. Others are kept only as it needs them."""
        graph, order = self._graph, [node for node in self._graph.nodes if not has(node, Trait.CONSTANT)]

        def start_fails(size: int) -> bool:  # on the model's own inputs, which takes no run of the reference
            return self.fails(self._cut(upstream(graph, (name for node in order[:size] for name in node.writes))))

        count = bisect_left(range(1, len(order)), True, key=start_fails)
        last = order[count]
        if self.fails(self._cut([last])):
            return [last]
        if count:  # shapes and constants are no outputs of it: they only steer
            start = cut(graph, graph.nodes[: graph.position[last]], self._values, self._static)
            outputs = tuple(port for port in start.graph.outputs if port.name not in self._static)
            self.start = Subgraph(replace(start.graph, outputs=outputs or start.graph.outputs), start.feed)
        before = self._order[: self._order.index(last) + 1]
        nodes = [node for node in before if graph.position[node] <= graph.position[last]][-_REACH:]
        with suppress(NoReferenceError):
            self._compute([name for node in nodes for name in node.reads])
        if not self.fails(self._cut(nodes)):
            return []
        return fewest_nodes(nodes, lambda rest: last in rest and self.fails(self._cut(rest)))

    def _runs_others(self, guilty: Collection[Node]) -> bool:
        """A target that runs nothing, or no file of this version, fails on any node that it is given."""
        others = {node.op: node for node in reversed(self._order) if all(node.op != one.op for one in guilty)}
        for node in sorted(others.values(), key=self._order.index)[:_MOST_HINTS]:
            with suppress(NoReferenceError):
                if not self._has_run:
                    self.fails(self._cut([node]))
        return self._has_run

    def _cut(self, nodes: Collection[Node]) -> Subgraph:
        own = {name for node in nodes for name in node.writes}
        self._compute([name for node in nodes for name in node.reads if name not in own])
        return cut(self._graph, nodes, self._values, self._static)

    def _compute(self, names: Sequence[str]) -> None:
        if missing := [name for name in dict.fromkeys(names) if name not in self._values]:
            part = cut(self._graph, upstream(self._graph, missing, stop=self._values), self._values, self._static)
            wanted = replace(part.graph, outputs=tuple(map(Port, missing)))
            self._values.update((name, typed(x)) for name, x in evaluate(wanted, part.feed, declared_step).items())
