"""Where the function changed: the first tensor that, once it is put right, lets the nodes behind it pair again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ulpine.changes.bounds import Region, comparisons, deviation
from ulpine.changes.ideal import computes, is_conversion
from ulpine.changes.pairing import Pairing
from ulpine.graph.cut import upstream
from ulpine.graph.model import Graph
from ulpine.judge.comparison import Comparison
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.ops.node import Node

_MOST_CHANGES = 12  # each costs a run of the model behind it
_MOST_TENSORS = 60  # tried for each, from the first without a partner
_PARTNERS = 3  # tried for each of those
_LOOK_AHEAD = 40  # nodes


@dataclass(frozen=True)
class Change:
    """Two groups of nodes that make different tensors of the same ones."""

    pairing: Pairing  # as it stood, with all earlier changes put right
    name: str
    partner: str
    nodes: Sequence[Node]
    original_nodes: Sequence[Node]

    def comparison(self) -> Comparison | None:
        """None if one of the two is no tensor."""
        sides = self.pairing.changed.values.get(self.name), self.pairing.original.side.values.get(self.partner)
        if not all(side and isinstance(side[0], np.ndarray) for side in sides):
            return None
        mine, theirs = self.pairing.side_by_side(self.name, self.partner)
        if mine.shape != theirs.shape or theirs.dtype.kind in "OUSc":
            return Comparison(self.name, mine, theirs, theirs.dtype)
        regions: Sequence[Region] = self.pairing.regions(self.name, self.partner)
        return list(comparisons(mine, theirs, regions))[-1]


def locate(pairing: Pairing) -> tuple[list[Change], Pairing]:
    """The changes in order, and the pairing with them put right."""
    changes: list[Change] = []
    while _lost(pairing) and len(changes) < _MOST_CHANGES:
        name, partner = next(_confirmed(pairing), None) or (_lost(pairing)[0],) * 2
        if name in pairing.forced:
            break
        if name in pairing.excusable:  # and nothing before it is to blame
            pairing.unproved.add(name)
            continue
        changes.append(_change(pairing, name, partner))
        pairing = _with_forced(pairing, name, partner)
    # A tensor that differs harmlessly, such as a mask, is only found out once the nodes that read it are right.
    for change in changes[:-1] if not _lost(pairing) else ():
        without = _with_forced(pairing, change.name, None)
        graph, spoilt = without.changed.graph, [*_lost(without), *without.forced]
        reached = {node for name in spoilt for node in without.changed.region(name, without.pairs)}
        if graph.producers.get(change.name) not in reached and change.name not in without.pairs:
            changes.remove(change)
            pairing = without
    return changes, pairing


def _lost(pairing: Pairing) -> list[str]:
    """The outputs that were shown to differ, or that the changed model alone cannot compute."""
    known = pairing.original.side.values
    return [name for name in pairing.unpaired_outputs if name in known and name not in pairing.unproved]


def downstream(graph: Graph, name: str) -> list[Node]:
    reached, nodes = {name}, []
    for node in graph.nodes:
        if name in node.writes or not reached.isdisjoint(node.reads):
            reached.update(node.writes)
            nodes.append(node)
    return nodes


def _with_forced(pairing: Pairing, name: str, partner: str | None, nodes: Sequence[Node] | None = None) -> Pairing:
    fork = pairing.fork()
    fork.forced.pop(name, None)
    fork.forced.update({name: partner} if partner else {})
    fork.advance(_behind(pairing, name) if nodes is None else nodes)
    return fork


def _behind(pairing: Pairing, name: str) -> list[Node]:
    live = set(pairing.changed.live)
    return [node for node in downstream(pairing.changed.graph, name) if node in live]


def _confirmed(pairing: Pairing) -> Iterator[tuple[str, str]]:
    changed, lost = pairing.changed, _lost(pairing)
    astray = upstream(changed.graph, lost, pairing.pairs)
    astray |= _short(pairing, astray)
    nodes = changed.in_order(astray)
    names = [n for node in nodes for n in node.writes if n not in changed.static and n not in pairing.forced]
    frontier = upstream(pairing.original.side.graph, lost, {pair.partner for pair in pairing.pairs.values()})
    for name in [name for name in names if name in changed.values][:_MOST_TENSORS]:
        if name in lost:
            yield name, name
        first, *behind = _behind(pairing, name)
        ahead = [first, *(node for node in behind if node in astray)][:_LOOK_AHEAD]
        yield from (
            (name, partner) for partner in _partners(pairing, name, frontier) if _cures(pairing, name, partner, ahead)
        )


def _short(pairing: Pairing, astray: set[Node]) -> set[Node]:
    """The last that computed what these nodes read. One that stops short makes a tensor that the original has too."""
    found: set[Node] = set()
    pending = [name for node in astray for name in node.reads if name in pairing.pairs]
    while pending:
        name = pending.pop()
        node = pairing.changed.graph.producers.get(name)
        if node and node not in found and not (name in pairing.pairs and pairing.pairs[name].is_twin):
            found.add(node)
            pending += () if computes(node) or node.op == "Identity" else node.inputs[:1]
    return found


def _partners(pairing: Pairing, name: str, frontier: set[Node]) -> list[str]:
    """The original's tensors that this one may have been meant to be: made of the same tensors, and of few others."""
    changed, side, pairs = pairing.changed, pairing.original.side, pairing.pairs
    (value, dtype), node = changed.values[name], changed.graph.producers[name]
    if (
        not isinstance(value, np.ndarray)
        or value.dtype.kind in "OUSc"
        or (is_float_tensor(value) and dtype is not None and dtype.kind in "iu")
    ):
        return []
    partners, ranked = {pair.partner for pair in pairs.values()}, []
    mine = changed.region(name, pairs)
    read = {pairs[n].partner for member in mine for n in (*member.reads, name) if n in pairs} - side.static
    for theirs in side.in_order(frontier - {side.graph.producers.get(n) for n in side.static})[: 4 * _MOST_TENSORS]:
        for other in theirs.writes:
            candidate = side.values.get(other, (None,))[0]
            is_namesake = other == name or (theirs.name == node.name != "" and theirs.op == node.op)
            if not isinstance(candidate, np.ndarray) or is_float_tensor(candidate) != is_float_tensor(value):
                continue
            region = side.region(other, partners)
            is_related = not read.isdisjoint(n for member in region for n in member.reads)
            if is_namesake or (
                is_related and (candidate.size == value.size or (theirs.op == node.op and len(region) <= len(mine)))
            ):
                extra = abs(side.work(region) - changed.work(mine))
                off = deviation(value, candidate.reshape(value.shape)) if candidate.size == value.size else 1
                if is_namesake or extra <= 1 or off < 0.4 or (extra < 16 and node.domain):
                    ranked.append((not is_namesake, extra > 1, theirs.op != node.op, off, other))
    return [entry[-1] for entry in sorted(ranked)[:_PARTNERS]]


