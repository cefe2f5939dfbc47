"""Making graphs out of a graph: every tensor exposed, or a few nodes cut out."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx

from ulpine.graph.evaluate import Typed, stored
from ulpine.graph.model import Graph, Port
from ulpine.ops import record_of
from ulpine.ops.node import Node
from ulpine.ops.record import Value


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A graph with the inputs to run it on."""

    graph: Graph
    feed: Mapping[str, Value]

    @cached_property
    def operands(self) -> dict[str, Value]:
        return {**self.graph.weights, **self.feed}

    def with_operands(self, changed: Mapping[str, Value]) -> Subgraph:
        """The same nodes on other values, perhaps of other shapes. A weight stays a weight."""
        feed = {name: changed.get(name, value) for name, value in self.feed.items()}
        weights = {name: changed.get(name, value) for name, value in self.graph.weights.items()}
        inputs = tuple(port_of(name, value) for name, value in feed.items())
        outputs = tuple(replace(port, shape=None) for port in self.graph.outputs)
        graph = replace(self.graph, inputs=inputs, outputs=outputs, weights=weights, source=None, annotated_for={})
        return Subgraph(graph, feed)


def expose(graph: Graph) -> Graph:
    """The same nodes, with every tensor that they compute as an output.

    A Constant is left alone, as a weight is: it shows in the nodes that read it, while a copy handed out may differ.
    """
    already = {port.name for port in graph.outputs}
    inner = tuple(Port(name) for name, node in graph.producers.items() if name not in already and node.op != "Constant")
    return replace(graph, outputs=graph.outputs + inner, source=None) if inner else graph


def cut(graph: Graph, nodes: Collection[Node], values: Mapping[str, Typed], static: Collection[str]) -> Subgraph:
    """`nodes` as a graph of their own, reading `values` where they read from outside.

    What is `static` in the whole model is a weight in the subgraph, since runtimes rewrite constants differently. The
    outputs are the tensors that the rest of the model needs, and no others: an extra output would forbid fusions.
    """
    members = set(nodes)
    ordered = tuple(sorted(members, key=graph.position.__getitem__))
    made = [name for node in ordered for name in node.writes]
    inner = set(made)
    read = {name: stored(*values[name]) for node in ordered for name in node.reads if name not in inner}
    weights = {name: value for name, value in read.items() if name in static and isinstance(value, np.ndarray)}
    feed = {name: value for name, value in read.items() if name not in weights}
    final = {port.name for port in graph.outputs}
    needed = [
        name
        for name in made
        if name in final or name not in graph.consumers or not members.issuperset(graph.consumers[name])
    ]
    outputs = tuple(Port(name, values[name][1]) if _is_tensor(values.get(name)) else Port(name) for name in needed)
    inputs = tuple(port_of(name, value) for name, value in feed.items())
    return Subgraph(replace(graph, nodes=ordered, inputs=inputs, outputs=outputs, weights=weights, source=None), feed)


def with_dequantisers(graph: Graph, nodes: Collection[Node]) -> set[Node]:
    """The nodes, and the DequantizeLinears that they read.

    Runtimes choose integer kernels by those. Handed floats, one quantises them anew, as it never does in the model.
    """
    parents = (graph.producers.get(name) for node in nodes for name in node.reads)
    return {*nodes, *(node for node in parents if node and node.op == "DequantizeLinear")}


def static_names(graph: Graph) -> frozenset[str]:
    """The tensors that do not depend on the values of the inputs: weights, shapes, and what is made of those."""
    static = set(graph.weights)
    for node in graph.nodes:
        record = record_of(node)
        draws = record is not None and record.random is not None and node.op != "Dropout"
        if node.op in ("Shape", "Size") or (not draws and static.issuperset(node.reads)):
            static.update(node.writes)
    return frozenset(static)


def upstream(graph: Graph, names: Iterable[str], stop: Collection[str] = ()) -> set[Node]:
    """The nodes on which these tensors depend, going no further back than the tensors in `stop`."""
    found: set[Node] = set()
    pending = list(names)
    while pending:
        name = pending.pop()
        node = graph.producers.get(name)
        if node is not None and node not in found and name not in stop:
            found.add(node)
            pending.extend(node.reads)
    return found


def neighbourly_order(graph: Graph, static: Collection[str]) -> list[Node]:
    """The nodes, each as soon after those it reads as can be. Files often list weights' nodes far from their use."""
    order: dict[Node, None] = {}
    entered: set[Node] = set()
    pending = [node for node in graph.nodes if not any(name in graph.consumers for name in node.writes)][::-1]
    while pending:
        node = pending[-1]
        if node in entered:
            order[pending.pop()] = None
            continue
        entered.add(node)
        reads: Sequence[str] = sorted(node.reads, key=static.__contains__)
        pending.extend(p for name in reversed(reads) if (p := graph.producers.get(name)) and p not in entered)
    return list(order)


def _is_tensor(value: Typed | None) -> bool:
    return value is not None and isinstance(value[0], np.ndarray)


def port_of(name: str, value: Value) -> Port:
    """An input or output that can carry this value."""
    return Port.like(name, value) if isinstance(value, np.ndarray) else Port(name, container=_type_of(value))


def _type_of(value: Value) -> onnx.TypeProto:
    helper = onnx.helper
    if isinstance(value, np.ndarray):
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), None)
    if not isinstance(value, dict):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else np.zeros(0, np.float32)))
    codes = {str: onnx.TensorProto.STRING, int: onnx.TensorProto.INT64}
    key, item = next(iter(value.items()), (0, 0.0))
    key_code, item_code = (codes.get(type(x), onnx.TensorProto.FLOAT) for x in (key, item))
    return helper.make_map_type_proto(key_code, helper.make_tensor_type_proto(item_code, None))
