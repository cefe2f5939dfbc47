"""What a suite is made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from ulpine.checkup.outcomes import Outcome
from ulpine.checkup.sketch import OPSET, Tensor, piece_of
from ulpine.graph.cut import Subgraph
from ulpine.ops.record import Value

# Adds to the judge's outcome. It is given the outputs of the untouched graph, and is not called if there are none.
Review: TypeAlias = Callable[[Outcome, Mapping[str, Value]], Outcome]


@dataclass(frozen=True)
class Case:
    group: str  # a row of the report: an operator, a layer or a kind of edge
    name: str  # unique in its suite, and the same for every seed
    piece: Subgraph
    review: Review | None = None
    # The rest of a repro script, after `run`, for a case whose right outputs cannot be written down.
    script: str = ""


def sketched(group: str, detail: str, *outputs: Tensor, opset: int = OPSET) -> Case:
    return Case(group, f"{group}: {detail}" if detail else group, piece_of(*outputs, opset=opset))
