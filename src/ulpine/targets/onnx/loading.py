"""A sample as a whole feed for the model. Samples are loaded when they are needed, and not kept."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ulpine.graph.data.reader import Reader
from ulpine.graph.given import fit_expected, overridden
from ulpine.graph.inputs import Made, make
from ulpine.graph.model import Graph
from ulpine.graph.samples import Sample
from ulpine.graph.sizes import Shapes
from ulpine.graph.trials.sizes import other_size
from ulpine.ops.record import Value


@dataclass(frozen=True)
class Loaded:
    sample: Sample
    made: Made
    expected: Mapping[str, Value]

    @cached_property
    def other_size(self) -> Mapping[str, Value] | None:
        return other_size(self.made, self.made.recipe.seed)


@dataclass(frozen=True)
class Loader:
    graph: Graph
    reader: Reader
    shapes: Shapes | None
    seed: int

    def __call__(self, sample: Sample) -> Loaded:
        """Raises `UsageError` if the sample cannot be read, or does not suit the model."""
        given = self.reader.given(sample)
        graph = overridden(self.graph, given)
        made = make(graph, given, self.shapes, self.seed)
        return Loaded(sample, made, {} if sample.expected is None else fit_expected(graph, sample.expected))
