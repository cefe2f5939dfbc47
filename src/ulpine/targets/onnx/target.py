"""A model on a backend as a `Target`. The backend works ahead on the next stage while the nodes of one are judged."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from ulpine.backends.protocol import Backend, Feed, Run
from ulpine.errors import BackendError, HangError, NoReferenceError
from ulpine.graph.cut import Subgraph, cut, expose, static_names, upstream, with_dequantisers
from ulpine.graph.evaluate import call_of, declared_step, typed
from ulpine.graph.forecast import forecast
from ulpine.graph.model import Graph, Port
from ulpine.judge.comparison import Tensors
from ulpine.numerics.paging import page_out
from ulpine.ops import prepare
from ulpine.ops.node import Node
from ulpine.ops.record import Value
from ulpine.targets.onnx.batches import batches, side_by_side
from ulpine.targets.onnx.stages import is_sized, next_stage
from ulpine.waiting import finished

_LOOK_AHEAD = 512  # nodes whose sizes are foreseen anew before a stage
_MOST_REFUSALS = 3  # of lone subgraphs, with none run: the backend then takes whole models only


@dataclass(frozen=True)
class _Stage:
    nodes: Sequence[Node]
    outputs: Tensors
    following: Future[_Stage] | None


class BackendTarget:
    is_live = True

    def __init__(
        self, backend: Backend, shader: bool, graph: Graph, unfolded: Graph, feed: Tensors, repeat: int
    ) -> None:
        """`graph` is the untouched model, and `unfolded` the same with the branches that it takes laid open."""
        self.shader = shader
        self.model = Subgraph(unfolded, dict(feed) if isinstance(feed, Feed) else feed)
        self.as_given = Subgraph(graph, feed)
        self.builds = 0
        self.notes: list[str] = []
        self._backend, self._graph, self._feed, self._repeat = backend, graph, feed, repeat
        self._known = {name: typed(value) for name, value in self.model.operands.items()}
        self._turn = threading.Lock()
        self._pool = ThreadPoolExecutor(1)
        self._refusals, self._runs_subgraphs = 0, False

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def record(self) -> Iterator[tuple[Node, list[Value]]]:
        ports = forecast(self.model.graph, self.model.feed)
        future: Future[_Stage] | None = self._pool.submit(self._stage_from, 0, ports)
        prepare(self.model.graph.nodes)
        seen = [self.model.graph.weights]
        while future:
            for outputs in seen:
                page_out(outputs.values())
            stage = finished(future).result()
            seen.append(stage.outputs)
            for node in stage.nodes:
                yield node, [stage.outputs.get(name) for name in node.outputs]
            future = stage.following

    @property
    def whole_run(self) -> Run | BackendError:
        return finished(self._pool.submit(lambda: self._whole)).result()

    @property
    def warmed(self) -> bool:
        return isinstance(run := self.whole_run, Run) and run.earlier > 0

    def untouched(self) -> Sequence[Tensors] | BackendError:
        return _outputs(self.whole_run)

    def rerun(self, exposed: Sequence[str], repeat: int, *, warm: bool) -> Sequence[Tensors] | BackendError:
        graph = self._graph if self._graph.producers.keys() >= {*exposed} else self.model.graph
        if added := {*exposed} - {port.name for port in graph.outputs}:
            graph = replace(graph, outputs=(*graph.outputs, *(Port(n) for n in exposed if n in added)), source=None)
        return _outputs(self._run(graph, self._feed if warm else dict(self._feed), repeat))

    def replay(self, subgraph: Subgraph, repeat: int = 1) -> Sequence[Tensors] | BackendError:
        return _outputs(self._run(subgraph.graph, subgraph.feed, repeat))

    def replay_all(self, subgraphs: Sequence[Subgraph]) -> list[Tensors | None]:
        runs: dict[int, Tensors | None] = {}
        for batch in batches(subgraphs):
            runs.update(zip(batch, self._replay_together([subgraphs[index] for index in batch]), strict=True))
        return [runs[index] for index in range(len(subgraphs))]

    def _replay_together(self, subgraphs: Sequence[Subgraph]) -> list[Tensors | None]:
        """A batch that fails is halved, so that one bad subgraph costs the others nothing."""
        if self._refusals >= _MOST_REFUSALS and not self._runs_subgraphs:
            return [None] * len(subgraphs)
        joined, names = side_by_side(subgraphs)
        runs = self.replay(joined)
        if not isinstance(runs, BackendError) and all(port.name in runs[0] for port in joined.graph.outputs):
            self._runs_subgraphs |= len(joined.graph.nodes) < len(self.model.graph.nodes)
            return [{own: runs[0][name] for own, name in mine.items()} for mine in names]
        if len(subgraphs) == 1 or isinstance(runs, HangError):
            self._refusals += 1
            return [None] * len(subgraphs)
        half = len(subgraphs) // 2
        return self._replay_together(subgraphs[:half]) + self._replay_together(subgraphs[half:])

    def _run(self, graph: Graph, feed: Tensors, repeat: int = 1) -> Run | BackendError:
        with self._turn:
            self.builds += 1
            try:
                return self._backend.run(graph, feed, repeat)
            except BackendError as error:
                return error

    @cached_property
    def _whole(self) -> Run | BackendError:
        return self._run(self._graph, self._feed, self._repeat)

    @cached_property
    def _static(self) -> frozenset[str]:
        return static_names(self.model.graph)

    def _stage_from(self, start: int, ports: Mapping[str, Port]) -> _Stage:
        """Runs a stage, and orders what comes next: another one, or the untouched model."""
        graph = self.model.graph
        ahead = graph.nodes[start : start + _LOOK_AHEAD]
        if start and not all(is_sized(ports.get(name)) for node in ahead for name in node.writes):
            with suppress(BackendError):  # the tensors seen so far may settle sizes that depend on data
                subgraph = self._cut(ahead)
                ports = {**ports, **forecast(subgraph.graph, subgraph.feed)}
        nodes = next_stage(graph, start, ports, self._known)
        outputs = self._expose(nodes)
        if (end := start + len(nodes)) < len(graph.nodes):
            return _Stage(nodes, outputs, self._pool.submit(self._stage_from, end, ports))
        self._pool.submit(lambda: self._whole)
        return _Stage(nodes, outputs, None)

    def _expose(self, nodes: Sequence[Node]) -> Tensors:
        graph = self.model.graph
        subgraph = self.model if len(nodes) == len(graph.nodes) else self._cut(with_dequantisers(graph, nodes))
        run = self._run(expose(subgraph.graph), subgraph.feed)
        if isinstance(run, BackendError):
            if isinstance(self._whole, BackendError):
                raise self._whole
            # A backend that takes whole models only can still expose a stage's tensors in one.
            names = [name for node in nodes for name in node.writes]
            runs = self.rerun(names, 1, warm=False) if subgraph is not self.model else run
            if isinstance(runs, BackendError):
                self.notes.append(
                    f"Some nodes ran one by one, since the backend fails with their tensors exposed: {run}"
                )
                return self._one_by_one(nodes)
            return self._learnt({name: runs[0][name] for name in names if name in runs[0]})
        return self._learnt(run.outputs[0])

    def _learnt(self, outputs: Tensors) -> Tensors:
        self._known.update((name, typed(value)) for name, value in outputs.items())
        return outputs

    def _one_by_one(self, nodes: Sequence[Node]) -> Tensors:
        observed: dict[str, Value] = {}
        for node in nodes:
            with suppress(BackendError):
                if not isinstance(runs := self.replay(self._cut([node])), BackendError):
                    observed.update(self._learnt(runs[0]))
        return observed

    def _cut(self, nodes: Collection[Node]) -> Subgraph:
        """Takes from the reference any operand of these nodes that the backend did not deliver."""
        graph, own = self.model.graph, {name for node in nodes for name in node.writes}
        missing = [name for node in nodes for name in node.reads if name not in own and name not in self._known]
        try:
            for node in sorted(upstream(graph, missing, stop=self._known), key=graph.position.__getitem__):
                self._known.update(zip(node.outputs, declared_step(call_of(node, self._known)), strict=False))
        except NoReferenceError as error:
            raise BackendError(f"it did not deliver {missing[0]}") from error
        return cut(graph, nodes, self._known, self._static)


def _outputs(run: Run | BackendError) -> Sequence[Tensors] | BackendError:
    return run if isinstance(run, BackendError) else run.outputs
