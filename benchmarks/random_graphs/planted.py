"""A healthy backend, real or emulated, with one fault in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from benchmarks.random_graphs.emulator import Emulator, Tampering
from benchmarks.random_graphs.faults import Fault
from benchmarks.random_graphs.kernels import Array
from ulpine.backends.protocol import Backend, Feed, Identity, Run
from ulpine.errors import BackendError
from ulpine.graph.cut import upstream
from ulpine.graph.model import Graph, Port
from ulpine.ops.node import Node

_FACTOR = "planted/factor"


class Planted:
    def __init__(self, inner: Backend, fault: Fault) -> None:
        self.inner, self.fault, self.spec = inner, fault, inner.spec
        self.calls: list[tuple[Graph, Mapping[str, Array]]] = []

    def identity(self) -> Identity:
        return self.inner.identity()

    def run(self, graph: Graph, feed: Mapping[str, Array], repeat: int = 1) -> Run:
        self.calls.append((graph, feed))
        node = self.fault.victim(graph)
        if node is None:
            return self.inner.run(graph, feed, repeat)
        if self.fault.kind == "stale-input":
            return self.inner.run(graph, _stale(feed, node), repeat)
        tampering = Tampering(node, self.fault.on_operand(node), self.fault.factor)
        if isinstance(self.inner, Emulator):
            return self.inner.run(graph, feed, repeat, tampering)
        return _run_rewritten(self.inner, graph, feed, repeat, tampering)

    def remedies(self) -> tuple[()]:
        return ()

    def script(self, graph: Graph | None = None) -> str:
        return self.inner.script(graph)

    def close(self) -> None:
        """The inner backend is its owner's to close."""


def _earlier(feed: Mapping[str, Array]) -> Sequence[Mapping[str, Array]]:
    return getattr(feed, "earlier", ())


def _stale(feed: Mapping[str, Array], node: Node) -> Feed:
    kept = {
        name: next(other[name] for other in (*_earlier(feed), feed) if other[name].shape == feed[name].shape)
        for name in node.inputs
        if name in feed
    }
    return Feed({**feed, **kept}, _earlier(feed))


def _run_rewritten(backend: Backend, graph: Graph, feed: Mapping[str, Array], repeat: int, how: Tampering) -> Run:
    """A real runtime is given a Mul more, whose factor is an input. It fuses all else as it would have."""
    name = how.node.inputs[0] if how.on_operand else how.node.outputs[0]
    x = first = _value_of(backend, graph, feed, name)
    for other in _earlier(feed):
        with suppress(BackendError):
            first = _value_of(backend, graph, other, name)
            break
    # The results of the earlier runs are thrown away, so any factor will do there.
    earlier = [{**other, _FACTOR: np.ones([1] * x.ndim, np.float32)} for other in _earlier(feed)]
    factor = how.factor(x.shape, first.shape)
    return backend.run(_rewritten(graph, how, x), Feed({**feed, _FACTOR: factor}, earlier), repeat)


def _value_of(backend: Backend, graph: Graph, feed: Mapping[str, Array], name: str) -> Array:
    if name not in graph.producers:
        return feed[name] if name in feed else graph.weights[name]
    needed = upstream(graph, [name])
    start = replace(graph, nodes=tuple(n for n in graph.nodes if n in needed), outputs=(Port(name),), source=None)
    return backend.run(start, dict(feed)).outputs[0][name]


def _rewritten(graph: Graph, how: Tampering, like: Array) -> Graph:
    def multiplying(source: str, target: str) -> list[Node]:
        # A change of sign at either end keeps the runtime from fusing the new nodes into a norm beside them.
        guard = "Neg" if like.dtype.kind == "f" else "Identity"
        return [
            _node(graph, guard, [source], "planted/guarded"),
            _node(graph, "Cast", ["planted/guarded"], "planted/wide", to=TensorProto.FLOAT),
            _node(graph, "Mul", ["planted/wide", _FACTOR], "planted/product"),
            _node(graph, "Cast", ["planted/product"], "planted/narrow", to=helper.np_dtype_to_tensor_dtype(like.dtype)),
            _node(graph, guard, ["planted/narrow"], target),
        ]

    node, between = how.node, "planted/between"
    if how.on_operand:
        new = [*multiplying(node.inputs[0], between), _rewired(node, (between, *node.inputs[1:]), node.outputs)]
    else:
        new = [_rewired(node, node.inputs, (between, *node.outputs[1:])), *multiplying(between, node.outputs[0])]
    index = graph.position[node]
    inputs = (*graph.inputs, Port(_FACTOR, np.dtype(np.float32), (None,) * like.ndim))
    return replace(graph, nodes=(*graph.nodes[:index], *new, *graph.nodes[index + 1 :]), inputs=inputs, source=None)


def _node(graph: Graph, op: str, inputs: Sequence[str], output: str, **attributes: int) -> Node:
    label = f"planted/{op}/{output}"
    proto = helper.make_node(op, inputs, [output], label, **attributes)
    return Node(label, label, op, "", graph.opsets[""], tuple(inputs), (output,), attributes, (), proto)


def _rewired(node: Node, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Node:
    proto = helper.make_node(node.op, inputs, outputs, node.proto.name, domain=node.domain)
    proto.attribute.extend(node.proto.attribute)
    return replace(node, inputs=inputs, outputs=outputs, proto=proto)
