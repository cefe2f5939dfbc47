"""The engine with a browser as its player."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Mapping

import numpy as np

from ulpine.engine.compiler import Compiler
from ulpine.engine.plan import Plan, Target
from ulpine.engine.stretches import Stretches
from ulpine.graph.model import Graph
from ulpine.numerics.formats import Array
from ulpine.ops.record import Value
from ulpine.web.bundle import Block, bundle, port
from ulpine.web.tab import Tab


class Stage:
    """A page that holds plans, each for as long as its `RemotePlayer` lives."""

    def __init__(self) -> None:
        self.tab = Tab("drive-engine.js")
        self._numbers = itertools.count()
        self._unused: list[int] = []

    def load(self, plan: Plan, target: Target) -> RemotePlayer:
        inputs = [port(given.name, given.shape, given.dtype) for given in plan.inputs]
        number = next(self._numbers)
        unused = [self._unused.pop() for _ in range(len(self._unused))]
        self.tab.call("open", number, unused, parcels=bundle("", inputs, {target: plan}))
        player = RemotePlayer(self.tab, number, plan)
        weakref.finalize(player, self._unused.append, number)
        return player


class RemotePlayer:
    def __init__(self, tab: Tab, number: int, plan: Plan) -> None:
        self._tab, self._number, self.plan = tab, number, plan

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        feed = Block()
        entries = feed.add({given.name: values[given.name] for given in self.plan.inputs})
        _, reply = self._tab.call("run", self._number, entries, parcels={"feed.bin": bytes(feed.data)})
        results, offset = {}, 0
        for out in self.plan.outputs:
            elements = np.frombuffer(reply, out.stored, math.prod(out.shape), offset)
            results[out.name] = elements.astype(out.dtype).reshape(out.shape)
            offset += elements.nbytes
        return results


class BrowserEngine(Stretches[RemotePlayer]):
    """Runs a graph as `Engine` does. Nodes without a kernel run in this process."""

    def __init__(self, graph: Graph, stage: Stage, target: Target, fuse: bool = True) -> None:
        super().__init__(graph, Compiler(target, fuse))
        self._stage = stage

    def run(self, feed: Mapping[str, Value]) -> dict[str, Value]:
        return self._run(feed, RemotePlayer.run)

    def _load(self, plan: Plan) -> RemotePlayer:
        return self._stage.load(plan, self._compiler.target)
