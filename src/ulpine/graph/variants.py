"""Other valid values for a feed, in the same shapes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ulpine.graph.model import Graph
from ulpine.graph.uses import is_length, steering, table_rows, uses_of
from ulpine.numerics.formats import Array, is_float
from ulpine.ops.record import Value

_FEW = 16  # elements; a longer tensor is data, even if a detector's or a decoder's sizes depend on it
_SHRINK = 0.75


def other_values(graph: Graph, feed: Mapping[str, Value], seed: int) -> dict[str, Value] | None:
    """The feed with its data changed, and its sizes, lengths, flags and trip counts kept. None if it has no data.

    Nothing is known of the range that a user's input may take, so its values stay within the range that they have.
    """
    rng, steers = np.random.default_rng(seed), steering(graph)
    changed = {}
    for name, value in feed.items():
        if not isinstance(value, np.ndarray) or not value.size or (name in steers and value.size <= _FEW):
            continue
        other = _other_floats(value, rng) if is_float(value.dtype) else _other_codes(graph, name, value, rng)
        if other.tobytes() != value.tobytes():
            changed[name] = other
    return {**feed, **changed} if changed else None


def _moved(value: Array, rng: np.random.Generator) -> Array:
    """By one place if a longer move changes nothing, as with a repeated row."""
    moved = np.roll(value, rng.integers(1, max(2, value.size)))
    return np.asarray(np.roll(value, 1) if np.array_equal(moved, value) else moved)


def _other_floats(value: Array, rng: np.random.Generator) -> Array:
    """Moving them is not enough for a model that starts by pooling, so they also shrink towards the lowest."""
    moved = _moved(value, rng)
    wide: Array = moved.astype(np.float64 if value.itemsize > 4 else np.float32, copy=False)
    finite = wide[np.isfinite(wide)]
    if not finite.size:
        return moved
    low, high = finite.min(), finite.max()
    if low < high:
        wide = wide * _SHRINK + low * (1 - _SHRINK)
    else:
        wide = wide * _SHRINK if low else wide + rng.uniform(0, 0.5, wide.shape)
    return np.asarray(wide).astype(value.dtype)


def _other_codes(graph: Graph, name: str, value: Array, rng: np.random.Generator) -> Array:
    if value.dtype == bool and value.size > 1 and value.all():
        return np.arange(value.size).reshape(value.shape) < value.size - 1
    if value.dtype.kind not in "iu":
        return _moved(value, rng)
    if is_length(name) or "offset" in name.lower():
        return value
    rows = table_rows(uses_of(graph, name, reshaped=True)) or 0
    if rows > 1 and value.min() == value.max():  # such as the one token of a decoder's step
        return np.full_like(value, 0 if value.flat[0] else 1)
    if value.min() == value.max():  # a time step, or a mask without padding
        other = value.copy()
        other.flat[-1] = value.flat[0] - 1 if value.flat[0] > 0 else value.flat[0] + 1
        return other
    return _moved(value, rng)
