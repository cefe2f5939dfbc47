"""Which workers have which backend, while workers come and go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from ulpine.backends import Identity, default_specs
from ulpine.errors import UsageError
from ulpine.sweeps.cluster import CLUSTER_LOST
from ulpine.sweeps.jobs import identify, reason
from ulpine.sweeps.machine import machine_digest
from ulpine.sweeps.pools import Pool
from ulpine.version import __version__
from ulpine.waiting import GLANCE

T = TypeVar("T")


class Workers:
    """Raises `UsageError` for a backend that no worker has, before any model is tried on it."""

    def __init__(self, pool: Pool, specs: Sequence[str], timeout: float | None) -> None:
        self._pool, self._timeout = pool, timeout
        self._present = places = pool.places()
        self._asked = set(places)
        self.machines = set(self._ask(places, machine_digest).values())
        specs = specs or [spec for offer in self._ask(places, default_specs).values() for spec in offer]
        self._identities = {spec: self._identify(places, spec) for spec in dict.fromkeys(specs)}
        self.specs = list(self._identities)

    def having(self, spec: str) -> list[str]:
        return [place for place in self._present if place in self._identities[spec]]

    def identities(self, spec: str) -> set[Identity]:
        return set(filter(None, self._identities[spec].values()))

    def refresh(self) -> None:
        """Drops the workers that have left, and asks new ones what they have."""
        self._present = self._pool.places()
        if new := [place for place in self._present if place not in self._asked]:
            self._asked.update(new)
            self.machines.update(self._ask(new, machine_digest, required=False).values())
            for spec in self.specs:
                self._identities[spec] |= self._identify(new, spec, required=False)

    def _identify(self, places: Sequence[str], spec: str, required: bool = True) -> dict[str, Identity | None]:
        return self._ask(places, identify, spec, self._timeout, __version__, self._pool.is_local, required=required)

    def _ask(
        self, places: Sequence[str], function: Callable[..., T], *arguments: Any, required: bool = True
    ) -> dict[str, T]:
        """By place, the answers of those that gave one. If one is required and none did, a reason is raised."""
        futures = {place: self._pool.submit([place], function, *arguments) for place in places}
        errors = {place: self._outcome(place, future) for place, future in futures.items()}
        if required and all(errors.values()) and (first := errors[places[0]]):
            raise UsageError(reason(first)) from first
        return {place: future.result() for place, future in futures.items() if not errors[place]}

    def _outcome(self, place: str, future: Future[Any]) -> Exception | None:
        while not wait([future], GLANCE).done and not future.cancelled():
            if place not in self._pool.places():
                future.cancel()
                return UsageError(f"The worker {place} has left the cluster; run the sweep again.")
        return error_of(future)


def error_of(future: Future[Any]) -> Exception | None:
    """Why a job that has ended failed. An interruption is raised: it is no job's failure."""
    if future.cancelled():
        raise UsageError(CLUSTER_LOST)
    error = future.exception()
    if error is None or isinstance(error, Exception):
        return error
    raise error
