"""The two models of a comparison, and the inputs that both get."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ulpine.backends.runner import Runner
from ulpine.errors import UsageError
from ulpine.graph.acceptance import Candidate
from ulpine.graph.branches import Turn
from ulpine.graph.data.reader import Reader
from ulpine.graph.evaluate import stored
from ulpine.graph.given import names_text, shape_text
from ulpine.graph.inputs import Made, make
from ulpine.graph.model import Graph, Port
from ulpine.graph.samples import Sample
from ulpine.graph.sizes import Shapes
from ulpine.graph.trials.branches import turns_of
from ulpine.judge.comparison import Tensors
from ulpine.judge.results import SampleResult
from ulpine.numerics.formats import is_float


@dataclass(frozen=True)
class Feeds:
    """One sample, in the types of each model's inputs."""

    name: str
    original: Tensors
    changed: Tensors
    phrases: tuple[str, ...]
    turns: frozenset[Turn]  # the branches that the original takes
    score: Callable[[Runner], SampleResult] | None = None  # of a changed model, over a whole generated text

    @property
    def shapes(self) -> tuple[object, ...]:
        return tuple(getattr(value, "shape", None) for value in self.original.values())


class Models:
    def __init__(
        self, original: Graph, changed: Graph, readers: tuple[Reader, Reader], shapes: Shapes | None, seed: int
    ) -> None:
        """Raises `UsageError` unless the two take and give the same tensors. Their float types may differ."""
        for role in ("input", "output"):
            _require_alike(role, original, changed)
        self.original, self.changed, self.reader = original, changed, readers[0]
        self.text_model = readers[1].text_model  # the changed model's
        self._shapes, self.seed = shapes, seed
        ports = {port.name: port for port in changed.inputs}
        self._common = replace(original, inputs=tuple(_narrower(port, ports[port.name]) for port in original.inputs))

    def made(self, sample: Sample, seed: int | None = None) -> Made:
        """Raises `UsageError` if it cannot be read, or does not suit the models."""
        return make(self._common, self.reader.given(sample), self._shapes, self.seed if seed is None else seed)

    def feeds(self, name: str, inputs: Candidate) -> Feeds:
        types = {port.name: port.dtype for port in self.changed.inputs}
        changed = {key: stored(value, types[key]) for key, value in inputs.feed.items()}
        phrases = inputs.phrases if isinstance(inputs, Made) else ()
        return Feeds(name, inputs.feed, changed, phrases, frozenset(turns_of(inputs)))


def _require_alike(role: str, original: Graph, changed: Graph) -> None:
    before, after = ({port.name: port for port in getattr(graph, f"{role}s")} for graph in (original, changed))
    remedy = "compare a model with a changed copy of itself."
    if before.keys() != after.keys():
        lacking, extra = (
            [name for name in one if name not in other] for one, other in ((before, after), (after, before))
        )
        parts = [f"only {g.name} has {names_text(x)}" for g, x in ((original, lacking), (changed, extra)) if x]
        raise UsageError(f"The models' {role}s do not match: {', and '.join(parts)}; {remedy}")
    for name, port in before.items():
        if not _fit(port, after[name]):
            raise UsageError(
                f"The models' {role}s do not match: {name!r} is {_text(port)} in {original.name}, "
                f"and {_text(after[name])} in {changed.name}; {remedy}"
            )


def _fit(one: Port, other: Port) -> bool:
    kinds = {"f" if is_float(p.dtype) else p.dtype.kind for p in (one, other) if p.dtype is not None}
    if len(kinds) > 1 or (one.container is None) != (other.container is None):
        return False
    if one.shape is None or other.shape is None:
        return True
    sizes = zip(one.shape, other.shape, strict=False)
    return len(one.shape) == len(other.shape) and all(
        a == b or not isinstance(a, int) or not isinstance(b, int) for a, b in sizes
    )


def _narrower(one: Port, other: Port) -> Port:
    """A tool may have fixed a size that the original leaves open."""
    if one.shape is None or other.shape is None:
        return replace(one, shape=other.shape if one.shape is None else one.shape)
    return replace(
        one, shape=tuple(b if isinstance(b, int) else a for a, b in zip(one.shape, other.shape, strict=True))
    )


def _text(port: Port) -> str:
    if port.container is not None:
        return "no tensor"
    shape = "" if port.shape is None else shape_text(port.shape)
    return f"{'' if port.dtype is None else np.dtype(port.dtype).name} {shape}".strip()
