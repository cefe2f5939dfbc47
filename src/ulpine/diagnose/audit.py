"""One pass over the exposed run: each node is ruled on its own operands, beside a float64 run of the whole model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ulpine.diagnose.bench import Bench, Failure, Outputs, Standing
from ulpine.diagnose.envelope import keep
from ulpine.diagnose.ruling import Comparison, Ruling, pairs
from ulpine.diagnose.stages import page_out
from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Piece, cut, static_names, upstream
from ulpine.graph.evaluate import Typed, call_of, stored, typed
from ulpine.graph.model import Graph
from ulpine.judge.options import Progress
from ulpine.judge.results import NodeResult, Place, Status
from ulpine.ops import compute, record_of
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value


@dataclass
class Audit:
    """The evidence on one model and backend. Later stages settle the suspects and amend `results`."""

    model: Piece
    values: dict[str, Typed] = field(default_factory=dict)  # the backend's; the reference's where it gave none
    exact: dict[str, Value] = field(default_factory=dict)  # the model's outputs in float64
    results: dict[Node, NodeResult] = field(default_factory=dict)
    suspects: list[Node] = field(default_factory=list)
    formats: dict[Node, tuple[str, bool]] = field(default_factory=dict)  # of imprecise nodes, and whether proved there
    witnesses: dict[str, Failure] = field(default_factory=dict)  # for a format that a lone node need not show
    opaque: set[Node] = field(default_factory=set)  # no reference run can pass through these: unknown, random or open
    draws: set[Node] = field(default_factory=set)  # the random ones
    saturated: set[Node] = field(default_factory=set)  # stand-ins for infinity that the backend holds in 32 bits
    cleared: set[Node] = field(default_factory=set)  # sound, though beyond their allowance on their own operands
    withheld: set[str] = field(default_factory=set)  # tensors that the backend did not deliver

    @property
    def graph(self) -> Graph:
        return self.model.graph

    @cached_property
    def static(self) -> frozenset[str]:
        return static_names(self.graph)

    @property
    def exposed(self) -> dict[str, Value]:
        """The model's outputs in the exposed run."""
        return {name: self.values[name][0] for name in self.exact}

    def free_of(self, nodes: Collection[Node]) -> set[str]:
        """The model's outputs that depend on none of these nodes."""
        names = [port.name for port in self.graph.outputs]
        return {name for name in names if not nodes or upstream(self.graph, [name]).isdisjoint(nodes)}

    def release(self, nodes: Iterable[Node]) -> None:
        """Lets the system reclaim the memory of these nodes' tensors, for a caller that visits all nodes."""
        page_out(self.values[name][0] for node in nodes for name in (*node.reads, *node.writes) if name in self.values)

    def call(self, node: Node) -> Call:
        return call_of(node, self.values)

    def got(self, node: Node) -> list[Value]:
        return [self.values[name][0] if name in self.values else None for name in node.outputs]

    def cut(self, nodes: Sequence[Node] | set[Node]) -> Piece:
        return cut(self.graph, nodes, self.values, self.static)

    def amend(self, node: Node, status: Status, note: str = "", ruling: Ruling = ()) -> None:
        result = replace(self.results[node], status=status, note=note)
        self.results[node] = replace(result, score=max(c.score for c in ruling)) if ruling else result

    def clear(self, node: Node, reason: str, ruling: Ruling = ()) -> None:
        """Records that a suspect is innocent."""
        self.cleared.add(node)
        self.amend(node, "sound", reason, ruling)

    def enter(self, node: Node, standing: Standing) -> None:
        """Records a node that is not a suspect."""
        if standing.status == "imprecise":
            self.formats[node] = standing.format, standing.proved
        self.amend(node, "imprecise" if standing.format else "sound", standing.format, standing.ruling)


def place_of(graph: Graph, node: Node) -> Place:
    return Place(node.name or node.label, node.label, node.op, graph.position[node])


