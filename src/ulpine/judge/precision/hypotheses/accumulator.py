"""Sums that are accumulated in float16."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ulpine.judge.comparison import TOO_WIDE, Comparison, worst_of
from ulpine.judge.context import Context, is_lone, lone_call
from ulpine.judge.faults import Failure
from ulpine.judge.precision.hypotheses.claim import Claim, float_operands, has_sums, noise_like, vanishing
from ulpine.judge.precision.proof import grid_of
from ulpine.numerics.formats import FLOAT16
from ulpine.ops import has_products

_OF_MEAN = 4.0  # noise of this many times a sum's mean error lets it pass in an order that is seven times worse
_UNSTEADY = 6.0  # a mean of n errors may fall short by this much over √n


def float16_accumulator(context: Context, failure: Failure) -> Iterator[Claim]:
    subgraph, failed = failure.subgraph, worst_of(failure.comparisons)
    nodes, is_declared = subgraph.graph.nodes, failed.dtype == np.float16
    is_stored = grid_of(failure.comparisons, context.precision.formats) is FLOAT16
    if not (is_declared or is_stored) or failed.error > TOO_WIDE:  # a sum that overflows or stalls is no imprecision
        return
    stored = {n: replace(context.precision[n], operands=FLOAT16, storage=FLOAT16, proof="on-grid") for n in nodes}
    context = context if is_declared else context.assuming(stored)
    entries = {node: replace(context.precision[node], accumulator=FLOAT16, narrow_steps=True) for node in nodes}
    if not is_lone(subgraph):
        entries = {node: replace(entry, scatter=entry.scatter / 4) for node, entry in entries.items()}
    elif has_sums(lone_call(subgraph, failure.got)[0], entries[nodes[0]]):
        scatter = _scatter(worst_of(context.assuming(entries).compare(subgraph, failure.got)))
        entries = {node: replace(entry, scatter=min(scatter, entry.scatter)) for node, entry in entries.items()}
        # Even float16 holds the partial sums of −1, 0 and 1 exactly.
        rng = np.random.default_rng(context.options.seed)
        operands = float_operands(subgraph.operands if has_products(nodes[0]) else subgraph.feed)
        whole = {name: rng.integers(-1, 2, x.shape).astype(x.dtype) for name, x in operands.items()}
        yield vanishing(context, "exact-sums", entries, subgraph.with_operands(whole))
        if has_products(nodes[0]):
            return
    else:
        return
    yield from noise_like(context, failure, "noise-like", entries, FLOAT16)


def _scatter(own: Comparison) -> float:
    """The bound grows with the sum's length far faster than its real error does, and would drown a faulty fusion. So
    the node's noise in a window is taken from its own result."""
    errors = own.shares[own.shares > 0]
    if not errors.size:
        return own.score
    return max(own.score / 2, _OF_MEAN * (1 + _UNSTEADY / errors.size**0.5) * float(errors.mean()))
