"""A script that outlives Ulpine by a moment, to end its worker and remove its scratch folder if Ulpine is killed.

The worker cannot watch for that itself: a runtime that hangs may hold the interpreter's lock.
"""

import os
import queue
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

QUESTION = b"?\n"  # the answer is one byte: the signal that the guard has heard since the last question, or 0
_GLANCE = 0.5  # seconds, as in `ulpine.waiting`, which a script cannot import
_LAUNCHING = 60.0  # seconds by which a launcher, as in a Windows venv, may start the guard later than the worker
_DYING = 10.0  # seconds


def endings() -> list[int]:
    """The signals of Ctrl-C, a cancelled job, a closed terminal and Ctrl-Break, but for those that `nohup` mutes."""
    known = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    return [number for number in known if signal.getsignal(number) != signal.SIG_IGN]


def birthmark(scratch: Path) -> str:
    """An environment variable of the folder's worker, by which its programs can be found once it is dead."""
    return scratch.name.upper().replace("-", "_")


def kill_family(scratch: Path, worker: int | None) -> None:
    """Kills the folder's worker, if one is alive, and all that it or an earlier one started."""
    import psutil

    mark, start = birthmark(scratch), psutil.Process().create_time() - _LAUNCHING
    heads = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid == worker or (process.create_time() >= start and mark in process.environ()):
                process.suspend()  # so that it starts no more, and nobody takes its end for that of the whole family
                heads.append(process)
    family = set(heads)
    for head in heads:  # a program may give its own children another environment
        with suppress(psutil.Error):
            family.update(head.children(recursive=True))
    for member in sorted(family, key=lambda member: member.pid == worker):
        with suppress(psutil.Error):
            member.kill()
    if os.name == "nt":  # where a file cannot be removed until the process that holds it has quite ended
        psutil.wait_procs(family, _DYING)


def main(scratch: Path) -> None:
    worker, heard = None, 0

    def end_worker(number: int = 0, *_: object) -> None:
        nonlocal heard
        heard = number
        kill_family(scratch, worker)

    # These reach the whole process group, also when the thread that waits for the worker is not the one to hear them.
    for ending in endings():
        signal.signal(ending, end_worker)
    # Each line is the question, or the id of the worker that is now alive, or 0.
    for line in _lines():
        if line == QUESTION:
            answer, heard = heard, 0
            with suppress(OSError):  # Ulpine was killed while it asked
                os.write(sys.stdout.fileno(), bytes([answer]))
        else:
            worker = int(line) or None
    end_worker()
    shutil.rmtree(scratch, ignore_errors=True)


def _lines() -> Iterator[bytes]:
    """Until Ulpine ends, however it ends. A thread reads them, since on Windows no signal interrupts a read."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        for line in sys.stdin.buffer:
            lines.put(line)
        lines.put(b"")

    threading.Thread(target=read).start()
    while True:
        with suppress(queue.Empty):
            if not (line := lines.get(timeout=_GLANCE)):
                return
            yield line


if __name__ == "__main__":
    main(Path(sys.argv[1]))
