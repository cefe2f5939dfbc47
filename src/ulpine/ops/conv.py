"""Convolution and its transpose."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

from ulpine.numerics.formats import Array
from ulpine.ops.parallel import for_each
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import FLOATS, normal, pick, size
from ulpine.ops.sliding import Axis, draw_geometry, sliding_axes, spatial_part, split_padding, unpadded, windows
from ulpine.ops.summation import products
from ulpine.ops.term import Term, operand

# Windows are copied into columns this many elements at a time: enough for BLAS to run at speed, few enough for a cache.
_COLUMNS = 1 << 19


def convolve(x: Array, w: Array, attrs: Mapping[str, Any]) -> Array:
    """Conv without its bias, in the float type of its operands."""
    groups = attrs.get("group", 1)
    if x.ndim != w.ndim or x.shape[1] != w.shape[1] * groups:
        raise ValueError(f"weights of shape {w.shape} do not fit an input of shape {x.shape} in {groups} groups")
    axes = sliding_axes(attrs, x.shape[2:], w.shape[2:])
    rank, places = len(axes), [axis.places for axis in axes]
    depth, row = math.prod(w.shape[1:]), math.prod(places[1:])
    filters = w.reshape(groups, len(w) // groups, depth)
    y = (np.empty if depth else np.zeros)((len(x), groups, len(w) // groups, places[0] * row), x.dtype)
    if y.size and depth:
        view = np.moveaxis(windows(x, axes), range(-rank, 0), range(2, 2 + rank))
        view = view.reshape(len(x), groups, w.shape[1], *view.shape[2:])
        pointwise = all(axis.kernel == axis.stride == 1 for axis in axes)  # its columns are the input itself
        rows = places[0] if pointwise else min(max(_COLUMNS // (depth * row), 256 // row, 1), places[0])
        together = max(_COLUMNS // (depth * row * rows), 1)

        def multiply(where: tuple[int, int, int]) -> None:
            image, first, top = where
            some = slice(first, first + together)
            block = spatial_part(view[image, some], [slice(top, top + rows), *[slice(None)] * (rank - 1)])
            columns = np.ascontiguousarray(block).reshape(len(block), depth, -1)
            np.matmul(filters[some], columns, out=y[image, some, :, top * row : (top + rows) * row])

        for_each(multiply, list(product(range(len(x)), range(0, groups, together), range(0, places[0], rows))))
    return y.reshape(len(x), len(w), *places)


def channel_bias(call: Call, index: int) -> Term | None:
    """An optional operand with one value for each channel of the first."""
    return operand(call, index).reshape(-1, *[1] * (call.tensor(0).ndim - 2)) if call.has(index) else None


def convolution(call: Call, addend: Term | None = None) -> Term:
    bias = channel_bias(call, 2)
    bias = bias + addend if bias and addend else bias or addend
    w = operand(call, 1)
    bilinear = partial(convolve, attrs=call.node.attrs)
    return products(bilinear, operand(call, 0), w, math.prod(w.value.shape[1:]), bias)


def conv_cases(rng: Generator, *, transposed: bool = False) -> Iterator[Case]:
    for dtype, rank in ((np.float32, 2), (np.float32, pick(rng, (1, 3))), *((dtype, 2) for dtype in FLOATS)):
        lengths, attrs = draw_geometry(rng, rank)
        groups, reads, writes = pick(
            rng, ((1, size(rng, 1, 20), size(rng, 1, 20)), (2, 3, 4), (size(rng, 2, 18), 1, 1))
        )
        channels = [groups * reads, writes] if transposed else [groups * writes, reads]
        if transposed and "pads" in attrs:
            attrs["output_padding"] = [size(rng, 0, stride - 1) for stride in attrs["strides"]]
        x = normal(rng, [size(rng, 1, 2), groups * reads, *lengths], dtype)
        w = normal(rng, channels + attrs["kernel_shape"], dtype, 0.3)
        operands = [x, w, normal(rng, [groups * writes], dtype)][: size(rng, 2, 3)]
        yield Case(operands, {**attrs, "group": groups}, constant=tuple(range(1, len(operands))))


@operator("Conv", cases=conv_cases, products=True)
def conv(call: Call) -> Result:
    return convolution(call).result()


def transposed_axes(attrs: Mapping[str, Any], lengths: Sequence[int], kernel: Sequence[int]) -> list[Axis]:
    """The geometry of the convolution that is transposed: its input is our output, its places our input."""
    rank = len(lengths)
    auto_pad = str(attrs.get("auto_pad") or "NOTSET")
    pads = (attrs.get("pads") if auto_pad == "NOTSET" else None) or [0] * 2 * rank
    axes = []
    for i, (places, taps) in enumerate(zip(lengths, kernel, strict=True)):
        stride, dilation = (attrs.get(name, [1] * rank)[i] for name in ("strides", "dilations"))
        full = (places - 1) * stride + (taps - 1) * dilation + 1 + attrs.get("output_padding", [0] * rank)[i]
        before, after = pads[i], pads[rank + i]
        if "output_shape" in attrs or auto_pad.startswith("SAME"):
            wanted = attrs["output_shape"][i - rank] if "output_shape" in attrs else places * stride
            before, after = split_padding(full - wanted, auto_pad) if full >= wanted else (0, full - wanted)
        axes.append(Axis(full - before - after, taps, stride, dilation, before, after, places))
    return axes


def convolve_transposed(x: Array, w: Array, axes: Sequence[Axis], groups: int) -> Array:
    """Each tap's product with the whole input is one matrix product, added at that tap's offset."""
    reach = [max((a.places - 1) * a.stride + a.span, a.before + a.length) for a in axes]
    y = np.zeros((len(x), groups * w.shape[1], *reach), x.dtype)
    inputs = x.reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    for tap in np.ndindex(w.shape[2:]):
        filters = np.ascontiguousarray(w[(..., *tap)]).reshape(groups, -1, w.shape[1]).swapaxes(1, 2)
        part = filters * inputs if inputs.shape[2] == 1 else filters @ inputs
        starts = [index * axis.dilation for index, axis in zip(tap, axes, strict=True)]
        where = [slice(s, s + a.places * a.stride, a.stride) for s, a in zip(starts, axes, strict=True)]
        spatial_part(y, where)[...] += part.reshape(*y.shape[:2], *x.shape[2:])
    return spatial_part(y, unpadded(axes))


@operator("ConvTranspose", cases=partial(conv_cases, transposed=True), products=True)
def conv_transpose(call: Call) -> Result:
    x, w = operand(call, 0), operand(call, 1)
    groups = call.attr("group", 1)
    axes = transposed_axes(call.node.attrs, x.value.shape[2:], w.value.shape[2:])
    overlap = math.prod(min(axis.kernel, -(-axis.span // axis.stride)) for axis in axes)
    bilinear = partial(convolve_transposed, axes=axes, groups=groups)
    return products(bilinear, x, w, overlap * len(w.value) // groups, channel_bias(call, 2)).result()
