"""Selecting elements by index or by condition."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.ops.arguments import axis_of, bounded, in_range
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import pick
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, filled, some_axis, some_shape, tensors


def _gather_cases(rng: Rng) -> Iterator[Case]:
    for x in tensors(rng):
        axis = some_axis(rng, x.ndim)
        indices = rng.integers(-x.shape[axis], x.shape[axis], some_shape(rng, 0, 2))
        yield Case([x, np.asarray(indices, pick(rng, (np.int32, np.int64)))], {"axis": axis})


@operator("Gather", cases=_gather_cases)
def gather(call: Call) -> Result:
    x, indices = call.values
    axis = axis_of(call.attr("axis", 0), x.ndim)
    shape = bounded([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    return Result(x.take(in_range(indices, x.shape[axis]).ravel(), axis).reshape(shape))


def element_index(shape: tuple[int, ...], indices: Array, axis: int) -> tuple[Array, ...]:
    """The coordinates that GatherElements reads and ScatterElements writes."""
    if indices.ndim != len(shape):
        raise ValueError(f"indices of rank {indices.ndim} do not match data of rank {len(shape)}")
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis_of(axis, len(shape))] = in_range(indices, shape[axis])
    return tuple(coordinates)


def _gather_elements_cases(rng: Rng) -> Iterator[Case]:
    for x in tensors(rng):
        axis = some_axis(rng, x.ndim)
        shape = list(x.shape)
        shape[axis] = between(rng, 1, 7)
        yield Case([x, rng.integers(pick(rng, (0, -x.shape[axis])), x.shape[axis], shape)], {"axis": axis})


@operator("GatherElements", cases=_gather_elements_cases)
def gather_elements(call: Call) -> Result:
    x, indices = call.values
    return Result(x[element_index(x.shape, indices, call.attr("axis", 0))])


def tuple_index(shape: tuple[int, ...], indices: Array, batch_dims: int = 0) -> Array:
    """For each tuple in `indices`, the row it addresses once the batch axes and the indexed axes are made one."""
    depth = indices.shape[-1]
    if batch_dims + depth > len(shape) or indices.shape[:batch_dims] != shape[:batch_dims]:
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(shape)}")
    batches = np.arange(math.prod(shape[:batch_dims]))
    rows = batches.reshape(shape[:batch_dims] + (1,) * (indices.ndim - 1 - batch_dims))
    for place, size in enumerate(shape[batch_dims : batch_dims + depth]):
        rows = rows * size + in_range(indices[..., place], size)
    return np.broadcast_to(rows, indices.shape[:-1])


def _gather_nd_cases(rng: Rng) -> Iterator[Case]:
    for x in tensors(rng, 2):
        batch_dims = between(rng, 0, 1)
        sizes = np.array(x.shape[batch_dims : between(rng, batch_dims + 1, x.ndim)])
        indices = rng.integers(-sizes, sizes, [*x.shape[:batch_dims], *some_shape(rng, 1, 2), len(sizes)])
        yield Case([x, indices], {"batch_dims": batch_dims})


@operator("GatherND", cases=_gather_nd_cases)
def gather_nd(call: Call) -> Result:
    x, indices = call.values
    batch_dims = call.attr("batch_dims", 0)
    rows, cut = tuple_index(x.shape, indices, batch_dims), batch_dims + indices.shape[-1]
    shape = bounded([*rows.shape, *x.shape[cut:]])
    return Result(x.reshape(math.prod(x.shape[:cut]), *x.shape[cut:]).take(rows.ravel(), 0).reshape(shape))


def _compress_cases(rng: Rng) -> Iterator[Case]:
    for x in tensors(rng):
        axis = some_axis(rng, x.ndim)
        yield Case([x, filled(rng, [x.shape[axis]], bool)], {"axis": axis})
    yield Case([filled(rng, [3, 4]), filled(rng, [between(rng, 1, 12)], bool)])


@operator("Compress", cases=_compress_cases)
def compress(call: Call) -> Result:
    x, condition = call.values
    return Result(np.compress(condition, x, call.attr("axis")))


@operator("NonZero", cases=lambda rng: (Case([x * filled(rng, x.shape, bool)]) for x in tensors(rng)))
def non_zero(call: Call) -> Result:
    x = call[0]
    found = np.argwhere(x != "" if x.dtype == object else x).T.astype(np.int64)
    if x.ndim:
        return Result(found)
    doubt = "the specification gives a scalar no coordinates, while runtimes give it one, as NumPy did"
    return Result(found, doubt=doubt, other=lambda _: np.zeros((1, found.shape[1]), np.int64))
