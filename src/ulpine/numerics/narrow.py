"""The types that NumPy lacks (bfloat16, float8, int4 and so on), to and from the bytes that runtimes keep them in.

Only a model that has such a tensor needs ml_dtypes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from ulpine.numerics.formats import Array, DType

_PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}


def is_narrow(dtype: DType) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def narrow_type(name: str) -> DType:
    import ml_dtypes

    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


def packed(array: Array) -> Array:
    """The array's bytes. Elements of less than a byte share one, the first in the lowest bits."""
    octets = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if bits := _PACKED_BITS.get(array.dtype.name):
        return np.packbits(np.unpackbits(octets[:, None], axis=1, count=bits, bitorder="little"), bitorder="little")
    return octets


def packed_size(dtype: DType, shape: Sequence[int]) -> int:
    return math.ceil(math.prod(shape) * _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize) / 8)


def unpacked(data: bytes, dtype: DType, shape: Sequence[int]) -> Array:
    octets = np.frombuffer(data, np.uint8)
    if bits := _PACKED_BITS.get(dtype.name):
        fields = np.unpackbits(octets, count=math.prod(shape) * bits, bitorder="little").reshape(-1, bits)
        octets = np.packbits(fields, axis=1, bitorder="little")
    return octets.reshape(-1).view(dtype).reshape(shape)
