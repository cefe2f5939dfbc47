"""One graph out of two: the changed model with some layers as the original has them, or with a switch on each."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx
from onnx import defs, helper, version_converter

from ulpine.changes.layers import seams
from ulpine.changes.lowering import new_node
from ulpine.changes.pairing import Pairing
from ulpine.errors import UsageError
from ulpine.graph.files import first_line
from ulpine.graph.model import Graph, Port
from ulpine.graph.proto import claim, from_proto, to_proto
from ulpine.numerics.formats import DType
from ulpine.ops.node import Node


class Splicer:
    def __init__(self, pairing: Pairing) -> None:
        self._changed, self._side = pairing.changed.lowered, pairing.original.side.lowered
        self._partners = seams(pairing) | {port.name: port.name for port in self._changed.graph.inputs}
        self._sources = {partner: name for name, partner in reversed(self._partners.items())}
        self._types = {
            name: (pairing.changed.values[name][1], pairing.original.side.values[partner][1])
            for name, partner in self._partners.items()
        }
        graph = self._changed.graph
        self._taken = {*graph.producers, *graph.weights, *self._partners}

    @cached_property
    def _original(self) -> Graph:
        """In the changed model's opset. Raises `UsageError` if it has no form there."""
        graph, opset = self._side.graph, self._changed.graph.opsets.get("")
        graph = replace(graph, nodes=tuple(self._side.raised(graph.nodes, self._sources)))
        if opset is None or all(node.domain or _since(node, node.opset) == _since(node, opset) for node in graph.nodes):
            return graph
        large = {name: weight for name, weight in graph.weights.items() if weight.size > 64}
        inputs = (*graph.inputs, *(Port.like(*entry) for entry in large.items()))
        small = {name: weight for name, weight in graph.weights.items() if name not in large}
        try:
            moved = from_proto(
                version_converter.convert_version(to_proto(replace(graph, inputs=inputs, weights=small)), opset)
            )
        except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            raise UsageError(
                f"The original's nodes cannot be written in opset {opset} ({first_line(error)}); "
                "export both models in one opset."
            ) from error
        return replace(moved, inputs=graph.inputs, weights={**moved.weights, **large})

    def restored(self, ends: Collection[str]) -> Graph:
        """The changed model with the original's nodes for the layers that end in these tensors."""
        return self._spliced(ends, {})

    def switched(self, ends: Collection[str]) -> tuple[Graph, dict[str, str]]:
        """Both forms of those layers, and for each the name of a further input, which is true for the original's."""
        switches = {end: claim(f"restore {index}", set(self._taken)) for index, end in enumerate(ends)}
        return self._spliced(ends, switches), switches

    def _spliced(self, ends: Collection[str], switches: Mapping[str, str]) -> Graph:
        changed, original, taken = self._changed.graph, self._original, set(self._taken)
        opset = changed.opsets.get("", 13)
        names: dict[tuple[str, str], str] = {}

        def fresh(role: str, name: str) -> str:
            if (role, name) not in names:
                names[role, name] = claim(f"{name}/{role}", taken) if name else ""
            return names[role, name]

        def joint(op: str, inputs: list[str], output: str, **attrs: int) -> Node:
            return new_node(f"{output}/{op}", op, inputs, [output], opset, **attrs)

        def conversion(source: str, target: str, before: DType | None, after: DType | None) -> Node:
            if before == after or after is None:
                return joint("Identity", [source], target)
            return joint("Cast", [source], target, to=helper.np_dtype_to_tensor_dtype(after))

        def read(name: str) -> str:
            """What a restored node reads for a tensor of the original."""
            source = self._sources.get(name)
            if source is None or (source in ends and source not in switches):
                return fresh("original", name)
            is_alike = self._types[source][0] == self._types[source][1]
            return source if is_alike else fresh("joined", name)

        tapped = {*self._partners}
        nodes = [
            _renamed(node, lambda name: name, lambda name: fresh("changed", name) if name in ends else name)
            for node in self._changed.raised(changed.nodes, tapped)
        ]
        nodes += [_renamed(node, read, lambda name: fresh("original", name)) for node in original.nodes]
        for name, partner in self._partners.items():
            (mine, theirs), made = self._types[name], fresh("original", partner)
            is_source = mine != theirs and self._sources[partner] == name
            if name not in switches:
                nodes += [conversion(made, name, theirs, mine)] if name in ends else []
                nodes += [conversion(name, fresh("joined", partner), mine, theirs)] if is_source else []
                continue
            nodes.append(conversion(made, fresh("restored", name), theirs, mine))
            nodes.append(joint("Where", [switches[name], fresh("restored", name), fresh("changed", name)], name))
            if is_source:
                nodes.append(conversion(name, fresh("widened", name), mine, theirs))
                nodes.append(joint("Where", [switches[name], made, fresh("widened", name)], fresh("joined", partner)))
        weights = {**changed.weights, **{fresh("original", name): w for name, w in original.weights.items()}}
        inputs = (*changed.inputs, *(Port(name, np.dtype(bool), ()) for name in switches.values()))
        return _needed(
            replace(changed, inputs=inputs, weights=weights, opsets={**original.opsets, **changed.opsets}), nodes
        )


def _since(node: Node, opset: int) -> int | None:
    return defs.get_schema(node.op, opset).since_version if defs.has(node.op, opset) else None


def _needed(graph: Graph, nodes: list[Node]) -> Graph:
    """Those of the nodes and weights on which an output depends, in an order in which they can run."""
    producers = {name: node for node in nodes for name in node.writes}
    kept: set[Node] = set()
    pending, read = [port.name for port in graph.outputs], set()
    while pending:
        read.add(name := pending.pop())
        if (node := producers.get(name)) and node not in kept:
            kept.add(node)
            pending += node.reads
    body = helper.make_graph([node.proto for node in nodes if node in kept], "graph", [], [])
    labels: set[str] = set()
    for proto, node in zip(body.node, (node for node in nodes if node in kept), strict=True):
        proto.name = claim(node.label, labels)
    model = helper.make_model(body, opset_imports=[helper.make_opsetid(*entry) for entry in graph.opsets.items()])
    weights = {name: weight for name, weight in graph.weights.items() if name in read}
    return replace(graph, nodes=from_proto(model).nodes, weights=weights, annotated={}, annotated_for={}, defaults=())


def _renamed(node: Node, read: Callable[[str], str], write: Callable[[str], str]) -> Node:
    """Its attributes are left stale: only its message is used."""
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    captures = {name: read(name) for name in node.captures}
    proto.input[:], proto.output[:] = map(read, node.inputs), map(write, node.outputs)
    _rename_inside(proto, captures)
    return replace(
        node, proto=proto, inputs=tuple(proto.input), outputs=tuple(proto.output), captures=(*captures.values(),)
    )


def _rename_inside(proto: onnx.NodeProto, names: Mapping[str, str]) -> None:
    for body in (attribute.g for attribute in proto.attribute if attribute.HasField("g")):
        for port in body.output:
            port.name = names.get(port.name, port.name)
        for inner in body.node:
            inner.input[:] = [names.get(name, name) for name in inner.input]
            _rename_inside(inner, names)
