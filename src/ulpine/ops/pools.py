"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain

import numpy as np
from numpy.random import Generator

from ulpine.numerics.formats import Array, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import as_indices, nearest, observed
from ulpine.ops.arithmetic import comparable
from ulpine.ops.record import Call, Case, Result, Value, operator
from ulpine.ops.reductions import p_norm
from ulpine.ops.samples import FLOATS, normal, pick, size, sizes
from ulpine.ops.sliding import Axis, draw_geometry, sliding_axes, taps, windows
from ulpine.ops.summation import SHORT, division_slack, mean, sum_slack, total
from ulpine.ops.term import Term, operand
from ulpine.ops.undefined import selected


def _pool_cases(rng: Generator, **choices: Sequence[int]) -> Iterator[Case]:
    for dtype, rank in ((np.float32, pick(rng, (1, 3))), *((dtype, 2) for dtype in FLOATS)):
        lengths, attrs = draw_geometry(rng, rank)
        if "pads" in attrs:
            attrs["ceil_mode"] = size(rng, 0, 1)
        attrs |= {name: pick(rng, options) for name, options in choices.items()}
        yield Case([normal(rng, [size(rng, 1, 2), size(rng, 1, 18), *lengths], dtype)], attrs)


def _axes(call: Call) -> list[Axis]:
    return sliding_axes(call.node.attrs, call.values[0].shape[2:], call.attr("kernel_shape"))


def _fold(ufunc: np.ufunc, view: Array) -> Array:
    """The ufunc's reduction of each window."""
    rank = view.ndim // 2 - 1
    if math.prod(view.shape[-rank:]) > math.prod(view.shape[2:-rank]):
        return np.asarray(ufunc.reduce(view, tuple(range(-rank, 0))))
    first, *others = taps(view)
    y = first.copy()
    for tap in others:
        ufunc(y, tap, out=y)
    return y


def _max_pool_cases(rng: Generator) -> Iterator[Case]:
    yield from _pool_cases(rng)
    yield replace(next(_pool_cases(rng, storage_order=(0, 1))), outputs=2)


@operator("MaxPool", cases=_max_pool_cases)
def max_pool(call: Call) -> list[Result]:
    x, axes = comparable(call.values[0]), _axes(call)
    view = windows(x, axes, -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min)
    y = _fold(np.maximum, view)
    if not any(call.node.outputs[1:]):
        return [selected(y)]
    order = "F" if call.attr("storage_order", 0) else "C"
    plane = np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:], order=order)  # type: ignore[call-overload]
    starts = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(axes)) * plane.size
    numbers = windows(starts + plane, axes, -1)

    def winners() -> Iterator[tuple[Array, Array]]:
        for tap, number in zip(taps(view), taps(numbers), strict=True):
            yield number, ((tap == y) | (tap != tap)) & (number >= 0)

    first = np.full(y.shape, -1, np.int64)
    for number, wins in winners():
        np.copyto(first, number, where=wins & (first < 0))

    def choose(outputs: Sequence[Value]) -> Array:
        """Any of several equal maxima may be named."""
        if (got := observed(outputs, 1, first.shape)) is None:
            return first
        named = nearest(got, chain([first], (np.where(wins, number, first) for number, wins in winners())))
        return np.where(y != y, as_indices(got, x.size), named)

    return [selected(y), Result(first, choose=choose)]


def window_sum_slack(x: Array, axes: Sequence[Axis], r: Rounding) -> Array:
    terms = math.prod(axis.kernel for axis in axes)
    if terms <= SHORT or not x.size:
        return r.sum_of(terms) * _fold(np.add, windows(np.abs(x), axes))
    view, kernel = windows(x, axes), tuple(range(-len(axes), 0))
    # Overlapping windows multiply the data, so they are examined a few channels at a time.
    parts = np.array_split(view, min(1 + view.size // 2**20, view.shape[1]), axis=1)
    return np.concatenate([sum_slack(part, kernel, r).squeeze(kernel) for part in parts], axis=1)


def window_sum(x: Term, axes: Sequence[Axis]) -> Term:
    def add_up(terms: Array) -> Array:
        return _fold(np.add, windows(terms, axes))

    return Term(add_up(x.value), (x,), add_up, partial(window_sum_slack, x.value, axes))


def _divisor(axes: Sequence[Axis], *, with_padding: bool) -> Array:
    """How many elements each window averages. What ceil_mode lets a window hang over the padding is no padding."""
    counts = []
    for axis in axes:
        low, high = (-axis.before, axis.length + axis.after) if with_padding else (0, axis.length)
        counts.append(((axis.positions() >= low) & (axis.positions() < high)).sum(1))
    return np.asarray(reduce(np.multiply.outer, counts))


@operator("AveragePool", cases=partial(_pool_cases, count_include_pad=(0, 1)))
def average_pool(call: Call) -> Result:
    x, axes, with_padding = operand(call, 0), _axes(call), bool(call.attr("count_include_pad", 0))
    sums, divisor = window_sum(x, axes), _divisor(axes, with_padding=with_padding)
    y = sums.value / divisor
    result = Term(
        y,
        (x,),
        lambda error: _fold(np.add, windows(error, axes)) / divisor,
        lambda r: sums.bound(r, ()) / divisor + division_slack(y, r),
    ).result()
    whole = math.prod(axis.kernel for axis in axes)
    if not with_padding or (divisor == whole).all():
        return result
    doubt = "with ceil_mode, ONNX's own test counts a window's overhang as padding in the average, but PyTorch does not"
    return replace(result, doubt=doubt, other=lambda _: sums.value / whole)


@operator("LpPool", cases=partial(_pool_cases, p=(1, 2, 3)))
def lp_pool(call: Call) -> Result:
    return p_norm(operand(call, 0), call.attr("p", 2), partial(window_sum, axes=_axes(call))).result()


def _global_cases(rng: Generator) -> Iterator[Case]:
    for dtype in FLOATS:
        yield Case([normal(rng, [size(rng, 1, 2), size(rng, 1, 18), *sizes(rng, size(rng, 1, 3), 1, 12)], dtype)])


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", cases=_global_cases)
def global_pool(call: Call) -> Result:
    spatial = tuple(range(2, call.values[0].ndim))
    if call.node.op == "GlobalMaxPool":
        return selected(comparable(call.values[0]).max(spatial, keepdims=True))
    if call.node.op == "GlobalLpPool":
        return p_norm(operand(call, 0), call.attr("p", 2), partial(total, axes=spatial)).result()
    return mean(operand(call, 0), spatial).result()
