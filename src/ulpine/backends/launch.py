"""The script that a worker process starts from. It may run in an environment where Ulpine is not installed."""

import os
import signal
import sys
import types
from pathlib import Path
from pkgutil import resolve_name

if __name__ == "__main__":
    # On Ctrl-C the guard ends this process. By itself it would end with a traceback, or not at all.
    signal.signal(signal.SIGINT, lambda *_: None)

    # The pipes move to descriptors of their own, so that a runtime can neither print into them nor read from them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    # Putting Ulpine's parent folder on the path would bring the installed runtimes along, and hide the chosen release.
    package = sys.modules["ulpine"] = types.ModuleType("ulpine")
    package.__path__ = [str(Path(__file__).parents[1])]

    from ulpine.backends import frames, worker

    replies.write(frames.GREETING)
    frames.write_frame(replies, b"%d" % os.getpid())
    job, spec, scratch = sys.argv[1:]
    (resolve_name(job) if ":" in job else getattr(worker, job))(spec, Path(scratch), requests, replies)
