"""A script that outlives Ulpine by a moment, to end its worker and remove its scratch folder if Ulpine is killed.

The worker cannot watch for that itself: a runtime that hangs may hold the interpreter's lock.
"""

import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path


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

    mark, start = birthmark(scratch), psutil.Process().create_time()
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


def main(scratch: Path) -> None:
    worker = None

    def end_worker(*_: object) -> None:
        kill_family(scratch, worker)

    # These reach the whole process group, also when the thread that waits for the worker is not the one to hear them.
    for ending in endings():
        signal.signal(ending, end_worker)
    # Each line is the id of the worker that is now alive, or 0. The pipe closes when Ulpine ends, however it ends.
    for line in sys.stdin:
        worker = int(line) or None
    end_worker()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
