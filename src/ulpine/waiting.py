"""Waiting for another thread without going deaf to Ctrl-C."""

from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")

# Seconds. An endless wait hears no signal on Windows, and elsewhere misses one that another thread receives.
GLANCE = 0.5


def finished(future: Future[T]) -> Future[T]:
    while not wait([future], GLANCE).done and not future.cancelled():
        pass
    return future
