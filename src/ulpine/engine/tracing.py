"""Walking a graph with known input shapes, and turning as many nodes as possible into primitives.

Nodes whose operands are all constants or shapes are folded on the way. The walk stops at a node that has no rule, or
whose rule needs contents that the GPU has yet to compute; what came before is one plan, and the next starts there.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from ulpine.engine.device_array import DeviceArray, fetched
from ulpine.engine.ir.build import compute, constant
from ulpine.engine.ir.tensor import Constant, Decoded, Input, Tensor, View
from ulpine.engine.ir.types import UINT32, UnsupportedError, kind_of
from ulpine.engine.lowering import rules
from ulpine.engine.lowering.casts import widens
from ulpine.engine.lowering.elementwise import DIVIDED_BY_ZERO
from ulpine.engine.lowering.expansion import expanded
from ulpine.engine.lowering.rule import Op
from ulpine.engine.padding import lower_padded
from ulpine.engine.padding.rule import Padding
from ulpine.errors import BackendError, NoReferenceError
from ulpine.graph.evaluate import Typed, call_of, declared_step, typed
from ulpine.graph.model import Graph
from ulpine.numerics.formats import Array, is_float
from ulpine.ops import record_of
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value

# Among a run's values, the two uint32 words from which random operators draw. No tensor can have this name.
SEED = ""
_MOST_ELEMENTS = 2**31 - 1  # positions are 32 bits wide
_BY_RULE = ("Identity", "Shape", "Size")  # their rules fold them for nothing
_DEEPEST_VIEW = 12  # nodes; each view calls the one before it, so a longer chain is cut by a copy
_LEAST_PACKED = 1024  # elements; a smaller constant may be a shape or a bias, and is better folded
_LARGEST_FOLD = 1 << 22  # a few bytes can describe a huge tensor, which is better left as a view


@dataclass(frozen=True)
class Trace:
    """What the nodes up to `stop` leave for later nodes and for the caller."""

    stop: int
    on_host: bool  # the node at `stop` must run on the host
    computed: dict[str, Tensor]
    known: dict[str, Value]  # the same in every run of this trace
    assumed: dict[str, Array]  # the contents of inputs on which it rests
    tensors: dict[str, Tensor]  # all that its nodes read or write


class _NotYetKnownError(Exception):
    """A rule asked for the contents of a tensor that the GPU computes."""


def run_on_host(node: Node, values: Mapping[str, Value]) -> dict[str, Value]:
    """The node's outputs, by the reference."""
    try:
        results = _host_step(call_of(node, {name: typed(fetched(values[name])) for name in node.reads}, _host_step))
    except NoReferenceError as error:
        raise BackendError(f"node {node.label}: {error}") from error
    return {name: value for name, (value, _) in zip(node.outputs, results, strict=False) if name}


def _host_step(call: Call) -> list[Typed]:
    """The reference permits any result for an integer divided by zero. Here that is an error, as in a kernel."""
    node = call.node
    if not node.domain and node.op in ("Div", "Mod", "Pow") and not is_float(call[0].dtype):
        a, b = np.broadcast_arrays(call[0], call[1])
        if np.any((a == 0) & (b < 0) if node.op == "Pow" else b == 0):
            raise BackendError(f"node {node.label}: {DIVIDED_BY_ZERO}")
    return declared_step(call)


