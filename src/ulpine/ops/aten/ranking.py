"""Operators that order or pick elements. A NaN ranks above every number."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.ops.aten.rule import open_choice, rule
from ulpine.ops.term import Term


def is_same(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | ((a != a) & (b != b)))


def _picked(x: Term, places: Array, dim: int, *, keepdim: bool = True, ties: bool = True) -> list[Term]:
    """The elements at these places, and the places. With `ties`, that of any equal element is as right."""
    source = np.atleast_1d(x.value)
    shape = () if not x.value.ndim else places.shape if keepdim else np.squeeze(places, dim).shape
    values = x.moved(lambda a: np.take_along_axis(np.atleast_1d(a), places, dim).reshape(shape))

    def choose(got: Array) -> Array:
        theirs = got.reshape(places.shape)
        found = np.take_along_axis(source, theirs, dim).reshape(shape)
        is_valid = (theirs >= 0).all() and (np.diff(np.sort(theirs, dim), axis=dim) != 0).all()
        return np.where(is_same(found, values.value) & is_valid, got, places.reshape(shape))

    indices = Term(places.reshape(shape))
    return [values, open_choice(indices, choose) if ties else indices]


def _order(x: Term, dim: int, descending: bool) -> Array:
    """A stable order."""
    a = np.atleast_1d(x.value)
    if not descending:
        return np.argsort(a, dim, stable=True)
    return np.asarray(a.shape[dim] - 1 - np.flip(np.argsort(np.flip(a, dim), dim, stable=True), dim))


@rule("sort")
def sort(x: Term, dim: int = -1, descending: bool = False, stable: bool | None = False) -> list[Term]:
    return _picked(x, _order(x, dim, descending), dim, ties=not stable)


@rule("topk")
def top(x: Term, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> list[Term]:
    places = np.take(_order(x, dim, largest), np.arange(k), dim)
    values, indices = _picked(x, places, dim)
    if is_sorted or not x.value.ndim:
        return [values, indices]

    def in_any_order(exact: Array, read: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda got: got if is_same(np.sort(read(got), dim), np.sort(values.value, dim)).all() else exact

    def distinct(got: Array) -> Array:
        is_valid = (np.diff(np.sort(got, dim), axis=dim) != 0).all()
        return np.take_along_axis(x.value, got, dim) if is_valid else np.full(got.shape, np.inf)

    return [
        open_choice(values, in_any_order(values.value, lambda got: got.astype(x.value.dtype))),
        open_choice(indices, in_any_order(places, distinct)),
    ]


@rule("kthvalue")
def kth(x: Term, k: int, dim: int = -1, keepdim: bool = False) -> list[Term]:
    return _picked(x, np.take(_order(x, dim, False), [k - 1], dim), dim, keepdim=keepdim)


def _extreme(find: Callable[..., Array]) -> Callable[..., list[Term]]:
    """PyTorch promises the first of equal elements."""

    def formula(x: Term, dim: int | None = None, keepdim: bool = False) -> list[Term]:
        if dim is None:
            return [y.reshape(*[1] * x.value.ndim * keepdim) for y in formula(x.reshape(-1), 0)]
        places = find(np.atleast_1d(x.value), dim, keepdims=True)
        return _picked(x, places, dim, keepdim=keepdim, ties=bool((x.value != x.value).any()))

    return formula


rule("max.dim")(_extreme(np.argmax))
rule("min.dim")(_extreme(np.argmin))
rule("argmax")(lambda *args: _extreme(np.argmax)(*args)[1])
rule("argmin")(lambda *args: _extreme(np.argmin)(*args)[1])


def _median(skips_nan: bool) -> Callable[..., Any]:
    def formula(x: Term, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return formula(x.reshape(-1), 0)[0] if x.value.size else Term(np.asarray(np.nan))
        a = np.atleast_1d(x.value)
        numbers = (a == a).sum(dim, keepdims=True)
        rank = np.where(skips_nan | (numbers == a.shape[dim]), np.maximum(numbers - 1, 0) // 2, numbers)
        return _picked(x, np.take_along_axis(_order(x, dim, False), rank, dim), dim, keepdim=keepdim)

    return formula


rule("median")(_median(False))
rule("nanmedian")(_median(True))


@rule("mode")
def mode(x: Term, dim: int = -1, keepdim: bool = False) -> list[Term]:
    def commonest(row: Array) -> Any:
        _, first, counts = np.unique(row, return_index=True, return_counts=True)
        return first[[counts.argmax()]]

    return _picked(x, np.apply_along_axis(commonest, dim, np.atleast_1d(x.value)), dim, keepdim=keepdim)


def _running(best: np.ufunc) -> Callable[[Term, int], list[Term]]:
    """Of equal elements, the last."""

    def formula(x: Term, dim: int) -> list[Term]:
        a = np.atleast_1d(x.value)
        records = is_same(a, best.accumulate(a, dim)) * np.indices(a.shape, sparse=True)[dim]
        return _picked(x, np.maximum.accumulate(records, dim), dim, ties=False)

    return formula


rule("cummax")(_running(np.maximum))
rule("cummin")(_running(np.minimum))


@rule("searchsorted", "compared", slice(2))
def search(sequence: Term, x: Term, right: bool = False, side: str | None = None, sorter: Any = None, **_: Any) -> Term:
    rows = np.take_along_axis(sequence.value, sorter.value, -1) if sorter else sequence.value
    found = np.zeros(x.value.shape, np.int64)
    for at in np.ndindex(rows.shape[:-1]):
        found[at] = np.searchsorted(rows[at], x.value[at], "right" if right or side == "right" else "left")
    return Term(found)


rule("bucketize", "compared", slice(2))(lambda x, boundaries, **kwargs: search(boundaries, x, **kwargs))


@rule("_unique _unique2")
def unique(x: Term, is_sorted: bool = True, inverse: bool = False, counts: bool = False) -> list[Term | None]:
    values, places, sizes = np.unique(x.value, return_inverse=True, return_counts=True, equal_nan=False)
    return [Term(values), Term(places.reshape(x.value.shape)) if inverse else None, Term(sizes) if counts else None]


@rule("unique_dim")
def unique_along(x: Term, dim: int, is_sorted: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    values, places, sizes = np.unique(x.value, return_inverse=True, return_counts=True, axis=dim)
    return [Term(values), Term(places.reshape(-1)) if inverse else None, Term(sizes) if counts else None]


@rule("unique_consecutive")
def unique_runs(x: Term, inverse: bool = False, counts: bool = False, dim: int | None = None) -> list[Term | None]:
    rows = x.value.reshape(-1) if dim is None else np.moveaxis(x.value, dim, 0)
    starts = np.append(True, (rows[1:] != rows[:-1]).any(tuple(range(1, rows.ndim))))[: len(rows)]
    places = starts.cumsum() - 1
    return [
        Term(np.moveaxis(rows[starts], 0, dim or 0)),
        Term(places.reshape(x.value.shape) if dim is None else places) if inverse else None,
        Term(np.bincount(places)) if counts else None,
    ]
