"""One Monte Carlo run: the reference, with each node disturbed as its precision allows."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ulpine.graph.evaluate import Typed, stored
from ulpine.judge.bounds.node import node_bound, quantising_error, shifted
from ulpine.judge.precision.arithmetic import (
    Precision,
    PrecisionMap,
    coarsest,
    is_float_tensor,
    is_small_whole,
    rounded,
    store_error,
)
from ulpine.numerics.formats import FLOAT32, Array, Format, format_of, is_float
from ulpine.ops import compute, has_products
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Result
from ulpine.ops.traits import Trait, has

# Tensors this small that come from shapes and constants steer the graph (sizes, scales): they get the declared type.
_SHAPE_TENSOR = 16
_ZERO = 4 * FLOAT32.tiny  # the bound of an exact zero, which stays one
# With fewer flips than this at a step, a right backend may well have one that no run shows. The noise before the step
# is then enlarged, which changes nothing but the number of flips.
_RARE, _ENLARGED = 8, 8.0


def _is_shape_tensor(call: Call, result: Result, static: frozenset[str]) -> bool:
    value = result.value
    return isinstance(value, np.ndarray) and value.size <= _SHAPE_TENSOR and call.node.writes[0] in static


def kept(call: Call, result: Result, static: frozenset[str]) -> Typed:
    """A result as the float64 run of a whole model keeps it."""
    return (
        stored(result.value, result.dtype) if _is_shape_tensor(call, result, static) else result.value
    ), result.dtype


class Noise:
    """A `Step`. `steps` holds the nodes that jump, as they were in the exact run."""

    def __init__(
        self,
        seed: int,
        index: int,
        precision: PrecisionMap,
        static: frozenset[str],
        steps: Mapping[Node, tuple[Call, Sequence[Result]]],
        choose: Callable[[Call, Sequence[Result]], list[Result]],
    ) -> None:
        self._seed = seed, index
        self._precision, self._static, self._steps, self._choose = precision, static, steps, choose
        # In one run of four a tensor gets a single draw: the bias of an approximation does not average out.
        self._is_biased = index % 4 == 3
        self._is_relative = index % 8 == 7
        self._seeks_flips = index % 4 == 2
        self.most_flipped = 0.0  # the largest share of a step's elements
        self._streams: dict[Node, np.random.Generator] = {}
        self._probabilities: set[str] = set()
        self._bits: dict[str, int] = {}  # of the tensors that have had a narrow format's noise

    def __call__(self, call: Call) -> list[Typed]:
        # A node's draws do not depend on the others, so that dropping one of those leaves a borderline verdict alone.
        if call.node not in self._streams:
            self._streams[call.node] = np.random.default_rng([*self._seed, zlib.crc32(ascii(call.node.label).encode())])
        precision = self._precision[call.node]
        call = replace(call, values=[self._operand(call, index, precision) for index in range(len(call.values))])
        results = self._choose(call, compute(call))
        if has(call.node, Trait.PROBABILITY):
            self._probabilities.update(call.node.writes)
        if call.node in self._steps:
            results = self._with_flips(call, results)
        named = zip(call.node.outputs, results, strict=False)
        return [self._result(call, name, result, precision) for name, result in named]

    def _operand(self, call: Call, index: int, precision: Precision) -> object:
        value, dtype, name = call.values[index], call.dtypes[index], call.node.inputs[index]
        if index == 0 and precision.int8 and not call.node.has_bodies:  # which only tells of its inner nodes
            return self._disturbed(call.node, value, quantising_error(call), scattered=True)
        if name in self._probabilities and has(call.node, Trait.QUANTISES) and call.has(1) and call[1].size == 1:
            # An integer Softmax multiplies by the whole part of 1 / scale, which is off by a share of up to the scale.
            return value * (1 - call[1] * self._streams[call.node].uniform(0.5, 1))
        if not is_float_tensor(value) or dtype is None or not is_float(dtype) or is_small_whole(value):
            return value
        format = coarsest(format_of(dtype), precision.operands)
        if name in self._static:  # few rows of a vast table count, and their reader rounds them
            is_rounded = precision.operands and format is precision.operands and not has(call.node, Trait.LOOKUP)
            return rounded(with_clamped_masks(value, format), format) if is_rounded else value
        # A runtime may fold a scale into a product's weights and round them anew, which is as much as this.
        is_due = precision.operands and self._bits.get(name, 64) > format.bits and not format.holds(value)
        is_due = is_due or (precision.copies and name not in self._bits and format.bits < FLOAT32.bits)
        if is_due or (index == 0 and has_products(call.node) and format.bits < FLOAT32.bits):
            return self._disturbed(call.node, value, store_error(value, format))
        return value

    def _with_flips(self, call: Call, results: list[Result]) -> list[Result]:
        exact_call, exact = self._steps[call.node]
        if np.shape(results[0].value) != np.shape(exact[0].value):
            return results
        flips = np.asarray(results[0].value != exact[0].value)
        self.most_flipped = max(self.most_flipped, flips.sum() / max(flips.size, 1))
        # A rounding's flips are all of one size, which the bound grants everywhere. Others are needed in their places.
        is_sought = self._seeks_flips and not has(call.node, Trait.QUANTISES | Trait.CONVERTS)
        if not is_sought and flips.sum() >= _RARE:
            return results
        values = [
            np.where(np.isfinite(x), x + _ENLARGED * (value - x), value)
            if is_float_tensor(value) and value is not x and value.shape == x.shape
            else value
            for value, x in zip(call.values, exact_call.values, strict=True)
        ]
        return self._choose(call, compute(replace(call, values=values)))

    def _result(self, call: Call, name: str, result: Result, precision: Precision) -> Typed:
        value = result.value
        if not isinstance(value, np.ndarray) or _is_shape_tensor(call, result, self._static) or _is_whole(call, result):
            return kept(call, result, self._static)
        if not is_float(value.dtype):
            bound = node_bound(call, result, precision) if result.slack else 0
            return (self._disturbed(call.node, value, bound) if np.any(bound) else value), result.dtype
        rounding = precision.rounding(call, result)
        if result.slack is None:
            bits = max((self._bits.get(read, 64) for read in call.node.reads if read not in self._static), default=64)
            is_due = precision.storage and bits > precision.storage.bits and not is_small_whole(value)
            self._bits[name] = rounding.result.bits if is_due else bits
            noise = precision.excess + (store_error(value, rounding.result) if is_due else 0)
            return (self._disturbed(call.node, value, noise) if is_due or precision.excess else value), result.dtype
        self._bits[name] = rounding.result.bits
        bound = node_bound(call, result, precision)
        last = np.minimum(store_error(value, rounding.result), bound)
        noise = last + precision.scatter * (bound - last) + _regrouping(call, rounding.step)
        return self._disturbed(call.node, value, np.where(np.isfinite(noise), noise, np.abs(value))), result.dtype

    def _disturbed(self, node: Node, value: Array, bound: Array | float, *, scattered: bool = False) -> Array:
        """Moves each element by half its bound or more, so that one draw is seldom too small to tell."""
        is_biased = self._is_biased and not scattered
        draw = self._streams[node].random(() if is_biased else value.shape, np.float32) - np.float32(0.5)
        if not is_float(value.dtype):
            return shifted(value, np.sign(draw) * np.minimum(bound, 2**31))
        draw = draw + np.copysign(np.float32(0.5), draw)
        size = bound if np.min(bound, initial=1) > _ZERO else np.where(np.asarray(bound) > _ZERO, bound, 0)
        moved = shifted(value, size * (draw * np.sign(value) if is_biased and self._is_relative else draw))
        if value.size and value.min() >= 0:  # a probability or a sum of squares keeps its sign, whatever its error
            return np.asarray(np.maximum(moved, value * FLOAT32.u))
        return moved


def with_clamped_masks(value: Array, format: Format) -> Array:
    """A mask of the lowest float32 stays finite, as on a device that holds it at the end of its range."""
    if value.min(initial=0) >= -format.largest:  # as nearly all weights are, which every rerun reads
        return value
    return np.where(np.isfinite(value), np.maximum(value, -format.largest), value)


def _regrouping(call: Call, step: Format) -> Array | float:
    """A runtime may turn (x + a)·b into x·b + a·b. The sum is then rounded at the size of its terms."""
    if not has(call.node, Trait.ADDS):
        return 0.0
    return np.asarray(np.minimum(*(store_error(term, step) for term in call.values)))


def _is_whole(call: Call, result: Result) -> bool:
    operands = (value for value in (result.value, *call.values) if value is not None)
    return has(call.node, Trait.WHOLE) and all(map(is_small_whole, operands))
