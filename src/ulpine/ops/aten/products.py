"""Matrix products and convolutions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.ops import summation
from ulpine.ops.aten.pointwise import add, mul
from ulpine.ops.aten.reductions import in_stages, total
from ulpine.ops.aten.rule import each, literal, open_choice, rule, wide
from ulpine.ops.conv import convolve, convolve_transposed, transposed_axes
from ulpine.ops.matmul import scaled_matmul
from ulpine.ops.sliding import sliding_axes, spatial_part, windows
from ulpine.ops.term import Term, concatenated


@rule("addmm baddbmm", "held")
def product(bias: Term | None, a: Term, b: Term, out_dtype: Any = None, beta: Any = 1, alpha: Any = 1) -> Term:
    """beta·bias + alpha·a·b."""
    if a.value.dtype.kind in "iu":
        y = mul(Term(a.value.astype(np.int64) @ b.value.astype(np.int64)), literal(int(alpha)))
        return add(y, bias, int(beta)) if bias else y
    return scaled_matmul(wide(a), b, alpha, wide(bias).scaled(beta) if bias and beta else None)


rule("mm bmm _int_mm", "held")(lambda a, b, out_dtype=None: product(None, a, b))
rule("mv", "held")(lambda a, b: product(None, b.reshape(1, -1), a.transpose(1, 0))[0])
rule("dot vdot", "held")(lambda a, b: product(None, a[None], b[:, None])[0, 0])


@rule("_grouped_mm", "held")
def grouped_product(a: Term, b: Term, ends: Term | None, bias: Term | None, out_dtype: Any) -> Term:
    """`ends` cuts the axis of a matrix into groups. Nothing is written behind the last group."""
    if bias:
        raise ValueError("its bias is not known")
    if ends is None:
        return product(None, a, b)
    groups = list(enumerate(map(slice, [0, *ends.value[:-1]], ends.value)))
    if a.value.ndim == b.value.ndim:
        return concatenated([product(None, a[:, some], b[some])[None] for _, some in groups], 0)
    axis, shape = int(a.value.ndim == 3), (a.value.shape[-2], b.value.shape[-1])
    parts = [product(None, a[at], b[:, some]) if axis else product(None, a[some], b[at]) for at, some in groups]
    is_written = np.indices(shape, sparse=True)[axis] < ends.value[-1]
    y = concatenated([*parts, Term(np.zeros(shape).compress(~is_written.ravel(), axis))], axis)
    return open_choice(y, lambda got: np.where(is_written, y.value, got))


def _geometry(rank: int, groups: int, **settings: Sequence[int]) -> dict[str, Any]:
    """As the convolutions of `ops.conv` take it."""
    attrs = {name: each(values, rank) for name, values in settings.items()}
    return {**attrs, "pads": attrs["pads"] * 2, "group": groups}


def _forward(x: Term, w: Term, attrs: dict[str, Any], bias: Term | None = None) -> Term:
    return summation.products(partial(convolve, attrs=attrs), x, w, math.prod(w.value.shape[1:]), bias)


def _transposed(x: Term, w: Term, attrs: dict[str, Any], bias: Term | None = None) -> Term:
    axes, groups = transposed_axes(attrs, x.value.shape[2:], w.value.shape[2:]), attrs["group"]
    terms = math.prod(w.value.shape[2:]) * len(w.value) // groups
    bilinear = partial(convolve_transposed, axes=axes, groups=groups)

    def taps() -> Iterator[Array]:
        """Each tap's share: a filter of that tap alone, on an input that is shifted by its place."""
        if bias:
            yield bias.value[None, None]
        for tap in np.ndindex(w.value.shape[2:]):
            shifts = [axis.before - at * axis.dilation for axis, at in zip(axes, tap, strict=True)]
            lone = [
                replace(a, kernel=1, before=max(n, 0), length=max(a.length + min(n, 0), 0))
                for a, n in zip(axes, shifts, strict=True)
            ]
            share = convolve_transposed(x.value, spatial_part(w.value, [slice(at, at + 1) for at in tap]), lone, groups)
            yield np.pad(share, [(0, 0)] * 2 + [(a.length - n, 0) for a, n in zip(axes, share.shape[2:], strict=True)])[
                None
            ]

    return in_stages(summation.products(bilinear, x, w, terms, bias), taps)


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
    def samples() -> Iterator[Array]:
        return (bilinear(g[None], one[None])[None] for g, one in zip(gradient.value, x.value, strict=True))

    return in_stages(summation.products(bilinear, gradient, x, gradient.value[:, 0].size), samples)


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
