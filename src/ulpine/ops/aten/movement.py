"""Operators that make tensors or move their elements. Views need no rule: `layout.py` reads them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.ops.aten.pointwise import where
from ulpine.ops.aten.rule import axes_of, literal, number, rule
from ulpine.ops.term import Term, concatenated

rule("clone _to_copy lift_fresh_copy", "like")(lambda x: x)
rule("copy", "like")(lambda x, source: source.broadcast(x.value.shape))
rule("flip", "like")(lambda x, dims: x.moved(lambda a: np.asarray(np.flip(a, axes_of(x, dims)))) if dims else x)


def filled(shape: Sequence[int], value: Any) -> Term:
    return (value if isinstance(value, Term) else literal(value)).broadcast(shape)


rule("full", "held")(filled)
rule("scalar_tensor", "held")(lambda value: filled((), value))
rule("fill full_like", "like")(lambda x, value: filled(x.value.shape, value))
rule("new_full", "like")(lambda _, shape, value: filled(shape, value))
# Memory that nothing has written is never judged. It reads as zeros, for the formulas that fill it in parts.
rule("zeros empty empty_strided empty_permuted _efficientzerotensor", "held")(lambda shape, *_: filled(shape, 0.0))
rule("zero zeros_like empty_like", "like")(lambda x: filled(x.value.shape, 0))
rule("new_zeros new_empty new_empty_strided", "like")(lambda _, shape, *__: filled(shape, 0))
rule("ones", "held")(lambda shape: filled(shape, 1.0))
rule("ones_like", "like")(lambda x: filled(x.value.shape, 1))
rule("new_ones", "like")(lambda _, shape: filled(shape, 1))


@rule("arange", "held")
def arange(*bounds: Any, step: Any = 1) -> Term:
    start, end, step = (0, *bounds, step) if len(bounds) == 1 else (*bounds, step)[:3]
    if all(isinstance(bound, int) for bound in (start, end, step)):
        return Term(np.arange(start, end, step))
    counts = Term(np.arange(math.ceil((end - start) / step), dtype=np.float64))
    y = number(start) + counts * number(step)
    return Term(y.value, (y,), lambda error: 2 * error, lambda _: 0.0)  # a vector's lanes add to a rounded start


@rule("cat", "held")
def cat(tensors: Sequence[Term], dim: int = 0) -> Term:
    kept = [x for x in tensors if x.value.shape != (0,)] or tensors  # an empty vector joins anything
    if len({x.value.dtype for x in kept}) > 1:
        kept = [x.moved(lambda a: a.astype(np.float64)) if x.value.dtype.kind not in "iub" else x for x in kept]
    return concatenated(kept, dim)


@rule("constant_pad_nd", "like")
def constant_pad(x: Term, pad: Sequence[int], value: Any = 0) -> Term:
    widths = [(0, 0)] * (x.value.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]

    def padded(a: Array) -> Array:
        grown = np.pad(a, np.maximum(widths, 0)) if widths else a
        cuts = (slice(max(-low, 0), n + min(high, 0)) for n, (low, high) in zip(grown.shape, widths, strict=True))
        return np.asarray(grown[tuple(cuts)])

    y = x.moved(padded)
    return where(Term(padded(np.ones(x.value.shape, bool))), y, literal(value)) if value else y


@rule("repeat", "like")
def repeat(x: Term, repeats: Sequence[int]) -> Term:
    return x.moved(lambda a: np.tile(a, repeats))


@rule("roll", "like")
def roll(x: Term, shifts: Sequence[int], dims: Sequence[int] = ()) -> Term:
    return x.moved(lambda a: np.roll(a, shifts, tuple(dims) or None)) if x.value.ndim else x


rule("tril", "like")(lambda x, diagonal=0: x.moved(lambda a: np.tril(a, diagonal)))
rule("triu", "like")(lambda x, diagonal=0: x.moved(lambda a: np.triu(a, diagonal)))
rule("repeat_interleave.Tensor", "like")(lambda n, **_: Term(np.repeat(np.arange(n.value.size), n.value)))
rule("nonzero", "held")(lambda x: Term(np.argwhere(x.value != 0)))
rule("equal", "held")(lambda a, b: Term(np.asarray(np.array_equal(a.value, b.value))))


@rule("masked_select", "like")
def masked_select(x: Term, mask: Term) -> Term:
    shape = np.broadcast_shapes(x.value.shape, mask.value.shape)
    return x.broadcast(shape)[np.broadcast_to(mask.value != 0, shape)]
