"""Floating-point formats, and rounding to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Mode: TypeAlias = Literal["even", "away", "truncate"]

_BLOCK = 2**15  # elements that stay in a core's cache through several passes
_FEW = 2**12  # elements, for which one slow pass is quicker than several calls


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
        x = converted(np.asarray(x), np.float32)
        if self.bits >= FLOAT32.bits:
            return x
        if self is FLOAT16 and mode == "even":  # the one narrow format whose exponent range differs from float32's
            return _by_blocks(_round_to_float16, x, x.dtype)
        dropped = FLOAT32.bits - self.bits
        word, half = np.atleast_1d(x).view(np.uint32), np.uint32(1 << (dropped - 1))
        if mode == "even":
            rounded = word >> dropped
            rounded &= 1
            rounded += half - 1
            rounded += word
        else:
            rounded = word + (half if mode == "away" else 0)
        rounded &= np.uint32(0xFFFFFFFF ^ ((1 << dropped) - 1))
        y = rounded.view(np.float32).reshape(x.shape)
        return np.where(np.isnan(x), x, y) if np.isnan(x.max(initial=0)) else y

    def holds(self, x: Array) -> bool:
        """Whether every value of `x` lies on this format's grid."""
        x = np.asarray(x)
        if is_float(x.dtype) and format_of(x.dtype) is self and self.bits <= FLOAT32.bits:
            return True
        # A glance rules out most tensors, and the first block with a value off the grid rules out the others.
        return self._holds_all(x.flat[:64]) and all(map(self._holds_all, _blocks(x.reshape(-1))))

    def _holds_all(self, x: Array) -> bool:
        """Most blocks are settled by their bits, without being rounded."""
        unused = (1 << max(FLOAT32.bits - self.bits, 0)) - 1
        if x.dtype == np.float32 and not np.bitwise_or.reduce(x.view(np.uint32)) & unused:
            if self is not FLOAT16:
                return True
            if np.abs(x).max(initial=0) <= self.largest:
                steps = x * np.float32(2**24)  # of the smallest subnormal
                return np.array_equal(np.rint(steps), steps)
        rounded = self.round(x)
        return bool(((rounded == x) | (rounded != rounded)).all())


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
    return converted(x, np.float64) if is_float(x.dtype) else x


def converted(x: Array, dtype: npt.DTypeLike) -> Array:
    """`x.astype(dtype, copy=False)`, with no warning of an overflow.

    NumPy converts to and from float16 with a branch for each element, which zeros and subnormals make up to 15 times
    slower. These ways have none.
    """
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    with np.errstate(over="ignore", invalid="ignore"):
        if x.size < _FEW or {x.dtype.char, dtype.char} not in ({"e", "f"}, {"e", "d"}) or not x.dtype.isnative:
            return x.astype(dtype)
        if x.ndim == 2 and x.strides[0] < x.strides[1]:  # a transposed matrix is read in the order of its memory
            return converted(x.T, dtype).T
        return _by_blocks(_to_float16 if dtype == np.float16 else _from_float16, x, dtype)


def _by_blocks(fill: Callable[[Array, Array], None], x: Array, dtype: DType) -> Array:
    y = np.empty(x.shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        for source, target in zip(_blocks(x.reshape(-1)), _blocks(y.reshape(-1)), strict=True):
            fill(source, target)
    return y


def _blocks(x: Array) -> Iterator[Array]:
    return (x[first : first + _BLOCK] for first in range(0, len(x), _BLOCK))


@cache
def _every_float16(dtype: DType) -> Array:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(dtype)


def _from_float16(x: Array, out: Array) -> None:
    _every_float16(out.dtype).take(x.view(np.uint16), out=out, mode="wrap")


def _anchored(x: Array) -> tuple[Array, Array]:
    """|x| plus a power of two whose last bit is worth one step of float16 there, which rounds it; and that power."""
    word = np.dtype(f"u{x.itemsize}")
    size = np.abs(x)
    np.minimum(size, 2.0**16, out=size)  # the step after the largest number
    anchor = np.maximum(size, FLOAT16.tiny)
    exponent = anchor.view(word)
    exponent &= np.array(np.inf, x.dtype).view(word)
    anchor *= 2.0 ** (format_of(x.dtype).bits - FLOAT16.bits)
    size += anchor
    return size, anchor


def _round_to_float16(x: Array, out: Array) -> None:
    size, anchor = _anchored(x)
    size -= anchor
    size[size > FLOAT16.largest] = np.inf
    np.copysign(size, x, out=out)


def _to_float16(x: Array, out: Array) -> None:
    """The steps lie in the low bits of the anchored sum, and the anchor's exponent says where they start."""
    size, anchor = _anchored(x)
    if np.isnan(size.max()):
        out[...] = x
        return
    word, shift = np.dtype(f"u{x.itemsize}"), format_of(x.dtype).bits - FLOAT16.bits
    code, bits = anchor.view(word), out.view(np.uint16)
    code -= np.array(FLOAT16.tiny * 2.0**shift, x.dtype).view(word)
    code >>= shift
    code += size.view(word)
    np.copyto(bits, code, "unsafe")
    bits |= np.signbit(x) * np.uint16(0x8000)


FLOAT32 = format_of(np.dtype(np.float32))
FLOAT16 = format_of(np.dtype(np.float16))
BFLOAT16 = format_of(np.dtype(ml_dtypes.bfloat16))
TF32 = Format("tf32", FLOAT16.bits, FLOAT32.tiny, FLOAT32.largest)
