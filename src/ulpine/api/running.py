"""One run of a model, unjudged, as `ulpine run` makes it."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ulpine.backends import open_backend, open_program
from ulpine.errors import BackendError
from ulpine.report.execution import Execution

if TYPE_CHECKING:
    from ulpine.graph.model import Graph
    from ulpine.graph.sizes import Shapes
    from ulpine.ops.record import Value


@dataclass(frozen=True)
class Source:
    """What the inputs come from."""

    inputs: Path | None
    prompt: str | None
    shapes: Shapes
    preprocess: str | None
    tokenizer: str | None


def run_once(model: str, on: str, source: Source, timeout: float | None) -> Execution:
    """Runs in a worker, so that a crash or a hang becomes a `BackendError`."""
    with closing(open_backend(on, timeout=timeout)) as backend:
        graph, feed, phrases = _prepare(model, source)
        identity = backend.identity()
        run = backend.run(graph, feed)
    outputs = run.outputs[0]
    for port in graph.outputs:
        if port.name not in outputs:
            raise BackendError(f"it did not deliver the output {port.name!r}")
    return Execution(graph.name, on, identity, run.on_cpu, phrases, outputs)


def profile_once(model: str, on: str, source: Source) -> Execution:
    """Runs in this process, where the engine's timestamps can be read."""
    graph, feed, phrases = _prepare(model, source)
    program = open_program(on, graph)
    outputs = program.run(feed)  # first, so that compiling is over when the timing starts
    return Execution(graph.name, on, program.identity, program.on_cpu, phrases, outputs, program.profile(feed))


def _prepare(model: str, source: Source) -> tuple[Graph, dict[str, Value], tuple[str, ...]]:
    from ulpine.graph.data.reader import Reader
    from ulpine.graph.load import load_model
    from ulpine.graph.samples import Sample
    from ulpine.targets.onnx.loading import Loader

    graph = load_model(model)
    load = Loader(graph, Reader(graph, model, source.preprocess, source.tokenizer), source.shapes, seed=0)
    made = load(Sample("", source.inputs, prompt=source.prompt)).made
    return made.graph, dict(made.feed), made.phrases
