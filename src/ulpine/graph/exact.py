"""Many float64 runs of one graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import psutil

from ulpine.graph.cut import static_names
from ulpine.graph.evaluate import Typed, evaluate, exact_step
from ulpine.graph.model import Graph
from ulpine.numerics.formats import converted, is_float
from ulpine.ops import has_products
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value

_MOST_BYTES = 3 * 2**29
_SHARE = 1 / 4  # of the memory that is free


class ExactRunner:
    """As `evaluate`, but it keeps constant results and widened weights, which cost a small run most of its time."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._constant = graph, _constant_names(graph)
        self._room = min(_MOST_BYTES, _SHARE * psutil.virtual_memory().available)
        self._results: dict[Node, Sequence[Typed]] = {}
        self._wide: dict[str, Value] = {}

    @np.errstate(all="ignore")
    def __call__(self, feed: Mapping[str, Value]) -> dict[str, Value]:
        """Raises `NoReferenceError` at a node that cannot be computed."""
        return evaluate(self._graph, feed, self._step)

    @np.errstate(all="ignore")
    def following(self, feed: Mapping[str, Value], seen: Mapping[str, Value]) -> dict[str, Value]:
        """The right value of each tensor in `seen`, given those before it as they were seen."""
        exact: dict[str, Value] = {}

        def step(call: Call) -> Sequence[Typed]:
            results, name = self._step(call), call.node.outputs[0]
            if name not in seen or call.node not in self._graph.position:
                return results
            (exact[name], dtype), *others = results
            return [(seen[name], dtype), *others]

        evaluate(self._graph, feed, step)
        return exact

    def _step(self, call: Call) -> Sequence[Typed]:
        node = call.node
        if node in self._results:
            return self._results[node]
        if node not in self._graph.position:  # in a body, whose names are its own
            return exact_step(call)
        if has_products(node):
            call = replace(call, values=list(map(self._widened, node.inputs, call.values)))
        results = exact_step(call)
        if self._constant.issuperset(node.writes) and self._takes(sum(getattr(x, "nbytes", 0) for x, _ in results)):
            self._results[node] = results
        return results

    def _widened(self, name: str, value: Value) -> Value:
        is_narrow = isinstance(value, np.ndarray) and is_float(value.dtype) and value.dtype != np.float64
        if is_narrow and name in self._constant and name not in self._wide and self._takes(8 * value.size):
            self._wide[name] = converted(value, np.float64)
        return self._wide.get(name, value)

    def _takes(self, size: int) -> bool:
        if size > self._room:
            return False
        self._room -= size
        return True


def _constant_names(graph: Graph) -> set[str]:
    """Those static tensors that do not follow from the shapes of the inputs either."""
    static, constant = static_names(graph), set(graph.weights)
    for node in graph.nodes:
        if constant.issuperset(node.reads) and static.issuperset(node.writes):
            constant.update(node.writes)
    return constant
