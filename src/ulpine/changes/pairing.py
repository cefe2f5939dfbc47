"""Pairing the changed model's tensors with the original's.

The changed model runs with its losses undone. Each tensor that proves to be one of the original's is replaced by that,
so that no group of nodes inherits the error of another. A tensor without a partner is no fault if later ones have one.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from ulpine.changes.bounds import Region, comparisons, deviation, screened
from ulpine.changes.grids import grid_of
from ulpine.changes.ideal import Side, held, is_narrow
from ulpine.changes.offsets import corrected
from ulpine.changes.original import Original
from ulpine.changes.weights import Doubt, Restored, restored, uniform
from ulpine.graph.evaluate import Typed, typed
from ulpine.judge.comparison import Tensors
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import Array, DType, is_float
from ulpine.ops.node import Node
from ulpine.ops.record import Value

# These only choose where a bound is worth computing. An output always gets one.
_NEAR = 0.25  # the deviation of a 3-bit layer. Unrelated tensors deviate by 0.6
_LONGEST = 100  # nodes that compute
# Only so few nodes are granted the rounding of narrow types, as for a fused formula. Over many, it would hide a fault.
_SHORT = 12
_FUSED = 32  # nodes that one may stand for
_CANDIDATES = 3
_FEW = 16  # elements, which may lie on a grid, or near others, by chance
_MASK, _NARROW_MASK = -1e9, -9e3  # a converter makes the one of the other, which float16 can hold
# A difference that was refuted may shrink into rounding, as in a Softmax. That is believed only below this deviation.
_HEALED = 2.0**-14
_EXPLAINED = 3  # times by which putting an earlier tensor right must shrink a difference, to be its cause
_USELESS = 1.0  # a sensitivity: the bound is as wide as the signal


# The weights that were restored on earlier inputs, with their types. That takes longer than a run of the model.
Memory: TypeAlias = dict[str, tuple[Restored, DType | None]]


@dataclass(frozen=True)
class Pair:
    partner: str
    sensitivity: float = 0.0
    is_twin: bool = False  # the same node made it of the same operands
    is_exact: bool = True  # False for a constant that was rounded
    grid: str = ""  # of a constant that was rounded, but kept its type
    clipped: float = 0.0  # the share of its elements that lie beyond a quantiser's range


class Pairing:
    def __init__(self, original: Original, changed: Side, feed: Tensors, memory: Memory) -> None:
        self.original, self.changed, self._memory = original, changed, memory
        self.pairs: dict[str, Pair] = {}
        self.doubts: dict[str, Doubt] = {}
        self.refuted: dict[str, str] = {}  # tensors that are near one of the original's, but beyond rounding
        self.unproved: set[str] = set()  # within a bound that proves nothing
        self.excusable: set[str] = set()  # outputs within the doubts of many weights, which could hide a fault
        self.forced: dict[str, str] = {}  # replaced by the original's, whatever their values
        self.sources: dict[str, tuple[str, ...]] = {}  # the original's weights behind a rounded one
        self._outputs = {port.name for port in changed.graph.outputs}
        for port in changed.graph.inputs:
            dtype = port.dtype or typed(feed[port.name])[1]
            value = original[port.name]
            changed.values[port.name] = value if is_float_tensor(value) else feed[port.name], dtype
            self.pairs[port.name] = Pair(port.name)
        read = {name for node in changed.live for name in node.reads} | self._outputs
        for name, weight in changed.graph.weights.items():
            if name in read and not self._recall(name):
                self._enter(name, *typed(weight))

    def fork(self) -> Pairing:
        other = copy.copy(self)
        other.changed = copy.copy(self.changed)
        other.changed.values, other.changed.refusals = dict(self.changed.values), dict(self.changed.refusals)
        other.pairs, other.doubts, other.refuted = dict(self.pairs), dict(self.doubts), dict(self.refuted)
        other.forced, other.unproved, other.excusable = dict(self.forced), set(self.unproved), set(self.excusable)
        return other

    @property
    def unpaired_outputs(self) -> list[str]:
        return [port.name for port in self.changed.graph.outputs if port.name not in self.pairs]

    def advance(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._forget(node)
            if self._recall(node.outputs[0]):
                continue
            twin = self.original.twin(node, self.changed.values)
            results = self._of_twin(node, twin) if twin else self.changed.compute(node, self.changed.values)
            for name, (value, dtype) in results.items():
                partner = twin.outputs[node.outputs.index(name)] if twin else None
                if name in self.forced:
                    self.changed.values[name] = value, dtype
                    self._pair(name, Pair(self.forced[name]))
                elif partner and (name not in self._outputs or partner == name):
                    self.changed.values[name], self.pairs[name] = (value, dtype), Pair(partner, is_twin=True)
                else:
                    self._enter(name, value, dtype)

    def regions(self, name: str, partner: str) -> tuple[Region, Region]:
        """What makes the two tensors out of paired ones, in the changed model and in the original."""
        side, settled = self.original.side, self.pairs.keys() | self.doubts.keys()
        mine = [] if name in self.doubts else self.changed.region(name, settled)
        doubts = {n: self.doubts[n] for n in (name, *(n for node in mine for n in node.reads)) if n in self.doubts}
        partners = {pair.partner for pair in self.pairs.values()}
        theirs = side.region(partner, partners)
        own = {
            n: uniform(rounded.half_step, side.values[n][0].shape)
            for n in dict.fromkeys(n for node in theirs for n in (*node.reads, *node.writes))
            if n not in partners and n in side.values and (rounded := side.rounding_of(n, side.values[n][0]))
        }
        return Region(self.changed, mine, name, doubts, self.changed.work(mine) <= _SHORT), Region(
            side, theirs, partner, own
        )

    def side_by_side(self, name: str, partner: str) -> tuple[Array, Array]:
        """The two tensors in one shape. Beyond a quantiser's range all values are alike, and so are all masks."""
        value, other = self.changed.values[name][0], self.original[partner]
        if name not in self._outputs and other.size == value.size:
            other = other.reshape(value.shape)
        if other.shape == value.shape and is_float_tensor(other) and self._has_narrow_mask(name):
            value = np.where((other <= _MASK) & (value <= _NARROW_MASK), other, value)
        if other.shape == value.shape and (ends := self.changed.range_of(name)):
            return np.asarray(np.clip(value, *ends)), np.asarray(np.clip(other, *ends), other.dtype)
        return value, other

    def _has_narrow_mask(self, name: str) -> bool:
        value, dtype = self.changed.values[name]
        return is_narrow(dtype) and name not in self.changed.static and bool(value.min(initial=0) <= _NARROW_MASK)

    def _forget(self, node: Node) -> None:
        self.changed.refusals.pop(node, None)
        self.unproved.difference_update(node.writes)
        self.excusable.difference_update(node.writes)
        for name in node.writes:
            for known in (self.changed.values, self.pairs, self.doubts, self.refuted):
                known.pop(name, None)

    def _of_twin(self, node: Node, twin: Node) -> dict[str, Typed]:
        """The original's results, in the types that this node's operands give them."""
        theirs, mine = self.original.side.values, self.changed.values
        operands = reversed(list(zip(twin.reads, node.reads, strict=True)))
        types = {theirs[a][1]: mine[b][1] for a, b in operands if is_float_tensor(theirs[a][0])}
        types = {} if "to" in node.attrs else types
        results = ((name, theirs[own]) for name, own in zip(node.outputs, twin.outputs, strict=True) if own in theirs)
        return {name: (value, types.get(dtype, dtype)) for name, (value, dtype) in results}

    def _enter(self, name: str, value: Value, dtype: DType | None) -> None:
        self.changed.values[name] = value, dtype
        if not isinstance(value, np.ndarray) or value.dtype.kind in "OUSc":
            is_known = name in self._outputs and name in self.original.side.values
            if is_known and (found := screened(value, self.original[name])) is not None:
                self.pairs[name] = Pair(name, found)
            return
        if is_float_tensor(value) and dtype is not None and not is_float(dtype):
            return  # codes, which pair once they are dequantised
        rounded = self.changed.rounding_of(name, value)
        candidates = list(self._candidates(name, value))
        is_stored = rounded is not None and name in self.changed.static and name not in self._outputs
        for partner in candidates:
            mine, theirs = self.side_by_side(name, partner)
            is_constant = is_stored or name not in self.changed.graph.producers
            found = (0.0 if np.array_equal(mine, theirs) else None) if is_constant else screened(mine, theirs)
            if found is not None:
                return self._pair(name, Pair(partner, found))
        if not rounded and name in self.changed.static and value.dtype == np.float32 and value.size >= _FEW:
            for partner in candidates[:1]:
                if partner in self.original.side.static and (grid := grid_of(*self.side_by_side(name, partner))):
                    return self._pair(name, Pair(partner, is_exact=False, grid=grid))
        if rounded and is_stored:
            return self._restore(name, restored(value, rounded, self.original), dtype)
        if rounded:
            self.doubts[name] = uniform(rounded.half_step, value.shape)
        if rounded and candidates and name not in self._outputs:  # rows of a quantised table
            mine, theirs = self.side_by_side(name, candidates[0])
            if mine.shape == theirs.shape and np.all(np.abs(mine - theirs) <= 2 * rounded.half_step):
                return self._pair(
                    name, Pair(candidates[0], 3 * magnitude(rounded.half_step) / (magnitude(theirs) or 1))
                )
            self.refuted |= {name: candidates[0]} if mine.shape == theirs.shape else {}
            return
        if candidates and (name in self._outputs or (name not in self.changed.static and is_float_tensor(value))):
            self._test(name, candidates[0])

    def _recall(self, name: str) -> bool:
        if name in self._memory:
            self._restore(name, *self._memory[name])
        return name in self._memory

    def _restore(self, name: str, found: Restored, dtype: DType | None) -> None:
        node, weights = self.changed.graph.producers.get(name), self.changed.graph.weights
        if all(read in weights for read in (node.reads if node else ())) and self.original.holds_weights(found.sources):
            self._memory[name] = found, dtype
        self.changed.values[name], self.sources[name] = (found.value, dtype), found.sources
        if found.source:
            self.pairs[name] = Pair(found.source, is_exact=False)
        if found.doubt:
            self.doubts[name] = found.doubt

    def _candidates(self, name: str, value: Array) -> Iterator[str]:
        """The nearest first. Among equals, names and operators decide."""
        side, node = self.original.side, self.changed.graph.producers.get(name)
        if name in self._outputs:
            yield from [name] if isinstance(side.values.get(name, (None,))[0], np.ndarray) else []
            return
        ends = self.changed.range_of(name)
        masks = (np.asarray(_NARROW_MASK), np.asarray(np.inf)) if self._has_narrow_mask(name) else None
        distances = self.original.distances(value, ends or masks)
        if ends and np.mean((value < ends[0]) | (value > ends[1])) > 0.5:  # clipped so, any tensor is like any other
            distances = {other: distances[other] for other in self._quantised_in(name) if other in distances}
        # Of the tensors that a quantiser's range makes alike, it stands for the one that it clips least.
        unclipped = self.original.distances(np.asarray(np.clip(value, *ends))) if ends else distances
        is_static = name in self.changed.static

        def rank(other: str) -> tuple[object, ...]:
            theirs = side.graph.producers.get(other)
            return (
                round(distances[other], 5),
                round(unclipped[other], 5),
                (other in side.static) != is_static,
                self.original[other].shape != value.shape,
                other != name,
                not (node and theirs and node.op == theirs.op),
                -side.graph.position[theirs] if theirs else 0,
            )

        near = sorted((other for other, far in distances.items() if far < _NEAR), key=rank)[:_CANDIDATES]
        if ends and len(near) > 1:
            clipped = np.clip(value, *ends)
            near.sort(key=lambda o: round(deviation(self.original[o].reshape(value.shape), np.asarray(clipped)), 9))
        yield from near

    def _quantised_in(self, name: str) -> list[str]:
        """The partner of what was quantised, and the results of the activations that a quantiser can stand for."""
        nodes = self.changed.region(name, self.pairs.keys() | self.changed.static)
        read = [self.pairs[n].partner for node in nodes for n in node.inputs[:1] if n in self.pairs]
        readers = (node for other in read for node in self.original.side.graph.consumers.get(other, ()))
        return [*read, *(node.outputs[0] for node in readers if node.op in ("Relu", "Clip", "MaxPool"))]

    def _test(self, name: str, partner: str) -> None:
        mine, theirs = self.side_by_side(name, partner)
        is_output, off = name in self._outputs, deviation(mine, theirs)
        if mine.shape != theirs.shape or (off > _NEAR and not is_output):
            return
        length = self.changed.work(self.changed.region(name, self.pairs.keys() | self.doubts.keys()))
        if length > (_SHORT if off > _HEALED else _LONGEST) and not is_output:
            return
        if not is_output and not self._are_related(name, partner, length):
            return
        if off > _HEALED and self._is_inherited(name, theirs, off):
            self.refuted[name] = partner
            return
        regions = self.regions(name, partner)
        for comparison in comparisons(mine, theirs, regions):
            if comparison.passes:
                if length > _SHORT and off > _HEALED and regions[0].doubts:
                    self.excusable.add(name)
                    return
                if (sensitivity := comparison.sensitivity()[0]) < _USELESS:
                    return self._pair(name, Pair(partner, sensitivity))
                # That rounding decides the result is an excuse only if it does in the original.
                blind = replace(regions[0], is_rounded=False)
                if any(one.passes for one in comparisons(mine, theirs, [blind, regions[1]])):
                    self.unproved.add(name)
                    return
                break
        if is_float_tensor(theirs) and (found := corrected(*regions, mine, theirs, self.pairs)) is not None:
            return self._pair(name, Pair(partner, found))
        self.refuted[name] = partner

    def _are_related(self, name: str, partner: str, length: int) -> bool:
        """Whether the two are made in like ways. Among many scalars, some are near by chance."""
        side, partners = self.original.side, {pair.partner for pair in self.pairs.values()}
        mine, theirs = self.changed.region(name, self.pairs), side.region(partner, partners)
        if partner in side.static or side.work(theirs) > _FUSED * max(length, 1):
            return False
        read = {self.pairs[n].partner for node in mine for n in node.reads if n in self.pairs} - side.static
        return self.original[partner].size >= _FEW or any(n in read for node in theirs for n in node.reads)

    def _is_inherited(self, name: str, theirs: Array, off: float) -> bool:
        """Whether the difference goes once the refuted tensors before it are put right. Then no later loss hides it."""
        nodes = self.changed.region(name, self.pairs.keys() | self.doubts.keys() | self.refuted.keys())
        values, earlier = self.changed.values, {n for node in nodes for n in node.reads if n in self.refuted}
        right = {n: self.original[self.refuted[n]].reshape(values[n][0].shape) for n in earlier}
        moved = self.changed.rerun(nodes, name, right) if right else None
        if moved is not None and (ends := self.changed.range_of(name)):
            moved = np.asarray(np.clip(moved, *ends))
        return moved is not None and _EXPLAINED * deviation(moved, theirs) < off

    def _pair(self, name: str, pair: Pair) -> None:
        (value, dtype), other = self.changed.values[name], self.original[pair.partner]
        if isinstance(other, np.ndarray) and other.size == np.size(value):
            other = other if other.shape == value.shape else other.reshape(value.shape)
            if other.size and (ends := self.changed.range_of(name)):
                step = (ends[1] - ends[0]) / 2**8
                pair = replace(pair, clipped=float(np.mean((other < ends[0] - step) | (other > ends[1] + step))))
        if is_float_tensor(other) or name in self.forced or typed(other)[1] == dtype:
            self.changed.values[name] = held(other, self.original.side.values[pair.partner][1]), dtype
        self.doubts.pop(name, None)
        self.pairs[name] = pair
