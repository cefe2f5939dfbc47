"""Normalisations. The gradients that have no rule are PyTorch's decompositions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ulpine.ops.aten.reductions import in_stages
from ulpine.ops.aten.rule import Updates, number, rule
from ulpine.ops.norms import affine, inverse_deviation, normalise
from ulpine.ops.summation import count, mean, total
from ulpine.ops.term import Term


@rule("native_layer_norm")
def layer_norm(x: Term, shape: Sequence[int], weight: Term | None, bias: Term | None, epsilon: float) -> list[Any]:
    norm = normalise(x, tuple(range(x.value.ndim - len(shape), x.value.ndim)), epsilon, weight, bias)
    return [norm.y, norm.centre, norm.inverse] if x.value.size else [x, None, None]


@rule("native_layer_norm_backward")
def layer_norm_backward(gradient: Term, x: Term, shape: Sequence[int], *arguments: Any) -> list[Term]:
    """Kernels may multiply x and its mean out apart, so the difference is rounded at the size of both."""
    centre, inverse, weight = (
        term and term.reshape(*size) for term, size in zip(arguments, ((-1, 1), (-1, 1), (-1,)), strict=False)
    )
    rows, each = (term.reshape(len(centre.value), math.prod(shape)) for term in (x, gradient))
    normal = affine(rows, centre, inverse, None, None)
    scaled = each * weight if weight else each
    of_x = (scaled - mean(scaled, (1,)) - normal * mean(scaled * normal, (1,))) * inverse

    def summed(terms: Term) -> Term:
        return in_stages(total(terms, (0,)), lambda: [terms.value[:, None]]).reshape(*shape)

    return [of_x.reshape(*x.value.shape), summed(each * normal), summed(each)]


@rule("native_group_norm")
def group_norm(x: Term, weight: Term | None, bias: Term | None, *sizes: Any) -> list[Term]:
    batch, channels, places, groups, epsilon = sizes
    weight, bias = (term and term.reshape(groups, channels // groups, 1) for term in (weight, bias))
    norm = normalise(x.reshape(batch, groups, channels // groups, places), (2, 3), epsilon, weight, bias)
    return [norm.y.reshape(*x.value.shape), norm.centre.reshape(batch, groups), norm.inverse.reshape(batch, groups)]


@rule("native_batch_norm _native_batch_norm_legit.default cudnn_batch_norm miopen_batch_norm")
def batch_norm(x: Term, *arguments: Any) -> Updates:
    *channels, training, momentum, epsilon = arguments
    weight, bias, centre, variance = (term and term.reshape(-1, *[1] * (x.value.ndim - 2)) for term in channels)
    if not training:
        return Updates([affine(x, centre, inverse_deviation(variance, epsilon), weight, bias)], {})
    axes = (0, *range(2, x.value.ndim))
    norm, terms = normalise(x, axes, epsilon, weight, bias), count(x.value, axes)
    fresh = {3: norm.centre, 4: norm.variance * number(terms / max(terms - 1, 1))}
    written = {
        index: (old * (number(1) - number(momentum)) + fresh[index][0] * number(momentum)).reshape(-1)
        for index, old in ((3, centre), (4, variance))
        if old
    }
    return Updates([norm.y, norm.centre.reshape(-1), norm.inverse.reshape(-1)], written)


rule("_native_batch_norm_legit.no_stats")(lambda x, w, b, *rest: batch_norm(x, w, b, None, None, *rest))
rule("_batch_norm_with_update")(lambda *arguments: batch_norm(*arguments[:5], True, *arguments[5:]))
rule("_native_batch_norm_legit_no_training _batch_norm_no_update")(
    lambda *arguments: batch_norm(*arguments[:5], False, *arguments[5:])
)
