"""The terminal: progress, printing, and failures as sentences and exit codes."""

from __future__ import annotations

import errno
import io
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TextIO

import click

from ulpine.backends.guard import endings
from ulpine.errors import BackendError, UsageError
from ulpine.report.page import printable

if TYPE_CHECKING:
    from rich.progress import Progress

BAD_USAGE = 2
BACKEND_FAILED = 3
INTERNAL_ERROR = 4  # none of the codes that stand for a verdict
INTERRUPTED = 130
_CLOSED_PIPE = (errno.EPIPE, errno.EINVAL)  # the second is Windows's


def prepare_streams() -> None:
    """Neither a stream that was closed, nor a name that the console's encoding lacks, may cost the report."""
    sys.stdout = sys.stdout or Path(os.devnull).open("w")  # noqa: SIM115 (for the life of the process)
    sys.stderr = sys.stderr or Path(os.devnull).open("w")  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def unwind_on_signals() -> None:
    """A cancelled job or a closed terminal then cleans up as Ctrl-C does, and exits as a shell expects."""
    for ending in endings():
        if ending != signal.SIGINT:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    sys.unraisablehook = _repeat_lost_signal


def _repeat_lost_signal(lost: sys.UnraisableHookArgs) -> None:
    """Python drops what a signal's handler raises during a finaliser, such as the one that follows every import."""
    match lost.exc_value:
        case KeyboardInterrupt():
            number = int(signal.SIGINT)
        case SystemExit(code=int(code)) if code - 128 in endings():
            number = code - 128
        case _:
            sys.__unraisablehook__(lost)
            return
    threading.Timer(0.01, signal.raise_signal, [number]).start()  # raised from here, it would be dropped again


def width() -> int:
    return min(shutil.get_terminal_size((100, 24)).columns, 120)


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(text: str | bytes, *, end_line: bool = True) -> None:
    try:
        click.echo(text, file=None if has_colour() or isinstance(text, bytes) else sys.stdout, nl=end_line)
    except OSError as error:
        _abandon(sys.stdout)
        if error.errno not in _CLOSED_PIPE:  # `| head` has read enough, which must not change the exit code
            raise UsageError(f"The output cannot be written ({error.strerror}); send it elsewhere.") from error


def _abandon(stream: TextIO) -> None:
    """Python would try the stream again as it exits, and then exit with a code of its own."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def failures_as_exits() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        _fail([str(error)], BAD_USAGE)
    except BackendError as error:
        _fail(f"The backend failed: {error}".splitlines(), BACKEND_FAILED)
    except KeyboardInterrupt:
        _fail(["Interrupted."], INTERRUPTED)
    except MemoryError:
        _fail(["Memory ran out, so there is no verdict; try smaller inputs."], INTERNAL_ERROR)
    except Exception:
        _complain(traceback.format_exc().rstrip())
        _fail(["This is a bug in Ulpine, not a verdict; please report it with the text above."], INTERNAL_ERROR)


def warn(*lines: str) -> None:
    _complain("ulpine: " + "\n".join(map(printable, lines)))


def _complain(text: str) -> None:
    """An error that escaped from here would exit 1, which is a verdict."""
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:
        _abandon(sys.stderr)


def _fail(lines: list[str], code: int) -> NoReturn:
    warn(*lines)
    sys.exit(code)


class ProgressBar:
    """Appears only on a terminal, and leaves no trace."""

    def __init__(self) -> None:
        self._is_wanted = sys.stderr.isatty()
        self._bar: Progress | None = None
        self._stage: tuple[str, int] | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if not self._is_wanted:
            return
        bar = self._bar = self._bar or _start_bar()
        if self._stage != (stage, total):
            self._stage = stage, total
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(printable(stage), total=total or None)
        bar.update(bar.task_ids[0], completed=done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


def _start_bar() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=5)
    bar.start()
    return bar
