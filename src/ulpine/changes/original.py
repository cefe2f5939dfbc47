"""The original's run, indexed so that a tensor of the other model finds its like: by its making, or by its values."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from functools import cache

import numpy as np

from ulpine.changes.ideal import Side, held
from ulpine.graph.evaluate import Typed, typed
from ulpine.judge.comparison import Tensors
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.numerics.formats import Array, widen
from ulpine.ops.node import Node
from ulpine.ops.record import Value
from ulpine.ops.traits import signature

_PROBES = 64  # elements by which tensors are ranked; the best are then compared in full
_HUGE = 1e39  # stands for infinity and NaN


class Original:
    def __init__(self, side: Side, feed: Tensors) -> None:
        self.side = side
        values = side.values
        values.update((name, typed(weight)) for name, weight in side.graph.weights.items())
        values.update((name, (held(*typed(value)), typed(value)[1])) for name, value in feed.items())
        self._made: dict[Hashable, Node] = {}
        for node in side.live:
            if results := side.compute(node, values):
                is_constant = not node.reads
                values.update((n, (x if is_constant else held(x, t), t)) for n, (x, t) in results.items())
                self._made.setdefault(_making(node, values), node)
        self._by_size: dict[tuple[int, bool], list[str]] = {}
        for name, (value, _) in values.items():
            if isinstance(value, np.ndarray) and value.dtype.kind not in "OUSc":
                self._by_size.setdefault((value.size, is_float_tensor(value)), []).append(name)
        self._probes: dict[tuple[int, bool], Array] = {}

    def __getitem__(self, name: str) -> Value:
        return self.side.values[name][0]

    def twin(self, node: Node, scope: Mapping[str, Typed]) -> Node | None:
        """The node that does the same to the same operands."""
        return self._made.get(_making(node, scope)) if all(name in scope for name in node.reads) else None

    def holds_weights(self, names: Iterable[str]) -> bool:
        return all(name in self.side.graph.weights for name in names)

    def of_size(self, value: Array) -> list[str]:
        return self._by_size.get((value.size, is_float_tensor(value)), [])

    def distances(self, value: Array, ends: tuple[Array, Array] | None = None) -> dict[str, float]:
        """From 0 to 1 for each tensor of that size, by a few elements. Given `ends`, `value` is clipped to them."""
        names, key = self.of_size(value), (value.size, is_float_tensor(value))
        if not names or not value.size:
            return dict.fromkeys(names, 0.0)
        if key not in self._probes:
            self._probes[key] = np.stack([_probe(self[name]) for name in names])
        mine, theirs = _probe(value), self._probes[key]
        if ends:
            low, high = (_probe(np.broadcast_to(end, value.shape)) for end in ends)
            mine, theirs = np.clip(mine, low, high), np.clip(theirs, low, high)
        sizes = np.abs(mine) + np.abs(theirs) + np.median(np.abs(mine)) + 1e-300
        return dict(zip(names, (np.abs(mine - theirs) / sizes).mean(1).tolist(), strict=True))


@cache
def _places(size: int) -> Array:
    return np.arange(size) if size <= _PROBES else np.random.default_rng(0).integers(0, size, _PROBES)


def _probe(value: Array) -> Array:
    picked = np.atleast_1d(value)[np.unravel_index(_places(value.size), value.shape or (1,))].astype(np.float64)
    return np.nan_to_num(picked, nan=2 * _HUGE, posinf=_HUGE, neginf=-_HUGE)


def _making(node: Node, scope: Mapping[str, Typed]) -> Hashable:
    """A paired tensor is the very array of the original, so a large one goes by its identity."""

    def key(value: Value) -> Hashable:
        if isinstance(value, np.ndarray) and value.size <= _PROBES and value.dtype.kind != "O":
            return value.shape, widen(value).dtype.str, widen(value).tobytes()
        return id(value)

    operands = tuple(key(scope[name][0]) if name else None for name in node.inputs + node.captures)
    return node.domain, node.opset, frozenset(signature(node)), operands, tuple(map(bool, node.outputs))
