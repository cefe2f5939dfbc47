"""Putting the branch that an If takes in its place, so that the branch's nodes can be judged one by one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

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


def unfolded(graph: Graph, feed: Mapping[str, Value]) -> Graph:
    """The graph without the Ifs whose condition is beyond doubt. Published decoders are often one such If."""
    left: set[Node] = set()
    while node := next((n for n in graph.nodes if (n.domain, n.op) == ("", "If") and n not in left), None):
        branch = _taken(graph, node, feed)
        names = {*graph.producers, *graph.weights, *feed}
        if branch is None or not names.isdisjoint([*branch.producers, *branch.weights]):
            left.add(node)
        else:
            graph = _inlined(graph, node, branch)
    return graph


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
    branch: Graph = node.attrs["then_branch" if value.item() else "else_branch"]
    return branch


def _inlined(graph: Graph, node: Node, branch: Graph) -> Graph:
    """The If gives way to the branch's nodes, and to an Identity under its own name for each of its outputs."""
    labels = {other.label for other in graph.nodes if other is not node}
    inner = [replace(member, label=claim(member.label, labels)) for member in branch.nodes]
    for port, output in zip(branch.outputs, node.outputs, strict=True):
        proto = helper.make_node("Identity", [port.name], [output])
        label = claim(node.label, labels)
        inner.append(Node(node.name, label, "Identity", "", node.opset, (port.name,), (output,), {}, (), proto))
    index = graph.position[node]
    nodes = (*graph.nodes[:index], *inner, *graph.nodes[index + 1 :])
    return replace(graph, nodes=nodes, weights={**graph.weights, **branch.weights}, source=None)
