"""A graph built once in this process, for speed. A runtime that crashes takes the process with it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from ulpine.backends.adapters.base import Adapter
from ulpine.backends.endings import as_ulpine_error, using_scratch
from ulpine.backends.protocol import Loop
from ulpine.backends.results import labels_of
from ulpine.engine.device_array import fetched
from ulpine.errors import UsageError
from ulpine.graph.loop import HostLoop
from ulpine.graph.model import Graph
from ulpine.graph.save import WeightStore
from ulpine.ops.record import Value

T = TypeVar("T")


class LocalProgram:
    """See `Program`."""

    def __init__(self, adapter: Adapter, graph: Graph | Future[Graph]) -> None:
        self.identity = _calling(adapter.start)
        graph = graph.result() if isinstance(graph, Future) else graph
        self._adapter = adapter  # which may hold the device open
        # The folder lasts as long as the program, since runtimes map a model's weights instead of reading them.
        with using_scratch():
            self._scratch = tempfile.TemporaryDirectory(prefix="ulpine-", ignore_cleanup_errors=True)
            staged = adapter.stage(graph, WeightStore(Path(self._scratch.name)))
        self._built = _calling(adapter.build, staged)
        self._graph = graph

    @property
    def on_cpu(self) -> tuple[str, ...]:
        return labels_of(self._graph, self._built.on_cpu())

    def run(self, feed: Mapping[str, Value], keep: Collection[str] = ()) -> dict[str, Value]:
        if self._built.run_keeping:
            return _calling(self._built.run_keeping, feed, keep)
        outputs = _calling(self._built.run, {name: fetched(value) for name, value in feed.items()})
        return {name: value.copy() for name, value in outputs.items()} if self._built.reuses_memory else outputs

    def loop(self, carried: Mapping[str, str]) -> Loop:
        return self._built.loop(carried) if self._built.loop else HostLoop(self.run, carried)

    def profile(self, feed: Mapping[str, Value]) -> Any:
        if self._built.profile is None:
            raise UsageError(f"Ulpine cannot profile {self.identity.runtime}; use the backend wgpu.")
        return _calling(self._built.profile, feed)


def _calling(function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except Exception as error:
        raise as_ulpine_error(error) from error
