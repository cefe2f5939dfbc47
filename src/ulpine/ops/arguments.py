"""Reading the axes, shapes, indices and types that steer an operator, and refusing those that make no sense."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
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


def is_power_of_two(x: Array | float) -> Array:
    """Where multiplying or dividing by `x` rounds nothing."""
    return np.asarray(np.abs(np.frexp(x)[0]) == 0.5)


def error_of(errors: Errors, index: int) -> Array:
    """The error of an operand; 0 if it is exact or omitted."""
    error = errors[index] if index < len(errors) else None
    return np.zeros(()) if error is None else np.asarray(error, np.float64)


def delivered(outputs: Sequence[Value], index: int) -> Array | None:
    """For `choose`: one output of the backend; None if it was not seen or is no tensor."""
    got = outputs[index] if index < len(outputs) else None
    return np.asarray(got) if isinstance(got, np.ndarray | np.generic) else None


def observed(outputs: Sequence[Value], index: int, shape: Sequence[int]) -> Array | None:
    """Like `delivered`, with floats in float64; None too if it has another shape."""
    got = delivered(outputs, index)
    return widen(got) if got is not None and got.shape == tuple(shape) else None


def nearest(got: Array | None, candidates: Iterable[Array]) -> Array:
    """For `choose`: each element from the candidate that is nearest to `got` there, or else from the first."""
    others = iter(candidates)
    chosen = next(others)
    for other in others if got is not None else ():
        better = np.asarray(got == other)
        if other.dtype.kind not in "OUS":
            theirs, old, new = (np.asarray(x).astype(np.float64) for x in (got, chosen, other))
            # By the midpoint: seen from a huge hint, all candidates are equally far away.
            middle = old / 2 + new / 2
            better = better | (((new > old) & (theirs > middle)) | ((new < old) & (theirs < middle))) & (got != chosen)
            better |= np.where(np.isnan(theirs), np.isnan(new), np.isnan(old))
        chosen = np.where(better, other, chosen)
    return chosen


def as_indices(got: Array, size: int) -> Array:
    """For `choose`: the indices into an axis of this size that are nearest to `got`, whatever numbers it holds."""
    return np.asarray(np.clip(np.nan_to_num(got.astype(np.float64)), 0, size - 1).astype(np.int64))
