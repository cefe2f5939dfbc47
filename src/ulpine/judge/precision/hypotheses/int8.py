"""A product with quantised weights, for which the runtime quantises the activations too, to use an integer kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ulpine.graph.cut import Subgraph, static_names
from ulpine.judge.causes.mutations import cause_of
from ulpine.judge.causes.patterns import has_sign_of_fault
from ulpine.judge.comparison import Tensors
from ulpine.judge.context import Context, is_lone
from ulpine.judge.faults import Failure
from ulpine.judge.precision.arithmetic import Precision
from ulpine.judge.precision.hypotheses.claim import Claim, noise_like, vanishing
from ulpine.judge.precision.proof import grid_of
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
    subgraph, last = failure.subgraph, failure.subgraph.graph.nodes[-1]
    if not is_quantised_product(subgraph):
        return
    name, own = last.inputs[0], context.precision[last]
    x = subgraph.feed[name]
    call = Call(last, [x], [x.dtype])
    probes = [subgraph.with_operands({name: values}) for values in _exact_in_int8(call, context.options.seed)]
    yield vanishing(context, "exact-int8", {last: replace(own, int8=True)}, *probes)

    def leaves_noise(entry: Precision, runs: Sequence[Tensors]) -> bool:
        """Whether what is left on those probes is within the rounding of `entry`, and has no pattern."""
        shown = ((probe, got, context.is_wrong(probe, got)) for probe, got in zip(probes, runs, strict=False))
        left = (Failure(probe, got, comparisons, context.is_wrong) for probe, got, comparisons in shown if comparisons)
        is_within = all(
            context.assuming({last: entry}).is_right(p, [got]) for p, got in zip(probes, runs, strict=False)
        )
        return is_within and not any(has_sign_of_fault(cause_of(context, failed)) for failed in left)

    # The weights may be unpacked into bf16, which activations that pick one weight each bring to light.
    narrow = replace(own, operands=BFLOAT16, storage=BFLOAT16, proof="unpacked")
    picking = subgraph.with_operands({name: _one_hot(call)})

    def shows_bf16(runs: Sequence[Tensors]) -> bool:
        seen = context.judge_alone(picking, runs[-1]).precision.format if is_lone(picking) else None
        is_shown = BFLOAT16 in (seen, grid_of(context.compare(picking, runs[-1])), *context.precision.formats)
        return is_shown and leaves_noise(narrow, runs)

    for entry in (narrow, replace(narrow, int8=True)):
        yield Claim("unpacked", {last: entry}, [*probes, picking], shows_bf16)

    # A kernel that looks up sums of activations in a table rounds those to 8 bits, which no input escapes.
    tabled = replace(own, int8=True, proof="noise-like")
    for claim in noise_like(context, failure, "noise-like", {last: tabled}, BFLOAT16):

        def confirms(runs: Sequence[Tensors], claim: Claim = claim) -> bool:
            return leaves_noise(tabled, runs) and claim.confirms(runs[len(probes) :])

        yield replace(claim, probes=[*probes, *claim.probes], confirms=confirms)


def _one_hot(call: Call) -> Array:
    x: Array = np.zeros_like(call.values[0])
    np.moveaxis(x, summed_axis(call), 0)[0] = 1
    return x


def _exact_in_int8(call: Call, seed: int) -> list[Array]:
    """Activations that no choice of scale rounds: zero and one other value, or one code to a row.

    Between them they reach every channel and both signs, and a code other than the zero point.
    """
    x = call.values[0]
    if is_float(x.dtype):
        ones = np.random.default_rng(seed).integers(0, 2, x.shape)
        return [ones.astype(x.dtype), (ones - 1).astype(x.dtype)]
    return [np.broadcast_to(end(x, summed_axis(call), keepdims=True), x.shape).copy() for end in (np.min, np.max)]
