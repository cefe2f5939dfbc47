"""Mistakes that a tool could make, planted in one node of its output."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from ulpine.graph.cut import static_names, upstream
from ulpine.graph.evaluate import evaluate
from ulpine.graph.model import Graph, Port
from ulpine.graph.proto import from_proto, to_proto
from ulpine.numerics.formats import is_float
from ulpine.ops.node import Node

_SWAPS = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Add",
    "Div": "Mul",
    "Relu": "Identity",
    "Tanh": "Sigmoid",
    "Sigmoid": "Tanh",
    "Erf": "Tanh",
    "Sqrt": "Abs",
    "ReduceMean": "ReduceMax",
    "GlobalAveragePool": "GlobalMaxPool",
    "HardSwish": "Relu",
}


def plant(graph: Graph, rng: np.random.Generator) -> tuple[Graph, str, str]:
    """The graph with one mistake, the label of its node, and what was done. Each operator is as likely as another."""
    static, live = static_names(graph), upstream(graph, [port.name for port in graph.outputs])
    nodes = [n for n in graph.nodes if n in live and (n.op == "DequantizeLinear" or not static.issuperset(n.writes))]
    while True:
        op = rng.choice(sorted({node.op for node in nodes}))
        node = rng.choice([node for node in nodes if node.op == op])
        if mistakes := list(_mistakes(graph, node, rng)):
            words, proto, weights = mistakes[rng.integers(len(mistakes))]
            model = to_proto(replace(graph, weights={}))
            model.graph.node[graph.position[node]].CopyFrom(proto)
            planted = replace(graph, nodes=from_proto(model).nodes, weights={**graph.weights, **weights}, source=None)
            return planted, node.label, f"{op}: {words}"


def _mistakes(graph: Graph, node: Node, rng: np.random.Generator) -> Iterator[tuple[str, onnx.NodeProto, dict]]:
    def edited(op: str = node.op, inputs: tuple[str, ...] = node.inputs, **attrs) -> onnx.NodeProto:
        proto = helper.make_node(op, inputs, node.outputs, node.label, domain=node.domain, **attrs)
        proto.attribute.extend(attribute for attribute in node.proto.attribute if attribute.name not in attrs)
        return proto

    if node.op in _SWAPS:
        yield f"became {_SWAPS[node.op]}", edited(_SWAPS[node.op]), {}
    if node.op in ("Sub", "Div"):
        yield "operands swapped", edited(inputs=node.inputs[::-1]), {}
    if "epsilon" in node.attrs:
        yield "epsilon of 0.01", edited(epsilon=0.01), {}
    if node.op == "Softmax":
        yield "another axis", edited(axis=-2), {}
    if node.op in ("Gemm", "HardSigmoid", "LeakyRelu"):
        yield "alpha of 0.9", edited(alpha=0.9), {}
    if len(pads := node.attrs.get("pads", [])) == 4 and all(pads):
        yield "padded on one side", edited(pads=[0, 0, pads[0] + pads[2], pads[1] + pads[3]]), {}
    for index, name in enumerate(node.inputs):
        for words, value in _of_constant(_constant(graph, name), rng):
            inputs = (*node.inputs[:index], "planted", *node.inputs[index + 1 :])
            yield f"input {index} {words}", edited(inputs=inputs), {"planted": value}


def _constant(graph: Graph, name: str) -> np.ndarray | None:
    node = graph.producers.get(name)
    if node is None or node.op != "Constant":
        return graph.weights.get(name)
    return evaluate(replace(graph, nodes=(node,), weights={}, outputs=(Port(name),)), {})[name]


def _of_constant(x: np.ndarray | None, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    if x is None or not x.size or not (is_float(x.dtype) or x.dtype in (np.int8, np.uint8)):
        return
    if is_float(x.dtype):
        factor = rng.choice([1.05, 1.25, 0.5])
        yield f"times {factor}", np.asarray(x.astype(np.float64) * factor).astype(x.dtype)
        if x.ndim == 1 and x.size > 1 and x.min() < 0:
            yield "zeroed", np.zeros_like(x)
    elif x.size == 1:
        yield "off by 8", np.asarray(x.astype(int) + (8 if x.item() < 100 else -8)).astype(x.dtype)
    if len(np.atleast_1d(x)) > 1:
        yield "rolled by one", np.roll(x, 1, 0)
    if x.ndim == 2 and x.shape[0] == x.shape[1]:
        yield "transposed", np.ascontiguousarray(x.T)
