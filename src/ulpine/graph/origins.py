"""Graphs that Ulpine derives from a user's model, in which every node remembers the node that it came from."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import helper, version_converter

from ulpine.errors import UsageError
from ulpine.graph.cut import upstream
from ulpine.graph.facts import Facts, skeleton
from ulpine.graph.model import Graph, Port
from ulpine.graph.proto import from_proto
from ulpine.numerics.formats import Array
from ulpine.ops.gradients.builder import Builder, Origin
from ulpine.ops.node import Node
from ulpine.ops.record import Value

_OPSET = 18  # from here on every reduction takes its axes as an operand, and a scatter can add
_GROUP_NORM_OPSET = 21  # before it, GroupNormalization had a scale for each group
_IR_VERSION = 10  # the first in which nodes have metadata
_KEYS = tuple(f"ulpine.{key}" for key in ("node", "label", "op", "gradient_of"))  # the last of a node's metadata


def origin_of(node: Node) -> Origin:
    """For a node of a graph that went through `modernised`."""
    name, label, op, operands = (entry.value for entry in node.proto.metadata_props[-len(_KEYS) :])
    return Origin(name, label, op, tuple(filter(None, operands.split(","))))


def _itself(node: Node) -> Origin:
    return Origin(node.name or node.label, node.label, node.op)


def _marked(proto: onnx.NodeProto, name: str, origin: Origin) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(proto)
    copy.name = name
    del copy.metadata_props[:]
    copy.metadata_props.extend(entry for entry in proto.metadata_props if entry.key not in _KEYS)
    return _mark(copy, origin)


def _mark(proto: onnx.NodeProto, origin: Origin) -> onnx.NodeProto:
    """In place, for a node that has no origin yet."""
    for key, value in zip(_KEYS, (origin.name, origin.label, origin.op, ",".join(origin.operands)), strict=True):
        proto.metadata_props.add(key=key, value=value)
    return proto


def _with_nodes(graph: Graph, protos: Iterable[onnx.NodeProto], weights: Mapping[str, Array]) -> Graph:
    """The graph with these marked nodes, in any order, and these weights. A node goes by the name of its origin."""
    opsets = [helper.make_opsetid(*entry) for entry in graph.opsets.items()]
    bare = from_proto(helper.make_model(helper.make_graph(list(protos), "nodes", [], []), opset_imports=opsets))
    ir_version = max(graph.ir_version, _IR_VERSION)
    nodes = tuple(replace(node, name=origin_of(node).name) for node in bare.nodes)
    return replace(graph, nodes=nodes, weights=weights, ir_version=ir_version, annotated={}, source=None)


def modernised(graph: Graph) -> Graph:
    """The graph in an opset that has all that gradient rules write, each node marked with its origin."""
    opset = _GROUP_NORM_OPSET if any(node.op == "GroupNormalization" for node in graph.nodes) else _OPSET
    if graph.opsets.get("", opset) >= opset:
        marked = (_marked(node.proto, node.label, _itself(node)) for node in graph.nodes)
        return _with_nodes(replace(graph, opsets={"": opset, **graph.opsets}), marked, graph.weights)
    try:
        model = version_converter.convert_version(skeleton(graph), opset)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).strip().rpartition(": ")[2].rstrip(".")
        raise UsageError(
            f"The model cannot be converted to opset {opset} ({reason}); export it at that opset."
        ) from error
    converted = from_proto(model)
    labelled = {node.label: node for node in graph.nodes}
    protos, source = [], graph.nodes[-1]
    for node in reversed(converted.nodes):  # a node that the converter added serves the next one, or ends one
        source = labelled.get(node.name) or graph.producers.get(node.outputs[0], source)
        protos.append(_marked(node.proto, node.label, _itself(source)))
    newer = replace(graph, opsets={**graph.opsets, "": opset})
    return _with_nodes(newer, reversed(protos), {**converted.weights, **graph.weights})


def builder_for(graph: Graph, feed: Mapping[str, Value] | None = None) -> Builder:
    tensors = (*graph.weights, *graph.producers, *(port.name for port in graph.inputs))
    return Builder(Facts(graph, feed), {*tensors, *(node.label for node in graph.nodes)})


def _with_added_output(node: Node, builder: Builder) -> onnx.NodeProto:
    if node.label not in builder.added_outputs:
        return node.proto
    proto = _marked(node.proto, node.label, origin_of(node))
    proto.output[1:] = [builder.added_outputs[node.label]]
    return proto


def extended(
    graph: Graph, builder: Builder, inputs: Sequence[Port], outputs: Sequence[Port], replaced: Collection[Node] = ()
) -> Graph:
    """The graph with the builder's nodes, and without whatever the outputs do not need."""
    dropped = set(replaced)
    protos = [_with_added_output(node, builder) for node in graph.nodes if node not in dropped]
    protos += [_mark(proto, builder.origins[proto.name]) for proto in builder.finished()]
    whole = _with_nodes(graph, protos, {**graph.weights, **builder.constants})
    needed = upstream(whole, (port.name for port in outputs))
    read = {name for node in needed for name in node.reads} | {port.name for port in outputs}
    return replace(
        whole,
        nodes=tuple(node for node in whole.nodes if node in needed),
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        weights={name: weight for name, weight in whole.weights.items() if name in read},
    )
