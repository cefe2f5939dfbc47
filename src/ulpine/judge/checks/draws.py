"""A random node that draws wrongly. No stored value is the right one, so its repro compares distributions."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ulpine.graph.cut import Subgraph
from ulpine.judge.causes.patterns import pattern_of
from ulpine.judge.comparison import Comparison, Comparisons, Tensors, worst_of
from ulpine.judge.context import Context
from ulpine.judge.faults import Cause, Failure, Fault, cause
from ulpine.numerics.script_checks import disparity

# A disparity scatters by 0.15 from draw to draw, so one of this size exceeds 1 whenever the script is run.
_PLAIN = 1.75
_SAMPLES = 2**13  # enough to show shares that are off by an eighth


def draw_fault(context: Context, failure: Failure, evidence: Cause) -> Fault:
    """It has a repro if its values, in any order, show the fault plainly."""

    def is_plainly_wrong(subgraph: Subgraph, got: Tensors) -> Comparisons | None:
        comparisons = context.is_wrong(subgraph, got)
        return comparisons if comparisons and any(map(_is_plain, comparisons)) else None

    (node,), failed = failure.subgraph.graph.nodes, worst_of(failure.comparisons)
    why = pattern_of(failed)
    if why.topic not in ("shape", "factor"):  # any other pattern is against a draw that it need not have made
        why = cause("distribution", op=node.op)
    shown = next(filter(None, (context.failure(v, is_plainly_wrong) for v in _variants(failure.subgraph))), None)
    return Fault("wrong", "node", (node,), why, (cause("moments", got=failed.got, exact=failed.exact), evidence), shown)


def _is_plain(comparison: Comparison) -> bool:
    return comparison.misshapen or disparity(comparison.got, comparison.exact, comparison.allowance) > _PLAIN


def _variants(subgraph: Subgraph) -> Iterator[Subgraph]:
    """Itself, and then with many elements that are all drawn alike: opposite errors may cancel in a mixture."""
    yield subgraph
    for name in subgraph.graph.nodes[0].inputs[:1]:
        x = subgraph.operands[name]
        if x.ndim and x.size:
            shape = (len(x) * -(-_SAMPLES // x.size), *x.shape[1:])
            yield from (subgraph.with_operands({name: np.full(shape, level, x.dtype)}) for level in (x.max(), x.min()))
