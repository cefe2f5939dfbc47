"""Fourier transforms, and the making of complex numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.aten.rule import pointwise, rule
from ulpine.ops.curves import LIBRARY, library
from ulpine.ops.term import Term, both, joined

rule("complex")(lambda real, imaginary: joined([real, imaginary], lambda parts: np.asarray(parts[0] + 1j * parts[1])))
rule("polar")(pointwise(lambda size, angle: size * np.exp(1j * angle), lambda r, y, size, _: 2 * library(y, size, r)))
rule("angle")(pointwise(lambda x: np.where(x == x, np.angle(x + 0), np.nan), lambda r, y, x: library(x, y, r)))
rule("_conj_physical conj_physical")(lambda x: Term(np.asarray(np.conj(x.value)), (x,), both))


def _transformed(x: Term, dims: Sequence[int], count: int, normalisation: int, sums: Callable[[Array], Array]) -> Term:
    """Each of an FFT's log n stages rounds, and being unitary, spreads that over all results."""
    scale = count ** (-normalisation / 2)
    y = sums(x.value) * scale

    def spread(sizes: Array) -> Array:
        return np.broadcast_to(scale * np.sqrt(2 * np.square(sizes).sum(tuple(dims), keepdims=True)), y.shape)

    def slack(r: Rounding) -> Array:
        return np.asarray(LIBRARY * r.u * math.log2(2 * count) * (spread(np.abs(x.value)) + np.abs(y)))

    return Term(y, (x,), lambda error: 3 * spread(error), slack)


def _count(x: Term, dims: Sequence[int]) -> int:
    return math.prod(x.value.shape[dim] for dim in dims)


@rule("_fft_r2c")
def from_real(x: Term, dims: Sequence[int], normalisation: int, one_sided: bool) -> Term:
    transform = np.fft.rfftn if one_sided else np.fft.fftn
    return _transformed(x, dims, _count(x, dims), normalisation, lambda a: transform(a, axes=dims))


@rule("_fft_c2c")
def of_complex(x: Term, dims: Sequence[int], normalisation: int, forward: bool) -> Term:
    def sums(a: Array) -> Array:
        return np.fft.fftn(a, axes=dims) if forward else np.fft.ifftn(a, axes=dims, norm="forward")

    return _transformed(x, dims, _count(x, dims), normalisation, sums)


@rule("_fft_c2r")
def to_real(x: Term, dims: Sequence[int], normalisation: int, last: int) -> Term:
    sizes = [*(x.value.shape[dim] for dim in dims[:-1]), last]
    return _transformed(x, dims, math.prod(sizes), normalisation, lambda a: np.fft.irfftn(a, sizes, dims, "forward"))
