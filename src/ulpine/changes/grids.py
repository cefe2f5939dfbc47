"""Weights that were rounded to fewer bits, and then stored as float32 again."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ulpine.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Array

_GLANCE = 256  # elements that rule out most steps
_OFF_GRID = 2.0**-10  # of a step: the rounding of float32 at 256 steps from zero, with room to spare


def grid_of(value: Array, weight: Array) -> str | None:
    """The kind of rounding that makes `value` of `weight`, as `--allow` takes it."""
    for format in (FLOAT16, BFLOAT16):
        if format.holds(value) and np.all(
            np.abs(value - weight) <= 2 * format.u * np.maximum(np.abs(weight), format.tiny)
        ):
            return format.name
    for bits, step in _steps(weight):
        step = np.broadcast_to(np.maximum(step, FLOAT32.tiny), weight.shape)
        if all(_is_rounded(*(x.flat[:end] for x in (value, weight, step))) for end in (_GLANCE, None)):
            return f"int{bits}"
    return None


def _steps(weight: Array) -> Iterator[tuple[int, Array]]:
    """Those that span the weight, or each of its channels, with or without a zero point."""
    axes = tuple(range(weight.ndim))
    for others in dict.fromkeys([axes, *([axes[1:], axes[:-1]] if weight.ndim > 1 else [])]):
        low, high = weight.min(others, keepdims=True, initial=0), weight.max(others, keepdims=True, initial=0)
        for bits in (8, 4):
            yield from ((bits, np.maximum(-low, high) / (2 ** (bits - 1) - less)) for less in (1, 0.5, 0))
            yield bits, (high - low) / (2**bits - 1)


def _is_rounded(value: Array, weight: Array, step: Array) -> bool:
    codes = value / step
    return bool(np.all(np.abs(codes - np.rint(codes)) <= _OFF_GRID) and np.all(np.abs(value - weight) <= step))
