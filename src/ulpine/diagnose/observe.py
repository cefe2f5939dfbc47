"""Getting every tensor of a model out of a backend, which works ahead while the nodes are judged."""

from __future__ import annotations

import math
import mmap
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property

import numpy as np

from ulpine.backends.protocol import Run
from ulpine.diagnose.bench import Bench, Outputs
from ulpine.errors import BackendError, NoReferenceError
from ulpine.graph.cut import Piece, cut, expose, static_names, upstream, with_dequantisers
from ulpine.graph.evaluate import call_of, declared_step, typed
from ulpine.graph.forecast import forecast
from ulpine.graph.model import Graph, Port
from ulpine.ops import prepare
from ulpine.ops.node import Node
from ulpine.ops.record import Value

# A runtime holds all exposed tensors at once, so a model whose tensors exceed this is exposed a stage at a time.
STAGE_BYTES = 2**27
_WEIGHT_SHARE = 1 / 8  # weights count too, but less: the runtime has to hold all of them for the untouched run anyway


class Observer:
    def __init__(self, bench: Bench, model: Piece, untouched: Graph, repeat: int) -> None:
        self.notes: list[str] = []
        self._bench = bench
        self._model = model
        self._untouched = Piece(untouched, model.feed)
        self._repeat = repeat
        self._known = {name: typed(value) for name, value in model.operands.items()}
        self._pool = ThreadPoolExecutor(1)
        self._stages = [(nodes, self._pool.submit(self._expose, nodes)) for nodes in _stages(model)]
        self._last = self._pool.submit(lambda: self._whole)

    def __enter__(self) -> Observer:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def nodes(self) -> Iterator[tuple[Node, list[Value]]]:
        """Each node with the backend's outputs for it. Raises `BackendError` if the model does not run at all."""
        prepare(self._model.graph.nodes)
        seen = [self._model.graph.weights]
        for nodes, future in self._stages:
            for outputs in seen:
                _page_out(outputs.values())
            seen.append(future.result())
            for node in nodes:
                yield node, [seen[-1].get(name) for name in node.outputs]

    def untouched(self) -> Run | BackendError:
        return self._last.result()

    @cached_property
    def _whole(self) -> Run | BackendError:
        try:
            return self._bench.run(self._untouched, self._repeat)
        except BackendError as error:
            return error

    @cached_property
    def _static(self) -> frozenset[str]:
        return static_names(self._model.graph)

    def _expose(self, nodes: Sequence[Node]) -> Outputs:
        try:
            graph = self._model.graph
            piece = self._model if len(nodes) == len(graph.nodes) else self._cut(with_dequantisers(graph, nodes))
            outputs = self._bench.run(Piece(expose(piece.graph), piece.feed)).outputs[0]
        except BackendError as error:
            if isinstance(self._whole, BackendError):
                raise self._whole from None
            self.notes.append(f"Some nodes ran one by one, since the backend fails with their tensors exposed: {error}")
            return self._one_by_one(nodes)
        self._known.update((name, typed(value)) for name, value in outputs.items())
        return outputs

    def _one_by_one(self, nodes: Sequence[Node]) -> Outputs:
        observed: dict[str, Value] = {}
        for node in nodes:
            with suppress(BackendError):
                outputs = self._bench.run(self._cut([node])).outputs[0]
                observed.update(outputs)
                self._known.update((name, typed(value)) for name, value in outputs.items())
        return observed

    def _cut(self, nodes: Collection[Node]) -> Piece:
        self._require(nodes)
        return cut(self._model.graph, nodes, self._known, self._static)

    def _require(self, nodes: Collection[Node]) -> None:
        """Takes from the reference any operand of these nodes that the backend did not deliver."""
        graph, own = self._model.graph, {name for node in nodes for name in node.writes}
        missing = [name for node in nodes for name in node.reads if name not in own and name not in self._known]
        try:
            for node in sorted(upstream(graph, missing, stop=self._known), key=graph.position.__getitem__):
                self._known.update(zip(node.outputs, declared_step(call_of(node, self._known)), strict=False))
        except NoReferenceError as error:
            raise BackendError(f"it did not deliver {missing[0]}") from error


def _stages(model: Piece) -> list[Sequence[Node]]:
    """The nodes in runs whose tensors, as far as they can be foreseen, fit into a stage."""
    graph, ports = model.graph, forecast(model.graph, model.feed)
    sizes = {name: value.nbytes for name, value in model.feed.items() if isinstance(value, np.ndarray)}
    stages: list[list[Node]] = [[]]
    total = 0.0
    for node in graph.nodes:
        if total > STAGE_BYTES:
            stages.append([])
            total = 0
        stages[-1].append(node)
        guess = max((sizes.get(name, 0) for name in node.reads), default=0)  # as large as what it is made from
        sizes.update((name, _size(ports.get(name), guess)) for name in node.writes)
        total += sum(sizes[name] for name in node.writes)
        total += _WEIGHT_SHARE * sum(graph.weights[name].nbytes for name in node.reads if name in graph.weights)
    return list(stages)


def _size(port: Port | None, guess: int) -> int:
    if port is None or port.dtype is None or port.shape is None:
        return guess
    sizes = [size for size in port.shape if isinstance(size, int)]
    known = math.prod(sizes) * port.dtype.itemsize
    return known if len(sizes) == len(port.shape) else max(known, guess)


def _page_out(values: Iterable[Value]) -> None:
    """Lets the system reclaim the memory of tensors that are mapped from a file. They can still be read."""
    if hasattr(mmap, "MADV_DONTNEED"):  # Windows trims a process's mapped pages by itself
        for mapping in filter(None, set(map(_mapping_of, values))):
            mapping.madvise(mmap.MADV_DONTNEED)


def _mapping_of(value: Value) -> mmap.mmap | None:
    while isinstance(value, np.ndarray):
        value = value.base
    return value if isinstance(value, mmap.mmap) and memoryview(value).readonly else None  # else changes would be lost
