"""Running a graph as plans with host nodes between them, and keeping those plans for each shape of the inputs."""

from __future__ import annotations

import copy
import gc
import itertools
import secrets
import threading
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from ulpine.engine.compiler import Compiler
from ulpine.engine.device_array import DeviceArray, fetched
from ulpine.engine.padding.capacities import OpenAxes, Opening
from ulpine.engine.padding.rule import Padding
from ulpine.engine.padding.sizes import Tape
from ulpine.engine.plan import IN_USE, Plan
from ulpine.engine.tracing import SEED, Trace, Tracer, run_on_host
from ulpine.errors import BackendError, UsageError
from ulpine.graph.model import Graph
from ulpine.numerics.formats import Array
from ulpine.ops.record import Value

P = TypeVar("P")  # a player
_Play: TypeAlias = Callable[[P, Mapping[str, Value]], dict[str, Value]]
_PADDED = -1  # in place of a first node: padded plans, each of which does the whole graph
_READY = 8  # plans, for each node at which one starts. Older ones are retired.
_RETIRED_BYTES = 256 << 20  # for the constants and dispatches of all retired plans
_DISPATCH_BYTES = 2 << 10  # about what a dispatch takes, with its bindings


@dataclass(eq=False)
class Stretch(Generic[P]):
    """A run of nodes, compiled."""

    signature: Hashable  # the stretch before it, and the shapes and types of the values that have arrived since
    assumed: Mapping[str, Array]
    known: dict[str, Value]
    stop: int
    on_host: bool
    plan: Plan | None
    nbytes: int  # that it alone holds
    player: P | None = None
    tape: Tape | None = None  # of a padded plan

    def serves(self, signature: Hashable, values: Mapping[str, Value]) -> bool:
        held = (fetched(values[name]).tobytes() == value.tobytes() for name, value in self.assumed.items())
        return self.signature == signature and all(held)


