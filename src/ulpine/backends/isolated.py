"""A backend whose runtime lives in a worker process, so that its crashes and hangs become errors."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ulpine.backends.adapters.base import Adapter
from ulpine.backends.endings import using_scratch
from ulpine.backends.process import Scratch, Worker
from ulpine.backends.protocol import Feed, Identity, Remedy, Run
from ulpine.backends.results import labels_of
from ulpine.backends.runner import SeriesFeed
from ulpine.errors import BackendError, CrashError, HangError, UnsupportedError, UsageError

if TYPE_CHECKING:
    from ulpine.graph.model import Graph
    from ulpine.graph.save import WeightStore
    from ulpine.ops.record import Value

_START_TIMEOUT = 120.0  # seconds; a short limit on runs should not fail a runtime that loads slowly


class IsolatedBackend:
    """See `Backend`. Calls from several threads take turns, except `close`, which ends a run that is under way."""

    def __init__(self, adapter: Adapter, python: Sequence[str], timeout: float) -> None:
        self._adapter = adapter
        self._python = python
        self._timeout = timeout
        self._turn = threading.Lock()
        self._scratch = Scratch()
        self._closer = weakref.finalize(self, self._scratch.close)
        try:
            self._start()
        except BaseException:
            self._closer()  # nobody has this object yet to close it
            raise

    @property
    def spec(self) -> str:
        return str(self._adapter.spec)

    def identity(self) -> Identity:
        if self._identity is not None:
            return self._identity
        with self._conversation():
            return self._ready()

    def run(self, graph: Graph, feed: Mapping[str, Value], repeat: int = 1) -> Run:
        if isinstance(feed, SeriesFeed):
            return self._run_in_series(graph, feed)
        earlier = list(map(dict, feed.earlier)) if isinstance(feed, Feed) and self._adapter.keeps_state else []
        while True:
            running = None  # the position of the feed that is under way, once the model is built
            try:
                with self._conversation():
                    self._ask("once", self._adapter.stage(graph, self._store), earlier, dict(feed), repeat)
                    for position in range(len(earlier) + 1) if earlier else ():
                        self._reply(self._timeout)
                        running = position
                    outputs = [self._reply(self._timeout) for _ in range(repeat)]
                    return Run(outputs, labels_of(graph, self._reply(self._timeout)), len(earlier))
            except (BackendError, UsageError) as error:
                if running is None:
                    raise
                # A runtime may refuse any shapes but the first that it ran.
                shapes = list(map(_shapes, [*earlier, feed]))
                may_be_fixed = not isinstance(error, CrashError | HangError) and shapes[0] != shapes[running]
                if not may_be_fixed and running == len(earlier):
                    raise
                del earlier[0 if may_be_fixed else running]  # no runtime promises anything after a failure: build anew

    def _run_in_series(self, graph: Graph, feed: SeriesFeed) -> Run:
        with self._conversation():
            self._ready()  # which may start a new worker, with no builds
            model = None if feed.series in self._kept else self._adapter.stage(graph, self._store)
            self._kept[feed.series] = id(feed.series)
            try:
                self._ask("series", model, dict(feed), id(feed.series))
                return Run([self._reply(self._timeout)])
            except BaseException:
                self._kept.pop(feed.series, None)  # no runtime promises anything after a failure
                raise

    def remedies(self) -> Sequence[Remedy]:
        return self._adapter.remedies()

    def script(self, graph: Graph | None = None) -> str:
        return self._adapter.script() if graph is None else self._adapter.script_for(graph)

    def close(self) -> None:
        if self._closer.detach():  # first, so that no other thread starts a new worker
            self._worker.kill(family=self._turn.locked() or self._adapter.starts_programs)
            with self._turn:  # a run may still be writing into the folder
                self._scratch.close()

    @cached_property
    def _store(self) -> WeightStore:
        from ulpine.graph.save import WeightStore

        return WeightStore(self._scratch.folder)

    def _start(self) -> None:
        self._identity: Identity | None = None
        self._kept: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()  # the worker's builds
        self._worker = Worker(self._python, "serve", self._adapter.spec, self._scratch)

    def _ready(self) -> Identity:
        """Waits for the worker to have started its runtime."""
        if self._identity is not None and not self._worker.alive:
            self._worker.kill()
            self._start()
        if self._identity is None:
            try:
                self._identity = self._reply(max(self._timeout, _START_TIMEOUT))
            except (BackendError, UsageError):
                self._worker.kill()
                raise
        return self._identity

    def _ask(self, *request: Any) -> None:
        from ulpine.backends.wire import encode

        # First, while the worker may still be starting.
        data = encode((list(self._kept.values()), *request), self._scratch.folder)
        self._ready()
        self._require_open()
        self._worker.send(data)

    def _reply(self, timeout: float) -> Any:
        from ulpine.backends.wire import decode

        reply = decode(self._worker.receive(timeout))
        if isinstance(reply, BackendError):
            self._scratch.raise_if_interrupted()
            raise type(reply)(self._worker.with_log(str(reply)))
        if isinstance(reply, UsageError):
            raise reply
        return reply

    def _require_open(self) -> None:
        if not self._closer.alive:
            raise BackendError(f"the backend {self.spec} is closed")

    @contextmanager
    def _conversation(self) -> Iterator[None]:
        with self._turn, using_scratch():
            self._require_open()
            if self._worker.stopped:
                from ulpine.backends.wire import discard_unread

                discard_unread(self._scratch.folder)
                self._start()
            try:
                yield
            except (BackendError, UsageError) as error:
                if self._adapter.fragile and not isinstance(error, UnsupportedError):
                    self._worker.kill()
                raise
            except BaseException:
                self._worker.kill()  # its late replies would be taken for those of the next request
                raise


def _shapes(feed: Mapping[str, Value]) -> dict[str, object]:
    return {name: getattr(value, "shape", None) for name, value in feed.items()}