@dataclass(frozen=True)
class Tracer:
    graph: Graph
    # Weights, and what is folded from them alone. Every plan gets the same arrays, and so shares their buffers.
    fixed: dict[str, Value] = field(default_factory=dict)
    decoded: dict[str, Tensor] = field(default_factory=dict)  # what is made from them alone, but stays packed

    def __post_init__(self) -> None:
        self.fixed.update(self.graph.weights)

    @cached_property
    def _last_uses(self) -> dict[str, int]:
        """The number of each tensor's last reader. The caller comes after the last node."""
        readers = [*(node.reads for node in self.graph.nodes), [port.name for port in self.graph.outputs]]
        return {name: number for number, names in enumerate(readers) for name in names}

    def trace(
        self, start: int, values: Mapping[str, Value], known: Mapping[str, Value], padding: Padding | None = None
    ) -> Trace:
        """From node number `start` on. `values` change from run to run, and `known` do not."""
        walk = _Walk(self.graph, self.fixed, values, dict(known), self.decoded, padding)
        stop, on_host = len(self.graph.nodes), False
        for number in range(start, stop):
            try:
                walk.visit(self.graph.nodes[number])
            except (UnsupportedError, _NotYetKnownError) as reason:
                # A first node lacks nothing from outside, so what it waits for is computed inside its own body.
                stop, on_host = number, isinstance(reason, UnsupportedError) or number == start
                break
        computed = {name: tensor for name, tensor in walk.computed.items() if self._last_uses.get(name, -1) >= stop}
        # Any later plan can decode weights for itself, but the host cannot.
        wanted = self.graph.nodes[stop].reads if stop < len(self.graph.nodes) else walk.results
        computed |= {name: self.decoded[name] for name in sorted(wanted) if name in self.decoded}
        kept = {name: value for name, value in walk.known.items() if self._last_uses.get(name, -1) >= stop}
        return Trace(stop, on_host, computed, kept, walk.assumed, walk.leaves | walk.computed)


