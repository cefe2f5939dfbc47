"""A Winograd or FFT convolution, whose error follows the size of an element's neighbours."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ulpine.judge.context import Context, is_lone, lone_call
from ulpine.judge.faults import Failure
from ulpine.judge.precision.hypotheses.claim import Claim, level, vanishing
from ulpine.ops.traits import Trait, has


def transformed_convolution(context: Context, failure: Failure) -> Iterator[Claim]:
    node = failure.subgraph.graph.nodes[0]
    if is_lone(failure.subgraph) and has(node, Trait.CONVOLVES):
        filters = lone_call(failure.subgraph, failure.got)[0].values[1]
        if max(filters.shape[2:]) > 1:
            entries = {node: replace(context.precision[node], transformed=True)}
            yield vanishing(context, "transformed", entries, level(context, failure.subgraph))
