"""The engine as its callers see it: a graph that runs, with plans for the shapes of its inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ulpine.engine.compiler import Compiler
from ulpine.engine.gpu.device import device, require_unforked
from ulpine.engine.gpu.loop import Loop
from ulpine.engine.gpu.memory import Pool
from ulpine.engine.gpu.player import Player
from ulpine.engine.gpu.validation import run_validated
from ulpine.engine.plan import Plan, Target
from ulpine.engine.stretches import Stretch, Stretches
from ulpine.engine.tracing import SEED, Trace
from ulpine.errors import UsageError
from ulpine.graph.model import Graph
from ulpine.numerics.formats import Array
from ulpine.ops.record import Value

LAUNCHES = ("checked", "unchecked", "validate")


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    nodes: tuple[str, ...]
    seconds: float


class Engine(Stretches[Player]):
    """Runs a graph on a GPU.

    `launch` is "unchecked" (the kernels' own guards), "checked" (the shader compiler's bounds checks as well) or
    "validate" (slow: reports any stray access or unwritten output). `dump` is a folder for the generated WGSL.
    `pad` lets one plan serve many sizes of an axis whose size changes. It is on unless each shape is to be tuned.
    `target` compiles for lesser limits than the adapter's, such as a browser's.
    """

    def __init__(
        self,
        graph: Graph,
        adapter: int | None = None,
        *,
        fuse: bool = True,
        launch: str = "unchecked",
        tune: bool = False,
        pad: bool | None = None,
        dump: Path | None = None,
        target: Target | None = None,
    ) -> None:
        if launch not in LAUNCHES:
            raise UsageError(f"{launch!r} is not a launch mode: choose from {', '.join(LAUNCHES)}.")
        self._device = device(adapter)
        self.adapter = self._device.info
        super().__init__(
            graph, Compiler(target or self._device.target, fuse, launch == "validate"), not tune if pad is None else pad
        )
        self._launch, self._tune, self._dump = launch, tune, dump
        self._checked = launch != "unchecked"
        self._pool = Pool(self._device)
        self._dumped = 0

    def run(self, feed: Mapping[str, Value], keep: Collection[str] = ()) -> dict[str, Value]:
        """The outputs named in `keep` are left on the GPU, as `DeviceArray`s, if that is where they are computed."""
        require_unforked()
        return self._run(feed, partial(run_validated if self._launch == "validate" else Player.run, keep=keep))

    def profile(self, feed: Mapping[str, Value]) -> list[KernelTime]:
        """The GPU's time for each dispatch of one warm run, in running order."""
        times: list[KernelTime] = []

        def play(player: Player, values: Mapping[str, Array]) -> dict[str, Array]:
            results, seconds = player.time(values)
            times.extend(KernelTime(d.kernel, d.nodes, s) for d, s in zip(player.plan.dispatches, seconds, strict=True))
            return results

        self.run(feed)
        self._run(feed, play)
        return times

    def loop(self, carried: Mapping[str, str]) -> Loop:
        """For running the graph over and over, with each output in `carried` kept on the GPU as that input."""
        return Loop(self._device, carried, self._sole_player, self.run)

    def _sole_player(self, feed: Mapping[str, Value]) -> Player | None:
        """The player of a plan that does all the work for any feed of these shapes, if there is one."""
        require_unforked()
        with self._lock:
            values = self._inputs(feed)
            stretch = self._following(None, values, {**values, SEED: np.zeros(2, np.uint32)})
        player = stretch.player
        if player is None or stretch.assumed or self._launch == "validate":
            return None
        is_whole = stretch.stop == len(self._graph.nodes) and len(player.plan.outputs) == len(self._graph.outputs)
        return player if is_whole and all(transfer.name != SEED for transfer in player.plan.inputs) else None

    def _compile(self, trace: Trace, values: Mapping[str, Value] | None) -> Plan:
        if self._tune and values is not None:
            from ulpine.engine.tuning import Tuner

            plan = Tuner(self._graph, self._device, self._compiler, self._checked).plan(trace, values)
        else:  # the driver compiles each kernel while the next are written
            plan = self._compiler.compile(trace.computed, partial(self._device.pipeline, checked=self._checked))
        self._write_sources(plan)
        return plan

    def _load(self, plan: Plan) -> Player:
        return Player(self._device, plan, self._checked, self._pool)

    def _retire(self, stretch: Stretch[Player]) -> None:
        if stretch.player:  # its working memory is shared, so it can stay
            stretch.player.rest()

    def _write_sources(self, plan: Plan) -> None:
        if self._dump is None:
            return
        try:
            self._dump.mkdir(parents=True, exist_ok=True)
            for dispatch in plan.dispatches:
                # `ascii` keeps a node's name from breaking out of its comment.
                comments = "".join(f"// node {label!a}\n" for label in dispatch.nodes)
                path = self._dump / f"{self._dumped:04d}_{dispatch.kernel}.wgsl"
                path.write_text(comments + dispatch.source, encoding="utf-8")
                self._dumped += 1
        except OSError as error:
            raise UsageError(f"The shaders cannot be written to {self._dump}: {error.strerror}.") from error
