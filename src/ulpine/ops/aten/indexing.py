"""Reading and writing elements by index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulpine.numerics.formats import Array, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops.aten.movement import filled
from ulpine.ops.aten.pointwise import divide_and_round, mul
from ulpine.ops.aten.rule import literal, number, open_choice, rule, wide
from ulpine.ops.summation import largest_partial
from ulpine.ops.term import DIVISION, Term, both, joined, underflow

Indices = Sequence[Term | None]


def _key(indices: Indices) -> tuple[Any, ...]:
    values = (None if index is None else index.value for index in indices)
    return tuple(slice(None) if x is None else x != 0 if x.dtype == np.uint8 else x for x in values)


def _along(shape: Sequence[int], dim: int, index: Array) -> tuple[Array, ...]:
    """The key of a gather or a scatter."""
    index = np.atleast_1d(index) if index.size else index.reshape(index.shape if index.ndim == len(shape) else (0,))
    grid = list(np.indices(index.shape, sparse=True)) if index.size else [index.astype(int)] * max(len(shape), 1)
    grid[dim] = index
    return tuple(grid)


def _places(x: Term, key: Any) -> Array:
    """The flat positions that a key selects."""
    return np.asarray(np.arange(x.value.size).reshape(x.value.shape)[key])


def _vector(x: Term) -> Term:
    return x if x.value.ndim else x.reshape(1)


rule("index.Tensor _unsafe_index.Tensor", "like")(lambda x, indices: x[_key(indices)])
rule("embedding", "like")(lambda table, indices, *_: table[indices.value])


@rule("index_select", "like")
def index_select(x: Term, dim: int, index: Term) -> Term:
    return x.moved(lambda a: np.take(a, index.value.reshape(-1), dim)) if x.value.ndim else x


@rule("gather", "like")
def gather(x: Term, dim: int, index: Term, sparse_grad: bool = False) -> Term:
    return _vector(x)[_along(x.value.shape, dim, index.value)].reshape(*index.value.shape)


def put(x: Term, places: Array, values: Term) -> Term:
    """Where several values go to one place, any of them may stay."""
    values = values.broadcast(places.shape).reshape(-1)
    places = places.reshape(-1)

    def place(parts: Sequence[Array]) -> Array:
        y = parts[0].astype(parts[0].dtype if parts[0].dtype == parts[1].dtype else np.result_type(*parts), order="C")
        y.reshape(-1)[places] = parts[1]
        return y

    def choose(got: Array) -> Array:
        chosen, stayed = y.value.copy(), values.value.astype(got.dtype) == got.reshape(-1)[places]
        chosen.reshape(-1)[places[stayed]] = values.value[stayed]
        return chosen

    y = joined([x, values], place)
    return open_choice(y, choose) if np.bincount(places, minlength=1).max() > 1 else y


def accumulate(x: Term, places: Array, values: Term) -> Term:
    """Adds each value to its place, in any order. Each partial sum is stored in the result, and so in its type."""
    values = values.broadcast(places.shape)

    def added(start: Array | float, terms: Array | float) -> Array:
        y = np.array(np.broadcast_to(start, x.value.shape), np.result_type(start, terms), order="C")
        np.add.at(y.reshape(-1), places.reshape(-1), np.broadcast_to(terms, places.shape).reshape(-1))
        return y

    def slack(r: Rounding) -> Array:
        counts = added(0.0, 1.0)
        peak = largest_partial(added(np.abs(x.value), np.abs(values.value)), value)
        share = replace(r, accumulator=r.step).sum_of(int(counts.max(initial=0)))
        return np.asarray(np.minimum(counts * r.u, share) * peak + counts * underflow(r))

    value = added(x.value, values.value)
    return Term(value, (x, values), lambda a, b: added(both(a), both(b)), slack if value.dtype.kind in "fc" else None)


def _reduced(x: Term, places: Array, values: Term, how: str | None, include_self: bool = True) -> Term:
    if how is None:
        return put(x, places, values)
    if not include_self:
        limits = (
            (-np.inf, np.inf)
            if x.value.dtype.kind == "f"
            else (values.value.min(initial=0), values.value.max(initial=0))
        )
        neutral = {"amax": limits[0], "amin": limits[1], "prod": 1}.get(how, 0)
        x = put(x, np.unique(places), Term(np.asarray(neutral, x.value.dtype)))
    if how in ("sum", "add"):
        return accumulate(x, places, values)
    counts = np.maximum(np.bincount(places.reshape(-1), minlength=x.value.size) + include_self, 1).reshape(
        x.value.shape
    )
    if how == "mean":
        total = accumulate(x, places, values)
        return (
            total / Term(counts.astype(float)) if x.value.dtype.kind == "f" else divide_and_round(total, Term(counts))
        )
    function = {"amax": np.maximum, "amin": np.minimum}.get(how, np.multiply)

    def applied(start: Array, terms: Array, function: np.ufunc = function) -> Array:
        y = np.array(start, order="C")
        function.at(y.reshape(-1), places.reshape(-1), np.broadcast_to(terms, places.shape).reshape(-1))
        return y

    def carry(of_x: Array | None, of_values: Array | None) -> Array:
        if function is np.multiply:
            return np.asarray(applied(np.abs(x.value) + both(of_x), np.abs(values.value) + both(of_values)) - np.abs(y))
        return applied(np.zeros(y.shape) + both(of_x), np.asarray(both(of_values)), np.maximum)

    y = applied(x.value, values.value)
    rounds = function is np.multiply and y.dtype.kind == "f"
    return Term(y, (x, values), carry, (lambda r: (counts + DIVISION) * r.u * np.abs(y)) if rounds else None)


def _spread(values: Term, shape: Sequence[int]) -> Term:
    """Values may have more axes of length 1 than the places that they go to."""
    return values.reshape(*values.value.shape[max(values.value.ndim - len(shape), 0) :])


@rule("index_put _unsafe_index_put _index_put_impl", "like")
def index_put(x: Term, indices: Indices, values: Term, accumulates: bool = False, unsafe: bool = False) -> Term:
    places = _places(x, _key(indices))
    return _reduced(wide(x), places, wide(_spread(values, places.shape)), "sum" if accumulates else None)


@rule("scatter scatter_reduce", "like")
def scatter(x: Term, dim: int, index: Term, source: Any, reduce: str | None = None, include_self: bool = True) -> Term:
    if not index.value.size:
        return x
    places = _places(_vector(x), _along(x.value.shape, dim, index.value))
    if isinstance(source, Term):
        values = _vector(source)[tuple(map(slice, places.shape))]
    else:
        values = Term(np.asarray(source).astype(x.value.dtype)) if x.value.dtype.kind in "iub" else number(source)
    return _reduced(wide(x), places, wide(values), reduce, include_self)


rule("scatter_add", "like")(lambda x, dim, index, source: scatter(x, dim, index, source, "sum"))


@rule("index_reduce index_copy", "like")
def index_reduce(
    x: Term, dim: int, index: Term, source: Term, reduce: str | None = None, include_self: bool = True
) -> Term:
    places = np.take(_places(_vector(x), ...), index.value.reshape(-1), dim)
    return _reduced(wide(x), places, wide(source).reshape(*places.shape), reduce, include_self)


@rule("index_add", "like")
def index_add(x: Term, dim: int, index: Term, source: Term, alpha: Any = 1) -> Term:
    return index_reduce(x, dim, index, source if alpha == 1 else mul(wide(source), literal(alpha)), "sum")


@rule("put", "like")
def put_flat(x: Term, index: Term, source: Term, accumulates: bool = False) -> Term:
    places = index.value.reshape(-1) % max(x.value.size, 1)
    return _reduced(wide(x), places, wide(source).reshape(-1), "sum" if accumulates else None)


@rule("masked_scatter", "like")
def masked_scatter(x: Term, mask: Term, source: Term) -> Term:
    shape = np.broadcast_shapes(x.value.shape, mask.value.shape)
    places = np.flatnonzero(np.broadcast_to(mask.value, shape))
    return put(x.broadcast(shape), places, source.reshape(-1)[: len(places)])


@rule("embedding_dense_backward")
def embedding_backward(gradient: Term, indices: Term, rows: int, padding: int, by_frequency: bool) -> Term:
    """The sums are taken for the rows that were read, so that a large table costs no more than its result."""
    index, width = indices.value.reshape(-1), gradient.value.shape[-1]
    used, slots, counts = np.unique(index[index != padding], return_inverse=True, return_counts=True)
    terms = gradient.reshape(len(index), width)[index != padding]
    if by_frequency:
        terms = terms / Term(counts[slots, None].astype(float))
    sums = accumulate(filled((len(used) + 1, width), 0.0), slots[:, None] * width + np.arange(width), terms)
    table = np.full(rows, len(used))
    table[used] = np.arange(len(used))
    return sums[table]


@rule("histc", "like")
def histogram(x: Term, bins: int, low: float, high: float) -> Term:
    """An element that lies within rounding of an edge may fall on either side."""
    values = wide(x).value.ravel()
    low, high = (low, high) if low != high or not values.size else (values.min(), values.max())
    low, high = (low - 1, high + 1) if low == high else (low, high)
    places = (values[(values >= low) & (values <= high)] - low) / (high - low) * bins

    def counts(shift: float) -> Array:
        return np.bincount(np.clip(places + shift, 0, bins - 1).astype(int), minlength=bins).astype(float)

    def slack(r: Rounding) -> Array:
        doubt = (DIVISION + 2) * r.u * bins * max(abs(low), abs(high), high - low) / (high - low)
        at_edges = counts(-doubt).cumsum() - counts(doubt).cumsum()
        return np.asarray(at_edges + np.roll(at_edges, 1))

    return Term(counts(0), slack=slack if is_float(x.value.dtype) else None)


@rule("bincount")
def bincount(x: Term, weights: Term | None = None, minlength: int = 0) -> Term:
    counts = np.bincount(x.value, minlength=minlength)
    return accumulate(filled(counts.shape, 0.0), x.value, weights) if weights else Term(counts)
