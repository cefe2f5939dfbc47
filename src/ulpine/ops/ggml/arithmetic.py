"""The ways in which ggml's kernels depart from float32. A node's way is proved on its own result, and then frozen."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from ulpine.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Array

# What becomes of a product's activations. The reference repeats it exactly, so that it costs no sharpness.
Activations: TypeAlias = Literal["", "float16", "bf16", "q8_0", "q8_0-even", "q8-open", "q8_K", "q8_K-fused"]
# What a kernel does besides, in an order that cannot be repeated. The bound grows by it.
Steps: TypeAlias = Literal["", "float16", "float16-sums", "int8", "table", "one-pass"]

BLOCK, _SUPER_BLOCK = 32, 256
_TOP = 127  # the largest code
# A GPU's quotient and reciprocal are good to 5 roundings each, and a product adds one.
_NEAR_TIE = 11 * FLOAT32.u


@dataclass(frozen=True)
class Arithmetic:
    activations: Activations = ""
    steps: Steps = ""

    @property
    def is_wide(self) -> bool:
        """Whether its bound holds many roundings of a narrow format, so that a small fault could hide in it."""
        return self.steps in ("float16", "float16-sums", "int8") or self.activations == "q8-open"


EXACT = Arithmetic()


def as_read(x: Array, how: Activations) -> tuple[Array, Array | None]:
    """Rows of activations as the kernel reads them, in float64, and how far each may be from that if any may."""
    if not how:
        return x.astype(np.float64), None
    if how in ("float16", "bf16"):
        return (FLOAT16 if how == "float16" else BFLOAT16).round(x).astype(np.float64), None
    if how == "q8-open":
        return _with_open_ties(x)
    codes, step = _codes(x, how)
    return (codes * (step if how.startswith("q8_K") else FLOAT16.round(step)).astype(np.float64)).reshape(x.shape), None


def sum_errors(x: Array, how: Activations) -> Array:
    """For weights with a minimum, each block of activations carries its sum in float16. How far that is off."""
    codes, step = _codes(x, how)
    sums = codes.sum(1, keepdims=True)
    return np.asarray(FLOAT16.round(sums * step) - sums.astype(np.float64) * FLOAT16.round(step)).reshape(len(x), -1)


def _blocks(x: Array, length: int) -> tuple[Array, Array]:
    blocks = x.astype(np.float32).reshape(-1, length)
    peak = np.abs(blocks).max(1, keepdims=True)
    peak[peak == 0] = 1
    return blocks, peak


def _codes(x: Array, how: Activations) -> tuple[Array, Array]:
    """With each block's step. These are the kernels' own operations in float32, since a last bit can decide a code."""
    blocks, peak = _blocks(x, _SUPER_BLOCK if how.startswith("q8_K") else BLOCK)
    step, inverse = peak / np.float32(_TOP), np.float32(_TOP) / peak
    if how == "q8_0":
        scaled = (blocks * (1 / step)).astype(np.float64)
        return np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.float32), step
    codes = np.rint((blocks.astype(np.float64) if how == "q8_K-fused" else blocks) * inverse)
    return codes, 1 / inverse if how.startswith("q8_K") else step


def _with_open_ties(x: Array) -> tuple[Array, Array]:
    """Blocks of 32 codes from any kernel that rounds to nearest. A code or a scale near a tie may go either way."""
    blocks, peak = (part.astype(np.float64) for part in _blocks(x, BLOCK))
    step = peak / _TOP
    codes = [np.rint(blocks / step * (1 + side)) for side in (-_NEAR_TIE, _NEAR_TIE)]
    scales = [FLOAT16.round(step * (1 + side)) for side in (-_NEAR_TIE, _NEAR_TIE)]
    low, high = (code * scale for code, scale in zip(codes, scales, strict=True))
    return ((low + high) / 2).reshape(x.shape), (np.abs(high - low) / 2).reshape(x.shape)


def quantising_error(x: Array) -> Array:
    """Half a step of 8-bit codes, with one scale for as many values as any of ggml's kernels takes together."""
    length = next(n for n in (_SUPER_BLOCK, 4 * BLOCK, BLOCK, x.shape[-1]) if x.shape[-1] % n == 0)
    peak = np.abs(x).reshape(-1, length).max(1)
    return np.repeat(peak / (2 * _TOP), length).reshape(x.shape)
