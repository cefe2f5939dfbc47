"""The cases of every operator record, then the edges and the fusions at which runtimes tend to fail."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ulpine.checkup.case import Case
from ulpine.checkup.suites import attributes, edges, extremes, fusions, random
from ulpine.graph.cases import case_graphs
from ulpine.graph.cut import Subgraph
from ulpine.ops import records

FAMILIES = (*edges.FAMILIES, *attributes.FAMILIES, *extremes.FAMILIES, *fusions.FAMILIES)
_MOST_STEERING = 8  # numbers in a draw of sizes, axes or attributes; a larger draw is data


class _SameShapes(np.random.Generator):
    """Draws data by the seed, and shapes and attributes as seed 0 does.

    So a case's name means one thing in every report, and another seed compiles no new shaders.
    """

    def __init__(self, seed: int) -> None:
        super().__init__(np.random.PCG64(0))
        self._data = np.random.default_rng(seed)

    def _draw(self, method: str, arguments: Any, keywords: Any) -> Any:
        fixed = getattr(super(), method)(*arguments, **keywords)
        return fixed if np.size(fixed) <= _MOST_STEERING else getattr(self._data, method)(*arguments, **keywords)

    def standard_normal(self, *arguments: Any, **keywords: Any) -> Any:
        return self._draw("standard_normal", arguments, keywords)

    def uniform(self, *arguments: Any, **keywords: Any) -> Any:
        return self._draw("uniform", arguments, keywords)

    def integers(self, *arguments: Any, **keywords: Any) -> Any:
        return self._draw("integers", arguments, keywords)


def cases(seed: int) -> Iterator[Case]:
    for (domain, op), record in sorted(records().items()):
        if op not in random.OPERATORS:
            group = f"{domain}.{op}" if domain else op
            for number, (graph, feed) in enumerate(case_graphs(record, _SameShapes(seed)), 1):
                yield Case(group, f"{group}: case {number}", Subgraph(graph, feed))
    for family in FAMILIES:
        yield from family(np.random.default_rng(seed))
