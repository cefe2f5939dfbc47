"""Reading a tensor between its elements: GridSample, AffineGrid and DeformConv."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from ulpine.numerics.formats import Array, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import bounded
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.resize import CUBIC_WEIGHT, cubic
from ulpine.ops.samples import FLOATS, normal, pick, size, sizes, uniform
from ulpine.ops.sliding import draw_geometry, sliding_axes
from ulpine.ops.summation import matmul
from ulpine.ops.term import DIVISION, Bound, Term, both, constant, operand, optional_operand

# From coordinates along an axis, and its length, to the positions that they read there, each with its weights.
Taps: TypeAlias = Callable[[Array, int], list[tuple[Array, Array]]]


def linear_taps(coordinate: Array, _: int) -> list[tuple[Array, Array]]:
    low = np.floor(coordinate)
    return [(low, 1 - (coordinate - low)), (low + 1, coordinate - low)]


def corners(x: Array, coordinates: Sequence[Array], taps: Taps) -> Iterator[Array]:
    """Each neighbour's weighted share of x (N, C, *lengths) at coordinates (N, P): (N, C, P). Outside, x is zero."""
    lengths = x.shape[2:]
    flat = x.reshape(*x.shape[:2], math.prod(lengths))
    for corner in itertools.product(*map(taps, coordinates, lengths)):
        inside = reduce(np.logical_and, ((at >= 0) & (at < n) for (at, _), n in zip(corner, lengths, strict=True)))
        index = np.ravel_multi_index([np.where(inside, at, 0).astype(np.intp) for at, _ in corner], lengths)
        read = np.stack([image.take(places, 1) for image, places in zip(flat, index, strict=True)])
        yield np.where(inside[:, None], read * math.prod(weight for _, weight in corner)[:, None], 0)  # type: ignore[index]


def sampled(
    x: Term, coordinates: Sequence[Term], taps: Taps, weight_error: float = 2, combine: np.ufunc = np.add
) -> Term:
    """x interpolated at `coordinates`. Each weight along an axis is within `weight_error`·u, in absolute terms."""
    at = [coordinate.value for coordinate in coordinates]
    y = reduce(combine, corners(x.value, at, taps))

    def weighted(sizes: Array, weigh: Callable[[Array], Array]) -> Array:
        return reduce(np.add, corners(sizes, at, lambda c, n: [(place, weigh(w)) for place, w in taps(c, n)]))

    def slack(r: Rounding) -> Array:
        sizes = np.abs(x.value)
        share = r.sum_of(4 ** len(at)) + 2 * len(at) * r.u  # one product and one sum may be stored for each axis
        return weighted(sizes, lambda w: np.abs(w) + weight_error * r.u) - (1 - share) * weighted(sizes, np.abs)

    def carry(of_x: Array | None, *of_coordinates: Array | None) -> Bound:
        error: Bound = 0.0 if of_x is None else weighted(of_x, np.abs)
        for axis, doubt in enumerate(of_coordinates):
            if doubt is not None:
                ends = ([*at[:axis], at[axis] + side * doubt, *at[axis + 1 :]] for side in (-1, 1))
                moves = (np.abs(reduce(combine, corners(x.value, end, taps)) - y) for end in ends)
                error = both(error, np.maximum(*moves))
        return error

    return Term(y, (x, *coordinates), carry, slack)


def _reflected(coordinate: Array, low: float, high: float) -> Array:
    if high <= low:
        return np.full_like(coordinate, low)
    return np.asarray(high - np.abs(np.mod(coordinate - low, 2 * (high - low)) - (high - low)))


def _grid_taps(coordinate: Array, length: int, mode: str, padding: str, aligned: bool) -> list[tuple[Array, Array]]:
    def padded(place: Array) -> Array:
        if padding == "reflection":
            place = _reflected(place, 0, length - 1) if aligned else _reflected(place, -0.5, length - 0.5)
        return place if padding == "zeros" else np.clip(place, 0, length - 1)

    if mode == "nearest":
        return [(np.rint(padded(coordinate)), np.ones_like(coordinate))]
    if mode in ("cubic", "bicubic"):
        places = [np.floor(coordinate) + offset for offset in range(-1, 3)]
        return [(padded(place), cubic(place - coordinate, -0.75)) for place in places]
    return linear_taps(padded(coordinate), length)


def _unnormalised(grid: Term, length: int, aligned: bool) -> Term:
    half = (length - 1 if aligned else length) / 2
    # A sum with 1, a product and a difference, in any order; a reflection then subtracts numbers of that size again.
    return Term(
        grid.value * half + (length - 1) / 2,
        (grid,),
        lambda error: error * half,
        lambda r: 3 * r.u * (np.abs(grid.value) + 1) * length / 2,
    )


