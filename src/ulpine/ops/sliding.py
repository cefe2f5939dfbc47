"""The geometry of a window that slides over the spatial axes of an (N, C, ...) tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from ulpine.numerics.formats import Array
from ulpine.ops.samples import pick, size, sizes


@dataclass(frozen=True)
class Axis:
    length: int
    kernel: int
    stride: int
    dilation: int
    before: int  # padding
    after: int
    places: int  # how many positions the window takes

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def positions(self) -> Array:
        """Where in the unpadded input each tap of each place falls: (places, kernel)."""
        return np.arange(self.places)[:, None] * self.stride + np.arange(self.kernel) * self.dilation - self.before


def sliding_axes(attrs: Mapping[str, Any], lengths: Sequence[int], kernel: Sequence[int]) -> list[Axis]:
    """The geometry that the attributes of a convolution or a pool describe."""
    rank = len(lengths)
    strides, dilations = attrs.get("strides") or [1] * rank, attrs.get("dilations") or [1] * rank
    auto_pad = str(attrs.get("auto_pad") or "NOTSET")
    pads = (attrs.get("pads") if auto_pad == "NOTSET" else None) or [0] * 2 * rank
    axes = []
    for length, taps, stride, dilation, before, after in zip(
        lengths, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        span = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            places = -(-length // stride)
            before, after = split_padding(max((places - 1) * stride + span - length, 0), auto_pad)
        elif attrs.get("ceil_mode", 0):
            places = -(-(length + before + after - span) // stride) + 1
            if (places - 1) * stride >= length + before:  # a window may not start in the padding at the end
                places -= 1
        else:
            places = (length + before + after - span) // stride + 1
        if places < 0:
            raise ValueError(f"a window of {span} does not fit an axis of {length}")
        axes.append(Axis(length, taps, stride, dilation, before, after, places))
    return axes


def split_padding(whole: int, auto_pad: str) -> tuple[int, int]:
    """The padding before and after. Only SAME_UPPER puts the odd element at the end."""
    half = whole // 2
    return (half, whole - half) if auto_pad == "SAME_UPPER" else (whole - half, half)


def spatial_part(x: Array, slices: Sequence[slice]) -> Array:
    """A view of x with its last axes sliced."""
    key: Any = (..., *slices)
    return np.asarray(x[key])


def unpadded(axes: Sequence[Axis]) -> list[slice]:
    return [slice(axis.before, axis.before + axis.length) for axis in axes]


def windows(x: Array, axes: Sequence[Axis], fill: Any = 0) -> Array:
    """A view of every window of the padded `x`: (N, C, *places, *kernel)."""
    needed = [max(axis.places - 1, 0) * axis.stride + axis.span for axis in axes]
    if any(axis.before or need > axis.length for axis, need in zip(axes, needed, strict=True)):
        lengths = [max(need, axis.before + axis.length) for axis, need in zip(axes, needed, strict=True)]
        padded = np.full((*x.shape[:2], *lengths), fill, x.dtype)
        spatial_part(padded, unpadded(axes))[...] = x
        x = padded
    view = sliding_window_view(x, [axis.span for axis in axes], tuple(range(2, x.ndim)))
    places = [slice(0, axis.places * axis.stride, axis.stride) for axis in axes]
    return spatial_part(view, places + [slice(None, None, axis.dilation) for axis in axes])


def taps(view: Array) -> Iterator[Array]:
    """For each tap of the kernel, what it reads at every place of `windows`."""
    for tap in np.ndindex(view.shape[1 + view.ndim // 2 :]):
        yield view[(..., *tap)]


def draw_geometry(rng: Generator, rank: int, *, dilated: bool = True) -> tuple[list[int], dict[str, Any]]:
    """Random spatial lengths, and attributes of a window that fits them."""
    kernel = sizes(rng, rank, 1, 4 if rank < 3 else 2)
    attrs: dict[str, Any] = {"kernel_shape": kernel, "strides": [size(rng, 1, min(taps, 3)) for taps in kernel]}
    if rng.random() < 0.25:
        attrs["auto_pad"] = pick(rng, ("SAME_UPPER", "SAME_LOWER", "VALID"))
    else:
        attrs["pads"] = [size(rng, 0, taps // 2) for taps in kernel * 2]
        if dilated and rng.random() < 0.4:
            attrs["dilations"] = sizes(rng, rank, 1, 2)
    return sizes(rng, rank, 7, (40, 14, 8)[rank - 1]), attrs
