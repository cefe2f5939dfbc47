"""The changed model in its own types, as hardware with real float16 would run it. A CPU may hold more bits."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from ulpine.changes.bounds import deviation
from ulpine.changes.ideal import Side, ideal_step
from ulpine.changes.pairing import Pairing
from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import Typed, exact_step, stored, typed
from ulpine.judge.comparison import Tensors, pairs, relative_error
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import Array, is_float
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value
from ulpine.ops.traits import Trait, has

_APART = 3  # two samples of a model's rounding differ by √2 times their error, as in the judge's screen
_MOST_SUSPECTS = 6  # each costs a run


@dataclass
class Emulation:
    outputs: dict[str, Value] = field(default_factory=dict)
    errors: dict[Node, float] = field(default_factory=dict)  # against the original, where it has the tensor
    overflows: dict[Node, float] = field(default_factory=dict)  # the largest magnitude that was due
    # For each tensor with NaN or infinity, the node from which those spread.
    sources: dict[str, Node] = field(default_factory=dict)
    operands: dict[Node, Subgraph] = field(default_factory=dict)  # those nodes, and the ones that overflow, cut out


@dataclass(frozen=True)
class Overflow:
    node: Node
    peak: float | None  # None if it makes NaN or infinity without overflowing
    output: str
    harm: float  # the change of that output, as a share of its range
    subgraph: Subgraph
    others: tuple[Node, ...]  # that overflow too


def emulate(pairing: Pairing, feed: Tensors, limited: Collection[Node] | None = None) -> Emulation:
    """Each result is rounded to its type. Given `limited`, the types of all other nodes have no largest number."""
    side, run = pairing.changed, Emulation()
    scope = ChainMap({name: typed(x) for name, x in feed.items()}, {n: typed(w) for n, w in side.graph.weights.items()})
    last_reader = {name: node for node in side.live for name in node.reads}
    final = [port.name for port in side.graph.outputs]
    for node in side.live:
        results = side.compute(node, scope, _step(run, node, limited is None or node in limited))
        scope.update(results)
        _watch(run, side, node, scope)
        for name in results.keys() & pairing.pairs.keys() - side.static:
            mine, theirs = results[name][0], pairing.original[pairing.pairs[name].partner]
            if is_float_tensor(mine) and np.size(theirs) == mine.size:
                run.errors[node] = relative_error(mine, theirs.reshape(mine.shape))
        for name in node.reads:
            if last_reader[name] is node and name not in final:
                scope.maps[0].pop(name, None)
    run.outputs.update((name, scope[name][0]) for name in final if name in scope)
    return run


def _step(run: Emulation, node: Node, is_limited: bool) -> Callable[[Call], list[Typed]]:
    def rounded(value: Value, dtype: np.dtype[np.generic] | None) -> Value:
        kept = stored(value, dtype)
        if not is_float_tensor(value) or not is_float_tensor(kept) or np.isfinite(kept).all():
            return kept
        if (beyond := np.isinf(kept) & np.isfinite(value)).any():
            run.overflows[node] = max(run.overflows.get(node, 0), magnitude(value))
        return kept if is_limited else np.where(beyond, value, kept.astype(value.dtype))

    def step(call: Call) -> list[Typed]:
        results = ideal_step(call) if has(call.node, Trait.CONVERTS) else exact_step(call)
        if has(call.node, Trait.CONVERTS) and (to := results[0][1]) is not None and is_float(to) and to.itemsize == 1:
            results = exact_step(call)  # float8 has its own rules for what is beyond its range
        return [(rounded(value, dtype), dtype) for value, dtype in results]

    return step


def _watch(run: Emulation, side: Side, node: Node, scope: ChainMap[str, Typed]) -> None:
    """A NaN is laid on the node that made the infinity behind it, unless that is a constant, as in a mask."""
    for name in node.writes:
        if name in scope and is_float_tensor(value := scope[name][0]) and not np.isfinite(value).all():
            earlier = [run.sources[read] for read in node.reads if read in run.sources]
            has_nan = any(is_float_tensor(x := scope[read][0]) and np.isnan(x).any() for read in node.reads)
            is_new = (
                np.isnan(value).any() and not has_nan and all(side.static.issuperset(one.writes) for one in earlier)
            )
            run.sources[name] = (
                node if is_new or not earlier else min(earlier, key=lambda one: one not in run.overflows)
            )
            if run.sources[name] is node or node in run.overflows:
                run.operands[node] = side.cut([node], node.writes, scope)


def overflow_in(pairing: Pairing, feed: Tensors, run: Emulation) -> Overflow | None:
    """The first node whose overflow or NaN reaches an output. That of a mask, which a Softmax erases, is none."""
    right = {name: pairing.original[name] for name in run.outputs if name in pairing.original.side.values}

    def found(node: Node, output: str, harm: float) -> Overflow:
        others = tuple(other for other in run.overflows if other is not node)
        subgraph = run.operands.get(node) or pairing.changed.cut([node], node.writes)
        return Overflow(node, run.overflows.get(node), output, harm, subgraph, others)

    if run.overflows:
        unlimited = emulate(pairing, feed, ()).outputs
        if harmed := _harmed(run.outputs, unlimited, right):
            suspects = list(run.overflows)[:_MOST_SUSPECTS]
            alone = (n for n in suspects if _harmed(emulate(pairing, feed, [n]).outputs, unlimited, right))
            return found(next(alone, suspects[0]) if len(suspects) > 1 else suspects[0], *harmed)
    for name in right.keys() & run.sources.keys():
        if any(_is_spoilt(mine, theirs) for _, mine, theirs in pairs(name, run.outputs[name], right[name])):
            return found(run.sources[name], name, np.inf)
    return None


def _is_spoilt(mine: Array, theirs: Array) -> bool:
    """A mask that has become −inf is still one."""
    if mine.shape != theirs.shape or not is_float_tensor(theirs):
        return False
    return bool((~np.isfinite(mine) & np.isfinite(theirs) & ~(np.isneginf(mine) & (theirs < -6e4))).any())


def _harmed(got: Tensors, unlimited: Tensors, right: Tensors) -> tuple[str, float] | None:
    """An output that the overflows move further than all the roundings do."""
    for name in right.keys() & got.keys() & unlimited.keys():
        harm, rounding = relative_error(got[name], unlimited[name]), relative_error(unlimited[name], right[name])
        is_masked = harm == np.inf and not any(_is_spoilt(x, y) for _, x, y in pairs(name, got[name], right[name]))
        if harm > _APART * rounding and not is_masked:
            return name, harm
    return None


def distance_of(got: Tensors, right: Tensors) -> float:
    """The mean deviation of the output that is furthest off."""
    tensors = (pair for name, value in right.items() for pair in pairs(name, got.get(name), value))
    return max((deviation(mine, theirs) for _, mine, theirs in tensors if is_float_tensor(theirs)), default=0.0)
