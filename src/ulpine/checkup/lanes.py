"""Several workers of one backend, side by side. Most of a first run on a GPU is spent compiling shaders."""

from __future__ import annotations

import os
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TypeVar

from ulpine.backends import Backend, open_backend
from ulpine.errors import UlpineError

T = TypeVar("T")
R = TypeVar("R")

_SHADER_LANES = 6  # each holds a few hundred megabytes, and beyond this many the judge cannot keep up
_OTHER_LANES = 2  # one runs while the other's result is judged


class Lanes:
    def __init__(self, backends: Sequence[Backend]) -> None:
        self.first = backends[0]
        self._count = len(backends)
        self._idle: queue.SimpleQueue[Backend] = queue.SimpleQueue()
        for backend in backends:
            self._idle.put(backend)

    def map(self, work: Callable[[T, Backend], R], items: Sequence[T]) -> Iterator[R]:
        """The results in the order of the items."""

        def on_idle_lane(item: T) -> R:
            backend = self._idle.get()
            try:
                return work(item, backend)
            finally:
                self._idle.put(backend)

        pool = ThreadPoolExecutor(self._count)
        try:
            yield from pool.map(on_idle_lane, items)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # on Ctrl-C, closing the backends ends what is under way


@contextmanager
def widened(backend: Backend, timeout: float) -> Iterator[Lanes]:
    """The backend and more of its kind, as many as will start."""
    count = min(os.cpu_count() or 1, _SHADER_LANES if backend.identity().shader else _OTHER_LANES)
    with ExitStack() as stack:
        others = [stack.enter_context(closing(open_backend(backend.spec, timeout=timeout))) for _ in range(count - 1)]
        started = [backend]
        for other in others:
            with suppress(UlpineError):  # some devices serve one process at a time
                other.identity()
                started.append(other)
        yield Lanes(started)
