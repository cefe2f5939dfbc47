"""What a node's error does to the model's outputs: it is replayed in an otherwise exact run."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import Step, Typed, evaluate
from ulpine.judge.bounds.node import permitted
from ulpine.judge.bounds.noise import kept
from ulpine.judge.comparison import Tensors, pairs, relative_error
from ulpine.judge.context import Context
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.numerics.compare import magnitude, unmasked
from ulpine.ops import compute
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value
from ulpine.ops.traits import Trait, has


class Influence:
    def __init__(self, context: Context) -> None:
        self._trace = context.trace

    @cached_property
    def model(self) -> Subgraph:
        """The model as far as the reference can run it, the other nodes replaced by what the target made of them."""
        trace = self._trace
        if not trace.pinned:
            return trace.model
        return trace.cut([node for node in trace.graph.nodes if node not in trace.pinned], trace.exact.keys())

    def distance(self, outputs: Tensors) -> float:
        """The largest error of any output as a share of its range, leaving out masked elements."""
        errors = [0.0]
        for name, value in self._trace.exact.items():
            for _, got, exact in pairs(name, outputs.get(name), value):
                data = unmasked(exact) if got.shape == exact.shape else ...
                share = min(magnitude(exact), 1) or 1 if self._is_probability(name) else 1
                errors.append(share * relative_error(got[data], exact[data]))
        return max(errors)

    def of(self, nodes: Collection[Node]) -> float:
        """How far the outputs are off if just these nodes err as they did."""
        trace = self._trace

        def step(call: Call) -> list[Typed]:
            if call.node not in nodes:
                return self._exact(call)
            sides = zip(compute(call), compute(trace.call(call.node)), trace.results(call.node), strict=False)
            return [(_with_error(result.value, own.value, got), result.dtype) for result, own, got in sides]

        return self._distance_by(step)

    def of_values(self, values: Tensors) -> float:
        """How far the outputs are off if these tensors take these values."""

        def step(call: Call) -> list[Typed]:
            named = zip(call.node.outputs, self._exact(call), strict=False)
            return [(values.get(name, x), dtype) for name, (x, dtype) in named]

        return self._distance_by(step)

    def foremost(self, nodes: Sequence[Node]) -> Node:
        """The one of these whose error moves the outputs most, by halving."""
        while len(nodes) > 1:
            nodes = max(nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :], key=self.of)
        return nodes[0]

    def _exact(self, call: Call) -> list[Typed]:
        results = permitted(compute(call), self._trace.results(call.node))
        return [kept(call, result, self._trace.static) for result in results]

    def _distance_by(self, step: Step) -> float:
        try:
            return self.distance(evaluate(self.model.graph, self.model.feed, step))
        except NoReferenceError:
            return np.inf

    def _is_probability(self, name: str) -> bool:
        """Its range is then 1, however small its values happen to be."""
        node = self._trace.graph.producers.get(name)
        while node and has(node, Trait.MOVES | Trait.AVERAGES | Trait.CONVERTS):
            node = self._trace.graph.producers.get(node.inputs[0])
        return node is not None and has(node, Trait.PROBABILITY)


def _with_error(value: Value, own: Value, got: Value) -> Value:
    """`value` with the error by which the target's `got` missed `own`. A zero or an overflow stays what it was."""
    if not (is_float_tensor(got) and got.shape == value.shape):
        return value
    with np.errstate(invalid="ignore"):
        moved = value + (got.astype(np.float64) - own)
    return np.where(np.isfinite(moved) & (got != 0), moved, got)
