"""The two models on one set of inputs, in the reference: where they differ, and why. No backend has a say here."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ulpine.changes.emulation import Emulation, Overflow, emulate, overflow_in
from ulpine.changes.ideal import Replay, Side, is_narrow
from ulpine.changes.layers import FLOAT_KINDS, Layer, layers_of
from ulpine.changes.locating import Change, locate
from ulpine.changes.lowering import lowered
from ulpine.changes.original import Original
from ulpine.changes.pairing import Memory, Pairing
from ulpine.graph.cut import Subgraph
from ulpine.graph.model import Graph
from ulpine.judge.comparison import Tensors
from ulpine.judge.options import Progress
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.ops.record import Value


@dataclass(frozen=True)
class Examination:
    pairing: Pairing  # with every change put right
    changes: list[Change]
    layers: list[Layer]
    emulation: Emulation | None  # of a model that loses bits, or whose outputs are off
    overflow: Overflow | None

    @cached_property
    def lossy(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.kinds]

    @property
    def outputs(self) -> Tensors:
        """The original's, in the reference."""
        side = self.pairing.original.side
        return {port.name: side.values[port.name][0] for port in side.graph.outputs if port.name in side.values}


class Examiner:
    """Examines the two models on one set of inputs after another."""

    def __init__(self, replay: Replay, progress: Progress) -> None:
        self._replay, self._progress = replay, progress
        self._lowered = cache(lowered)
        self._memories: dict[tuple[Graph, Graph], Memory] = {}

    @np.errstate(all="ignore")
    def __call__(self, original: Subgraph, changed: Subgraph, *, is_off: bool) -> Examination:
        """`is_off` asks for a run in the declared types, which a model with narrow floats gets anyway."""
        self._progress("running the original", 0, 0)
        first = Original(Side(self._lowered(original.graph), self._replay), original.feed)
        self._progress("pairing the tensors", 0, 0)
        memory = self._memories.setdefault((original.graph, changed.graph), {})
        found = Pairing(first, Side(self._lowered(changed.graph), self._replay), changed.feed, memory)
        found.advance(found.changed.live)
        if found.unpaired_outputs:
            self._progress("locating the change", 0, 0)
        changes, pairing = locate(found)
        layers = layers_of(pairing)
        is_off = is_off and not (changes and all(np.isfinite(x).all() for x in _results(changes[0])))
        if not is_off and not any(kind in FLOAT_KINDS for layer in layers for kind in layer.kinds):
            return Examination(pairing, changes, layers, None, None)
        self._progress("running the changed model in its own types", 0, 0)
        emulation = emulate(pairing, changed.feed)
        overflow = overflow_in(pairing, changed.feed, emulation)
        changes = [change for change in changes if not (overflow and _is_the_overflow(change))]
        return Examination(pairing, changes, layers, emulation, overflow)


def _results(change: Change) -> list[Value]:
    value: Value = change.pairing.changed.values.get(change.name, (None,))[0]
    return [value] if is_float_tensor(value) else []


def _is_the_overflow(change: Change) -> bool:
    """Whether a constant of it became infinite, or zero where it divides, as it was narrowed."""
    values = change.pairing.changed.values
    tensors = (values.get(name, (None, None)) for node in change.nodes for name in (*node.reads, *node.writes))
    return any(is_float_tensor(x) and is_narrow(dtype) and not np.isfinite(x).all() for x, dtype in tensors)
