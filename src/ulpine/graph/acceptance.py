"""Whether a model accepts a feed that Ulpine made. One that it rejects is Ulpine's mistake, and no finding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpine.errors import NoReferenceError, UsageError
from ulpine.graph.evaluate import Typed, declared_step, evaluate
from ulpine.graph.forecast import Misfit, Survey, survey
from ulpine.graph.given import shape_text
from ulpine.graph.model import Graph
from ulpine.numerics.formats import is_float
from ulpine.ops import record_of
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value

_EMPTY = Misfit("the outputs", "every output is empty")


@dataclass(frozen=True)
class Rehearsal:
    """What a run of the reference showed."""

    failure: Misfit | None  # a node that Ulpine knows rejected its operands
    flaws: Sequence[Misfit]  # of the outputs
    turns: frozenset[tuple[Node, bool]]  # each If that ran, with its condition


@dataclass(frozen=True, eq=False)
class Candidate:
    """A graph with a feed, and what is known of them so far. Shapes are cheap to know; values cost a reference run."""

    graph: Graph
    feed: Mapping[str, Value]

    @cached_property
    def survey(self) -> Survey:
        """Raises `UsageError` past a limit."""
        return survey(self.graph, self.feed)

    @cached_property
    def rehearsal(self) -> Rehearsal:
        return _rehearse(self.graph, self.feed)

    @cached_property
    def shape_misfits(self) -> list[Misfit]:
        try:
            return [*self.survey.misfits, *_against_declarations(self.graph, self.survey)]
        except UsageError as error:
            return [Misfit("", str(error).partition("; ")[0])]

    @property
    def value_misfits(self) -> list[Misfit]:
        return [self.rehearsal.failure] if self.rehearsal.failure else list(self.rehearsal.flaws)

    def rejection(self, accepted: Candidate, *, by_values: bool) -> str:
        """Why the model rejects this feed, or nothing. What it also holds against an accepted feed does not count."""
        reason = self.shape_misfits and _first_beyond(self.shape_misfits, accepted.shape_misfits)
        if not reason and by_values and self.value_misfits:
            reason = _first_beyond(self.value_misfits, accepted.value_misfits)
        return reason or ""


def _first_beyond(misfits: Sequence[Misfit], harmless: Sequence[Misfit]) -> str:
    places = {misfit.place for misfit in harmless}
    return next((misfit.reason for misfit in misfits if misfit.place not in places), "")


def _against_declarations(graph: Graph, found: Survey) -> Iterator[Misfit]:
    """Runtimes optimise by the shapes that a file declares, so sizes that contradict them prove nothing."""
    symbols = {
        axis: size
        for port in graph.inputs
        if port.name in found.ports
        for axis, size in zip(port.shape or (), found.ports[port.name].shape or (), strict=False)
        if isinstance(axis, str) and axis != "?"
    }
    for port in (*graph.outputs, *graph.annotated.values()):
        shape = found.ports[port.name].shape or () if port.name in found.ports else ()
        for index, (axis, size) in enumerate(zip(port.shape or (), shape, strict=False)):
            declared = symbols.get(axis) if isinstance(axis, str) else axis
            if None not in (declared, size) and declared != size:
                reason = f"the model declares {port.name} as {shape_text(port.shape or ())}, not {shape_text(shape)}"
                yield Misfit(f"{port.name} axis {index}", reason)
    outputs = [found.ports.get(port.name) for port in graph.outputs]
    if outputs and all(port and 0 in (port.shape or ()) for port in outputs):
        yield _EMPTY


def _rehearse(graph: Graph, feed: Mapping[str, Value]) -> Rehearsal:
    started: list[Node] = []
    failed: list[Node] = []
    turns = set()

    def step(call: Call) -> list[Typed]:
        started.append(call.node)
        try:
            results = declared_step(call)
        except NoReferenceError:
            failed.append(call.node)
            raise
        if (call.node.domain, call.node.op) == ("", "If"):
            turns.add((call.node, bool(np.all(call.values[0]))))
        return results

    try:
        outputs = evaluate(graph, feed, step)
    except NoReferenceError as error:
        is_known = failed and record_of(failed[0])  # of any other node, the failure says nothing about the feed
        return Rehearsal(Misfit(failed[0].label, str(error), len(started)) if is_known else None, (), frozenset(turns))
    floats = {name: x for name, x in outputs.items() if isinstance(x, np.ndarray) and is_float(x.dtype)}
    flaws = [
        Misfit(f"{what} in {name}", f"the model itself makes {what} in {name}")
        for name, value in floats.items()
        for what, test in (("NaN", np.isnan), ("infinity", np.isinf))
        if test(value).any()
    ]
    if all(getattr(value, "size", None) == 0 for value in outputs.values()):
        flaws.append(_EMPTY)
    return Rehearsal(None, flaws, frozenset(turns))
