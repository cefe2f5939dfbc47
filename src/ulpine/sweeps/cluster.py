"""A Dask cluster as a pool. Ulpine only connects to one: it starts none, and listens on no port."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from ulpine.errors import UsageError

T = TypeVar("T")

CLUSTER_LOST = "The connection to the Dask scheduler was lost; run the sweep again, and it will resume."


class ClusterPool:
    """See `Pool`."""

    is_local = False

    def __init__(self, address: str) -> None:
        if not address.strip():
            raise UsageError("The scheduler's address is empty; give one such as tcp://HOST:8786.")
        try:
            from distributed import Client
        except ImportError as error:
            raise UsageError("A cluster needs Dask; run `pip install distributed`.") from error
        try:
            self._client = Client(address, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise UsageError(f"No Dask scheduler answers at {address} ({reason}); check the address.") from error

    def places(self) -> Sequence[str]:
        with self._connected():
            self._client.wait_for_workers(1)
            return sorted(self._client.nthreads())

    def width(self) -> int:
        with self._connected():
            return max(int(sum(self._client.nthreads().values())), 1)

    def submit(self, places: Sequence[str], function: Callable[..., T], *arguments: Any) -> Future[T]:
        # The files travel inside the task, which the scheduler keeps, so another worker can take over from a dead
        # one. Dask warns of large tasks and suggests scattering, but scattered data is lost with its worker.
        with self._connected(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            future: Future[T] = self._client.get_executor(pure=False, workers=list(places)).submit(function, *arguments)
            return future

    def close(self) -> None:
        # A client that is closed while it tries to reconnect logs that with three tracebacks.
        log = logging.getLogger("distributed.client")
        was_disabled, log.disabled = log.disabled, True
        try:
            self._client.close()
        finally:
            log.disabled = was_disabled

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Dask tells of a lost scheduler with errors of many types
            if isinstance(error, OSError) or self._client.status != "running":
                raise UsageError(CLUSTER_LOST) from error
            raise
