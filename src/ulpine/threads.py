"""What code needs that shares a job among threads."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

CORES = min(os.cpu_count() or 1, 16)  # beyond that, NumPy's threads wait for the interpreter and for memory


class Lazy(Generic[T]):
    """As `functools.cached_property`, which in Python 3.11 makes all instances of a class wait for one lock."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, _: type | None = None) -> T:
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