def _signature(value: Value) -> Hashable:
    return (value.shape, value.dtype) if isinstance(value, np.ndarray | DeviceArray) else None


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes many small objects that live until its end. Searching them for cycles takes a fifth of it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Stretches(ABC, Generic[P]):
    """A subclass says what plays a plan. With `pad`, that must take inputs that are smaller than the plan's."""

    def __init__(self, graph: Graph, compiler: Compiler, pad: bool = False) -> None:
        self.on_host: tuple[str, ...] = ()
        self._graph, self._compiler = graph, compiler
        self._tracer = Tracer(graph)
        self._stretches: dict[int, list[Stretch[P]]] = {}  # by their first node, the most recently used first
        self._open_axes = OpenAxes(graph) if pad else None
        self._lock = threading.Lock()
        self._entropy, self._runs = secrets.randbits(32), itertools.count()

    def plans(self) -> list[Plan]:
        """The plans that are kept, the most recently used of each place first."""
        return [stretch.plan for kept in self._stretches.values() for stretch in kept if stretch.plan]

    @abstractmethod
    def _load(self, plan: Plan) -> P: ...

    def _retire(self, stretch: Stretch[P]) -> None:
        """Frees what is costly to keep and quick to make again."""
        stretch.player = None

    def _compile(self, trace: Trace, values: Mapping[str, Value] | None) -> Plan:
        """`values` could be run on the plan. A padded plan comes without any."""
        return self._compiler.compile(trace.computed)

    def _inputs(self, feed: Mapping[str, Value]) -> dict[str, Value]:
        if missing := [port.name for port in self._graph.inputs if port.name not in feed]:
            raise UsageError(f"No value was given for the input {missing[0]!r}.")
        given = ((port.name, feed[port.name]) for port in self._graph.inputs)
        return {name: np.asarray(value) if isinstance(value, np.generic) else value for name, value in given}

    def _run(self, feed: Mapping[str, Value], play: _Play[P]) -> dict[str, Value]:
        nodes, arrived = self._graph.nodes, self._inputs(feed)
        values = {**arrived, SEED: np.array([self._entropy, next(self._runs) % 2**32], np.uint32)}
        own: set[str] = set()
        on_host, stretch = [], None
        with self._lock:
            padded = self._run_padded(arrived, values, play)
            while True:
                if padded:
                    stretch, results = padded
                else:
                    stretch = self._following(stretch, arrived, values)
                    results = play(stretch.player, values) if stretch.player else {}
                values.update(results)
                own.update(results)
                everything = ChainMap(values, stretch.known, self._tracer.fixed)
                if stretch.stop == len(nodes):
                    break
                arrived = {}
                if stretch.on_host:
                    arrived = run_on_host(nodes[stretch.stop], everything)
                    values.update(arrived)
                    on_host.append(nodes[stretch.stop].label)
            self.on_host = tuple(on_host)
        names = (port.name for port in self._graph.outputs)
        return {name: values[name] if name in own else copy.deepcopy(fetched(everything[name])) for name in names}

    def _run_padded(
        self, arrived: Mapping[str, Value], values: Mapping[str, Value], play: _Play[P]
    ) -> tuple[Stretch[P], dict[str, Value]] | None:
        """The results of a padded plan, unless the feed's own shapes have a plan or need one."""
        signature = None, *map(_signature, arrived.values())
        if self._open_axes is None or None in signature[1:]:
            return None
        if any(stretch.serves(signature, values) for stretch in self._stretches.get(0, ())):
            return None
        opening = self._open_axes.opening({name: value.shape for name, value in arrived.items()})
        if not opening.sizes:
            return None
        # The padding may be what fails a check or exceeds a limit, so a plan for these very shapes has the last word.
        with suppress(BackendError):
            stretch = self._padded(opening, (opening.signature, *(x.dtype for x in arrived.values())), values)
            if stretch.tape and (in_use := stretch.tape.replay(opening.sizes)) is not None:
                return stretch, play(stretch.player, {**values, IN_USE: in_use}) if stretch.player else {}
        return None

    def _padded(self, opening: Opening, signature: Hashable, values: Mapping[str, Value]) -> Stretch[P]:
        """One without a tape records that the graph cannot be padded to these capacities."""
        kept = self._stretches.setdefault(_PADDED, [])
        for stretch in kept:
            if stretch.serves(signature, values) and (
                not stretch.tape or stretch.tape.replay(opening.sizes) is not None
            ):
                return self._ready(stretch, kept)
        self._make_room(kept)
        padding = Padding(opening)
        with _collector_paused():
            trace = self._tracer.trace(0, values, {}, padding)
            is_whole = trace.stop == len(self._graph.nodes) and SEED not in trace.tensors
            if not is_whole or not all(x.size for x in trace.computed.values()):
                return self._ready(Stretch(signature, {}, {}, 0, False, None, _DISPATCH_BYTES), kept)
            plan = self._compile(trace, None) if trace.computed else None
        if plan:
            outputs = tuple(replace(out, in_use=padding.places(trace.computed[out.name])) for out in plan.outputs)
            plan = replace(plan, outputs=outputs)
        return self._ready(replace(self._stretch(signature, trace, plan), tape=padding.tape), kept)

    def _following(
        self, previous: Stretch[P] | None, arrived: Mapping[str, Value], values: Mapping[str, Value]
    ) -> Stretch[P]:
        """The next stretch, ready to play. Of the `values`, only those that `arrived` can have new shapes."""
        start = previous.stop + previous.on_host if previous else 0
        signature = previous, *map(_signature, arrived.values())
        kept = self._stretches.setdefault(start, [])
        if stretch := next((stretch for stretch in kept if stretch.serves(signature, values)), None):
            return self._ready(stretch, kept)
        self._make_room(kept)
        with _collector_paused():
            trace = self._tracer.trace(start, values, previous.known if previous else {})
            plan = self._compile(trace, values) if trace.computed else None
        return self._ready(self._stretch(signature, trace, plan), kept)

    def _stretch(self, signature: Hashable, trace: Trace, plan: Plan | None) -> Stretch[P]:
        nbytes = self._own_bytes(trace, plan)
        return Stretch(signature, trace.assumed, trace.known, trace.stop, trace.on_host, plan, nbytes)

    def _ready(self, stretch: Stretch[P], kept: list[Stretch[P]]) -> Stretch[P]:
        """Makes it the most recently used of those that are `kept`, and loads its plan."""
        kept[:] = [stretch, *(other for other in kept if other is not stretch)]
        if len(kept) > _READY:
            self._retire(kept[_READY])
        if stretch.plan and stretch.player is None:
            stretch.player = self._load(stretch.plan)
        return stretch

    def _make_room(self, kept: list[Stretch[P]]) -> None:
        totals = itertools.accumulate(stretch.nbytes for stretch in kept[_READY:])
        fitting = sum(total <= _RETIRED_BYTES // len(self._stretches) for total in totals)
        del kept[_READY + fitting :]

    def _own_bytes(self, trace: Trace, plan: Plan | None) -> int:
        constants = [buffer.contents for buffer in plan.buffers] if plan else []
        held = _by_address([*constants, *trace.known.values(), *trace.assumed.values()])
        weights = _by_address(self._tracer.fixed.values())
        dispatches = len(plan.dispatches) if plan else 1
        return dispatches * _DISPATCH_BYTES + sum(array.nbytes for at, array in held.items() if at not in weights)


def _by_address(values: Iterable[Value]) -> dict[int, Array]:
    return {value.ctypes.data: value for value in values if isinstance(value, np.ndarray)}
