"""Putting the branch that an If takes in its place, so that the branch's nodes can be judged one by one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from onnx import helper

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import static_names, upstream
from ulpine.graph.evaluate import Typed, declared_step, evaluate
from ulpine.graph.model import Graph, Port
from ulpine.graph.proto import claim
from ulpine.numerics.formats import is_float
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value

Turn: TypeAlias = tuple[Node, bool]  # an If, and its condition


def unfolded(graph: Graph, feed: Mapping[str, Value], seen: Mapping[str, Value] | None = None) -> Graph:
    """The graph without the Ifs whose condition is beyond doubt, or was `seen`. Many a decoder is one such If."""
    left: set[Node] = set()
    while node := next((n for n in graph.nodes if (n.domain, n.op) == ("", "If") and n not in left), None):
        condition = np.asarray((seen or {}).get(node.inputs[0], ()))
        branch = branch_of(node, bool(condition.item())) if condition.size == 1 else _taken(graph, node, feed)
        if branch is None or _clashes(graph, branch):
            left.add(node)
        else:
            graph = _inlined(graph, node, branch)
    return graph


def forced(graph: Graph, way: Sequence[Turn]) -> Graph | None:
    """The graph whose Ifs, each inside the one before, go these ways on any inputs. None for one inside a loop."""
    for original, condition in way:
        node = next((node for node in graph.nodes if node.proto is original.proto), None)
        if node is None or _clashes(graph, branch_of(node, condition)):
            return None
        graph = _inlined(graph, node, branch_of(node, condition))
    return graph


def branch_of(node: Node, condition: bool) -> Graph:
    branch: Graph = node.attrs["then_branch" if condition else "else_branch"]
    return branch


def ways_in(graph: Graph, around: tuple[Turn, ...] = ()) -> Iterator[tuple[Turn, ...]]:
    """For each branch at any depth, the turns that lead into it. A branch comes before those inside it."""
    for node in graph.nodes:
        if (node.domain, node.op) == ("", "If"):
            for condition in (True, False):
                yield (way := (*around, (node, condition)))
                yield from ways_in(branch_of(node, condition), way)
        else:
            for body in node.attrs.values():
                if isinstance(body, Graph):
                    yield from ways_in(body, around)


def _clashes(graph: Graph, branch: Graph) -> bool:
    names = {*graph.producers, *graph.weights, *(port.name for port in graph.inputs)}
    return not names.isdisjoint([*branch.producers, *branch.weights])


def _taken(graph: Graph, node: Node, feed: Mapping[str, Value]) -> Graph | None:
    """The branch, unless rounding could have a say in the condition."""
    static = static_names(graph)
    deciders = upstream(graph, node.inputs)
    by_value = upstream(graph, node.inputs, stop=static)
    condition = replace(graph, nodes=tuple(n for n in graph.nodes if n in deciders), outputs=(Port(node.inputs[0]),))

    def step(call: Call) -> list[Typed]:
        from_floats = any(dtype is not None and is_float(dtype) for dtype in call.dtypes)
        if from_floats and call.node in by_value:
            raise NoReferenceError
        return declared_step(call)

    try:
        value = evaluate(condition, feed, step)[node.inputs[0]]
    except NoReferenceError:
        return None
    if not isinstance(value, np.ndarray) or value.size != 1:
        return None
    return branch_of(node, bool(value.item()))


def _inlined(graph: Graph, node: Node, branch: Graph) -> Graph:
    """The If gives way to the branch's nodes, and to an Identity under its own name for each of its outputs."""
    labels = {other.label for other in graph.nodes if other is not node}
    if branch is not (then := branch_of(node, True)):  # the results on both branches may meet in one report
        bodies = [then, *(branch_of(*way[-1]) for way in ways_in(then))]
        labels.update(member.label for body in bodies for member in body.nodes if member.label != node.label)
    inner = [replace(member, label=claim(member.label, labels)) for member in branch.nodes]
    for port, output in zip(branch.outputs, node.outputs, strict=True):
        proto = helper.make_node("Identity", [port.name], [output])
        label = claim(node.label, labels)
        inner.append(Node(node.name, label, "Identity", "", node.opset, (port.name,), (output,), {}, (), proto))
    index = graph.position[node]
    nodes = (*graph.nodes[:index], *inner, *graph.nodes[index + 1 :])
    return replace(graph, nodes=nodes, weights={**graph.weights, **branch.weights}, source=None)
