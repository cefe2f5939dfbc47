"""Asking the installed runtimes which operators they have, without building a model."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO

from ulpine.backends.adapters import ADAPTERS, adapter_for, missing_packages
from ulpine.backends.adapters.base import Adapter, Operator
from ulpine.backends.frames import read_frames, write_frame
from ulpine.backends.process import THIS_PYTHON, Scratch, Worker
from ulpine.backends.spec import Spec, parse
from ulpine.errors import BackendError

_TIMEOUT = 60.0
_BY_OWN_RULES = ("wgpu", "torch")  # Ulpine knows their operators without loading the runtime, so they need no worker

Lacking = dict[str, list[Operator] | None]  # by backend; None where it gave no answer


@contextmanager
def survey(operators: Sequence[Operator]) -> Iterator[Callable[[], Lacking]]:
    """Starts a worker for each runtime, since a broken one can crash, and yields a function that awaits them."""
    able = [name for name, adapter in ADAPTERS.items() if adapter.lacking is not Adapter.lacking]
    installed = [name for name in able if not missing_packages(adapter_for(Spec(name)))]
    with ExitStack() as stack:
        workers = {}
        for name in installed:
            if name not in _BY_OWN_RULES:
                scratch = stack.enter_context(closing(Scratch()))
                workers[name] = Worker(THIS_PYTHON, f"{__name__}:answer", Spec(name), scratch)
                stack.callback(workers[name].kill, family=False)
                workers[name].send(pickle.dumps(operators))
        known = {name: adapter_for(Spec(name)).lacking(operators) for name in installed if name not in workers}
        yield lambda: {name: known[name] if name in known else _reply(workers[name]) for name in installed}


def answer(spec: str, scratch: Path, requests: IO[bytes], replies: IO[bytes]) -> None:
    """The worker's job."""
    for request in read_frames(requests):
        write_frame(replies, pickle.dumps(adapter_for(parse(spec)).lacking(pickle.loads(request))))


def _reply(worker: Worker) -> list[Operator] | None:
    try:
        lacking: list[Operator] | None = pickle.loads(worker.receive(_TIMEOUT))
    except BackendError:
        return None
    return lacking
