"""A compiled graph as plain data. Playing it takes WebGPU calls and nothing else of the engine."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import ml_dtypes
import numpy as np

from ulpine.engine.ir.types import kind_of
from ulpine.errors import BackendError
from ulpine.numerics.formats import Array, DType

ALIGNMENT = 256  # of a binding's offset
PADDING = 32  # buffers are multiples of this, so that each holds a whole number of the widest vectors
FAULTS = -1  # in place of a buffer: one u32 that starts a run as zero, and takes the number of a failed check
SIZES = -2  # in place of a buffer: the dispatch's `sizes`, as a uniform
IN_USE = "\0sizes"  # the input of a padded plan that holds the true sizes of its open axes
TOO_LARGE = "an int64 value does not fit in the 32 bits that this device has"


@dataclass(frozen=True)
class Target:
    """What a device offers. The defaults are those that every browser guarantees."""

    storage_buffers: int = 8
    binding_bytes: int = 128 << 20
    shared_bytes: int = 16 << 10
    workgroups: int = 65535  # along one dimension
    float16: bool = False
    int64: bool = False
    component_stores: bool = False  # storing part of a vector never touches the rest: SPIR-V says so, WGSL does not
    software: bool = False  # runs on the CPU, where workgroup memory gains nothing and long kernels compile slowly
    cores: int = 16  # about how many workgroups run side by side without sharing a processor


def naming(nodes: Sequence[str]) -> str:
    return f"node {nodes[0]}" if len(nodes) == 1 else f"nodes {', '.join(nodes)}"


@cache
def stored_as(dtype: DType, target: Target) -> DType:
    """The type in which a buffer holds the elements of a tensor."""
    if dtype == np.float16 and target.float16:
        return dtype
    kind = kind_of(dtype)
    width = 8 if kind in ("i64", "u64") and target.int64 else 4
    return np.dtype(f"{'u' if kind == 'bool' else kind[0]}{width}")


@cache
def packed_bits(dtype: DType, target: Target) -> int:
    """The width of a constant's elements, if several share a u32, lowest bits first. Otherwise 0."""
    if dtype.itemsize == stored_as(dtype, target).itemsize or dtype.itemsize > 2:
        return 0
    if dtype == np.bool_:
        return 8
    return int((ml_dtypes.finfo if kind_of(dtype) == "f32" else ml_dtypes.iinfo)(dtype).bits)


def corner(data: Array, stored: DType, capacity: Sequence[int], shape: Sequence[int]) -> Array:
    """The part in use of a row-major tensor at the start of some bytes."""
    whole = data[: math.prod(capacity) * stored.itemsize].view(stored).reshape(capacity)
    return whole if shape == capacity else whole[tuple(map(slice, shape))]


def fill(sink: Array, value: Array, stored: DType, subject: str, capacity: Sequence[int] | None = None) -> None:
    """Writes an array as `stored` to the start of some bytes, in the row-major order of its shape or `capacity`."""
    if value.dtype.kind in "iu" and value.dtype.itemsize > stored.itemsize and value.size:
        limits = np.iinfo(stored)
        if value.min() < limits.min or value.max() > limits.max:
            raise BackendError(f"{subject}: {TOO_LARGE}")
    np.copyto(corner(sink, stored, capacity or value.shape, value.shape), value, casting="unsafe")


@dataclass(frozen=True, eq=False)
class Buffer:
    nbytes: int
    node: str  # whom to name if it cannot be had
    contents: Array | None = None  # a constant, to be stored in row-major order as `stored`; never written
    stored: DType | None = None
    bits: int = 0  # see `packed_bits`; if set, `stored` does not apply

    def data(self) -> Array:
        """A constant's bytes on the device. Padding at the end may be left out."""
        value, stored = self.contents, self.stored
        assert value is not None and stored is not None
        if self.bits:
            stored = np.dtype(f"u{value.dtype.itemsize}")
            value = value.view(stored) if self.bits >= 8 else _bytes_of_codes(value.view(stored), self.bits)
        if value.dtype == stored and value.flags.c_contiguous and value.nbytes % 4 == 0:
            return value.reshape(-1).view(np.uint8)
        data = np.zeros(self.nbytes, np.uint8)
        fill(data, value, stored, naming([self.node]))
        return data


def _bytes_of_codes(codes: Array, bits: int) -> Array:
    """NumPy gives each code a byte of its own."""
    flat, count = codes.reshape(-1) & ((1 << bits) - 1), 8 // bits
    joined = flat[::count].copy()
    for place in range(1, count):
        part = flat[place::count]
        joined[: part.size] |= part << (place * bits)
    return joined


@dataclass(frozen=True)
class Transfer:
    """A row-major tensor at the start of a buffer, which the host writes before a run or reads after it."""

    name: str
    buffer: int
    shape: tuple[int, ...]
    dtype: DType
    stored: DType
    in_use: tuple[int | None, ...] = ()  # of a padded output: for each open axis, the place of its size in `IN_USE`

    @cached_property
    def nbytes(self) -> int:
        """In whole words, as copies need."""
        return -(-math.prod(self.shape) * self.stored.itemsize // 4) * 4

    def true_shape(self, values: Mapping[str, Array]) -> tuple[int, ...]:
        if not self.in_use:
            return self.shape
        pairs = zip(self.shape, self.in_use, strict=True)
        return tuple([size if place is None else int(values[IN_USE][place]) for size, place in pairs])


@dataclass(frozen=True)
class Binding:
    buffer: int
    writable: bool = False
    fills: int = 0  # the dispatch must write each of this many elements
    itemsize: int = 4

    @property
    def kind(self) -> str:
        """In WebGPU's words."""
        if self.buffer == SIZES:
            return "uniform"
        return "storage" if self.writable else "read-only-storage"


@dataclass(frozen=True)
class Dispatch:
    kernel: str  # a name for people
    nodes: tuple[str, ...]
    source: str  # WGSL, with the entry point `main` and everything in group 0
    bindings: tuple[Binding, ...]
    workgroups: tuple[int, int]
    sizes: tuple[int, ...] = ()  # u32 each


@dataclass(frozen=True, eq=False)
class Plan:
    buffers: tuple[Buffer, ...]
    inputs: tuple[Transfer, ...]
    outputs: tuple[Transfer, ...]
    dispatches: tuple[Dispatch, ...]
    faults: tuple[str, ...]  # the message of check number 1, 2 and so on
