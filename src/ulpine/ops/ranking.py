"""Operators that order elements. The specification settles ties by index, but says nothing of where a NaN ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import Array, is_float
from ulpine.ops.arguments import as_indices, axis_of, error_of, observed, required
from ulpine.ops.record import Call, Case, Errors, Result, Value, operator
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, filled, int64s, some_axis, some_shape, tensors


def _has_nan(x: Array, axis: int) -> Array:
    return np.asarray((x != x).any(axis, keepdims=True))


def _leader(x: Array, axis: int, *, largest: bool = True, last: bool = False) -> Array:
    """The index of the first or last extreme element. The axis is kept."""
    find = np.argmax if largest else np.argmin
    index = find(np.flip(x, axis) if last else x, axis, keepdims=True)
    return np.asarray(x.shape[axis] - 1 - index if last else index, np.int64)


def _contenders(x: Array, errors: Errors, leader: Array, axis: int) -> Array:
    """The elements that could lead if the operand were off by its error, the leader among them if it has a rival."""
    error = np.broadcast_to(error_of(errors, 0), x.shape)
    reach = error + np.take_along_axis(error, leader, axis)
    near = (np.abs(np.subtract(x, np.take_along_axis(x, leader, axis), dtype=np.float64)) <= reach) & (reach > 0)
    np.put_along_axis(near, leader, False, axis)
    np.put_along_axis(near, leader, near.any(axis, keepdims=True), axis)
    return np.asarray(near)


def _leader_or_theirs(x: Array, axis: int, leader: Array, theirs: Array) -> Array:
    """In a row with a NaN, any index of that row will do."""
    return np.where(_has_nan(x, axis), as_indices(theirs, x.shape[axis]), leader)


def _arg_cases(rng: Rng) -> Iterator[Case]:
    for x in (*tensors(rng), np.rint(filled(rng, some_shape(rng)))):
        flags = {name: between(rng, 0, 1) for name in ("keepdims", "select_last_index")}
        yield Case([x], {"axis": some_axis(rng, x.ndim), **flags})


@operator("ArgMax", "ArgMin", cases=_arg_cases)
def arg_extreme(call: Call) -> Result:
    x = call[0]
    axis = axis_of(call.attr("axis", 0), x.ndim)
    leader = _leader(x, axis, largest=call.node.op == "ArgMax", last=bool(call.attr("select_last_index")))
    shape = leader.shape if call.attr("keepdims", 1) else leader.squeeze(axis).shape

    def spread(errors: Errors) -> Array:
        return np.where(_contenders(x, errors, leader, axis).any(axis), np.inf, 0).reshape(shape)

    def choose(outputs: Sequence[Value]) -> Array:
        got = observed(outputs, 0, shape)
        return _leader_or_theirs(x, axis, leader, leader if got is None else got.reshape(leader.shape)).reshape(shape)

    return Result(leader.reshape(shape), spread=spread, choose=choose if _has_nan(x, axis).any() else None)


def _hardmax_cases(rng: Rng) -> Iterator[Case]:
    for opset in (11, 13):
        x = filled(rng, some_shape(rng, 2))
        yield Case([x], {"axis": some_axis(rng, x.ndim)}, opset=opset)


@operator("Hardmax", cases=_hardmax_cases)
def hardmax(call: Call) -> Result:
    x, shape = call[0], call.values[0].shape
    axis = axis_of(call.attr("axis", -1 if call.opset >= 13 else 1), x.ndim)
    if call.opset < 13:  # the axis and all that follow it are one
        x = x.reshape(*shape[:axis], math.prod(shape[axis:]))
    hot = np.zeros(x.shape)
    if x.size == 0:
        return Result(hot.reshape(shape))
    leader = _leader(x, axis)
    np.put_along_axis(hot, leader, 1, axis)

    def spread(errors: Errors) -> Array:
        error = np.broadcast_to(error_of(errors, 0), shape).reshape(x.shape)
        return _contenders(x, [error], leader, axis).astype(np.float64).reshape(shape)

    def choose(outputs: Sequence[Value]) -> Array:
        got = observed(outputs, 0, shape)
        return np.where(_has_nan(x, axis), hot if got is None else got.reshape(x.shape), hot).reshape(shape)

    return Result(hot.reshape(shape), spread=spread, choose=choose if _has_nan(x, axis).any() else None)


def _top_k_cases(rng: Rng) -> Iterator[Case]:
    for x in (*tensors(rng), np.rint(filled(rng, some_shape(rng)))):
        axis = some_axis(rng, x.ndim)
        attrs = {"axis": axis, "largest": between(rng, 0, 1), "sorted": between(rng, 0, 1)}
        yield Case([x, int64s([between(rng, 1, x.shape[axis])])], attrs, (1,), 2)
    yield Case([filled(rng, [3, 40])], {"k": between(rng, 1, 9)}, outputs=2, opset=9)


def _keys(call: Call, x: Array) -> Array:
    """What puts the best element first. The complement reverses integers without the overflow of a negation."""
    return x if not call.attr("largest", 1) else -x if is_float(x.dtype) else ~x


@operator("TopK", cases=_top_k_cases)
def top_k(call: Call) -> list[Result]:
    x, (k,) = call[0], required(call, 1, "k")
    axis, ordered = axis_of(call.attr("axis", -1), x.ndim), bool(call.attr("sorted", 1))
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}, and the axis has {x.shape[axis]} elements")
    order = np.argsort(_keys(call, x), axis, kind="stable").astype(np.int64, copy=False)
    indices = order.take(np.arange(k), axis)
    values = np.take_along_axis(x, indices, axis)

    def largest_error(errors: Errors) -> Array:
        """No order statistic moves further than this."""
        return np.asarray(np.broadcast_to(error_of(errors, 0), x.shape).max(axis, keepdims=True, initial=0))

    def index_spread(errors: Errors) -> Array:
        reach = 2 * largest_error(errors)
        ranked = np.take_along_axis(x, order, axis).astype(np.float64)
        close = (np.abs(np.diff(ranked, axis=axis, prepend=np.nan, append=np.nan)) <= reach) & (reach > 0)
        return np.where(close.take(np.arange(k), axis) | close.take(np.arange(1, k + 1), axis), np.inf, 0)

    def arranged(mine: Array, their_values: Array, *ties: Array) -> Array:
        """Where the order is open, the right elements stand as the backend's do: its best where it has its best."""
        if ordered:
            return mine
        ranking = np.lexsort((*ties, _keys(call, their_values)), axis)
        return np.take_along_axis(mine, np.argsort(ranking, axis), axis)

    def choose_indices(outputs: Sequence[Value]) -> Array:
        if (got := observed(outputs, 1, indices.shape)) is None:
            return indices
        theirs = as_indices(got, x.shape[axis])
        return np.where(_has_nan(x, axis), theirs, arranged(indices, np.take_along_axis(x, theirs, axis), theirs))

    def choose_values(outputs: Sequence[Value]) -> Array:
        got = observed(outputs, 0, values.shape)
        if got is None or observed(outputs, 1, indices.shape) is not None:
            return np.take_along_axis(x, choose_indices(outputs), axis)
        return np.where(_has_nan(x, axis), got, arranged(values, got)) if is_float(x.dtype) else arranged(values, got)

    settled = ordered and not _has_nan(x, axis).any()
    return [
        Result(values, spread=largest_error, choose=None if settled else choose_values),
        Result(indices, spread=index_spread, choose=None if settled else choose_indices),
    ]


def _unique_cases(rng: Rng) -> Iterator[Case]:
    for ordered in (0, 1):
        yield Case([np.rint(2 * filled(rng, some_shape(rng)))], {"sorted": ordered}, outputs=4)
        rows = rng.integers(0, 2, [7, 2]).astype(np.float32)
        yield Case([rows], {"sorted": ordered, "axis": some_axis(rng, 2)}, outputs=4)


@operator("Unique", cases=_unique_cases)
def unique(call: Call) -> list[Result]:
    x, axis = call[0], call.attr("axis")
    if (x != x).any():
        raise NoReferenceError("the specification does not say whether Unique takes two NaNs for one value")
    if axis is None:
        x, axis = x.ravel(), 0
    # Ranks stand in for the elements, since NumPy finds unique slices of numbers only.
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis)
    inverse = inverse.ravel()
    if not call.attr("sorted", 1):
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return [Result(x.take(first, axis)), *(Result(part.astype(np.int64)) for part in (first, inverse, counts))]
