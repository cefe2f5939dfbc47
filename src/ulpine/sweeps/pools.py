"""Where jobs run: the seam, and the local processes."""

from __future__ import annotations

import os
import pickle
import queue
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

from ulpine.backends.frames import read_frames, write_frame
from ulpine.backends.process import THIS_PYTHON, Scratch, Worker
from ulpine.backends.spec import Spec
from ulpine.errors import BackendError, UlpineError

T = TypeVar("T")

_NO_LIMIT = 30 * 24 * 3600.0  # seconds; each run of a backend has a limit of its own


class Pool(Protocol):
    is_local: bool  # its processes see this disk, and end with the sweep

    def places(self) -> Sequence[str]:
        """The workers that may differ in their runtimes and devices. Waits until there is one."""

    def width(self) -> int:
        """How many jobs can run at once."""

    def submit(self, places: Sequence[str], function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Runs it at one of these places. If all of them leave, the future stays pending."""

    def close(self) -> None:
        """Gives up the jobs that are under way."""


class LocalPool:
    """Processes on pipes, so that nothing listens on a port. One that dies costs only its own job.

    `ProcessPoolExecutor` would lose every job with it, leave its processes behind if this one is killed, and import
    the caller's script again.
    """

    is_local = True

    def __init__(self, width: int) -> None:
        self._lanes = [_Lane() for _ in range(width)]
        self._idle: queue.LifoQueue[_Lane] = queue.LifoQueue()  # the last one used has its imports done
        for lane in self._lanes:
            self._idle.put(lane)
        self._threads = ThreadPoolExecutor(width)

    def places(self) -> Sequence[str]:
        return ["this machine"]

    def width(self) -> int:
        return len(self._lanes)

    def submit(self, places: Sequence[str], function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._threads.submit(self._call, function, arguments)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for lane in self._lanes:
            lane.close()
        self._threads.shutdown()

    def _call(self, function: Callable[..., T], arguments: Sequence[Any]) -> T:
        lane = self._idle.get()
        try:
            reply: T | UlpineError = pickle.loads(lane.ask(pickle.dumps((function, arguments))))
        finally:
            self._idle.put(lane)
        if isinstance(reply, UlpineError):
            raise reply
        return reply


class _Lane:
    """One process, started when it is first needed and again after it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_closed = False
        self._scratch: Scratch | None = None
        self._worker: Worker | None = None

    def ask(self, request: bytes) -> bytes:
        with self._lock:
            if self._is_closed:
                raise BackendError("the sweep has ended")
            self._scratch = self._scratch or Scratch()
            if self._worker is None or not self._worker.alive:
                self._worker = Worker(THIS_PYTHON, f"{__name__}:serve", Spec("the check's process"), self._scratch)
        self._worker.send(request)
        return self._worker.receive(_NO_LIMIT)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._scratch is not None:
                self._scratch.close()


def serve(spec: str, scratch: Path, requests: IO[bytes], replies: IO[bytes]) -> None:
    """The other end of a lane."""
    # The backends' folders go inside the lane's, which is removed even when their own guards are killed with it.
    tempfile.tempdir = os.fspath(scratch)
    for request in read_frames(requests):
        function, arguments = pickle.loads(request)
        try:
            reply = function(*arguments)
        except UlpineError as error:
            reply = error
        write_frame(replies, pickle.dumps(reply))
