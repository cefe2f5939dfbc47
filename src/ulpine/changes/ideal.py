"""A model with its losses undone: quantisers and Casts round nothing. What was rounded in the file has an interval."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ulpine.changes.lowering import Lowered
from ulpine.errors import BackendError, NoReferenceError
from ulpine.graph.cut import Subgraph, cut, static_names, upstream
from ulpine.graph.evaluate import Step, Typed, call_of, exact_step, typed
from ulpine.graph.model import Graph, Port
from ulpine.judge.comparison import Tensors
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import FLOAT16, Array, DType, converted, format_of, is_float
from ulpine.ops.arguments import declared, type_attr
from ulpine.ops.cast import limits
from ulpine.ops.node import Node
from ulpine.ops.quantize import laid_out, real
from ulpine.ops.record import Call, Record, Result, Value
from ulpine.ops.traits import Trait, has, with_bodies

# Runs a node that has no reference. Raises `BackendError`.
Replay: TypeAlias = Callable[[Subgraph], Tensors]
# Converters keep a tiny constant from becoming zero by raising it to 1e-7, which is two steps of float16.
_LEAST_FLOAT16 = 2 * 2.0**-24
_FEW_CODES = 16
_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


def is_narrow(dtype: DType | None) -> bool:
    return dtype is not None and is_float(dtype) and dtype.itemsize < 4


def is_conversion(node: Node) -> bool:
    return has(node, Trait.CONVERTS | Trait.QUANTISES | Trait.DEQUANTISES) or node.op == "CastLike"


def computes(node: Node) -> bool:
    return not is_conversion(node) and not has(node, Trait.MOVES)


def dequantises_inside(node: Node) -> bool:
    return node.has_bodies and any(has(inner, Trait.DEQUANTISES) for inner in with_bodies(node))


def held(value: Value, dtype: DType | None) -> Value:
    """A float in float32 at least, and in no more unless it is declared so. Codes keep the bits below their step."""
    if isinstance(value, list):
        return [held(element, dtype) for element in value]
    if not is_float_tensor(value) or dtype is None or not is_float(dtype) or dtype.itemsize == 1:
        return value
    return converted(value, np.float64 if dtype == np.float64 else np.float32)


def ideal_step(call: Call) -> list[Typed]:
    """The exact results, with their declared types. Codes are real numbers."""
    op = call.node.op
    if op in ("Cast", "CastLike"):
        target = declared(call, 1) if op == "CastLike" else type_attr(call, "to", _UINT8)
        if is_float(target) and is_float_tensor(call.values[0]):
            return [(call.values[0], target)]
        if is_narrow(target) and call.tensor(0).dtype.kind in "iub":
            return [(call.tensor(0).astype(np.float32), target)]
    if op == "QuantizeLinear":
        dtype = type_attr(call, "output_dtype", declared(call, 2) if call.has(2) else _UINT8)
        scale, zero = (laid_out(call, real(call, index)) for index in (1, 2))
        codes = np.asarray(call[0] / scale + zero)
        is_relu = not is_float(dtype) and np.all(zero == limits(dtype)[0])  # for which tools leave no node
        return [(np.asarray(np.maximum(codes, zero)) if is_relu else codes, dtype)]
    results = exact_step(call)
    if op == "DynamicQuantizeLinear":
        results[0] = np.asarray(call[0] / results[1][0] + results[2][0]), _UINT8
    return results


@dataclass(frozen=True)
class Rounded:
    """How a tensor of the file was rounded: each element is within `half_step` of what it stands for."""

    half_step: Array
    codes: Array | None = None  # those at either end may have been clipped


@dataclass
class Side:
    """One of the two models, with the tensors of one run."""

    lowered: Lowered
    replay: Replay
    values: dict[str, Typed] = field(default_factory=dict)
    refusals: dict[Node, NoReferenceError] = field(default_factory=dict)

    @property
    def graph(self) -> Graph:
        return self.lowered.graph

    @cached_property
    def static(self) -> frozenset[str]:
        return static_names(self.graph)

    @cached_property
    def live(self) -> list[Node]:
        """The nodes on which an output depends."""
        return self.in_order(upstream(self.graph, [port.name for port in self.graph.outputs]))

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.graph.position.__getitem__)

    def region(self, name: str, stop: Collection[str]) -> list[Node]:
        """The node that makes this tensor, and those before it as far back as the tensors in `stop`."""
        node = self.graph.producers.get(name)
        return self.in_order({node, *upstream(self.graph, node.reads, stop)}) if node else []

    def work(self, nodes: Iterable[Node]) -> int:
        return sum(computes(node) and not self.static.issuperset(node.writes) for node in nodes)

    def compute(self, node: Node, scope: Mapping[str, Typed], step: Step = ideal_step) -> dict[str, Typed]:
        """Nothing if an operand is unknown, or if neither the reference nor the backend takes the node."""
        if any(name not in scope for name in node.reads):
            return {}
        if step is ideal_step and (source := self._undone(node)) and source in scope:
            results: Sequence[Typed] = [(scope[source][0], scope[node.inputs[1]][1])]
        else:
            try:
                results = step(call_of(node, scope, step))
            except NoReferenceError as error:
                try:
                    outputs = self.replay(self.cut([node], node.writes, scope))
                except BackendError:
                    self.refusals[node] = error
                    return {}
                return {name: typed(value) for name, value in outputs.items()}
        return {name: result for name, result in zip(node.outputs, results, strict=False) if name}

    def rerun(self, nodes: Iterable[Node], name: str, changed: Mapping[str, Value], step: Step = ideal_step) -> Value:
        """That tensor when these nodes run on other values; None if they cannot."""
        scope = ChainMap({key: (value, self.values[key][1]) for key, value in changed.items()}, self.values)
        for node in nodes:
            if not (results := self.compute(node, scope, step)):
                self.refusals.pop(node, None)
                return None
            scope.update((key, result) for key, result in results.items() if key not in changed)
        return scope[name][0]

    def cut(
        self, nodes: Collection[Node], outputs: Iterable[str], scope: Mapping[str, Typed] | None = None
    ) -> Subgraph:
        scope = self.values if scope is None else scope
        blank = {name: (None, None) for node in nodes for name in node.writes}
        part = cut(self.graph, nodes, {**blank, **{n: scope[n] for m in nodes for n in m.reads}}, self.static)
        return Subgraph(replace(part.graph, outputs=tuple(map(Port, outputs))), part.feed)

    def lossless(self, nodes: Sequence[Node], name: str, *, keeps_types: bool) -> Subgraph:
        """These nodes for the judge's Monte Carlo: with no quantiser, and unless asked, with no narrow type."""

        def widened(dtype: DType | None) -> DType | None:
            return _FLOAT32 if is_narrow(dtype) and not keeps_types else dtype

        def reference(call: Call) -> list[Result]:
            results = ideal_step(replace(call, node=replace(call.node, record=None)))
            return [
                Result(x, dtype=_FLOAT32 if is_float_tensor(x) and t is not None and not is_float(t) else widened(t))
                for x, t in results
            ]

        def undone(node: Node) -> Node:
            is_lossy = node.op in ("QuantizeLinear", "DynamicQuantizeLinear", "Cast", "CastLike")
            return (
                replace(node, record=Record(node.op, node.domain, reference, None, False, None)) if is_lossy else node
            )

        scope = {n: (self.values[n][0], widened(self.values[n][1])) for m in nodes for n in m.reads if n in self.values}
        part = self.cut(nodes, [name], scope)
        return Subgraph(replace(part.graph, nodes=tuple(map(undone, part.graph.nodes))), part.feed)

    def rounding_of(self, name: str, value: Value) -> Rounded | None:
        """For a constant of a narrow type, and for what is dequantised from the file's codes."""
        node = self.graph.producers.get(name)
        if node is not None and has(node, Trait.DEQUANTISES):
            call = call_of(node, self.values)
            codes = call.tensor(0)
            if is_float(codes.dtype) and not is_narrow(codes.dtype) and node.inputs[0] not in self.lowered.half_gaps:
                return None  # they were never rounded
            half = _half_ulp(codes) if is_narrow(codes.dtype) else self.lowered.half_gaps.get(node.inputs[0], 0.5)
            step = np.abs(laid_out(call, converted(call.tensor(1), np.float32))) * half
            if is_narrow(call.dtypes[1]):  # the scale was rounded after the codes were chosen
                step = step + format_of(declared(call, 1)).u * np.abs(converted(value, np.float32))
            return Rounded(np.asarray(step), codes)
        if node is not None and has(node, Trait.CONVERTS) and is_float_tensor(value) and value.size >= _FEW_CODES:
            source = self.graph.weights.get(node.inputs[0])  # codes, which other nodes go on to scale
            if source is not None and source.itemsize == 1 and not is_float(source.dtype) and source.dtype != bool:
                return Rounded(np.asarray(np.float32(0.5)), source)
        is_stored = name in self.static and is_float_tensor(value) and is_narrow(value.dtype) and value.itemsize > 1
        return Rounded(_half_ulp(value)) if is_stored and not (node and has(node, Trait.CONVERTS)) else None

    def range_of(self, name: str) -> tuple[Array, Array] | None:
        """The least and the most that a dequantised activation can be."""
        node = self.graph.producers.get(name)
        if node is None or not has(node, Trait.DEQUANTISES) or name in self.static:
            return None
        call = call_of(node, self.values)
        scale, zero = (laid_out(call, real(call, index)) for index in (1, 2))
        dtype = declared(call, 0)
        ends = (-format_of(dtype).largest, format_of(dtype).largest) if is_float(dtype) else limits(dtype)
        low, high = ((end - zero) * scale for end in ends)
        return (np.minimum(low, high), np.maximum(low, high)) if np.isfinite(scale).all() else None

    def _undone(self, node: Node) -> str | None:
        """What this node dequantises as it was quantised. Beside a mask, even float64 codes would lose it."""
        source = self.graph.producers.get(node.inputs[0]) if has(node, Trait.DEQUANTISES) else None
        if source is None or source.op != "QuantizeLinear" or source.inputs[1:] != node.inputs[1:]:
            return None
        if source.attrs.get("axis", 1) != node.attrs.get("axis", 1) or source.inputs[0] not in self.values:
            return None
        codes, scale = self.values[node.inputs[0]][1], self.values[node.inputs[1]][0]
        if not np.all(np.isfinite(scale) & (scale != 0)):
            return None
        zero = self.values[node.inputs[2]][0] if node.inputs[2:] and node.inputs[2] else 0
        return None if codes is None or is_float(codes) or np.all(zero == limits(codes)[0]) else source.inputs[0]


def _half_ulp(value: Array) -> Array:
    format = format_of(value.dtype)
    least = _LEAST_FLOAT16 if format is FLOAT16 else format.tiny * format.u
    half = np.asarray(finite_part(np.abs(converted(value, np.float32))))
    half *= format.u
    return np.asarray(np.maximum(half, least, out=half))
