"""Giving back the memory of tensors that are mapped from a file."""

from __future__ import annotations

import mmap
from collections.abc import Iterable

import numpy as np


def page_out(values: Iterable[object]) -> None:
    """Lets the system reclaim the memory of mapped tensors. They can still be read."""
    if hasattr(mmap, "MADV_DONTNEED"):  # Windows trims a process's mapped pages by itself
        for mapping in filter(None, set(map(_mapping_of, values))):
            mapping.madvise(mmap.MADV_DONTNEED)


def _mapping_of(value: object) -> mmap.mmap | None:
    while isinstance(value, np.ndarray):
        value = value.base
    return value if isinstance(value, mmap.mmap) and memoryview(value).readonly else None  # else changes would be lost
