"""The first operator at which an export departs from its module. That it does is proved by the judge."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ulpine.changes.bounds import deviation
from ulpine.changes.exports.recording import Operation
from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Subgraph, static_names, upstream
from ulpine.graph.evaluate import call_of, declared_step, typed
from ulpine.graph.model import Graph
from ulpine.judge.bounds.screen import scale_of, within_noise
from ulpine.judge.comparison import Comparison
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.numerics.formats import FLOAT32, Array, format_of
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has

# The mean deviation, in roundings, within which a node's result is taken for the module's, and replaced by it.
_ROUNDINGS, _NARROW_ROUNDINGS = 128, 2
_GLANCE = 64  # elements


@dataclass(frozen=True)
class Departure:
    operation: Operation | None
    nodes: Sequence[Node]  # the likeliest first
    comparison: Comparison | None  # of the export's result there with the module's
    is_tie: bool = False  # a ranking has the right values, and other indices
    refusal: str = ""  # why the first node cannot run


class _Walk:
    """The export in the reference. Each tensor that the module has too is replaced by the module's."""

    def __init__(self, model: Subgraph, operations: Sequence[Operation]) -> None:
        self.graph, self.static = model.graph, static_names(model.graph)
        self.values = {name: typed(value) for name, value in model.operands.items()}
        self.paired: dict[str, list[Operation]] = {}
        self.refused: tuple[Node, str] | None = None
        self._by_size: dict[int, list[tuple[Operation, Array]]] = {}
        for operation in operations:
            for result in operation.results:
                self._by_size.setdefault(result.size, []).append((operation, result))
        for name in model.feed:
            self._pair(name)
        for node in self.graph.nodes:
            try:
                self.values.update(zip(node.outputs, declared_step(call_of(node, self.values)), strict=False))
            except NoReferenceError as error:
                self.refused = node, str(error)
                return
            for name in node.writes:
                self._pair(name)

    def _pair(self, name: str) -> None:
        value, dtype = self.values[name]
        if not isinstance(value, np.ndarray):
            return
        limit = _limit(value)
        for operation, result in self._by_size.get(value.size, ()):
            if is_float_tensor(result) != is_float_tensor(value):
                continue
            step = max(value.size // _GLANCE, 1)
            if deviation(np.asarray(value.flat[::step]), np.asarray(result.flat[::step])) > 64 * limit:
                continue
            if within_noise({"": value}, {"": result.reshape(value.shape)}, limit) is not None:
                self.paired.setdefault(name, []).append(operation)
                self.values[name] = result.reshape(value.shape).astype(value.dtype), dtype


@np.errstate(all="ignore")
def departure(model: Subgraph, operations: Sequence[Operation], ends: dict[str, Operation | None]) -> Departure:
    """`ends` has the operation that made each output of the module."""
    walk = _Walk(model, [*operations, *{e for o in operations for e in o.earlier if e.op == "input"}])
    if walk.refused:
        return Departure(None, [walk.refused[0]], None, refusal=walk.refused[1])
    lost = [name for name, end in ends.items() if end not in walk.paired.get(name, ())]
    for node in _astray(walk, lost):
        if has(node, Trait.SELECTS) and len(node.writes) == 2 and node.writes[1] not in walk.paired:
            rankings = [one for one in walk.paired.get(node.writes[0], ()) if one.op in ("aten.topk", "aten.sort")]
            if rankings and all(node in upstream(walk.graph, [name]) for name in lost):
                return Departure(rankings[0], [node], None, is_tie=True)
    settled = {operation for found in walk.paired.values() for operation in found}
    astray = _upstream([end for name in lost if (end := ends[name])], settled)
    healed = _upstream([earlier for operation in settled for earlier in operation.earlier], settled)
    first = [one for one in operations if one in astray and not one.is_constant and one.op != "input"]
    if stateful := next((one for one in first if one.state and not one.is_view), None):
        return Departure(stateful, _nodes_for(walk, lost)[:1], None)
    # What the export has in another form, such as a mask, lacks a partner too, but has no counterpart.
    frontier = [one for one in first if not (_behind_views(one) & set(first)) and one not in healed] or first
    for operation in sorted(frontier, key=lambda one: one.is_view):
        if found := _counterpart(walk, lost, operation):
            return found
    working = [one for one in frontier if not one.is_view] or frontier or [end for name in lost if (end := ends[name])]
    return Departure(next(iter(working), None), _nodes_for(walk, lost)[:3], None)


def _upstream(ends: Iterable[Operation], stop: Collection[Operation]) -> set[Operation]:
    found, pending = set(), list(ends)
    while pending:
        if (operation := pending.pop()) not in found and operation not in stop:
            found.add(operation)
            pending += operation.earlier
    return found


def _behind_views(operation: Operation) -> set[Operation]:
    return {last for one in operation.earlier for last in (_behind_views(one) if one.is_view else [one])}


def _astray(walk: _Walk, lost: Sequence[str]) -> list[Node]:
    nodes = upstream(walk.graph, lost, walk.paired.keys() - set(lost))
    return sorted(nodes, key=walk.graph.position.__getitem__)


def _nodes_for(walk: _Walk, lost: Sequence[str]) -> list[Node]:
    nodes = [node for node in _astray(walk, lost) if not walk.static.issuperset(node.writes)]
    return [node for node in nodes if not has(node, Trait.MOVES)] or nodes


def _counterpart(walk: _Walk, lost: Sequence[str], operation: Operation) -> Departure | None:
    """The first tensor without a partner that is made of the operation's operands, and has its result's size."""
    operands = {one for one in (*operation.earlier, *_behind_views(operation)) if not one.is_constant}
    for node in _astray(walk, lost):
        for name in (name for name in node.writes if name not in walk.static):
            value = walk.values[name][0]
            like = [
                x
                for x in operation.results[:1]
                if x.size == np.size(value) and is_float_tensor(x) == is_float_tensor(value)
            ]
            if not like or (has(node, Trait.MOVES) and _passes_on(walk, node)):
                continue
            region = {node, *upstream(walk.graph, node.reads, walk.paired)}
            if any(one in operands for member in region for read in member.reads for one in walk.paired.get(read, ())):
                exact = like[0].reshape(value.shape)
                nodes = _same_operator(walk.graph, node, _astray(walk, lost), region, walk.static)
                return Departure(operation, nodes, Comparison(name, value, exact, exact.dtype, partial(_bound, exact)))
    return None


def _bound(exact: Array) -> Array | float:
    return _limit(exact) * scale_of(exact) if is_float_tensor(exact) else 0.0


def _limit(value: Array) -> float:
    format = format_of(value.dtype) if is_float_tensor(value) else FLOAT32
    return format.u * (_NARROW_ROUNDINGS if format.bits < FLOAT32.bits else _ROUNDINGS)


def _passes_on(walk: _Walk, node: Node) -> bool:
    """Whether a node that moves data only prepares it for another that stands for the same operator."""
    readers = (reader for name in node.writes for reader in walk.graph.consumers.get(name, ()))
    return any(_operator_of(reader) == _operator_of(node) != "" for reader in readers)


def _same_operator(
    graph: Graph, node: Node, astray: Sequence[Node], region: set[Node], static: frozenset[str]
) -> list[Node]:
    """The node, and those that the exporter wrote for the same operator."""
    members = region | {other for other in astray if _operator_of(other) == _operator_of(node) != ""}
    working = [other for other in members if not static.issuperset(other.writes)]
    return sorted(
        working, key=lambda other: (has(other, Trait.MOVES | Trait.CONVERTS), other is not node, graph.position[other])
    )


def _operator_of(node: Node) -> str:
    return noted(node, "fx_node")


def noted(node: Node, key: str) -> str:
    """What PyTorch's exporter wrote beside a node."""
    return next((entry.value for entry in node.proto.metadata_props if entry.key == f"pkg.torch.onnx.{key}"), "")