def _cures(pairing: Pairing, name: str, partner: str, ahead: Sequence[Node]) -> bool:
    """Whether a later node, which does more than pass the tensor on, then finds a partner that it lacked."""
    fork = _with_forced(pairing, name, partner, ahead[:1])
    outputs = {port.name for port in pairing.changed.graph.outputs}
    later = {made for node in downstream(pairing.original.side.graph, partner) for made in node.writes} - {partner}
    for node in ahead[1:]:
        fork.advance([node])
        for made in node.writes:
            if made in fork.pairs and made not in pairing.pairs and made not in fork.changed.static:
                is_new = all(fork.pairs[made].partner != fork.pairs[n].partner for n in node.reads if n in fork.pairs)
                if made in outputs or (computes(node) and is_new and fork.pairs[made].partner in later):
                    return True
    return False


def _change(pairing: Pairing, name: str, partner: str) -> Change:
    changed, side, pairs = pairing.changed, pairing.original.side, pairing.pairs
    nodes = set(changed.region(name, pairs))
    # A quantiser or a Cast is blamed along with the layer that it belongs to.
    while not any(map(computes, nodes - {changed.graph.producers.get(n) for n in changed.static})):
        read = [n for node in nodes for n in node.reads if n in pairs and n not in changed.static]
        earlier = {member for n in read for member in changed.region(n, pairs)}
        if earlier <= nodes or not all(is_conversion(node) for node in nodes if name in node.writes):
            break
        nodes |= earlier
    made = {n for node in nodes for n in node.writes}
    stop = {pair.partner for n, pair in pairs.items() if n not in made}
    return Change(pairing, name, partner, changed.in_order(nodes), side.region(partner, stop))
