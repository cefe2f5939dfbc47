"""A fused kernel that takes its steps in 16 bits, though each of its nodes alone takes them in float32."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ulpine.judge.comparison import worst_of
from ulpine.judge.context import Context, is_lone
from ulpine.judge.faults import Failure
from ulpine.judge.precision.arithmetic import coarsest
from ulpine.judge.precision.hypotheses.claim import Claim, noise_like
from ulpine.numerics.formats import FLOAT32, format_of, is_float


def narrow_steps(context: Context, failure: Failure) -> Iterator[Claim]:
    nodes, dtype = failure.subgraph.graph.nodes, worst_of(failure.comparisons).dtype
    precision = context.precision.fused(nodes)
    format = coarsest(format_of(dtype) if is_float(dtype) else FLOAT32, precision.declared.storage)
    if format.bits < FLOAT32.bits and not is_lone(failure.subgraph):
        entries = {node: replace(context.precision[node], narrow_steps=True) for node in nodes}
        yield from noise_like(context, failure, "noise-like", entries, format)
