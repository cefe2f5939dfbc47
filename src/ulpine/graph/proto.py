"""Between ONNX protocol buffers and `Graph`."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from ulpine.errors import UsageError
from ulpine.graph.functions import inlined_nodes
from ulpine.graph.model import Graph, Port
from ulpine.graph.value_info import definitions, valid_value_info
from ulpine.numerics.formats import Array
from ulpine.ops.node import Node


def from_proto(model: onnx.ModelProto, read: Callable[[onnx.TensorProto], Array] = numpy_helper.to_array) -> Graph:
    """The model as a graph that holds no reference to it. `read` decodes each weight of the main graph."""
    imports = [*(entry for function in model.functions for entry in function.opset_import), *model.opset_import]
    opsets = {_domain(entry.domain): entry.version for entry in imports}
    graph = _graph(model.graph, inlined_nodes(model), opsets, model.ir_version, read)
    return replace(graph, annotated_for=definitions(graph)) if graph.annotated else graph


def to_proto(
    graph: Graph, tensor: Callable[[Array, str], onnx.TensorProto] = numpy_helper.from_array
) -> onnx.ModelProto:
    """The graph as a model, its nodes named by their labels. `tensor` encodes each weight."""
    model = onnx.ModelProto(ir_version=max(graph.ir_version, 4), producer_name="ulpine")
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in graph.opsets.items())
    body = model.graph
    body.name = "graph"
    for node in graph.nodes:
        body.node.append(node.proto)
        body.node[-1].name = node.label
    body.input.extend(map(_value_info, graph.inputs))
    body.output.extend(map(_value_info, graph.outputs))
    body.initializer.extend(tensor(value, name) for name, value in graph.weights.items())
    return model


def with_value_info(model: onnx.ModelProto, graph: Graph) -> onnx.ModelProto:
    """The graph's model, for a runtime. Ulpine's own shape inference does not rely on what a file says."""
    model.graph.value_info.extend(map(_value_info, valid_value_info(graph)))
    return model


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _graph(
    proto: onnx.GraphProto,
    expansions: Sequence[Sequence[onnx.NodeProto] | None],
    opsets: Mapping[str, int],
    ir_version: int,
    read: Callable[[onnx.TensorProto], Array] = numpy_helper.to_array,
) -> Graph:
    """`expansions` holds, for each node that calls a local function, the nodes that take its place."""
    weights = {tensor.name: read(tensor) for tensor in proto.initializer}
    weights.update((sparse.values.name, _dense(sparse)) for sparse in proto.sparse_initializer)
    for value in weights.values():
        value.flags.writeable = False

    uses = Counter(node.name for node in proto.node)
    taken = set(uses)
    nodes = []
    for index, (node, inner_nodes) in enumerate(zip(proto.node, expansions, strict=True)):
        is_unique = node.name and uses[node.name] == 1
        label = node.name if is_unique else claim(f"{node.name or node.op_type}#{index}", taken)
        members = [node] if inner_nodes is None else inner_nodes
        for member in members:
            own_label = label if len(members) == 1 else claim(f"{label}/{member.op_type}", taken)
            nodes.append(_node(member, node.name, own_label, opsets, ir_version))

    inputs = tuple(_port(info) for info in proto.input if info.name not in weights)
    annotated = {info.name: _port(info) for info in proto.value_info}
    defaults = tuple(_port(info) for info in proto.input if info.name in weights)
    outputs = tuple(map(_port, proto.output))
    return Graph(_sorted(nodes), inputs, outputs, weights, opsets, ir_version, annotated, defaults=defaults)


def claim(wanted: str, taken: set[str]) -> str:
    label = wanted
    suffix = len(taken)  # starting here keeps a function of many like nodes from costing quadratic time
    while label in taken:
        label = f"{wanted}#{suffix}"
        suffix += 1
    taken.add(label)
    return label


def _node(original: onnx.NodeProto, name: str, label: str, opsets: Mapping[str, int], ir_version: int) -> Node:
    # Any part of a parsed message keeps the whole of it in memory, weights included; a copy does not.
    proto = onnx.NodeProto()
    proto.CopyFrom(original)
    attrs = {attr.name: _attribute(attr, opsets, ir_version) for attr in proto.attribute}
    captures = [tensor for body in attrs.values() if isinstance(body, Graph) for tensor in _free_names(body)]
    domain = _domain(proto.domain)
    return Node(
        name=name,
        label=label,
        op=proto.op_type,
        domain=domain,
        opset=opsets.get(domain, 1),
        inputs=tuple(proto.input),
        outputs=tuple(proto.output),
        attrs=attrs,
        captures=tuple(dict.fromkeys(captures)),
        proto=proto,
    )


def _sorted(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The nodes in an order in which they can run, as near to the given one as possible."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.writes}
    awaited = [{producers[name] for name in node.reads if name in producers} for node in nodes]
    followers: list[list[int]] = [[] for _ in nodes]
    for index, sources in enumerate(awaited):
        for source in sources:
            followers[source].append(index)

    ready = [index for index, sources in enumerate(awaited) if not sources]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for follower in followers[index]:
            awaited[follower].remove(index)
            if not awaited[follower]:
                heapq.heappush(ready, follower)
    if len(order) < len(nodes):
        stuck = next(node for node, sources in zip(nodes, awaited, strict=True) if sources)
        raise UsageError(f"Node {stuck.label!r} depends on a cycle of nodes, so it can never run; export it again.")
    return tuple(order)


def _free_names(body: Graph) -> list[str]:
    own = {*body.weights, *body.producers, *(port.name for port in body.inputs)}
    return [name for name in (*body.consumers, *(port.name for port in body.outputs)) if name not in own]


def _attribute(attr: AttributeProto, opsets: Mapping[str, int], ir_version: int) -> Any:
    match attr.type:
        case AttributeProto.STRING:
            return attr.s.decode(errors="surrogateescape")
        case AttributeProto.STRINGS:
            return [text.decode(errors="surrogateescape") for text in attr.strings]
        case AttributeProto.TENSOR:
            return numpy_helper.to_array(attr.t)
        case AttributeProto.SPARSE_TENSOR:
            return _dense(attr.sparse_tensor)
        case AttributeProto.GRAPH:
            return _graph(attr.g, [None] * len(attr.g.node), opsets, ir_version)
    return helper.get_attribute_value(attr)


def _dense(sparse: onnx.SparseTensorProto) -> Array:
    values = numpy_helper.to_array(sparse.values)
    indices = numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def _port(info: onnx.ValueInfoProto) -> Port:
    if info.type.WhichOneof("value") not in (None, "tensor_type"):
        return Port(info.name, container=onnx.TypeProto.FromString(info.type.SerializeToString()))
    tensor = info.type.tensor_type
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)) if tensor.elem_type else None
    axes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    )
    return Port(info.name, dtype, tuple(axes) if tensor.HasField("shape") else None)


def _value_info(port: Port) -> onnx.ValueInfoProto:
    if port.container is not None:
        return helper.make_value_info(port.name, port.container)
    if port.dtype is None:
        return onnx.ValueInfoProto(name=port.name)
    return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(port.dtype), port.shape)
