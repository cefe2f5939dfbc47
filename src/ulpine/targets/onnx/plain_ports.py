"""A repro's script has only NumPy, which lacks bfloat16, float8 and int4. Casts let it speak float32 instead."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import helper

from ulpine.graph.cut import Subgraph
from ulpine.graph.model import Graph, Port
from ulpine.graph.proto import claim
from ulpine.judge.comparison import Comparisons, Tensors
from ulpine.judge.context import Context
from ulpine.judge.faults import Failure
from ulpine.numerics.formats import Array, DType
from ulpine.numerics.narrow import is_narrow
from ulpine.ops.node import Node
from ulpine.ops.record import Value

_FLOAT32 = np.dtype(np.float32)  # it holds every value of every narrow type


def with_plain_ports(context: Context, failure: Failure) -> Failure:
    """The failure between Casts from and to float32, if it has inputs or outputs that need them and still shows."""
    subgraph = failure.subgraph
    inputs, outputs = _narrow(subgraph.feed), _narrow(failure.got)
    if not inputs and not outputs:
        return failure
    taken = {*subgraph.operands, *subgraph.graph.producers, *(node.label for node in subgraph.graph.nodes)}
    outer = {name: claim(f"{name}_float32", taken) for name in (*inputs, *outputs)}

    def ports(inner: tuple[Port, ...]) -> tuple[Port, ...]:
        return tuple(Port(outer[p.name], _FLOAT32, p.shape) if p.name in outer else p for p in inner)

    def test(_: Subgraph, got: Tensors) -> Comparisons | None:
        narrowed = {name: got[outer[name]].astype(x.dtype) for name, x in outputs.items() if outer[name] in got}
        comparisons = failure.test(subgraph, {**got, **narrowed})
        return [replace(c, name=outer.get(c.name, c.name)) for c in comparisons] if comparisons else None

    graph = subgraph.graph
    before = (_cast(graph, outer[name], name, x.dtype, outer[name]) for name, x in inputs.items())
    after = (_cast(graph, name, outer[name], _FLOAT32, outer[name]) for name in outputs)
    nodes = (*before, *graph.nodes, *after)
    wrapped = replace(graph, nodes=nodes, inputs=ports(graph.inputs), outputs=ports(graph.outputs), source=None)
    feed = {outer.get(name, name): x.astype(_FLOAT32) if name in inputs else x for name, x in subgraph.feed.items()}
    return context.failure(Subgraph(wrapped, feed), test) or failure


def _narrow(values: Mapping[str, Value]) -> dict[str, Array]:
    return {name: x for name, x in values.items() if isinstance(x, np.ndarray) and is_narrow(x.dtype)}


def _cast(graph: Graph, source: str, target: str, dtype: DType, label: str) -> Node:
    attrs = {"to": helper.np_dtype_to_tensor_dtype(dtype)}
    proto = helper.make_node("Cast", [source], [target], to=attrs["to"])
    return Node("", label, "Cast", "", graph.opsets.get("", 1), (source,), (target,), attrs, (), proto)
