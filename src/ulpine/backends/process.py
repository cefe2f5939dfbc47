"""The life of a worker process: starting it, hearing from it within a time limit, and ending it."""

from __future__ import annotations

import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from ulpine.backends.endings import ending, using_scratch
from ulpine.backends.frames import GREETING, read_frames, write_frame
from ulpine.backends.guard import QUESTION, birthmark, endings, kill_family
from ulpine.backends.spec import Spec
from ulpine.backends.thrift import THRIFT
from ulpine.errors import CrashError, HangError
from ulpine.waiting import GLANCE

THIS_PYTHON = (sys.executable, "-P")  # -P keeps the folder of a script off the module path
_HERE = Path(__file__).parent
_TAIL_BYTES = 2**16
_TAIL_LINES = 12
_LINE_LENGTH = 500
_DYING = 60.0  # seconds that a process may take to end once its pipe has closed
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")

# A Rust program that aborts prints its stack after its message, and would push that out of the tail.
_STACK_FRAME = re.compile(r"\s+(\d+: |at \S+:\d+)")


class Scratch:
    """A temporary folder that is removed, and a worker that is killed, even if this process is killed first."""

    def __init__(self) -> None:
        with using_scratch():
            self.folder = Path(tempfile.mkdtemp(prefix="ulpine-"))
        self._worker: Worker | None = None
        self._has_watched = False
        self._asking = threading.Lock()
        self._guard = subprocess.Popen(
            [*THIS_PYTHON, _HERE / "guard.py", self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def watch(self, worker: Worker | None) -> None:
        self._worker, self._has_watched = worker, True
        assert self._guard.stdin is not None
        with suppress(OSError, ValueError):  # the guard is gone, or was closed by another thread
            self._guard.stdin.write(b"%d\n" % (worker.pid if worker else 0))

    def raise_if_interrupted(self) -> None:
        """A worker or a program that a signal to the whole process group has ended did not fail, and gets no verdict.

        This process hears that signal too, but perhaps too late, or with a handler that goes on.
        """
        if number := self._signal_heard():
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def settle(self) -> None:
        """Waits until the guard is done with any signal that ended an earlier worker, so that it spares the next."""
        if self._has_watched:
            self._signal_heard()

    def _signal_heard(self) -> int:
        assert self._guard.stdin is not None and self._guard.stdout is not None
        with self._asking:
            with suppress(OSError, ValueError):
                self._guard.stdin.write(QUESTION)
                if answer := self._guard.stdout.read(1):
                    return answer[0]
            number = -self._guard.wait()  # it has ended, perhaps by a signal that came before its handlers were set
        return number if number in endings() else 0

    def close(self) -> None:
        """Does the guard's work in its place."""
        if self._worker is not None:
            self._worker.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
        self._guard.kill()  # last, so that it finishes what a second Ctrl-C cuts short
        with self._asking:
            self._guard.communicate()


class Worker:
    def __init__(self, python: Sequence[str], job: str, spec: Spec, scratch: Scratch) -> None:
        """Starts the process without waiting for it. A job is a function of `worker.py`, or `MODULE:FUNCTION`."""
        self.stopped = False
        self._name = spec.name
        self._scratch = scratch
        self._log = scratch.folder / "worker.log"
        self._heard = 0  # how much of the log belongs to earlier requests
        self._is_launcher = os.name == "nt"  # as in a Windows venv; the worker's first frame settles it
        scratch.settle()
        with using_scratch(), self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*python, "-u", _HERE / "launch.py", job, str(spec), scratch.folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**THRIFT, **os.environ, birthmark(scratch.folder): "1"},
            )
        self.pid = self._process.pid
        scratch.watch(self)
        self._replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, request: bytes) -> None:
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):  # the worker has died, and `receive` will say how
            self._heard = self._log.stat().st_size
            write_frame(self._process.stdin, request)

    def receive(self, timeout: float) -> bytes:
        """Raises `BackendError` if the worker ends, or is silent for `timeout` seconds and is ended for it."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                reply = self._replies.get(timeout=min(left, GLANCE))
            except queue.Empty:
                continue
            if reply is not None:
                return reply
            with suppress(subprocess.TimeoutExpired):
                code = self._process.wait(min(left, _DYING))
                self.kill()
                self._scratch.raise_if_interrupted()
                raise CrashError(self.with_log(f"{self._name} {ending(code)}"))
        self.kill()
        raise HangError(self.with_log(f"{self._name} gave no answer within {timeout:g} s and was stopped"))

    def with_log(self, message: str) -> str:
        """The message, and below it the last lines that the worker printed since the last request."""
        try:
            with self._log.open("rb") as log:
                log.seek(max(self._heard, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
                printed = _COLOUR.sub("", log.read().decode(errors="replace"))
        except OSError:
            return message
        lines = [line.rstrip()[:_LINE_LENGTH] for line in printed.splitlines()]
        lines = [line for line in lines if line and not _STACK_FRAME.match(line)]
        return "\n".join([message, *lines[-_TAIL_LINES:]])

    def kill(self, *, family: bool = True) -> None:
        """Looking for a family takes time. An idle worker has none, unless it is a launcher."""
        if self.stopped:
            return
        self.stopped = True
        if family or self._is_launcher:
            kill_family(self._scratch.folder, self.pid if self.alive else None)
        self._process.kill()
        self._process.wait()
        self._scratch.watch(None)
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()

    def _listen(self, pipe: IO[bytes]) -> None:
        """Runs in a thread, which is the one portable way to wait on a pipe with a time limit."""
        with pipe:
            if any(line.endswith(GREETING) for line in pipe):
                frames = read_frames(pipe)
                self._is_launcher = int(next(frames, self.pid)) != self.pid
                for frame in frames:
                    self._replies.put(frame)
        self._replies.put(None)
