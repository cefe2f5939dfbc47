"""How large a model becomes when its functions are inlined, found without inlining them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx

from ulpine import limits
from ulpine.errors import UsageError
from ulpine.graph.parts import require_few_sparse_elements, too_deep

Key: TypeAlias = tuple[str, str, str]  # of a function: its domain, name and overload


def key_of(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def functions_of(model: onnx.ModelProto) -> dict[Key, onnx.FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def call_levels(model: onnx.ModelProto) -> list[set[Key]]:
    """The functions in use, each in a set before those that it calls. Refuses recursion, and what is past a limit."""
    ruler = _Ruler(functions_of(model))
    whole = ruler.of_nodes(model.graph.node, 0)
    if whole.depth > limits.MOST_DEPTH:
        raise too_deep()
    if whole.nodes > limits.MOST_NODES:
        fact = f"The model's functions expand to {whole.nodes:,} nodes"
        raise limits.past_limit(fact, limits.MOST_NODES, "nodes", "check a part of it")
    held = sum(part.ByteSize() for part in (*model.graph.node, *model.functions))
    if whole.bytes - held > limits.MOST_INLINED_BYTES:
        fact = f"The model's functions expand to {whole.bytes:,} bytes"
        raise limits.past_limit(fact, limits.MOST_INLINED_BYTES, "bytes", "check a part of it")
    require_few_sparse_elements(whole.sparse)
    depths = sorted({extent.depth for extent in ruler.measured.values()}, reverse=True)
    return [{key for key, extent in ruler.measured.items() if extent.depth == depth} for depth in depths]


@dataclass
class _Extent:
    nodes: int = 0
    bytes: int = 0
    sparse: int = 0  # elements that sparse tensors stand for
    depth: int = 0  # of calls and subgraphs
    copies: Counter[str] = field(default_factory=Counter)  # of each attribute of the function around it

    def add(self, part: _Extent, times: int = 1) -> None:
        self.nodes += times * part.nodes
        self.bytes += times * part.bytes
        self.sparse += times * part.sparse
        self.depth = max(self.depth, part.depth)
        for name, count in part.copies.items():
            self.copies[name] += times * count


@dataclass
class _Ruler:
    """In each method, `depth` counts the calls and subgraphs around the part that is measured."""

    functions: dict[Key, onnx.FunctionProto]
    measured: dict[Key, _Extent] = field(default_factory=dict)
    _entered: set[Key] = field(default_factory=set)

    def of_nodes(self, nodes: Iterable[onnx.NodeProto], depth: int) -> _Extent:
        if depth > limits.MOST_DEPTH:
            raise too_deep()
        total = _Extent()
        for node in nodes:
            total.add(self._of_call(node, depth) if key_of(node) in self.functions else self._of_plain(node, depth))
        return total

    def _of_plain(self, node: onnx.NodeProto, depth: int) -> _Extent:
        total = _Extent(1, node.ByteSize())
        for attr in node.attribute:
            total.add(self._of_attribute(attr, depth))
        return total

    def _of_call(self, call: onnx.NodeProto, depth: int) -> _Extent:
        key = key_of(call)
        body = self._of_function(key, depth)
        total = _Extent(1 + body.nodes, body.bytes, body.sparse)
        for attr in (*self.functions[key].attribute_proto, *call.attribute):
            passed = self._of_attribute(attr, depth + 1)
            passed.bytes += attr.ByteSize()
            total.add(passed, body.copies[attr.name])
        total.depth += 1 + body.depth
        return total

    def _of_function(self, key: Key, depth: int) -> _Extent:
        if key not in self.measured:
            if key in self._entered:
                raise UsageError("The model's functions call themselves, which ONNX forbids; export it again.")
            self._entered.add(key)
            extent = self.of_nodes(self.functions[key].node, depth + 1)
            for default in self.functions[key].attribute_proto:  # which may hold calls too
                extent.add(self._of_attribute(default, depth + 1), times=0)
            self.measured[key] = extent
        return self.measured[key]

    def _of_attribute(self, attr: onnx.AttributeProto, depth: int) -> _Extent:
        total = _Extent(copies=Counter([attr.ref_attr_name] if attr.ref_attr_name else []))
        sparse = [attr.sparse_tensor] if attr.HasField("sparse_tensor") else []
        for graph in [attr.g, *attr.graphs] if attr.HasField("g") else attr.graphs:
            body = self.of_nodes(graph.node, depth + 1)
            body.depth += 1
            total.add(body)
            sparse += graph.sparse_initializer
        total.sparse += sum(abs(math.prod(tensor.dims)) for tensor in sparse)
        return total
