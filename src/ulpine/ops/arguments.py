"""Reading the axes, shapes, indices and types that steer an operator, and refusing those that make no sense."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from onnx import helper

from ulpine.errors import NoReferenceError
from ulpine.limits import MOST_ELEMENTS
from ulpine.numerics.formats import Array, DType, is_float, widen
from ulpine.ops.record import Call, Errors, Value

# A value with its declared type.
Typed: TypeAlias = tuple[Value, DType | None]


def axis_of(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def integers(call: Call, index: int, attr: str = "") -> list[int] | None:
    """A list that is an operand in some opsets and the attribute `attr` in others; None if it is not given."""
    given = call.values[index] if call.has(index) else call.attr(attr)
    return None if given is None else [int(item) for item in np.ravel(given)]


def required(call: Call, index: int, name: str) -> list[int]:
    """Like `integers`, for a list that must be given."""
    given = integers(call, index, name)
    if given is None:
        raise ValueError(f"`{name}` is missing")
    return given


def declared(call: Call, index: int) -> DType:
    """The declared type of an operand."""
    dtype = call.dtypes[index]
    return np.dtype(call.values[index].dtype) if dtype is None else dtype


def type_attr(call: Call, name: str, default: DType | type | None = None) -> DType:
    """The type that an attribute names by its ONNX number."""
    if code := call.attr(name):
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    if default is None:
        raise ValueError(f"`{name}` names no type")
    return np.dtype(default)


def alike(*tensors: Array) -> list[Array]:
    """Tensors of one declared type in one array type that loses nothing. They are copied only if widths differ."""
    if len({tensor.dtype for tensor in tensors}) > 1 and all(is_float(tensor.dtype) for tensor in tensors):
        return [widen(tensor) for tensor in tensors]
    return list(tensors)


def bounded(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of a result, if it is one that can be computed."""
    if any(size < 0 for size in shape):
        raise ValueError(f"the shape {list(shape)} has a negative size")
    if math.prod(shape) > MOST_ELEMENTS:
        raise NoReferenceError(f"a result of shape {list(shape)} is beyond the limit of {MOST_ELEMENTS:,} elements")
    return tuple(shape)


def in_range(indices: Array, size: int) -> Array:
    """The indices counted from the front of an axis of this size."""
    if indices.size == 0:
        return indices.astype(np.intp)
    lowest, highest = int(indices.min()), int(indices.max())
    if lowest < -size or highest >= size:
        culprit = lowest if lowest < -size else highest
        raise NoReferenceError(f"index {culprit} is outside an axis of size {size}, so the result is undefined")
    indices = indices.astype(np.intp, copy=False)
    return np.where(indices < 0, indices + size, indices) if lowest < 0 else indices


def error_of(errors: Errors, index: int) -> Array:
    """The error of an operand; 0 if it is exact or omitted."""
    error = errors[index] if index < len(errors) else None
    return np.zeros(()) if error is None else np.asarray(error, np.float64)


def observed(outputs: Sequence[Value], index: int, shape: Sequence[int]) -> Array | None:
    """For `choose`: one output of the backend, floats in float64; None if it was not seen or has another shape."""
    got = outputs[index] if index < len(outputs) else None
    return widen(got) if isinstance(got, np.ndarray) and got.shape == tuple(shape) else None