def _grid_cases(rng: Generator) -> Iterator[Case]:
    for mode, rank in (("linear", 2), ("nearest", 2), ("cubic", 2), ("linear", 3)):
        batch = size(rng, 1, 2)
        x = normal(rng, [batch, size(rng, 1, 4), *sizes(rng, rank, 2, 9)])
        attrs = {"mode": mode, "padding_mode": pick(rng, ("zeros", "border", "reflection"))}
        grid = uniform(rng, [batch, *sizes(rng, rank, 2, 6), rank], -1.3, 1.3)
        yield Case([x, grid], {**attrs, "align_corners": size(rng, 0, 1)})


@operator("GridSample", cases=_grid_cases)
def grid_sample(call: Call) -> Result:
    x, grid = operand(call, 0), operand(call, 1)
    mode, aligned = call.attr("mode", "linear"), bool(call.attr("align_corners", 0))
    *leading, rank = grid.value.shape
    points = grid.reshape(leading[0], math.prod(leading[1:]), rank)
    # The grid lists the last axis first.
    coordinates = [_unnormalised(points[..., -1 - i], n, aligned) for i, n in enumerate(x.value.shape[2:])]
    taps = partial(_grid_taps, mode=mode, padding=call.attr("padding_mode", "zeros"), aligned=aligned)
    y = sampled(x, coordinates, taps, CUBIC_WEIGHT if mode in ("cubic", "bicubic") else 2)
    y = y.reshape(*x.value.shape[:2], *leading[1:])
    dtype = call.values[0].dtype
    return y.result() if is_float(dtype) else Result(y.value.astype(dtype), lambda r: np.ceil(y.bound(r, ())))


def _affine_cases(rng: Generator) -> Iterator[Case]:
    for rank in (2, 3):
        shape = np.array([size(rng, 1, 3), 2, *sizes(rng, rank, 2, 9)], np.int64)
        yield Case([normal(rng, [shape[0], rank, rank + 1]), shape], {"align_corners": size(rng, 0, 1)}, (1,))


@operator("AffineGrid", cases=_affine_cases)
def affine_grid(call: Call) -> Result:
    lengths = bounded(call[1].tolist()[2:])
    aligned = call.attr("align_corners", 0)
    lines = [np.linspace(-1, 1, n) if aligned else (2 * np.arange(n) + 1) / n - 1 for n in lengths]
    base = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(lengths)], -1).reshape(-1, len(lengths) + 1)
    # −1 + i·step: a rounded quotient, a product up to 2, and a sum that cancels.
    points = Term(base, slack=lambda r: 2 * (DIVISION + 1) * r.u * np.append(np.ones(len(lengths)), 0))
    theta = operand(call, 0)
    return matmul(points, theta.transpose(0, 2, 1)).reshape(len(theta.value), *lengths, len(lengths)).result()


def _deformed_cases(rng: Generator) -> Iterator[Case]:
    for dtype in FLOATS:
        lengths, attrs = draw_geometry(rng, 2)
        attrs.pop("auto_pad", None)
        groups, offset_groups, kernel = size(rng, 1, 2), size(rng, 1, 2), attrs["kernel_shape"]
        places = [axis.places for axis in sliding_axes(attrs, lengths, kernel)]
        operands = [
            normal(rng, [2, 4, *lengths], dtype),
            normal(rng, [6, 4 // groups, *kernel], dtype),
            normal(rng, [2, offset_groups * math.prod(kernel) * 2, *places], dtype),
            normal(rng, [6], dtype),
            uniform(rng, [2, offset_groups * math.prod(kernel), *places], 0, 1, dtype),
        ]
        yield Case(operands[: size(rng, 3, 5)], {**attrs, "group": groups, "offset_group": offset_groups}, (1,))


@operator("DeformConv", cases=_deformed_cases)
def deformed_conv(call: Call) -> Result:
    x, w = operand(call, 0), operand(call, 1)
    (batch, channels, *lengths), (filters, _, *kernel) = x.value.shape, w.value.shape
    groups, offset_groups = call.attr("group", 1), call.attr("offset_group", 1)
    axes = sliding_axes(call.node.attrs, lengths, kernel)
    places = [axis.places for axis in axes]
    images, taps, points = batch * offset_groups, math.prod(kernel), math.prod(places)
    offsets = operand(call, 2).reshape(images, taps, len(axes), points)
    numbers = np.indices([*kernel, *places]).reshape(2, len(axes), taps, points)
    coordinates = [
        (offsets[:, :, i] + constant(axis.positions()[numbers[1, i], numbers[0, i]])).reshape(images, taps * points)
        for i, axis in enumerate(axes)
    ]
    columns = sampled(x.reshape(images, channels // offset_groups, *lengths), coordinates, linear_taps)
    if mask := optional_operand(call, 4):
        columns = columns * mask.reshape(images, 1, taps * points)
    bias = operand(call, 3).reshape(groups, -1, 1) if call.has(3) else None
    y = matmul(w.reshape(groups, filters // groups, -1), columns.reshape(batch, groups, -1, points), bias)
    return y.reshape(batch, filters, *places).result()
