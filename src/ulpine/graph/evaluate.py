"""Running a graph through the operator records."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.graph.model import Graph
from ulpine.numerics.formats import DType, converted
from ulpine.ops import compute
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value

# A value with its declared type, which may be narrower than the array that holds it.
Typed: TypeAlias = tuple[Value, DType | None]
# Decides what a node's outputs are. Steps differ in what they do to the exact results: keep, round or disturb them.
Step: TypeAlias = Callable[[Call], Sequence[Typed]]


def typed(value: Value) -> Typed:
    """A value that is held in its declared type."""
    element = value[0] if isinstance(value, list) and value else value
    if isinstance(element, dict) and all(isinstance(item, float) for item in element.values()):
        return value, np.dtype(np.float32)  # the one float type of the maps that operators make
    return value, element.dtype if isinstance(element, np.ndarray) else None


def stored(value: Value, dtype: DType | None) -> Value:
    """The value rounded to its declared type."""
    if isinstance(value, list):
        return [stored(element, dtype) for element in value]
    if isinstance(value, dict) and dtype is not None:
        return dict(zip(value, stored(np.array(list(value.values())), dtype).tolist(), strict=True))
    if not isinstance(value, np.ndarray) or dtype is None:
        return value
    return converted(value, dtype)


def exact_step(call: Call) -> list[Typed]:
    """Keeps results in float64."""
    return [(result.value, result.dtype) for result in compute(call)]


def declared_step(call: Call) -> list[Typed]:
    """Rounds each result once, to its declared type: the best that any backend can do node by node."""
    return [(stored(result.value, result.dtype), result.dtype) for result in compute(call)]


def call_of(node: Node, scope: Mapping[str, Typed], step: Step = exact_step) -> Call:
    """The node with its operands taken from `scope`. `step` runs the nodes of its bodies, if it has any."""
    operands = [scope[name] if name else (None, None) for name in node.inputs]
    run_body = partial(_run_body, {name: scope[name] for name in node.captures}, step)
    return Call(node, [value for value, _ in operands], [dtype for _, dtype in operands], run_body)


def evaluate(graph: Graph, feed: Mapping[str, Value], step: Step = exact_step) -> dict[str, Value]:
    """The graph's outputs. Each tensor is dropped after its last use."""
    scope = {name: typed(value) for name, value in feed.items()}
    return {port.name: value for port, (value, _) in zip(graph.outputs, _run(graph, scope, {}, step), strict=True)}


def _run_body(outer: Mapping[str, Typed], step: Step, body: Graph, inputs: Sequence[Typed]) -> list[Typed]:
    return _run(body, {port.name: value for port, value in zip(body.inputs, inputs, strict=True)}, outer, step)


def _run(graph: Graph, own: dict[str, Typed], outer: Mapping[str, Typed], step: Step) -> list[Typed]:
    scope: MutableMapping[str, Typed] = ChainMap(
        own, {name: typed(w) for name, w in graph.weights.items()}, dict(outer)
    )
    kept = {port.name for port in graph.outputs}
    for node in graph.nodes:
        try:
            results = step(call_of(node, scope, step))
        except NoReferenceError as error:
            raise NoReferenceError(f"node {node.label}: {error}") from error
        own.update((name, result) for name, result in zip(node.outputs, results, strict=False) if name)
        for name in node.reads:
            if graph.consumers[name][-1] is node and name not in kept:
                own.pop(name, None)
    return [scope[port.name] for port in graph.outputs]
