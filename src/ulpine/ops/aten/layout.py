"""Where the elements of a tensor lie in its storage."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ulpine.numerics.formats import Array


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    offset: int = 0

    @classmethod
    def of(cls, tensor: Any) -> Layout:
        return cls(tuple(tensor.shape), tuple(tensor.stride()), tensor.storage_offset())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """One past the last element."""
        reach = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + 1 if self.size else 0

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a stretch of memory, each in a place of its own."""
        packed = self.packed(self.shape).strides
        return all(n < 2 or a == b for n, a, b in zip(self.shape, self.strides, packed, strict=True))

    @property
    def overlaps(self) -> bool:
        """Whether two elements may share a place, other than along an axis that is merely repeated."""
        reach = 0
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and 0 < self.strides[axis] <= reach:
                return True
            reach += max(self.shape[axis] - 1, 0) * self.strides[axis]
        return False

    def resized(self, shape: tuple[int, ...]) -> Layout:
        """A layout of the same manner: in the same order, and with gaps and repeats along the same axes."""
        strides, old, new = [0] * len(shape), 1, 1
        for axis in (axis for axis in reversed(self.order) if self.strides[axis]):
            strides[axis] = new * (2 if self.strides[axis] > old and self.shape[axis] > 1 else 1)
            old, new = max(old, self.strides[axis] * self.shape[axis]), strides[axis] * max(shape[axis], 1)
        return Layout(shape, tuple(strides), self.offset)

    def packed(self, shape: tuple[int, ...]) -> Layout:
        """A dense layout with its axes in the same order."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(self.order):
            strides[axis], step = step, step * max(shape[axis], 1)
        return Layout(shape, tuple(strides))

    def read(self, memory: Array) -> Array:
        """A view of a flat array."""
        if self.end > memory.size:
            raise ValueError("a view reaches beyond its storage")
        strides = [stride * memory.strides[0] for stride in self.strides]
        return _strided(memory[self.offset :], self.shape, strides)

    def memory(self, x: Array) -> Array:
        """The flat array in which `x` lies so."""
        if self.is_dense and not self.offset:
            return x.transpose(self.order).reshape(-1)
        return self.written(np.zeros(self.end, x.dtype), x)

    def written(self, memory: Array, x: Array) -> Array:
        """A copy of a flat array, with `x` in these places."""
        changed = memory.astype(memory.dtype if memory.dtype == x.dtype else complex if x.dtype.kind == "c" else float)
        self.read(changed)[...] = x
        return changed


def _strided(memory: Array, shape: tuple[int, ...], strides: list[int]) -> Array:
    """By way of plain bytes, since `as_strided` does not know the types of ml_dtypes."""
    return as_strided(memory.view(f"V{memory.itemsize}"), shape, strides).view(memory.dtype)
