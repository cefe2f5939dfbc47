"""A narrower format at steps that no rounding of the operands reproduces: inside an LSTM, or between fused nodes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ulpine.graph.cut import Subgraph
from ulpine.judge.comparison import worst_of
from ulpine.judge.context import Context, is_lone, lone_call
from ulpine.judge.faults import Failure, Topic
from ulpine.judge.precision.arithmetic import Precision, is_float_tensor
from ulpine.judge.precision.hypotheses.claim import Claim, errors_of, has_sums, noise_like
from ulpine.judge.precision.hypotheses.int8 import is_quantised_product
from ulpine.judge.precision.proof import NARROW_FORMATS, SAME_SIZE, grid_of
from ulpine.numerics.formats import FLOAT16, TF32, Array, Format, format_of, is_float
from ulpine.ops import has_products
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has, ranks, with_bodies


def narrow_format(context: Context, failure: Failure, *, known_only: bool = False) -> Iterator[Claim]:
    known, nodes = context.known_formats, failure.subgraph.graph.nodes
    # Behind a step any error is drawn anew with the inputs, so that this shows nothing of a new format.
    known_only |= any(has(node, Trait.QUANTISES) for node in nodes[:-1])
    if context.target.is_live and len(nodes) > 1:
        known, known_only = context.precision.formats, known_only or any(has(n, Trait.STEP) or ranks(n) for n in nodes)
    if is_lone(failure.subgraph) and context.judge_alone(failure.subgraph, failure.got).rounded:
        return  # its format is plain from its other elements, and does not explain these
    if format := grid_of(failure.comparisons, known):
        yield Claim("on-grid", _entries(context, failure, format, "on-grid"))
    elif (known or not known_only) and not is_quantised_product(failure.subgraph):  # which has sharper probes
        for format, entries in likely_formats(context, failure):
            if format in known or not known_only:
                yield from noise_like(context, failure, "noise-like", entries, format)


def likely_formats(context: Context, failure: Failure) -> list[tuple[Format, dict[Node, Precision]]]:
    """The formats whose rounding gives an error of about this size, the nearest first, each with what it assumes."""
    subgraph, known = failure.subgraph, context.known_formats
    dtypes = [*(x.dtype for x in subgraph.operands.values() if is_float_tensor(x)), worst_of(failure.comparisons).dtype]
    widest = max((format_of(dtype).bits for dtype in dtypes if is_float(dtype)), default=0)
    candidates = {f: _entries(context, failure, f, "noise-like") for f in NARROW_FORMATS if f.bits < widest}
    if not is_float(worst_of(failure.comparisons).dtype):  # flips are too few to have a size
        possible = [
            f for f in candidates if candidates[f] and (context.precision.declared.copies or _can_tip(f, subgraph))
        ]
        return [(f, candidates[f]) for f in sorted(possible, key=lambda f: (f not in known, -f.bits))]
    size, misfits = _size(errors_of(context, subgraph, failure.got)), {}
    for format in filter(candidates.get, candidates):
        narrow = context.assuming(candidates[format]).monte_carlo(subgraph).in_own_types
        ratio = size / (_size(errors_of(context, subgraph, narrow)) or np.inf)
        if 1 / SAME_SIZE < ratio < SAME_SIZE:
            misfits[format] = abs(np.log2(ratio))
    # TF32 and float16 have the same bits. Off float16's grid, it takes other evidence to call them float16.
    if TF32 in misfits and FLOAT16 in misfits:
        misfits[FLOAT16] = misfits[TF32] + 0.1
    near = [format for format in misfits if misfits[format] < min(misfits.values()) + 1.5]
    return [(f, candidates[f]) for f in sorted(near, key=lambda f: (f not in known, misfits[f]))]


def _can_tip(format: Format, subgraph: Subgraph) -> bool:
    """A format that holds all the operands of a node cannot tip its choices."""
    return not is_lone(subgraph) or not all(map(format.holds, filter(is_float_tensor, subgraph.operands.values())))


def _size(errors: Array) -> float:
    """A mean to which a few large errors add little: rounding touches every element, and a fault need not."""
    return float(np.sqrt(np.abs(errors)).mean() ** 2)


def _entries(context: Context, failure: Failure, format: Format, proof: Topic) -> dict[Node, Precision]:
    nodes = failure.subgraph.graph.nodes
    if format is not TF32:
        return {node: replace(context.precision[node], operands=format, storage=format, proof=proof) for node in nodes}
    if is_lone(failure.subgraph) and not has_products(nodes[0]):  # its products round each step's results anew
        is_compound = has_sums(lone_call(failure.subgraph, failure.got)[0], context.precision[nodes[0]])
        return {
            n: replace(context.precision[n], operands=TF32, storage=TF32, proof=proof) for n in nodes if is_compound
        }
    products = [inner for node in nodes for inner in with_bodies(node) if any(map(has_products, with_bodies(inner)))]
    return {node: replace(context.precision[node], operands=TF32, proof=proof) for node in products}
