"""Audits in a process of their own, so that training goes on meanwhile."""

from __future__ import annotations

import pickle
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

from ulpine.backends import DEFAULT_TIMEOUT
from ulpine.backends.frames import read_frames, write_frame
from ulpine.backends.process import THIS_PYTHON, Scratch, Worker
from ulpine.backends.spec import parse
from ulpine.backends.wire import decode, encode
from ulpine.errors import BackendError
from ulpine.graph.cut import expose
from ulpine.graph.model import Graph
from ulpine.judge.results import Finding
from ulpine.training.audit import InProcess, Witness, audit
from ulpine.training.step import Arrays

_REHEARSED_BYTES = 1 << 21  # of state and batch; the judge takes a larger step in stages, which cannot be built ahead


class Auditor:
    def __init__(self, spec: str) -> None:
        """Starts the process without waiting for it."""
        scratch = Scratch()
        self._folder = scratch.folder
        self.close = weakref.finalize(self, scratch.close)
        self._worker = Worker(THIS_PYTHON, f"{__name__}:serve", parse(spec), scratch)

    def brief(self, graph: Graph, allow: frozenset[str], feed: Arrays) -> None:
        """Comes first, and once. The process builds its kernels on `feed` while training builds its own."""
        is_small = sum(array.nbytes for array in feed.values()) <= _REHEARSED_BYTES
        self._worker.send(pickle.dumps((graph, allow, feed if is_small else None)))

    def audit(self, witness: Witness) -> tuple[Finding, ...]:
        """Raises `BackendError` if the process fails."""
        try:
            self._worker.send(encode(witness, self._folder))  # which hands large arrays over without copies
        except OSError as error:
            raise BackendError(f"cannot use the scratch folder {self._folder}: {error}") from error
        findings: tuple[Finding, ...] = pickle.loads(self._worker.receive(DEFAULT_TIMEOUT))
        return findings


def serve(spec: str, scratch: Path, requests: IO[bytes], replies: IO[bytes]) -> None:
    """The worker's side."""
    frames = read_frames(requests)
    for graph, allow, feed in map(pickle.loads, frames):
        backend = InProcess(spec, graph)
        if feed is not None:
            with suppress(BackendError):  # the audit will meet it again
                backend.run(expose(graph), feed)
        for frame in frames:
            write_frame(replies, pickle.dumps(audit(graph, decode(frame), backend, allow)))
