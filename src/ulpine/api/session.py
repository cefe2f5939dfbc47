"""`ulpine.Session`."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ulpine.backends import Identity, open_program
from ulpine.backends.spec import parse
from ulpine.engine.device_array import DeviceArray, fetched
from ulpine.errors import UsageError
from ulpine.graph.given import Given, fit_inputs, fits, names_text
from ulpine.graph.load import ModelSource, load_model
from ulpine.graph.model import Graph, Port
from ulpine.numerics.formats import Array
from ulpine.ops.record import Value

if TYPE_CHECKING:
    from ulpine.engine import KernelTime

_READING_FILES = ("onnxruntime", "openvino")  # these are given a path, and load the weights themselves


class Session:
    """A model built once, in this process, to be run many times. Nothing is judged.

    Raises `UsageError` for a bad model, backend or feed, and `BackendError` if the runtime refuses.
    """

    def __init__(self, model: ModelSource, on: str = "wgpu") -> None:
        with ThreadPoolExecutor(1) as background:
            loading = background.submit(_loaded, model, on)
            self._program = open_program(on, loading)
        self._graph = loading.result()

    @property
    def graph(self) -> Graph:
        """The model as Ulpine has read it."""
        return self._graph

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The name, type and shape of each input."""
        return self._graph.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._graph.outputs

    @property
    def identity(self) -> Identity:
        """The runtime, version, device and driver that really run."""
        return self._program.identity

    @property
    def on_cpu(self) -> tuple[str, ...]:
        """The nodes that a GPU backend leaves to the CPU."""
        return self._program.on_cpu

    def run(self, feed: Given, keep: Iterable[str] = ()) -> dict[str, Value]:
        """The outputs by name. The feed may take any form that `check` takes, but must be whole.

        wgpu leaves the outputs named in `keep` on the GPU. They can be fed to a later run, or read with `np.asarray`.
        """
        kept = frozenset([keep] if isinstance(keep, str) else keep)
        if kept and (unknown := kept.difference(port.name for port in self.outputs)):
            names = names_text([port.name for port in self.outputs])
            raise UsageError(f"The model has no output {min(map(str, unknown))!r} to keep; choose from {names}.")
        return self._program.run(self._validated(feed), kept)

    def profile(self, feed: Given) -> list[KernelTime]:
        """The time of each of the engine's kernels, in the order in which they run."""
        return list(self._program.profile(self._validated(feed)))

    def _validated(self, feed: Given) -> dict[str, Value]:
        ports = self._graph.inputs
        if isinstance(feed, dict) and len(feed) == len(ports) and all(_is_ready(feed.get(p.name), p) for p in ports):
            return feed
        fitted: dict[str, Value] = {}
        if isinstance(feed, Mapping):  # fitting would copy an array from the GPU
            fitted = {p.name: x for p in ports if isinstance(x := feed.get(p.name), DeviceArray) and _is_ready(x, p)}
            feed = {name: fetched(value) for name, value in feed.items() if name not in fitted}
        fitted |= {name: entry.value for name, entry in fit_inputs(self._graph, feed).items()}
        if missing := [port.name for port in ports if port.name not in fitted]:
            raise UsageError(f"The feed lacks {names_text(missing)}; give a value for every input.")
        return fitted


def _loaded(model: ModelSource, on: str) -> Graph:
    """External weights are mapped from files that may be overwritten while the session lives, so they are copied."""
    graph = load_model(model)
    if parse(on).name in _READING_FILES:
        return graph
    return replace(graph, weights={name: _unmapped(weight) for name, weight in graph.weights.items()})


def _unmapped(weight: Array) -> Array:
    owner: object = weight
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap):
        weight = weight.copy()
        weight.flags.writeable = False
    return weight


def _is_ready(value: Value, port: Port) -> bool:
    is_dense = value.flags.c_contiguous if isinstance(value, np.ndarray) else isinstance(value, DeviceArray)
    return is_dense and value.dtype == port.dtype and fits(value.shape, port)
