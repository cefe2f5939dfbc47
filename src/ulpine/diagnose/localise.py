"""Finding the smallest groups of nodes that are wrong together although each is right alone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain

from ulpine.diagnose.audit import Audit
from ulpine.diagnose.bench import Bench, Failure, is_single
from ulpine.diagnose.confirm import convict, enter_excuse
from ulpine.diagnose.excuses import int8_activations, vanishes
from ulpine.diagnose.faults import Fault
from ulpine.diagnose.groups import group_fault
from ulpine.diagnose.ruling import worst_of
from ulpine.graph.cut import Piece, cut, expose, neighbourly_order, with_dequantisers
from ulpine.graph.evaluate import declared_step, evaluate, typed
from ulpine.judge.options import Progress
from ulpine.ops import record_of
from ulpine.ops.node import Node

# Any run of half this many nodes lies whole in some window: enough for a spelled-out norm or attention head. A longer
# window would carry more rounding, and drown a small fault.
_WINDOW = 32
# Even that drowns a fault where each node rounds to a few bits, or where a later node adds far larger values. Short
# windows are then tried, many to a run: with gaps between them they stand apart, like the teeth of a comb. A tooth
# holds the longest fusion that is common: a product, its bias, a residual and an activation.
_TOOTH, _PITCH, _TEETH = 4, 6, 12
_FEEDERS = 4  # steps back from a group: past the Reshape and Transpose that it may absorb, to nodes that compute


class Search:
    """Tries sets of the model's nodes on the backend, each on the tensors that reached them in the exposed run."""

    def __init__(self, bench: Bench, audit: Audit, barred: Collection[Node]) -> None:
        self._bench = bench
        self._audit = audit
        self._values = audit.values
        self._tried: dict[frozenset[Node], Failure | None] = {}
        self._known: set[tuple[str, ...]] = set()  # the operators of each group found
        self.barred = {*barred, *audit.opaque}
        self.faults: list[Fault] = []
        # Groups that are wrong only when cut off from the nodes that feed them, which therefore go with them.
        self.feeders: dict[tuple[Node, ...], set[Node]] = {}
        self.is_absent: Callable[[Failure], bool] | None = None  # from the untouched model, as its outputs prove
        self.order = [
            node
            for node in neighbourly_order(audit.graph, audit.static)
            if node.op != "Constant" and node not in audit.saturated and record_of(node)  # the first two become weights
        ]

    def on(self, piece: Piece) -> Search:
        """The same search, on the tensors that arise within `piece` instead of those of the exposed run."""
        inner = evaluate(expose(piece.graph), piece.feed, declared_step)
        other = copy(self)
        other._values = self._values | {name: typed(value) for name, value in {**piece.feed, **inner}.items()}
        other._tried, other.is_absent = {}, None
        return other

    def windows(self) -> list[list[Node]]:
        starts = range(0, max(len(self.order) - _WINDOW // 2, 1), _WINDOW // 2)
        return [self.order[start : start + _WINDOW] for start in starts]

    def combs(self) -> list[list[Node]]:
        """Sets of short windows. Each node ends one of them, so that its result is seen before anything covers it."""
        moving = [node for node in self.order if not self._audit.static.issuperset(node.writes)]
        teeth = [moving[max(end - _TOOTH, 0) : end] for end in range(2, len(moving) + 1)]
        stretches = (teeth[start : start + _PITCH * _TEETH] for start in range(0, len(teeth), _PITCH * _TEETH))
        return [list(chain.from_iterable(stretch[phase::_PITCH])) for stretch in stretches for phase in range(_PITCH)]

    def around(self, node: Node) -> list[Node]:
        index = self.order.index(node) if node in self.order else 0
        return self.order[max(index - _WINDOW * 3 // 4, 0) : index + _WINDOW // 4]

    def sweep(self, progress: Progress, windows: Sequence[Sequence[Node]], *, screen: bool = False) -> None:
        """With `screen`, a window passes if it agrees with the exposed run, as the whole model would have."""
        for index, window in enumerate(windows):
            progress("testing groups of nodes", index, len(windows))
            if not (screen and self._passes_screen([node for node in window if node not in self.barred])):
                self.exhaust(window)
            self._audit.release(window)

    def exhaust(self, nodes: Sequence[Node]) -> None:
        """Takes failing groups out of `nodes` until the rest is right."""
        while True:
            rest = [node for node in nodes if node not in self.barred]
            if repeat := next(filter(None, map(self._fails, self._like_known(rest))), None):
                self.accuse(repeat)
            elif failure := self._fails(rest):
                self.accuse(self._minimise(rest, failure))
            else:
                return

    def accuse(self, failure: Failure) -> None:
        nodes, quantising = failure.piece.graph.nodes, self._bench.arithmetic.quantising
        if is_single(failure.piece):
            self.faults.extend(filter(None, [convict(self._bench, self._audit, failure)]))
        else:
            self._known.add(tuple(sorted(node.op for node in nodes)))
            if feeders := self._curing_feeders(failure):
                self.feeders[nodes] = feeders
                return
            self._accuse_group(failure)
        if quantising == self._bench.arithmetic.quantising:
            self.barred.update(nodes)
        else:  # a product that is now held to 8 bits stays in the search, since it may be fused wrongly too
            self._tried = {key: None for key, failed in self._tried.items() if not failed}

    def _curing_feeders(self, failure: Failure) -> set[Node]:
        """The nodes behind which the group is right, if its fault is the cut's doing and the model does not have it.

        A runtime treats a graph's inputs unlike its inner tensors, so it may have a fault for the piece alone.
        """
        nodes = failure.piece.graph.nodes
        if self.is_absent is None or self._bench.repeat > 1 or nodes in self.feeders:
            return set()
        wider = set(nodes)
        for _ in range(_FEEDERS):
            names = {name for node in wider for name in node.reads} - self._audit.static
            wider.update(node for node in self.order if node not in self.barred and not names.isdisjoint(node.writes))
        is_cured = len(wider) > len(nodes) and vanishes(self._bench, self._cut(self._members(wider)))
        return wider.difference(nodes) if is_cured and self.is_absent(failure) else set()

    def _accuse_group(self, failure: Failure) -> None:
        if excused := int8_activations(self._bench, failure):
            enter_excuse(self._audit, failure.piece.graph.nodes[-1], excused)
            self._audit.witnesses.setdefault(excused.note, replace(failure, test=self._bench.is_imprecise))
            return
        fault = group_fault(self._bench, failure)
        for node in failure.piece.graph.nodes:
            if fault.verdict == "wrong" or node in fault.nodes:
                self._audit.amend(node, "wrong" if fault.verdict == "wrong" else "imprecise", "as one of a group")
            else:
                self._audit.clear(node, "as one of a group")
        self.faults.append(fault)

    def _passes_screen(self, nodes: Sequence[Node]) -> bool:
        audit, key = self._audit, self._members(nodes)
        if not key or key in self._tried or not all(map(self._is_sample, key)):
            return False
        piece = audit.cut(set(key))
        sample = {port.name: audit.values[port.name][0] for port in piece.graph.outputs}
        if failure := self._bench.trial(piece, partial(self._bench.is_wrong, sample=sample)):
            self._tried[key] = replace(failure, test=self._bench.is_wrong)  # a shrunk piece has no sample
        return failure is None

    def _is_sample(self, node: Node) -> bool:
        """Whether the node's exposed result is mere rounding. One that was cleared without a score may be worse."""
        result = self._audit.results[node]
        is_bounded = node not in self._audit.cleared or result.score is not None
        return result.status == "sound" and is_bounded and node not in self.barred

    def _fails(self, nodes: Sequence[Node]) -> Failure | None:
        key = self._members(nodes)
        if nodes and key not in self._tried:
            self._tried[key] = self._bench.trial(self._cut(key), self._bench.is_wrong)
        return self._tried.get(key)

    def _members(self, nodes: Collection[Node]) -> frozenset[Node]:
        """These nodes, and those that have to run with them."""
        members = with_dequantisers(self._audit.graph, nodes)
        for group, feeders in self.feeders.items():
            if members.issuperset(group):
                members |= with_dequantisers(self._audit.graph, feeders - self.barred)
        return frozenset(members)

    def _cut(self, nodes: Collection[Node]) -> Piece:
        return cut(self._audit.graph, nodes, self._values, self._audit.static)

    def _like_known(self, nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
        """Runs of the same operators as a group already found: a faulty fusion tends to repeat in every block."""
        for known in sorted(self._known):
            for start in range(len(nodes) - len(known) + 1):
                run = nodes[start : start + len(known)]
                if tuple(sorted(node.op for node in run)) == known:
                    yield run

    def _minimise(self, nodes: list[Node], failure: Failure) -> Failure:
        """Drops ever shorter runs of nodes, from the end first, for as long as the rest fails in the same way."""
        misshapen = worst_of(failure.ruling).misshapen
        size = len(nodes) // 2
        while size:
            before = len(nodes)
            for start in reversed(range(0, len(nodes), size)):
                rest = nodes[:start] + nodes[start + size :]
                smaller = self._fails(rest)
                if smaller and worst_of(smaller.ruling).misshapen >= misshapen:
                    nodes, failure = rest, smaller
            if size > 1 or len(nodes) == before:
                size //= 2
        return failure
