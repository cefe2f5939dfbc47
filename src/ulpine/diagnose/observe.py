"""Getting every tensor of a model out of a backend, which works ahead while the nodes are judged."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from ulpine.backends.protocol import Run
from ulpine.diagnose.bench import Bench, Outputs
from ulpine.diagnose.stages import is_sized, next_stage, page_out
from ulpine.errors import BackendError, NoReferenceError
from ulpine.graph.cut import Piece, cut, expose, static_names, upstream, with_dequantisers
from ulpine.graph.evaluate import call_of, declared_step, typed
from ulpine.graph.forecast import forecast
from ulpine.graph.model import Graph
from ulpine.ops import prepare
from ulpine.ops.node import Node
from ulpine.ops.record import Value
from ulpine.waiting import finished

_LOOK_AHEAD = 512  # nodes whose sizes are foreseen anew before a stage


@dataclass(frozen=True)
class _Stage:
    nodes: Sequence[Node]
    outputs: Outputs
    following: Future[_Stage] | None


class Observer:
    def __init__(self, bench: Bench, model: Piece, untouched: Graph, repeat: int) -> None:
        self.notes: list[str] = []
        self._bench = bench
        self._model = model
        self._untouched = Piece(untouched, model.feed)
        self._repeat = repeat
        self._known = {name: typed(value) for name, value in model.operands.items()}
        self._pool = ThreadPoolExecutor(1)
        self._ports = forecast(model.graph, model.feed)
        self._first = self._pool.submit(self._stage_from, 0)

    def __enter__(self) -> Observer:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def nodes(self) -> Iterator[tuple[Node, list[Value]]]:
        """Each node with the backend's outputs for it. Raises `BackendError` if the model does not run at all."""
        prepare(self._model.graph.nodes)
        seen = [self._model.graph.weights]
        future: Future[_Stage] | None = self._first
        while future:
            for outputs in seen:
                page_out(outputs.values())
            stage = finished(future).result()
            seen.append(stage.outputs)
            for node in stage.nodes:
                yield node, [stage.outputs.get(name) for name in node.outputs]
            future = stage.following

    def untouched(self) -> Run | BackendError:
        return finished(self._pool.submit(lambda: self._whole)).result()

    def _stage_from(self, start: int) -> _Stage:
        """Runs a stage, and orders what comes next: another one, or the untouched model."""
        graph = self._model.graph
        ahead = graph.nodes[start : start + _LOOK_AHEAD]
        if start and not all(is_sized(self._ports.get(name)) for node in ahead for name in node.writes):
            with suppress(BackendError):  # the tensors seen so far may settle sizes that depend on data
                piece = self._cut(ahead)
                self._ports.update(forecast(piece.graph, piece.feed))
        nodes = next_stage(graph, start, self._ports, self._known)
        outputs = self._expose(nodes)
        if (end := start + len(nodes)) < len(graph.nodes):
            return _Stage(nodes, outputs, self._pool.submit(self._stage_from, end))
        self._pool.submit(lambda: self._whole)
        return _Stage(nodes, outputs, None)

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
