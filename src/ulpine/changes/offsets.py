"""Bias correction: some quantisers move a layer's bias by the mean error that they give that layer."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ulpine.changes.bounds import Region
from ulpine.changes.ideal import Side, is_conversion
from ulpine.changes.weights import uniform
from ulpine.judge.bounds.screen import scale_of
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.numerics.formats import Array
from ulpine.ops import has_products
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has

# Times the noise that quantisation gives a channel, as for any one element in the judge's Monte Carlo.
_LARGEST = 6
_LEFT_OVER = 0.05  # of the difference, once each channel's mean is taken off
# A lost, scaled or shuffled bias differs from the right one along that bias. A correction does not, but for chance.
_ALIGNED, _BY_CHANCE = 0.5, 3


def corrected(mine: Region, theirs: Region, got: Array, exact: Array, paired: Collection[str]) -> float | None:
    """The sensitivity if the two differ by one offset in each channel, of the size of that layer's quantisation."""
    side, nodes = mine.side, _layer(mine.side, mine.name)
    steps = {
        name: rounded.half_step
        for node in nodes
        for name in node.reads
        if name in side.static
        and (rounded := side.rounding_of(name, side.values[name][0]))
        and rounded.codes is not None
    }
    if not steps or got.ndim < 2 or not got.size or not any(map(has_products, nodes)):
        return None
    for name in nodes[0].reads:
        if ends := side.range_of(name):  # its input is quantised too
            steps[name] = (ends[1] - ends[0]) / 2**9
    gap = got.astype(np.float64) - exact
    for axis in dict.fromkeys((1, got.ndim - 1)):
        others = tuple(index for index in range(got.ndim) if index != axis)
        offsets = gap.mean(others, keepdims=True)
        new = (name for node in mine.nodes for name in node.reads if name in side.static and name not in paired)
        if (
            not any(np.size(side.values[name][0]) == offsets.size for name in new)
            or np.ptp(offsets) < abs(offsets.mean()) / 2
        ):
            continue  # no bias has changed, or all channels have moved alike
        if np.linalg.norm(gap - offsets) > _LEFT_OVER * np.linalg.norm(gap) or _is_along_a_bias(
            offsets.ravel(), theirs
        ):
            continue
        # As for any restored weight, the draw is around the original's.
        layer = Region(side, nodes, mine.name, {n: uniform(half, side.values[n][0].shape) for n, half in steps.items()})
        squares = np.reshape(sum(layer.doubted(draw) for draw in range(4)) / 4 + np.zeros(got.size), got.shape)
        noise = np.sqrt(np.maximum(squares.mean(others, keepdims=True), np.median(squares.mean(others))))
        if np.all(np.abs(offsets) <= _LARGEST * noise):
            return float(_LARGEST * noise.mean() / scale_of(exact).mean())
    return None


def _layer(side: Side, name: str) -> Sequence[Node]:
    """Back from this tensor to the product that it is, through nodes that only add to it or move it."""
    nodes: list[Node] = []
    node = side.graph.producers.get(name)
    while node is not None and (has_products(node) or is_conversion(node) or has(node, Trait.ADDS | Trait.MOVES)):
        nodes.insert(0, node)
        data: Collection[str] = [read for read in node.reads if read not in side.static]
        node = side.graph.producers.get(next(iter(data))) if len(data) == 1 and not has_products(node) else None
    return nodes


def _is_along_a_bias(offsets: Array, theirs: Region) -> bool:
    values, limit = theirs.side.values, min(max(_ALIGNED, _BY_CHANCE / np.sqrt(offsets.size)), 0.95)
    constants = (values[name][0] for node in theirs.nodes for name in node.reads if name in theirs.side.static)
    biases = [x.ravel() for x in constants if is_float_tensor(x) and x.size == offsets.size > 1]
    return any(abs(offsets @ bias) > limit * np.linalg.norm(offsets) * np.linalg.norm(bias) for bias in biases)
