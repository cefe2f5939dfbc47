"""A product with quantised weights, for which the runtime quantises the activations too, to use an integer kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ulpine.graph.cut import Piece as Subgraph
from ulpine.graph.cut import static_names
from ulpine.judge.causes.mutations import cause_of
from ulpine.judge.causes.patterns import has_sign_of_fault
from ulpine.judge.comparison import Tensors
from ulpine.judge.context import Context
from ulpine.judge.faults import Failure
from ulpine.judge.precision.hypotheses.claim import Claim, vanishing
from ulpine.numerics.formats import BFLOAT16, Array, is_float
from ulpine.ops.record import Call
from ulpine.ops.traits import Trait, has, summed_axis


def is_quantised_product(subgraph: Subgraph) -> bool:
    """Whether it is one product of an input with 8-bit codes, and perhaps the nodes that unpack those."""
    *makers, last = subgraph.graph.nodes
    static = static_names(subgraph.graph)
    has_codes = any(x.dtype.itemsize == 1 and x.ndim for x in subgraph.graph.weights.values())
    is_product = has(last, Trait.MATRIX) and last.inputs[0] in subgraph.feed
    return is_product and has_codes and all(static.issuperset(node.writes) for node in makers)


def quantised_product(context: Context, failure: Failure) -> Iterator[Claim]:
    """Its activations may be rounded to 8 bits, and its weights unpacked into bf16. The probes keep only the latter."""
    subgraph, last = failure.subgraph, failure.subgraph.graph.nodes[-1]
    if not is_quantised_product(subgraph):
        return
    x, own = subgraph.feed[last.inputs[0]], context.precision[last]
    exact = _exact_in_int8(Call(last, [x], [x.dtype]), context.options.seed)
    probes = [subgraph.with_operands({last.inputs[0]: values}) for values in exact]
    yield vanishing(context, "exact-int8", {last: replace(own, int8=True)}, *probes)
    narrow = replace(own, operands=BFLOAT16, storage=BFLOAT16, proof="unpacked")

    def confirms(runs: Sequence[Tensors]) -> bool:
        left = [
            Failure(p, got, c, context.is_wrong)
            for p, got in zip(probes, runs, strict=True)
            if (c := context.is_wrong(p, got))
        ]
        is_rounding = not any(has_sign_of_fault(cause_of(context, failed)) for failed in left)
        return is_rounding and vanishing(context.assuming({last: narrow}), "unpacked", {}, *probes).confirms(runs)

    for entry in (narrow, replace(narrow, int8=True)):
        yield Claim("unpacked", {last: entry}, probes, confirms)


def _exact_in_int8(call: Call, seed: int) -> list[Array]:
    """Activations that no choice of scale rounds: zero and one other value, or one code to a row.

    Between them they reach every channel and both signs, and a code other than the zero point.
    """
    x = call.values[0]
    if is_float(x.dtype):
        ones = np.random.default_rng(seed).integers(0, 2, x.shape)
        return [ones.astype(x.dtype), (ones - 1).astype(x.dtype)]
    return [np.broadcast_to(end(x, summed_axis(call), keepdims=True), x.shape).copy() for end in (np.min, np.max)]
