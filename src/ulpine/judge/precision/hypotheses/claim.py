"""What a hypothesis claims, and the probes that several of them share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from ulpine.graph.cut import Subgraph
from ulpine.judge.bounds.node import node_bound
from ulpine.judge.bounds.screen import scale_of
from ulpine.judge.comparison import Tensors, pairs
from ulpine.judge.context import Context
from ulpine.judge.faults import Failure, Topic
from ulpine.judge.precision.arithmetic import Precision, is_float_tensor, is_small_whole
from ulpine.numerics.compare import finite_part, magnitude
from ulpine.numerics.formats import FLOAT16, Array, Format
from ulpine.ops import compute, has_products
from ulpine.ops.node import Node
from ulpine.ops.record import Call

_PARAMETER = 16  # elements: a constant this small is an exponent, an ε or a scale, and has to stay as it is
_VALUES, _MOST_PROBES = 32, 8  # a mean of fewer values is too unsteady, so a small result gets several probes
# Independent errors differ by √2 times their size. At this share, a steady error is at most thrice the noise.
_DECORRELATED = 0.45
_CHANCE = 8  # the errors that exceed a bound are the largest of many, and up to this many times the usual one


@dataclass(frozen=True)
class Claim:
    topic: Topic
    entries: Mapping[Node, Precision]
    probes: Sequence[Subgraph] = ()
    confirms: Callable[[Sequence[Tensors]], bool] = lambda _: True  # given what came of the probes


Hypothesis: TypeAlias = Callable[[Context, Failure], Iterable[Claim]]


def vanishing(context: Context, topic: Topic, entries: Mapping[Node, Precision], *probes: Subgraph) -> Claim:
    """The error must be gone on operands on which that arithmetic is harmless."""

    def confirms(runs: Sequence[Tensors]) -> bool:
        return all(context.is_right(probe, [got]) for probe, got in zip(probes, runs, strict=True))

    return Claim(topic, entries, probes, confirms)


def noise_like(
    context: Context, failure: Failure, topic: Topic, entries: Mapping[Node, Precision], format: Format
) -> Iterator[Claim]:
    """Moving the operands by a few steps of a format's grid draws its rounding errors anew. A fault stays as it was."""
    subgraph, assumed, rng = failure.subgraph, context.assuming(entries), np.random.default_rng(context.options.seed)
    movable = {
        name: x
        for name, x in subgraph.operands.items()
        if is_float_tensor(x) and (name in subgraph.feed or x.size > _PARAMETER) and not is_small_whole(x)
    }

    def nudged(x: Array) -> Array:
        moved = (x * (1 + 4 * format.u * (2 * rng.random(x.shape, np.float32) - 1))).astype(x.dtype)
        return np.where(np.isfinite(moved), moved, x)

    beyond = {c.name: c.shares > 1 for c in failure.comparisons if not c.misshapen and not c.passes}

    def confirms(runs: Sequence[Tensors]) -> bool:
        """Judged on the elements that need the claim, lest the noise of the others cover them."""
        before = errors_of(context, subgraph, failure.got, beyond)
        after = [errors_of(context, probe, got, beyond) for probe, got in zip(probes, runs, strict=True)]
        if any(errors.shape != before.shape for errors in after):
            return False
        was, now, change = (np.abs(errors).mean() for errors in (before, np.array(after), np.array(after) - before))
        is_anew = change > _DECORRELATED * max(was, now) and now > was / _CHANCE
        return bool(is_anew) and all(assumed.is_right(probe, [got]) for probe, got in zip(probes, runs, strict=True))

    values = sum(int(where.sum()) for where in beyond.values())
    count = min(-(-_VALUES // values), _MOST_PROBES) if movable and values else 0
    probes = [subgraph.with_operands({name: nudged(x) for name, x in movable.items()}) for _ in range(count)]
    if probes:
        yield Claim(topic, entries, probes, confirms)


def errors_of(context: Context, subgraph: Subgraph, got: Tensors, where: Mapping[str, Array] | None = None) -> Array:
    """The signed relative errors of the numbers in `got`, or of those `where` selects, in one vector."""
    errors = [np.zeros(1)]
    for output, value in context.monte_carlo(subgraph).exact.items():
        for name, mine, exact in pairs(output, got.get(output), value):
            chosen = np.ones(exact.shape, bool) if where is None else where.get(name, np.zeros(0))
            if mine.shape == exact.shape == chosen.shape and exact.dtype.kind not in "OUSc":
                errors.append(finite_part((mine.astype(np.float64) - exact) / scale_of(exact))[chosen])
    return np.concatenate(errors)


def has_sums(call: Call, precision: Precision) -> bool:
    """Nothing but a sum has a bound that grows with a narrower accumulator."""
    if has_products(call.node):
        return True
    result, plain = compute(call)[0], precision.declared
    if not isinstance(result.value, np.ndarray):
        return False
    return bool(np.any(node_bound(call, result, replace(plain, accumulator=FLOAT16)) > node_bound(call, result, plain)))


def float_operands(operands: Tensors) -> dict[str, Array]:
    return {name: x for name, x in operands.items() if is_float_tensor(x) and x.size > 1}


def level(context: Context, subgraph: Subgraph) -> Subgraph:
    """On inputs of one size and no pattern. The weights stay, so that a fault that needs them stays too."""
    rng = np.random.default_rng(context.options.seed)
    inputs = float_operands(subgraph.feed) or dict(list(float_operands(subgraph.operands).items())[:1])
    return subgraph.with_operands(
        {name: ((magnitude(x) or 1) * rng.uniform(-1, 1, x.shape)).astype(x.dtype) for name, x in inputs.items()}
    )
