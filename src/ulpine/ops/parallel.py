"""The threads over which one large product spreads its blocks."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy as np

from ulpine.threads import CORES

T = TypeVar("T")

_FEWEST = 4  # cores. With fewer, the callers' own threads already keep them busy


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process: a forked child inherits a pool, but not its threads."""
    return ThreadPoolExecutor(CORES, "ulpine-reference")


def has_threads() -> bool:
    return CORES >= _FEWEST


def for_each(work: Callable[[T], None], blocks: Sequence[T]) -> None:
    """Does the work on every block, in any order. The work must not call this function again."""

    def quietly(block: T) -> None:
        with np.errstate(all="ignore"):  # a thread does not inherit this
            work(block)

    list((_pool(os.getpid()).map if len(blocks) > 1 and has_threads() else map)(quietly, blocks))
