"""What the changed model loses, and the layers in which it does: the parts that can be swapped for the original's."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ulpine.changes.ideal import Side, computes, dequantises_inside
from ulpine.changes.pairing import Pairing
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.numerics.formats import DType, format_of, is_float
from ulpine.ops import has_products
from ulpine.ops.cast import limits
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has

FLOAT_KINDS = ("float16", "bf16", "float32", "float8")


@dataclass(frozen=True, eq=False)
class Layer:
    end: str  # the tensor that it makes, in the changed model
    nodes: Sequence[Node]  # the one that does most of the work first
    original_nodes: Sequence[Node]  # likewise
    kinds: Mapping[str, Sequence[Node]]  # of its losses, as `--allow` takes them, with the nodes that make each
    clipped: float  # the largest share of a tensor that one of its quantisers clips


def seams(pairing: Pairing) -> dict[str, str]:
    """The tensors at which the two graphs can be joined, each with its partner.

    A conversion, or a node that only moves data, goes with the layer that reads it: restoring that must bypass both.
    """
    changed, side, found = pairing.changed, pairing.original.side, {}
    outputs = {port.name for port in changed.graph.outputs}
    taken = {port.name for port in changed.graph.inputs}
    for node in changed.live:
        for name in (name for name in node.writes if name in pairing.pairs):
            partner, value = pairing.pairs[name].partner, changed.values[name][0]
            is_data = is_float_tensor(value) and name not in changed.static and partner not in side.static
            is_data = is_data and value.shape == pairing.original[partner].shape and value.size > 0
            # Two tensors of zeros are equal on these inputs, and need not be on others.
            is_sure = is_data and (pairing.pairs[name].is_twin or partner == name or np.ptp(value) > 0)
            if name in outputs or (is_sure and _works(node) and partner not in taken):
                found[name] = partner
                taken.add(partner)
    return found


def _works(node: Node) -> bool:
    return computes(node) or has(node, Trait.LOOKUP)


def layers_of(pairing: Pairing) -> list[Layer]:
    """In the model's order. A layer that loses nothing has no kinds."""
    changed, side, ends = pairing.changed, pairing.original.side, seams(pairing)
    losses, partners = _losses(pairing), set(ends.values())
    layers = []
    for end, partner in ends.items():
        nodes = _feeding(changed, end, ends)
        kinds: dict[str, list[Node]] = {}
        for node in nodes:
            weights = (name for name in node.reads if name not in changed.graph.producers)
            for kind in dict.fromkeys(losses[name] for name in (*node.writes, *weights) if name in losses):
                kinds.setdefault(kind, []).append(node)
        clipped = max(
            (pairing.pairs[n].clipped for node in nodes for n in node.writes if n in pairing.pairs), default=0
        )
        theirs = _feeding(side, partner, partners)
        layers.append(Layer(end, _by_work(changed, nodes), _by_work(side, theirs), kinds, clipped))
    return layers


def _feeding(side: Side, name: str, stop: Collection[str]) -> list[Node]:
    """The nodes whose values flow into this tensor. What only lends it a shape is left out."""
    found: set[Node] = set()
    pending = [side.graph.producers.get(name)]
    while pending:
        if (node := pending.pop()) and node not in found and not has(node, Trait.SHAPE):
            found.add(node)
            pending += [side.graph.producers.get(read) for read in node.reads if read not in stop]
    return side.in_order(found)


def _by_work(side: Side, nodes: Sequence[Node]) -> list[Node]:
    def rank(node: Node) -> tuple[bool, bool, bool, int]:
        return not side.static.issuperset(node.writes), has_products(node), _works(node), side.graph.position[node]

    return sorted(nodes, key=rank, reverse=True)


def _losses(pairing: Pairing) -> dict[str, str]:
    """By tensor, the kind of each loss that the original does not have."""
    changed, theirs = pairing.changed, pairing.original.side.values
    losses: dict[str, str] = {}
    floats = {dtype for _, dtype in theirs.values() if dtype is not None and is_float(dtype) and dtype.itemsize > 1}
    narrowest = min((format_of(dtype).bits for dtype in floats), default=24)
    for name, (value, dtype) in changed.values.items():
        node, pair = changed.graph.producers.get(name), pairing.pairs.get(name)
        is_kept = pair is not None and pair.is_exact and name in changed.static
        if dtype is None or not is_float_tensor(value) or is_kept:
            continue
        if node and has(node, Trait.QUANTISES) and not is_float(dtype):
            losses |= {} if pair and pair.is_twin else {name: _kind(dtype)}
        elif node and dequantises_inside(node) and not (pair and pair.is_twin):
            losses[name] = "int8"
        elif pair and pair.grid:
            losses[name] = pair.grid
        elif node and (rounded := changed.rounding_of(name, value)) and rounded.codes is not None:
            codes, bits = changed.values[node.inputs[0]][1], changed.lowered.bits.get(node.inputs[0])
            if codes is not None and not (pair and pair.is_twin):
                losses[name] = _kind(codes, bits)
        elif is_float(dtype):
            own = theirs[pair.partner][1] if pair else None
            if format_of(dtype).bits < (format_of(own).bits if own is not None and is_float(own) else narrowest):
                losses[name] = _kind(dtype)
    return losses


def _kind(dtype: DType, bits: int | None = None) -> str:
    if bits is None and is_float(dtype):
        return format_of(dtype).name if dtype.itemsize > 1 else "float8"
    low, high = (0, 2**bits - 1) if bits else limits(dtype)
    width = int(high - low).bit_length()
    return f"int{width if width <= 16 else 8}"  # a bias has 32 bits, at the scale of a product of 8-bit codes
