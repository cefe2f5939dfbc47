"""Reading and writing a storage whose values are held by one array, which lies in it as `whole` says.

The judge's noise and bounds are for real numbers, so a complex result passes through its parts on a last axis.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulpine.numerics.formats import Array, DType, converted, is_float
from ulpine.ops.aten.layout import Layout
from ulpine.ops.record import Result


def _shifted(layout: Layout, whole: Layout) -> Layout:
    """The layout within the stretch of memory that `whole` covers."""
    return replace(layout, offset=max(layout.offset - whole.offset, 0))


def read(whole: Layout, layout: Layout, x: Array) -> Array:
    return _shifted(layout, whole).read(_shifted(whole, whole).memory(x))


def written(whole: Layout, layout: Layout, old: Array, new: Array) -> Array:
    own = _shifted(whole, whole)
    return own.read(_shifted(layout, whole).written(own.memory(old), new))


def retyped_layout(whole: Layout, old: DType, new: DType) -> Layout:
    count = (whole.end - whole.offset) * old.itemsize // new.itemsize
    return Layout((count,), (1,), whole.offset * old.itemsize // new.itemsize)


def retyped(whole: Layout, old: DType, new: DType, x: Array) -> Array:
    """The same bytes as another type. Complex numbers and their parts stay exact."""
    memory = _shifted(whole, whole).memory(x)
    if {is_float(old), is_float(new)} == {True, False} and "c" in (old.kind, new.kind):
        old, new = (np.dtype(np.complex128 if dtype.kind == "c" else np.float64) for dtype in (old, new))
    raw = np.ascontiguousarray(converted(memory, old)).view(np.uint8)
    return raw[: raw.size - raw.size % new.itemsize].view(new)


def parts_of(x: Array) -> Array:
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


def from_parts(x: Array) -> Array:
    return np.ascontiguousarray(x, np.float64).view(np.complex128)[..., 0]


def in_parts(result: Result) -> Result:
    if result.dtype is None or result.dtype.kind != "c":
        return result
    slack = (lambda r: np.asarray(result.allowance(r))[..., None]) if result.slack else None
    return Result(parts_of(result.value.astype(np.complex128)), slack, dtype=np.finfo(result.dtype).dtype)
