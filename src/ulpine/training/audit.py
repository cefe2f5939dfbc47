"""The full audit of one step: the judge's, with the results that training really got as the untouched run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ulpine.backends import Backend, Identity, Program, Remedy, Run, open_program
from ulpine.backends.adapters import adapter_for
from ulpine.backends.spec import parse
from ulpine.graph.model import Graph
from ulpine.judge.options import Options
from ulpine.judge.results import Finding
from ulpine.ops.record import Value
from ulpine.targets.onnx.derived import retold
from ulpine.targets.onnx.examine import examine
from ulpine.training.step import Arrays


@dataclass(frozen=True, eq=False)
class Witness:
    """One step as it ran: every input of its graph, and every output."""

    feed: Arrays
    outputs: Arrays


def audit(
    graph: Graph, witness: Witness, backend: Backend, allow: frozenset[str], out: Path | None = None
) -> tuple[Finding, ...]:
    """The findings that count, the gravest first."""
    options = Options(repeat=1, allow=allow, out=out)
    (result,) = examine(graph, witness.feed, [_Witnessed(backend, graph, witness, out is not None)], options)
    return tuple(finding for finding in retold(result, graph).findings if not finding.allowed)


def condemns(findings: Sequence[Finding]) -> bool:
    return any(finding.verdict != "undecided" for finding in findings)


def blames_backend(findings: Sequence[Finding]) -> bool:
    return any(finding.verdict in ("wrong", "imprecise") for finding in findings)


class InProcess:
    """A `Backend` on this process's own device. What it builds of the step's whole graph, it keeps."""

    def __init__(self, spec: str, graph: Graph) -> None:
        self._adapter, self._graph = adapter_for(parse(spec)), graph
        self._whole: dict[tuple[str, ...], Program] = {}  # by outputs

    @property
    def spec(self) -> str:
        return str(self._adapter.spec)

    def program(self, graph: Graph) -> Program:
        if graph.nodes is not self._graph.nodes or graph.weights is not self._graph.weights:
            return open_program(self.spec, graph)
        outputs = tuple(port.name for port in graph.outputs)
        if outputs not in self._whole:
            self._whole[outputs] = open_program(self.spec, graph)
        return self._whole[outputs]

    def identity(self) -> Identity:
        return self.program(self._graph).identity

    def run(self, graph: Graph, feed: Mapping[str, Value], repeat: int = 1) -> Run:
        program = self.program(graph)
        return Run([program.run(feed) for _ in range(repeat)], program.on_cpu)

    def remedies(self) -> Sequence[Remedy]:
        return self._adapter.remedies()

    def script(self, graph: Graph | None = None) -> str:
        return self._adapter.script() if graph is None else self._adapter.script_for(graph)

    def close(self) -> None:
        self._whole.clear()


@dataclass(frozen=True)
class _Witnessed:
    """A backend whose run of the whole step is the one on record."""

    backend: Backend
    graph: Graph
    witness: Witness
    seeks_remedies: bool

    @property
    def spec(self) -> str:
        return self.backend.spec

    def identity(self) -> Identity:
        return self.backend.identity()

    def run(self, graph: Graph, feed: Mapping[str, Value], repeat: int = 1) -> Run:
        if graph is self.graph and feed is self.witness.feed:
            return Run([self.witness.outputs] * repeat)
        return self.backend.run(graph, feed, repeat)

    def remedies(self) -> Sequence[Remedy]:
        return self.backend.remedies() if self.seeks_remedies else ()

    def script(self, graph: Graph | None = None) -> str:
        return self.backend.script(graph)

    def close(self) -> None:
        """The backend is its owner's to close."""
