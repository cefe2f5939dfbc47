"""A result that stays on the GPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ulpine.numerics.formats import Array, DType
from ulpine.ops.record import Value


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """It never changes, and can be fed to any later run. `np.asarray` copies it to the host."""

    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[], Array] = field(repr=False)
    place: object = field(repr=False)  # where it lies, as the player that made it knows

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot be read without a copy")
        return self.read().astype(self.dtype if dtype is None else dtype, copy=False)


def fetched(value: Value) -> Value:
    """Any value, on the host."""
    return value.read() if isinstance(value, DeviceArray) else value
