"""How a process or a call into a runtime ended, in words."""

from __future__ import annotations

import errno
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from ulpine.errors import BackendError, CrashError, UlpineError, UnsupportedError, UsageError

_WINDOWS_CRASHES = {
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC0000094: "integer division by zero",
    0xC00000FD: "stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "abort",
}


def is_crash(code: int) -> bool:
    """Whether a process with this return code was ended by the system, and not by its own choice."""
    return code < 0 or code in _WINDOWS_CRASHES


def ending(code: int) -> str:
    """The predicate of a sentence about a process with this return code."""
    if code in _WINDOWS_CRASHES:
        return f"crashed ({_WINDOWS_CRASHES[code]})"
    names = {int(number): number.name for number in signal.Signals}
    if name := names.get(-code):
        hint = ", perhaps for lack of memory" if name == "SIGKILL" else ""
        return f"was killed by {name}{hint}"
    return f"exited with status {code}"


@contextmanager
def using_scratch() -> Iterator[None]:
    """A full disk is no fault of the backend's, and must not be reported as one."""
    try:
        yield
    except OSError as error:
        raise _no_scratch(error) from error


def _no_scratch(error: OSError) -> UsageError:
    return UsageError(
        f"The system's temporary folder cannot be used ({error.strerror}); make room there, or set TMPDIR to another."
    )


def as_ulpine_error(error: Exception) -> UlpineError:
    """What a runtime raised, as an error that holds its words and nothing that only the runtime could unpickle."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return _no_scratch(error)
    words = str(error).strip()
    for kind in (UsageError, CrashError, UnsupportedError):
        if isinstance(error, kind):
            return kind(words)
    if isinstance(error, NotImplementedError):
        return UnsupportedError(f"unsupported: {words}".removesuffix(": "))
    if words and (isinstance(error, UlpineError | RuntimeError) or type(error).__module__ != "builtins"):
        return BackendError(words)
    # The words of a KeyError and its like mean little without the name.
    return BackendError(f"{type(error).__name__}: {words}".removesuffix(": "))
