"""Roundings of a long sum that all fall the same way, as they do when its terms repeat."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ulpine.judge.context import Context, is_lone
from ulpine.judge.faults import Failure
from ulpine.judge.precision.hypotheses.claim import Claim, level, vanishing


def correlated_rounding(context: Context, failure: Failure) -> Iterator[Claim]:
    if is_lone(failure.subgraph):
        entries = {node: replace(context.precision[node], correlated=True) for node in failure.subgraph.graph.nodes}
        yield vanishing(context, "correlated", entries, level(context, failure.subgraph))
