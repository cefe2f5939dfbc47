"""Pools that pick the largest element of each window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.ops.aten.indexing import accumulate, put
from ulpine.ops.aten.movement import filled
from ulpine.ops.aten.ranking import is_same
from ulpine.ops.aten.resampling import adaptive_places, window_places
from ulpine.ops.aten.rule import each, open_choice, rule
from ulpine.ops.term import Term


def _largest(x: Term, windows: Sequence[Array]) -> list[Term]:
    """The maxima and their places in a plane. `windows` has, for each axis, the places that each window covers."""
    rank = len(windows)
    lengths = x.value.shape[-rank:]
    planes = x.reshape(*x.value.shape[:-rank], math.prod(lengths))
    # A place outside stands for the window's first one inside, which changes neither the maximum nor where it is.
    inside = [(at >= 0) & (at < length) for at, length in zip(windows, lengths, strict=True)]
    firsts = [np.take_along_axis(at, ok.argmax(1)[:, None], 1) for at, ok in zip(windows, inside, strict=True)]
    grids = np.ix_(*(np.where(*three).ravel() for three in zip(inside, windows, firsts, strict=True)))
    table = np.ravel_multi_index(np.broadcast_arrays(*grids), lengths).reshape([n for at in windows for n in at.shape])
    table = table.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
    shape = (*x.value.shape[:-rank], *table.shape[:rank])
    table = table.reshape(math.prod(table.shape[:rank]), math.prod(table.shape[rank:]))
    places = table[np.arange(len(table)), np.take(planes.value, table, -1).argmax(-1)]
    y = np.take_along_axis(planes.value, places, -1)

    def choose(got: Array) -> Array:
        theirs = got.reshape(places.shape)
        if np.array_equal(theirs, places):
            return got
        is_tie = is_same(np.take_along_axis(planes.value, theirs, -1), y) & (theirs[..., None] == table).any(-1)
        return np.where(is_tie, theirs, places).reshape(shape)

    values = Term(y, (planes,), lambda error: np.take(error, table, -1).max(-1))
    return [values.reshape(*shape), open_choice(Term(places.reshape(shape)), choose)]


def _pool(rank: int, x: Term, kernel: Any, stride: Any, pad: Any, dilation: Any, ceil_mode: bool) -> list[Term]:
    settings = zip(
        x.value.shape[-rank:], *(each(s, rank) for s in (kernel, stride or kernel, pad, dilation)), strict=True
    )
    return _largest(x, [window_places(n, k, s, p, d, ceil_mode) for n, k, s, p, d in settings])


def _adaptive(rank: int, x: Term, size: Sequence[int]) -> list[Term]:
    return _largest(x, list(map(adaptive_places, x.value.shape[-rank:], each(size, rank))))


def _flat_places(rank: int, indices: Term, shape: Sequence[int]) -> Array:
    planes = np.arange(math.prod(shape[:-rank])).reshape(*shape[:-rank], *[1] * rank)
    return np.asarray(indices.value + planes * math.prod(shape[-rank:]))


def _backward(rank: int, gradient: Term, x: Term, *settings: Any) -> Term:
    return accumulate(filled(x.value.shape, 0.0), _flat_places(rank, settings[-1], x.value.shape), gradient)


def _unpool(rank: int, x: Term, indices: Term, size: Sequence[int], *_: Any) -> Term:
    shape = (*x.value.shape[:-rank], *size)
    return put(filled(shape, 0.0), _flat_places(rank, indices, shape), x)


for _rank in (2, 3):
    _pools = f"max_pool{_rank}d_with_indices adaptive_max_pool{_rank}d fractional_max_pool{_rank}d"
    rule(f"max_pool{_rank}d_with_indices")(partial(_pool, _rank))
    rule(f"adaptive_max_pool{_rank}d")(partial(_adaptive, _rank))
    rule(f"max_unpool{_rank}d")(partial(_unpool, _rank))
    rule(" ".join(f"{name}_backward" for name in _pools.split()))(partial(_backward, _rank))
rule("max_pool1d")(lambda *arguments: _pool(1, *arguments)[0])
