"""A lookup reads a few rows of its table on each sample. Here every row is compared."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from ulpine.changes.pairing import Pairing
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.numerics.formats import FLOAT32, Array
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has

_ROWS = 2**11  # at a time


@dataclass(frozen=True)
class ChangedRows:
    node: Node
    original_node: Node
    rows: list[int]


def changed_rows(pairing: Pairing) -> Iterator[ChangedRows]:
    """Of the tables that were not paired as a whole, though the rows that were read are right."""
    changed, side = pairing.changed, pairing.original.side
    for name, pair in pairing.pairs.items():
        theirs = side.graph.producers.get(pair.partner)
        if pair.is_twin or name in pairing.forced or theirs is None or not _looks_up(theirs, side.graph.weights):
            continue
        nodes, table = changed.region(name, pairing.pairs), side.graph.weights[theirs.inputs[0]]
        mine = next((node for node in nodes if _looks_up(node, changed.graph.weights)), None)
        if mine is None or mine.inputs[0] in pairing.pairs or not is_float_tensor(table):
            continue
        if changed.graph.weights[mine.inputs[0]].shape == table.shape:
            parts = (np.arange(start, min(start + _ROWS, len(table))) for start in range(0, len(table), _ROWS))
            rows = [row for part in parts for row in _differing(pairing, nodes, mine, name, part, table)]
            yield from [ChangedRows(mine, theirs, rows)] if rows else []


def _looks_up(node: Node, weights: Collection[str]) -> bool:
    return has(node, Trait.LOOKUP) and not node.attrs.get("axis") and node.inputs[0] in weights


def _differing(pairing: Pairing, nodes: list[Node], lookup: Node, name: str, rows: Array, table: Array) -> list[int]:
    changed, right = pairing.changed, table[rows]
    got = changed.rerun(nodes, name, {lookup.inputs[1]: rows})
    if np.shape(got) != right.shape:
        return []
    stored = changed.graph.weights[lookup.inputs[0]][rows]
    rounded = changed.rounding_of(name, got) or changed.rounding_of(lookup.inputs[0], stored)
    if rounded and rounded.half_step.size > 1 and rounded.half_step.shape not in (right.shape, right.shape[1:]):
        return []  # the steps are those of the rows that the sample read
    bound = 4 * FLOAT32.u * np.abs(right) + (2 * rounded.half_step if rounded else 0)
    is_off = (np.abs(got.astype(np.float64) - right) > bound).reshape(len(rows), -1).any(1)
    return list(map(int, rows[is_off]))
