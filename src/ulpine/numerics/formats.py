"""Floating-point formats, and rounding to them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Mode: TypeAlias = Literal["even", "away", "truncate"]


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # of the significand, the hidden one included
    tiny: float  # the smallest normal number
    largest: float

    @property
    def u(self) -> float:
        """The unit roundoff: the largest relative error of one rounding to nearest."""
        return 2.0**-self.bits

    def round(self, x: Array, mode: Mode = "even") -> Array:
        """The float32 values of `x` on this format's grid, as float32. `mode` settles ties, or truncates."""
        x = np.asarray(x, np.float32)
        if self.bits >= FLOAT32.bits:
            return x
        if self is FLOAT16 and mode == "even":  # the one narrow format whose exponent range differs from float32's
            with np.errstate(over="ignore"):
                return x.astype(np.float16).astype(np.float32)
        dropped = FLOAT32.bits - self.bits
        word = np.atleast_1d(x).view(np.uint32)
        half = np.uint32(1 << (dropped - 1))
        if mode == "even":
            word = word + (half - 1 + ((word >> dropped) & 1))
        elif mode == "away":
            word = word + half
        rounded = (word & np.uint32(0xFFFFFFFF ^ ((1 << dropped) - 1))).view(np.float32).reshape(x.shape)
        return np.where(np.isnan(x), x, rounded)

    def holds(self, x: Array) -> bool:
        """Whether every value of `x` lies on this format's grid."""
        parts = np.asarray(x).flat[:64], x  # a glance rules out most tensors
        return all(np.array_equal(self.round(part), part, equal_nan=True) for part in parts)


@cache
def is_float(dtype: DType) -> bool:
    """True for NumPy's floats and for the narrow ones of ml_dtypes."""
    return dtype.kind == "f" or dtype.name.startswith(("bfloat", "float"))


@cache
def format_of(dtype: DType) -> Format:
    info = ml_dtypes.finfo(dtype)
    name = "bf16" if dtype.name == "bfloat16" else dtype.name
    return Format(name, int(info.nmant) + 1, float(info.smallest_normal), float(info.max))


def widen(x: Array) -> Array:
    """Floats as float64; any other type as it is."""
    return x.astype(np.float64, copy=False) if is_float(x.dtype) else x


FLOAT32 = format_of(np.dtype(np.float32))
FLOAT16 = format_of(np.dtype(np.float16))
BFLOAT16 = format_of(np.dtype(ml_dtypes.bfloat16))
TF32 = Format("tf32", FLOAT16.bits, FLOAT32.tiny, FLOAT32.largest)