@dataclass
class _Walk:
    graph: Graph
    fixed: dict[str, Value]
    values: Mapping[str, Value]
    known: dict[str, Value]
    decoded: dict[str, Tensor] = field(default_factory=dict)
    padding: Padding | None = None
    outer: _Walk | None = None  # for a body, the walk through the graph that holds it
    computed: dict[str, Tensor] = field(default_factory=dict)
    leaves: dict[str, Tensor] = field(default_factory=dict)
    assumed: dict[str, Array] = field(default_factory=dict)
    draws: Counter[str] = field(default_factory=Counter)
    depths: dict[Tensor, int] = field(default_factory=dict)  # of views

    def __post_init__(self) -> None:
        self.results = {port.name for port in self.graph.outputs}

    def visit(self, node: Node) -> None:
        if node.writes and all(name in self.fixed or name in self.decoded for name in node.writes):
            return
        if self._folds(node):
            constants = {name: self._constant(name) for name in node.reads}
            lasting = all(name in self.fixed for name in node.reads)
            (self.fixed if lasting else self.known).update(run_on_host(node, constants))
            return
        lower = rules().get((node.domain, node.op), expanded)
        operands = [self._tensor(name) if name else None for name in node.inputs]
        wanted = [name in self.graph.consumers or name in self.results for name in node.outputs]
        try:
            op = Op(node, operands, self, wanted)
            made = lower_padded(op, lower, self.padding) if self.padding else lower(op)
            results = [made] if isinstance(made, Tensor) else made
            if any(wanted[len(results) :]):
                raise UnsupportedError(f"{node.op} with {len(wanted)} outputs")
            results = [self._shallow(result, operands) for result in results]
            _claim(results, node.label)
        except (ValueError, LookupError, TypeError, ArithmeticError) as error:
            raise BackendError(f"node {node.label}: {node.op} does not accept its operands: {error}") from error
        if isinstance(made, Decoded) and all(name in self.fixed or name in self.decoded for name in node.reads):
            self.decoded[node.outputs[0]] = made
        else:
            self._bind(node.outputs, results)

    def _shallow(self, result: Tensor, operands: Sequence[Tensor | None]) -> Tensor:
        if not isinstance(result, View) or result in self.depths:
            return result
        self.depths[result] = 1 + max((self.depths.get(operand, 0) for operand in operands if operand), default=0)
        if self.depths[result] <= _DEEPEST_VIEW:
            return result
        copy = compute(result.shape, result.dtype, result.at)
        if self.padding and self._is_padded(result):
            self.padding.extents[copy] = self.padding.extents[result]
        return copy

    def _is_padded(self, tensor: Tensor) -> bool:
        return self.padding is not None and tensor in self.padding.extents

    def inline(self, owner: Node, body: Graph, operands: Sequence[Tensor]) -> list[Tensor]:
        walk = _Walk(body, dict(body.weights), {}, {}, padding=self.padding, outer=self, depths=self.depths)
        captures = [name for name in owner.captures if name not in body.weights and name not in body.producers]
        walk._bind(captures, [self._tensor(name) for name in captures])
        walk._bind([port.name for port in body.inputs], operands)
        for node in body.nodes:
            walk.visit(replace(node, label=owner.label))
        return [walk._tensor(port.name) for port in body.outputs]

    def draw(self, node: Node) -> tuple[Tensor, int]:
        if self.outer:
            return self.outer.draw(node)
        if SEED not in self.values:
            raise UnsupportedError("random numbers without a seed for each run")
        self.draws[node.label] += 1
        return self.leaves.setdefault(SEED, Input((2,), UINT32, SEED)), self.draws[node.label] - 1

    def _bind(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        for name, tensor in zip(names, tensors, strict=False):
            if name and isinstance(tensor, Constant) and not self._is_padded(tensor):
                self.known[name], self.leaves[name] = tensor.value, tensor
            elif name:
                self.computed[name] = tensor

    def _constant(self, name: str) -> Value:
        return self.known[name] if name in self.known else self.fixed[name]

    def _folds(self, node: Node) -> bool:
        if any(name not in self.known and name not in self.fixed for name in node.reads) or node.has_bodies:
            return False
        if node.op in _BY_RULE and isinstance(self._constant(node.inputs[0]), np.ndarray):
            return False
        if (
            node.op in ("Expand", "ConstantOfShape")
            and math.prod(map(int, self._constant(node.inputs[-1]))) > _LARGEST_FOLD
        ):
            return False
        if _unpacks(node, [self._constant(name) for name in node.reads]):
            return False
        record = record_of(node)
        if record is None or record.random is None:
            return True
        return not record.random(call_of(node, {name: typed(self._constant(name)) for name in node.reads}))

    def _tensor(self, name: str) -> Tensor:
        if name in self.computed:
            return self.computed[name]
        if name in self.decoded and name not in self.values:
            return self.leaves.setdefault(name, self.decoded[name])
        if name not in self.leaves:
            value = self.values[name] if name in self.values else self._constant(name)
            if not isinstance(value, np.ndarray | DeviceArray):
                raise UnsupportedError("sequences and optionals")
            if self.padding and name in self.values:
                self.leaves[name] = self.padding.input(name, value.dtype)
            elif name in self.values and value.size > 0:
                self.leaves[name] = Input(value.shape, value.dtype, name)
            else:
                self.leaves[name] = constant(np.asarray(value))
        return self.leaves[name]

    def contents(self, tensor: Tensor) -> Array:
        if self.outer:
            return self.outer.contents(tensor)
        if self._is_padded(tensor):
            raise _NotYetKnownError
        if isinstance(tensor, Constant):
            return tensor.value
        if not isinstance(tensor, Input):
            raise _NotYetKnownError
        return self.assumed.setdefault(tensor.name, np.array(self.values[tensor.name]))


def _unpacks(node: Node, operands: Sequence[Value]) -> bool:
    """Whether folding would widen many weights that a kernel can decode as it reads them."""
    if node.op not in ("Cast", "DequantizeLinear") or operands[0].size < _LEAST_PACKED:
        return False
    try:
        for operand in operands:
            kind_of(operand.dtype)
    except UnsupportedError:
        return False
    if node.op == "Cast":
        return widens(operands[0].dtype, np.dtype(tensor_dtype_to_np_dtype(node.attrs["to"])))
    return bool(operands[0].dtype.itemsize < 4)


def _claim(results: Sequence[Tensor], label: str) -> None:
    """Marks the new tensors as the node's, and evaluates their formulas now, while the host can still step in."""
    pending = [tensor for tensor in results if not isinstance(tensor, Constant)]
    while pending:
        tensor = pending.pop()
        if tensor.node:
            continue
        tensor.node = label
        kind_of(tensor.dtype)
        if tensor.size > _MOST_ELEMENTS:
            raise ValueError(f"a tensor of shape {tensor.shape} has more than {_MOST_ELEMENTS:,} elements")
        pending += tensor.sources
