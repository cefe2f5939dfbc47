"""What can be known of a graph's tensors without its inputs: types, shapes, and the values of constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx

from ulpine.errors import NoReferenceError, UsageError
from ulpine.graph.cut import static_names, upstream
from ulpine.graph.evaluate import Typed, declared_step, evaluate
from ulpine.graph.files import first_line
from ulpine.graph.inputs import make_feed
from ulpine.graph.model import Graph, Port
from ulpine.graph.proto import from_proto, to_proto
from ulpine.numerics.formats import Array, DType
from ulpine.ops.record import Call, Value

_STEERING = 1024  # the most elements of a weight whose contents may decide a shape
_CEIL_MODE_OPSET = 22  # before it, shape inference counts a window that starts in the padding, which no runtime does


def skeleton(graph: Graph) -> onnx.ModelProto:
    """The model with its large weights as inputs, for onnx's tools, which copy whatever they are given."""
    large = tuple(Port.like(name, weight) for name, weight in graph.weights.items() if weight.size > _STEERING)
    small = {name: weight for name, weight in graph.weights.items() if weight.size <= _STEERING}
    return to_proto(replace(graph, inputs=graph.inputs + large, weights=small))


class Facts:
    """Shape inference, and for the types and ranks that it cannot find, one run of the reference on `feed`."""

    def __init__(self, graph: Graph, feed: Mapping[str, Value] | None = None) -> None:
        self._graph, self._feed = graph, feed
        # Exporters give one name to axes that differ, such as "?", so each free axis gets a name of its own.
        inputs = tuple(_with_own_symbols(port, number) for number, port in enumerate(graph.inputs))
        opsets = dict(graph.opsets)
        if any(node.attrs.get("ceil_mode") for node in graph.nodes):
            opsets[""] = max(opsets[""], _CEIL_MODE_OPSET)
        bare = skeleton(replace(graph, inputs=inputs, outputs=(), opsets=opsets))
        try:
            model = onnx.shape_inference.infer_shapes(bare, data_prop=True)
        except onnx.shape_inference.InferenceError as error:
            raise UsageError(f"The model's shapes cannot be found ({first_line(error)}); export it again.") from error
        del model.graph.node[:]
        weights = (Port.like(*item) for item in graph.weights.items())
        outputs = (Port(port.name, port.dtype) for port in graph.outputs)  # files often have stale shapes for these
        self._ports = {port.name: port for port in (*outputs, *inputs, *weights, *from_proto(model).annotated.values())}
        self._holders: dict[str, tuple[str, int]] = {}  # by symbol, the first axis that has it
        for name in (*(port.name for port in inputs), *graph.producers):
            for index, axis in enumerate(self._inferred(name).shape or ()):
                if isinstance(axis, str):
                    self._holders.setdefault(axis, (name, index))

    def _inferred(self, name: str) -> Port:
        return self._ports.get(name, Port(name))

    def dtype(self, name: str) -> DType:
        dtype = self._inferred(name).dtype
        return self._seen(name)[0] if dtype is None else dtype

    def axes(self, name: str) -> Sequence[int | tuple[str, int]]:
        shape = self._inferred(name).shape
        if shape is None:
            return [(name, index) for index in range(self._seen(name)[1])]
        return [
            axis if isinstance(axis, int) else self._holders.get(axis or "", (name, index))
            for index, axis in enumerate(shape)
        ]

    def contents(self, name: str) -> Array | None:
        graph = self._graph
        if name in graph.weights:
            return graph.weights[name]
        if name not in self._static:
            return None
        nodes = tuple(sorted(upstream(graph, [name]), key=graph.position.__getitem__))
        read = {tensor for node in nodes for tensor in node.reads}
        if any(port.name in read for port in graph.inputs):
            return None  # made from a shape
        weights = {tensor: graph.weights[tensor] for tensor in read if tensor in graph.weights}
        part = replace(graph, nodes=nodes, weights=weights, outputs=(Port(name),))
        try:
            return np.asarray(evaluate(part, {}, declared_step)[name])
        except NoReferenceError:
            return None

    @cached_property
    def _static(self) -> frozenset[str]:
        return static_names(self._graph)

    def _seen(self, name: str) -> tuple[DType, int]:
        if name not in self._rehearsal:
            raise UsageError(f"{name!r} is not a tensor; gradients cannot pass through sequences or optionals.")
        return self._rehearsal[name]

    @cached_property
    def _rehearsal(self) -> dict[str, tuple[DType, int]]:
        feed = make_feed(self._graph, None, None, 0)[0] if self._feed is None else self._feed
        seen = {name: (value.dtype, value.ndim) for name, value in feed.items() if isinstance(value, np.ndarray)}

        def step(call: Call) -> list[Typed]:
            results = declared_step(call)
            for name, (value, _) in zip(call.node.outputs, results, strict=False):
                if isinstance(value, np.ndarray):
                    seen[name] = value.dtype, value.ndim
            return results

        try:
            evaluate(self._graph, feed, step)
        except NoReferenceError as error:
            raise UsageError(
                f"The ranks of the model's tensors cannot be found ({error}); give its inputs fixed shapes."
            ) from error
        return seen


def _with_own_symbols(port: Port, number: int) -> Port:
    if port.shape is None:
        return port
    shape = (axis if isinstance(axis, int) else f"input{number}_axis{index}" for index, axis in enumerate(port.shape))
    return replace(port, shape=tuple(shape))
