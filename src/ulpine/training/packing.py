"""Many small arrays as a few long ones, so that the optimiser is one kernel and the state a few buffers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.ops.gradients.builder import Builder, Var

BLOCK = 64  # each member starts at a multiple of this, so that no block holds parts of two
# Elements, unless one member has more. That fills a GPU, and an audit holds a dozen float64 copies of a pack at once.
_LONGEST = 1 << 20


@dataclass(frozen=True)
class Pack:
    """One float32 vector."""

    shapes: Mapping[str, tuple[int, ...]]  # of its members, in order

    def spans(self) -> Iterator[tuple[str, int, int]]:
        """Each member with its start and its size."""
        start = 0
        for name, shape in self.shapes.items():
            yield name, start, math.prod(shape)
            start += _padded(math.prod(shape))

    @property
    def length(self) -> int:
        return sum(_padded(math.prod(shape)) for shape in self.shapes.values())

    def joined(self, arrays: Mapping[str, Array]) -> Array:
        vector = np.zeros(self.length, np.float32)
        for name, start, size in self.spans():
            vector[start : start + size] = arrays[name].ravel()
        return vector

    def parted(self, vector: Array) -> dict[str, Array]:
        return {name: vector[start : start + size].reshape(self.shapes[name]) for name, start, size in self.spans()}

    def write_joined(self, builder: Builder, tensors: Mapping[str, Var]) -> Var:
        parts = [tensors[name].reshape([size]).pad([0], [_padded(size) - size]) for name, _, size in self.spans()]
        return builder.concat(parts, 0)

    def write_parted(self, vector: Var) -> None:
        """Defines each member as its part of `vector`."""
        for name, start, size in self.spans():
            part, shape = vector.slice([0], [start], [start + size]), self.shapes[name]
            vector.builder.define(name, part if len(shape) == 1 else part.reshape(shape))


def _padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def packs_of(arrays: Mapping[str, Array]) -> list[Pack]:
    groups: list[dict[str, tuple[int, ...]]] = []
    length = _LONGEST
    for name, array in arrays.items():
        if length + array.size > _LONGEST:
            groups.append({})
            length = 0
        groups[-1][name] = array.shape
        length += array.size
    return list(map(Pack, groups))