def audit(bench: Bench, model: Piece, observed: Iterable[tuple[Node, list[Value]]], progress: Progress) -> Audit:
    graph = model.graph
    found = Audit(model, {name: typed(value) for name, value in model.operands.items()})
    chain = _Chain(found)
    _keep_freed_memory()
    with ThreadPoolExecutor(1) as follower:
        steps = {}
        for index, (node, got) in enumerate(observed):
            progress("judging nodes", index, len(graph.nodes))
            found.results[node] = NodeResult(place_of(graph, node), "unjudged")
            _judge(bench, found, node, got)
            steps[node] = follower.submit(chain.advance, node)
    for node, step in steps.items():
        found.results[node] = replace(found.results[node], accumulated_error=step.result())
    found.exact = {port.name: chain.values[port.name][0] for port in graph.outputs if port.name in chain.values}
    return found


def _keep_freed_memory() -> None:
    """Once glibc has freed a block of nearly 32 MiB, it reuses all smaller ones instead of mapping them anew.

    Each node makes and drops several arrays of a few megabytes, whose fresh pages would cost a quarter of the time.
    """
    np.empty(2**25 - 2**16, np.uint8)


def _judge(bench: Bench, found: Audit, node: Node, got: list[Value]) -> None:
    """Rules on one node, and enters its outputs in `found.values`."""
    try:
        if missing := [name for name in node.reads if name not in found.values]:
            raise NoReferenceError(f"its operand {missing[0]} is not known")
        call = found.call(node)
        results = compute(call)
    except NoReferenceError as error:
        found.values.update((name, typed(v)) for name, v in zip(node.outputs, got, strict=True) if v is not None)
        found.opaque.add(node)
        found.amend(node, "unjudged", str(error))
        return
    record = record_of(node)
    if record and record.random and record.random(call):
        found.draws.add(node)
    # Where ONNX leaves a choice (an unsorted TopK, a repeated index), a backend may choose anew in every run.
    if node in found.draws or any(result.choose and result.slack is None for result in results):
        found.opaque.add(node)
    unseen = []
    for name, value, result in zip(node.outputs, got, results, strict=False):
        if name:
            found.values[name] = stored(result.value, result.dtype) if value is None else value, result.dtype
            if value is None and result.value is not None and node.op != "Constant":
                found.withheld.add(name)
                unseen.append(result)
    if any(result.slack or node.has_bodies for result in unseen):
        found.amend(node, "unjudged", "the backend did not deliver its output")
        return
    standing = bench.stand(call, got, found.static, results)
    if standing.status == "suspect":
        found.suspects.append(node)
    else:
        found.enter(node, standing)
    if standing.ruling:
        first = standing.ruling[0]
        own = max(comparison.error for comparison in standing.ruling)
        found.results[node] = replace(found.results[node], shape=first.got.shape, dtype=first.dtype.name, own_error=own)


class _Chain:
    """The float64 run of the whole model. Where it cannot compute, it goes on from the backend's values."""

    def __init__(self, found: Audit) -> None:
        self.values = dict(found.values)
        self._found = found
        self._final = {port.name for port in found.graph.outputs}

    @np.errstate(all="ignore")
    def advance(self, node: Node) -> float | None:
        """Takes the run past a node that has been judged. Gives the backend's accumulated error there."""
        found = self._found
        self.values.update((name, found.values[name]) for name in node.writes if name in found.values)
        errors = []
        if node not in found.opaque:
            with suppress(NoReferenceError):
                call = call_of(node, self.values)
                for name, result in zip(node.outputs, compute(call), strict=False):
                    if name:
                        self.values[name] = keep(call, result, found.static)
                        errors.append(relative_error(found.values[name][0], self.values[name][0]))
        for name in (*node.reads, *node.writes):
            if name not in self._final and found.graph.consumers.get(name, [node])[-1] is node:
                self.values.pop(name, None)
        return max(errors, default=None)


def relative_error(got: Value, exact: Value) -> float:
    """The largest difference as a share of the largest exact magnitude."""
    return max((Comparison(n, g, e, g.dtype, float).error for n, g, e in pairs("", got, exact)), default=0.0)


def differ(one: Outputs, other: Outputs) -> bool:
    """Whether any tensor that two runs both gave is not the same in them."""
    return any(relative_error(value, other[name]) for name, value in one.items() if name in other)
