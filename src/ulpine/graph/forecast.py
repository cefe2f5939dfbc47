"""The types and shapes of a graph's tensors for one feed, found without running it, and held to the limits.

The small tensors that shapes are made of are computed on the way, so a size is known even where the model works it
out. What depends on the contents of larger tensors stays unknown.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Collection, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from ulpine import limits
from ulpine.errors import UsageError
from ulpine.graph.given import shape_text
from ulpine.graph.inference import Known, MisfitError, infer
from ulpine.graph.model import Graph, Port
from ulpine.ops.node import Node
from ulpine.ops.record import Value

_Scope: TypeAlias = MutableMapping[str, Known]

_MOST_VISITS = 200_000  # of nodes, after which no loop is followed trip by trip
_COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_UNKNOWN = Known()
_TRUE = Known.of(np.array(True))
_ANY_TRIP = Known(np.dtype(np.int64), ())


@dataclass(frozen=True)
class Misfit:
    """Why a model does not accept a feed."""

    place: str  # a node's label or a tensor's name
    reason: str
    reach: int = 0  # how many nodes came before it


@dataclass(frozen=True)
class Survey:
    ports: dict[str, Port]  # the tensors whose type can be foreseen
    misfits: Sequence[Misfit]  # of the nodes that are sure to run
    turns: Collection[tuple[Node, bool | None]]  # each If with its condition; None if that cannot be foreseen
    compared: Collection[float]  # the single numbers that are compared, as those Ifs' conditions do


def forecast(graph: Graph, feed: Mapping[str, Value]) -> dict[str, Port]:
    """The tensors whose type can be foreseen. Raises `UsageError` for a tensor or a loop that is past a limit."""
    return survey(graph, feed).ports


def survey(graph: Graph, feed: Mapping[str, Value]) -> Survey:
    """Raises as `forecast` does."""
    heaviest = max((weight.size for weight in graph.weights.values()), default=0)
    walk = _Walk(graph, max(limits.MOST_ELEMENTS, heaviest))  # a model may transpose or convert any weight that it has
    scope = {name: Known.of(value) for name, value in feed.items()}
    walk.through(graph, scope, 1)
    ports = {name: Port(name, known.dtype, known.shape) for name, known in scope.items() if known.dtype is not None}
    return Survey(ports, walk.misfits, walk.turns, walk.compared)


@dataclass
class _Walk:
    """In each method, `times` is how often the loops around the graph or node are sure to run it."""

    model: Graph
    most_elements: int
    misfits: list[Misfit] = field(default_factory=list)
    turns: set[tuple[Node, bool | None]] = field(default_factory=set)
    compared: set[float] = field(default_factory=set)
    _doubts: int = 0  # how many of the bodies around the node may never run
    _visits: int = 0
    _answers: dict[Hashable, Sequence[Known]] = field(default_factory=dict)  # models repeat their layers

    def through(self, graph: Graph, scope: _Scope, times: float) -> None:
        """Enters the graph's tensors in the scope."""
        scope.update((name, Known.of(weight)) for name, weight in graph.weights.items())
        for node in graph.nodes:
            for name, known in zip(node.outputs, self._results(node, scope, times), strict=False):
                if name:
                    self._require_room(node, known)
                    scope[name] = known

    def _results(self, node: Node, scope: _Scope, times: float) -> Sequence[Known]:
        self._visits += 1
        operands = tuple(scope.get(name, _UNKNOWN) for name in node.inputs)
        if bodies := {name: body for name, body in node.attrs.items() if isinstance(body, Graph)}:
            return self._control(node, bodies, operands, scope, times)
        if node.op == "Constant" and isinstance(node.attrs.get("value"), np.ndarray):
            return [Known.of(node.attrs["value"])]
        if "pads" in node.attrs and operands:  # a window's result may be small, though the reference pads its input
            self._require_room(node, _padded(operands[0], node.attrs["pads"]))
        attributes = tuple(attr.SerializeToString() for attr in node.proto.attribute)
        question = node.domain, node.op, attributes, operands, tuple(map(bool, node.inputs + node.outputs))
        if node.op in _COMPARISONS:
            self.compared.update(number for operand in operands if (number := operand.number) is not None)
        if (answer := self._answers.get(question)) is None:
            try:
                answer = self._answers[question] = infer(self.model, node, operands)
            except MisfitError as error:
                if not self._doubts:
                    self.misfits.append(Misfit(node.label, f"node {node.label}: {error}", self._visits))
                return []
        return answer

    def _require_room(self, node: Node, known: Known) -> None:
        # An axis of unknown size counts as one. So does an empty one, since runtimes still loop over the others.
        least = math.prod(size or 1 for size in known.shape or ())
        if least > self.most_elements:
            fact = f"Node {node.label!r} makes a tensor of shape {shape_text(known.shape or ())}"
            raise limits.past_limit(fact, self.most_elements, "elements", "use smaller inputs")

    def _control(
        self, node: Node, bodies: Mapping[str, Graph], operands: Sequence[Known], scope: _Scope, times: float
    ) -> Sequence[Known]:
        is_if = (node.domain, node.op) == ("", "If") and bool(operands)
        if is_if and (condition := operands[0].number) is not None:
            self.turns.add((node, None if self._doubts else bool(condition)))
            return self._body(bodies["then_branch" if condition else "else_branch"], [], scope, times)
        self._doubts += 1
        try:
            if is_if:
                self.turns.add((node, None))
                self._either(bodies["then_branch"], bodies["else_branch"], scope, times)
                return []
            for body in bodies.values():
                if node.op == "Loop" and len(operands) >= 2 and body.outputs:
                    self._loop(node, body, operands, scope, times)
                elif node.op == "Scan":
                    self._scan(node, body, operands, scope, times)
                else:
                    self._body(body, [], scope, times)
            return []
        finally:
            self._doubts -= 1

    def _either(self, then: Graph, otherwise: Graph, scope: _Scope, times: float) -> None:
        try:
            self._body(then, [], scope, times)
        except UsageError:  # the If may never go that way, so it is refused only if the other is no better
            self._body(otherwise, [], scope, times)

    def _body(self, body: Graph, inputs: Sequence[Known], outer: _Scope, times: float) -> list[Known]:
        own = dict.fromkeys([*(port.name for port in body.inputs), *body.producers], _UNKNOWN)
        own.update((port.name, known) for port, known in zip(body.inputs, inputs, strict=False))
        scope = ChainMap(own, outer)
        self.through(body, scope, times)
        return [scope.get(port.name, _UNKNOWN) for port in body.outputs]

    def _loop(self, node: Node, body: Graph, operands: Sequence[Known], scope: _Scope, times: float) -> None:
        """Exporters give a `while` the largest count that there is, so a count alone is no reason to refuse."""
        count, condition, *state = operands
        most = count.number if node.inputs[0] else math.inf
        goes_on = condition.number if node.inputs[1] else True
        if most is None or goes_on is None:
            most, goes_on = 1, True
        trips = 0
        while goes_on and trips < most and self._visits < _MOST_VISITS:
            trips += 1
            _require_few_trips(node, trips, times)
            if trips == 2 and self._never_stops(body, scope):
                _require_few_trips(node, most, times)
                self._body(body, [_ANY_TRIP, _TRUE, *state], scope, times * (most - 1))
            index = Known.of(np.array(trips - 1, np.int64))
            condition, *outputs = self._body(body, [index, _TRUE, *state], scope, times)
            before, state, goes_on = state, outputs[: len(state)], condition.number
            if trips > 1 and state == before and most <= limits.MOST_TRIPS:
                return  # further trips are like this one

    def _never_stops(self, body: Graph, scope: _Scope) -> bool:
        return bool(self._body(body, [_ANY_TRIP, _TRUE], scope, 1)[0].number)

    def _scan(self, node: Node, body: Graph, operands: Sequence[Known], scope: _Scope, times: float) -> None:
        count = node.attrs.get("num_scan_inputs")
        if node.opset < 9 or not isinstance(count, int) or not 0 < count <= len(operands):
            return
        axes = node.attrs.get("scan_input_axes")
        axes = axes if isinstance(axes, list) and len(axes) == count else [0] * count
        inputs, length = list(operands[:-count]), 1
        for operand, axis in zip(operands[-count:], axes, strict=True):
            shape = list(operand.shape or ())
            if not (isinstance(axis, int) and -len(shape) <= axis < len(shape)):
                return
            length = shape.pop(axis) or length
            inputs.append(Known(operand.dtype, tuple(shape)))
        _require_few_nested_trips(node, length * times)
        self._body(body, [replace(known, content=None) for known in inputs], scope, length * times)


def _padded(operand: Known, pads: object) -> Known:
    shape = operand.sizes or ()
    rank = len(shape) - 2
    if not (isinstance(pads, list) and len(pads) == 2 * rank and all(isinstance(pad, int) for pad in pads)):
        return _UNKNOWN
    lengths = (max(sum(parts), 0) for parts in zip(shape[2:], pads[:rank], pads[rank:], strict=True))
    return Known(shape=(*shape[:2], *lengths))


def _require_few_trips(node: Node, trips: float, times: float) -> None:
    if trips > limits.MOST_TRIPS:
        raise limits.past_limit(f"The loop {node.label!r} runs too long", limits.MOST_TRIPS, "trips", "shorten it")
    _require_few_nested_trips(node, trips * times)


def _require_few_nested_trips(node: Node, trips: float) -> None:
    if trips > limits.MOST_NESTED_TRIPS:
        fact = f"The body of {node.label!r} runs at least {trips:,.0f} times"
        raise limits.past_limit(fact, limits.MOST_NESTED_TRIPS, "trips in all", "shorten the loops")
