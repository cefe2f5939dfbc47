"""A way to run one graph on many feeds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from ulpine.backends.protocol import Backend
from ulpine.errors import BackendError, CrashError, HangError

if TYPE_CHECKING:
    from ulpine.graph.model import Graph
    from ulpine.ops.record import Value

# From inputs by name to outputs by name. Raises `BackendError`, or `NoReferenceError` if it is the reference.
Runner: TypeAlias = Callable[[Mapping[str, "Value"]], Mapping[str, "Value"]]


class SeriesFeed(dict[str, "Value"]):
    """One of many feeds for one graph. A backend may keep its build for them, for as long as `series` is alive."""

    def __init__(self, values: Mapping[str, Value], series: object) -> None:
        super().__init__(values)
        self.series = series


class BackendRunner:
    """A graph that is built once, in the backend's worker. The build is dropped some time after this object is."""

    def __init__(self, backend: Backend, graph: Graph) -> None:
        self._backend, self._graph = backend, graph
        self._shapes: object = None  # of the last feed that ran

    def __call__(self, feed: Mapping[str, Value]) -> Mapping[str, Value]:
        before, self._shapes = self._shapes, {name: getattr(value, "shape", None) for name, value in feed.items()}
        try:
            outputs = self._backend.run(self._graph, SeriesFeed(feed, self)).outputs[0]
        except BackendError as error:
            # A runtime may refuse any shapes but the first that it ran. After a failure it builds anew.
            if isinstance(error, CrashError | HangError) or before in (None, self._shapes):
                raise
            return self(feed)
        for port in self._graph.outputs:
            if port.name not in outputs:
                raise BackendError(f"it did not deliver the output {port.name!r}")
        return outputs
