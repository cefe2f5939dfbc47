"""ggml's types as NumPy's. A quantised tensor is an array of blocks, whose one field bears the format's name."""

from __future__ import annotations

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import Array, DType, converted

_PLAIN: dict[str, DType] = {
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
_NAMES = {dtype: name for name, dtype in _PLAIN.items()}


@cache
def dtype_of(name: str, length: int = 0, size: int = 0) -> DType:
    """`length` values lie in a block of `size` bytes. Where those are not given, the gguf package tells them."""
    if name in _PLAIN:
        return _PLAIN[name]
    if not size:
        import gguf

        length, size = gguf.GGML_QUANT_SIZES[_format(name)]
    return np.dtype([(f"{name}/{length}", f"V{size}")])


def name_of(dtype: DType) -> str:
    """As `ggml_type_name` gives it."""
    return str(dtype.names[0].partition("/")[0]) if dtype.names else _NAMES[dtype]


def number_of(dtype: DType) -> int:
    """In ggml's enum, which files hold too, and which therefore never changes."""
    return int(_format(name_of(dtype)))


def is_blocks(x: Array) -> bool:
    return x.dtype.names is not None


def block_length(dtype: DType) -> int:
    return int(dtype.names[0].partition("/")[2]) if dtype.names else 1


def shape_of(x: Array) -> tuple[int, ...]:
    """In values, not in blocks."""
    return *x.shape[:-1], x.shape[-1] * block_length(x.dtype)


def unpacked(x: Array) -> Array:
    """The values in float32. Blocks are read by the gguf package, so that the library does not vouch for itself."""
    if not is_blocks(x):
        return converted(x, np.float32) if x.itemsize < 4 else x
    import gguf

    kind = _format(name_of(x.dtype))
    if not x.size:
        return np.zeros(shape_of(x), np.float32)
    try:
        # As one row: the package works through a matrix 16 rows at a time, which is slower.
        values: Array = gguf.dequantize(np.ascontiguousarray(x).view(np.uint8).reshape(1, -1), kind)
    except NotImplementedError:
        raise NoReferenceError(f"the gguf package cannot read the format {name_of(x.dtype)}") from None
    return values.reshape(shape_of(x))


def has_minimum(dtype: DType) -> bool:
    return name_of(dtype) in ("q4_1", "q5_1")


def minima(x: Array) -> Array:
    """Of each block of a format that has one. It follows the scale, and both are float16."""
    halves = np.ascontiguousarray(x).view(np.float16).reshape(*x.shape, -1)
    return halves[..., 1].astype(np.float64)


def _format(name: str) -> Any:
    import gguf

    if name.upper() not in gguf.GGMLQuantizationType.__members__:
        raise NoReferenceError(f"the gguf package does not know the format {name}; a newer release may")
    return gguf.GGMLQuantizationType[name.upper()]
