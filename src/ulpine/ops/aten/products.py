"""Matrix products and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.ops import summation
from ulpine.ops.aten.pointwise import add, mul
from ulpine.ops.aten.reductions import in_stages, total
from ulpine.ops.aten.rule import each, literal, rule, wide
from ulpine.ops.conv import convolve, convolve_transposed, transposed_axes
from ulpine.ops.matmul import scaled_matmul
from ulpine.ops.sliding import sliding_axes, windows
from ulpine.ops.term import Term


@rule("addmm baddbmm", "held")
def product(bias: Term | None, a: Term, b: Term, out_dtype: Any = None, beta: Any = 1, alpha: Any = 1) -> Term:
    """beta·bias + alpha·a·b."""
    if a.value.dtype.kind in "iu":
        y = mul(Term(a.value.astype(np.int64) @ b.value.astype(np.int64)), literal(int(alpha)))
        return add(y, bias, int(beta)) if bias else y
    if a.value.dtype.kind == "c":
        raise ValueError("complex products are not known")
    return scaled_matmul(wide(a), b, alpha, wide(bias).scaled(beta) if bias and beta else None)


rule("mm bmm _int_mm", "held")(lambda a, b, out_dtype=None: product(None, a, b))
rule("mv", "held")(lambda a, b: product(None, b.reshape(1, -1), a.transpose(1, 0))[0])
rule("dot vdot", "held")(lambda a, b: product(None, a[None], b[:, None])[0, 0])


def _geometry(rank: int, groups: int, **settings: Sequence[int]) -> dict[str, Any]:
    """As the convolutions of `ops.conv` take it."""
    attrs = {name: each(values, rank) for name, values in settings.items()}
    return {**attrs, "pads": attrs["pads"] * 2, "group": groups}


def _forward(x: Term, w: Term, attrs: dict[str, Any], bias: Term | None = None) -> Term:
    return summation.products(partial(convolve, attrs=attrs), x, w, math.prod(w.value.shape[1:]), bias)


def _transposed(x: Term, w: Term, attrs: dict[str, Any], bias: Term | None = None) -> Term:
    axes, groups = transposed_axes(attrs, x.value.shape[2:], w.value.shape[2:]), attrs["group"]
    terms = math.prod(w.value.shape[2:]) * len(w.value) // groups
    bilinear, taps = partial(convolve_transposed, axes=axes, groups=groups), math.prod(w.value.shape[2:])

    def sizes() -> Array:
        """Of each tap's share, which is a sum over the channels."""
        inputs = x.value.reshape(len(x.value), groups, len(w.value) // groups, -1)
        shares = np.abs(w.value.reshape(groups, inputs.shape[2], -1).mT @ inputs)
        channels = groups * w.value.shape[1]
        picks = np.tile(np.eye(taps), (channels, 1)).reshape(-1, 1, *w.value.shape[2:])
        placed = convolve_transposed(shares.reshape(len(shares), -1, *x.value.shape[2:]), picks, axes, channels)
        return np.asarray(placed + (np.abs(bias.value) if bias else 0))

    return in_stages(summation.products(bilinear, x, w, terms, bias), sizes, taps)


def _correlated(gradient: Array, x: Array, shape: Sequence[int], attrs: dict[str, Any]) -> Array:
    """The gradient of a convolution's filters: for each tap, one product over the batch and all places."""
    groups, axes = attrs["group"], sliding_axes(attrs, x.shape[2:], shape[2:])
    view = windows(x, axes)[(slice(None), slice(None), *map(slice, gradient.shape[2:]))]
    rows = gradient.swapaxes(0, 1).reshape(groups, shape[0] // groups, -1)
    y = np.empty((*shape[2:], groups, shape[0] // groups, shape[1]), x.dtype)
    for tap in np.ndindex(*shape[2:]):
        np.matmul(rows, view[(..., *tap)].swapaxes(0, 1).reshape(groups, shape[1], -1).swapaxes(1, 2), out=y[tap])
    return np.moveaxis(y.reshape(*shape[2:], *shape[:2]), (-2, -1), (0, 1)).copy()


def _of_filters(gradient: Term, x: Term, bilinear: summation.Bilinear) -> Term:
    def sizes() -> Array:
        return np.asarray(
            sum(np.abs(bilinear(g[None], one[None])) for g, one in zip(gradient.value, x.value, strict=True))
        )

    return in_stages(summation.products(bilinear, gradient, x, gradient.value[:, 0].size), sizes, len(x.value))


@rule("convolution _convolution")
def convolution(x: Term, w: Term, bias: Term | None, *settings: Any) -> Term:
    strides, pads, dilations, is_transposed, extra, groups = settings[:6]
    rank = w.value.ndim - 2
    attrs = _geometry(rank, groups, strides=strides, pads=pads, dilations=dilations, output_padding=extra or [0])
    return (_transposed if is_transposed else _forward)(x, w, attrs, bias and bias.reshape(-1, *[1] * rank))


@rule("convolution_backward")
def convolution_backward(gradient: Term, x: Term, w: Term, _: Any, *settings: Any) -> list[Term | None]:
    strides, pads, dilations, is_transposed, _, groups, wanted = settings
    shape, lengths = w.value.shape, x.value.shape[2:]
    attrs = _geometry(len(lengths), groups, strides=strides, pads=pads, dilations=dilations)
    results: list[Term | None] = [None] * 3
    if wanted[0] and is_transposed:
        results[0] = _forward(gradient, w, attrs)[(slice(None), slice(None), *map(slice, lengths))]
    elif wanted[0]:
        reached = transposed_axes(attrs, gradient.value.shape[2:], shape[2:])
        extra = [length - axis.length for length, axis in zip(lengths, reached, strict=True)]
        results[0] = _transposed(gradient, w, {**attrs, "output_padding": extra})
    if wanted[1]:
        a, b = (x, gradient) if is_transposed else (gradient, x)
        results[1] = _of_filters(a, b, partial(_correlated, shape=shape, attrs=attrs))
    if wanted[2]:
        results[2] = total(gradient, (0, *range(2, len(shape)))).reshape(-1)
    return results
