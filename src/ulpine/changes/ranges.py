"""Which samples overflow a narrow type, found on the backend. Its outputs may not show it, but a tensor's peak does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from ulpine.backends.protocol import Backend
from ulpine.backends.runner import BackendRunner
from ulpine.changes.lowering import new_node
from ulpine.changes.pairing import Pairing
from ulpine.graph.model import Graph, Port
from ulpine.graph.proto import claim
from ulpine.judge.comparison import Tensors
from ulpine.numerics.formats import FLOAT16
from ulpine.ops.traits import Trait, has


class Ranges:
    def __init__(self, graph: Graph, pairing: Pairing, backend: Backend) -> None:
        values, static = pairing.changed.values, pairing.changed.static
        halves = {name for name, (_, dtype) in values.items() if dtype == np.float16 and name not in static}
        self.watched = [n for node in graph.nodes if not has(node, Trait.MOVES) for n in node.writes if n in halves]
        taken, opset, nodes = {*graph.producers, *graph.weights}, graph.opsets.get("", 13), list(graph.nodes)
        self._peaks = {}
        for name in self.watched:
            wide, size, peak = (claim(f"{name}/{step}", taken) for step in ("wide", "size", "peak"))
            nodes.append(new_node(wide, "Cast", [name], [wide], opset, to=TensorProto.FLOAT))
            nodes.append(new_node(size, "Abs", [wide], [size], opset))
            nodes.append(new_node(peak, "ReduceMax", [size], [peak], opset, keepdims=0))
            self._peaks[name] = peak
        outputs = tuple(Port(peak, np.dtype(np.float32), ()) for peak in self._peaks.values())
        self._run = BackendRunner(backend, replace(graph, nodes=tuple(nodes), outputs=outputs, source=None))

    def overflowing(self, feed: Tensors) -> Iterator[str]:
        """Raises `BackendError`."""
        peaks = self._run(feed)
        return (name for name, peak in self._peaks.items() if not peaks[peak] <= FLOAT16.largest)
