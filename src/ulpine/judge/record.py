"""Recording the trace. Each node is judged on its own operands as it arrives, beside a float64 run of the model."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import static_names
from ulpine.graph.evaluate import Typed, call_of, stored, typed
from ulpine.graph.model import Graph
from ulpine.judge.bounds.node import extreme_choices, permitted
from ulpine.judge.bounds.noise import kept
from ulpine.judge.comparison import Comparisons, relative_error
from ulpine.judge.faults import Cause, cause
from ulpine.judge.options import Progress
from ulpine.judge.precision.arithmetic import Precision, PrecisionMap
from ulpine.judge.precision.proof import Rounded, confirm, judge_node
from ulpine.judge.target import Target
from ulpine.judge.trace import Trace
from ulpine.ops import compute, has_products
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Result, Value
from ulpine.ops.traits import Trait, has, is_random
from ulpine.threads import CORES
from ulpine.waiting import finished

_LARGE = 2**17  # bytes of a node's tensors from which another thread pays


@dataclass(frozen=True)
class NodeCheck:
    """How one node stands. A test passes, fails, or could not be made; an empty result is `untried`."""

    outcome: Literal["passed", "failed", "unknown", "untried"]
    note: Cause | None = None  # why it is unknown, or how it passed if not by its own bound
    score: float | None = None
    error: float | None = None
    sensitivity: float = 0.0
    ill_conditioned: int = 0  # elements

    @classmethod
    def of(cls, comparisons: Comparisons, note: Cause | None = None) -> NodeCheck:
        if not comparisons:
            return cls("passed", note)
        score = max(comparison.score for comparison in comparisons)
        error = max(comparison.error for comparison in comparisons)
        if score > 1:
            return cls("failed", note, score, error)
        sensitivities, counts = zip(*(comparison.sensitivity() for comparison in comparisons), strict=True)
        return cls("passed", note, score, error, max(sensitivities), sum(counts))


@dataclass(frozen=True)
class Recording:
    trace: Trace
    checks: Mapping[Node, NodeCheck]
    precision: PrecisionMap  # with the nodes whose own results proved it


def record(target: Target, progress: Progress) -> Recording:
    graph = target.model.graph
    declared = Precision(target.shader, copies=not target.is_live)
    recorder = _Recorder(graph, target.model.operands, declared)
    chain = _Float64Run(graph, recorder.values, recorder.static)
    # Once glibc has freed a block of nearly 32 MiB, it reuses all smaller ones instead of mapping them anew. Each node
    # makes and drops several arrays of a few megabytes, whose fresh pages would cost a quarter of the time.
    np.empty(2**25 - 2**16, np.uint8)
    checks: dict[Node, Future[NodeCheck] | NodeCheck] = {}
    errors: dict[Node, Future[float | None]] = {}
    waiting: deque[Future[NodeCheck]] = deque()
    judges, follower = ThreadPoolExecutor(CORES), ThreadPoolExecutor(1)
    try:
        for index, (node, got) in enumerate(target.record()):
            progress("judging nodes", index, len(graph.nodes))
            if unknown := recorder.enter(node, got):
                checks[node] = unknown
            elif sum(getattr(x, "nbytes", 0) for x in (*got, *recorder.call(node).values)) < _LARGE:
                checks[node] = recorder.judge(node, got)
            else:
                checks[node] = future = judges.submit(recorder.judge, node, got)
                waiting.append(future)
            errors[node] = follower.submit(chain.advance, node)
            while len(waiting) > 2 * CORES:  # the target may release the tensors of nodes that it has handed over
                finished(waiting.popleft())
        done = {node: finished(c).result() if isinstance(c, Future) else c for node, c in checks.items()}
        accumulated = {node: finished(error).result() for node, error in errors.items()}
    finally:
        for pool in (judges, follower):
            pool.shutdown(wait=False, cancel_futures=True)
    trace = Trace(
        target.model,
        MappingProxyType(recorder.values),
        frozenset(recorder.estimated),
        {port.name: chain.values[port.name][0] for port in graph.outputs if port.name in chain.values},
        accumulated,
        *map(frozenset, (chain.open, chain.unknown, chain.random, chain.choices)),
    )
    return Recording(trace, done, PrecisionMap(declared).with_entries(recorder.precision))


class _Recorder:
    def __init__(self, graph: Graph, operands: Mapping[str, Value], declared: Precision) -> None:
        self.values = {name: typed(value) for name, value in operands.items()}
        self.static = static_names(graph)
        self.estimated: set[str] = set()
        self.precision: dict[Node, Precision] = {}
        self._declared = declared
        self._likely: dict[str, Rounded] = {}  # by operator. It decides only what is tried first

    def call(self, node: Node) -> Call:
        return call_of(node, self.values)

    def enter(self, node: Node, got: Sequence[Value]) -> NodeCheck | None:
        """Takes in a node's results, with the reference's for those that are missing. Says why it cannot be judged."""
        delivered = {name: value for name, value in zip(node.outputs, got, strict=True) if name and value is not None}
        self.values.update((name, typed(value)) for name, value in delivered.items())
        if missing := [name for name in node.reads if name not in self.values]:
            return NodeCheck("unknown", cause("no-reference", why=f"its operand {missing[0]} is not known"))
        is_estimated = not self.estimated.isdisjoint(node.reads) and not has(node, Trait.SHAPE)
        # A result of a type that no operand has may be of the wrong one. Quantised products change types by design.
        dtypes = {self.values[name][1] for name in node.reads}
        is_retyped = any(self.values[name][1] not in dtypes for name in delivered)
        if len(delivered) < len(node.writes) or (is_retyped and all(t is None or t.itemsize > 1 for t in dtypes)):
            try:
                results = compute(self.call(node))
            except NoReferenceError as error:
                return NodeCheck("unknown", cause("no-reference", why=str(error)))
            for name, result in zip(node.outputs, results, strict=False):
                if name in delivered:
                    self.values[name] = delivered[name], result.dtype
                elif name:
                    self.values[name] = stored(result.value, result.dtype), result.dtype
                    if result.value is not None and (name not in self.static or result.slack or is_estimated):
                        self.estimated.add(name)
        if is_estimated or not self.estimated.isdisjoint(node.writes):
            return NodeCheck("unknown", cause("withheld"))
        return None

    @np.errstate(all="ignore")
    def judge(self, node: Node, got: Sequence[Value]) -> NodeCheck:
        call = self.call(node)
        likely = self._likely.get(node.op)
        judged = confirm(call, got, self._declared, likely) if likely else None
        try:
            judged = judged or judge_node(call, got, self.static, self._declared)
        except NoReferenceError as error:
            return NodeCheck("unknown", cause("no-reference", why=str(error)))
        if not judged.passes:
            return NodeCheck.of(judged.comparisons)
        if judged.precision != self._declared:
            self.precision[node] = judged.precision
        if judged.rounded and has_products(node):
            self._likely[node.op] = judged.rounded
        is_empty = judged.comparisons and not any(comparison.exact.size for comparison in judged.comparisons)
        if is_empty and not self.static.issuperset(node.writes):
            return NodeCheck("untried", cause("empty"))
        return NodeCheck.of(judged.comparisons)


class _Float64Run:
    """Where it cannot compute a node, or no one result is right, it goes on from the target's."""

    def __init__(self, graph: Graph, delivered: Mapping[str, Typed], static: frozenset[str]) -> None:
        self.values = dict(delivered)
        self.open: set[Node] = set()
        self.unknown: set[Node] = set()
        self.random: set[Node] = set()
        self.choices: set[Node] = set()
        self._graph, self._delivered, self._static = graph, delivered, static
        self._final = {port.name for port in graph.outputs}

    @np.errstate(all="ignore")
    def advance(self, node: Node) -> float | None:
        """Takes the run past a node. Gives the target's accumulated error there."""
        theirs = {name: self._delivered[name] for name in node.writes if name in self._delivered}
        mine = self._computed(node, [theirs.get(name, (None,))[0] for name in node.outputs])
        self.values.update(theirs | mine)
        for name in (*node.reads, *node.writes):
            if name not in self._final and self._graph.consumers.get(name, [node])[-1] is node:
                self.values.pop(name, None)
        return max((relative_error(theirs[name][0], mine[name][0]) for name in mine if name in theirs), default=None)

    def _computed(self, node: Node, got: Sequence[Value]) -> dict[str, Typed]:
        if any(name not in self.values for name in node.reads):
            self.unknown.add(node)
            return {}
        call = call_of(node, self.values)
        try:
            results = compute(call)
        except NoReferenceError:
            self.unknown.add(node)
            return {}
        if is_random(call):
            self.random.add(node)
            return {}
        # A conversion's choice is between two neighbours, which its extremes show if there is one.
        if any(result.choose and not result.slack for result in results) and not has(
            node, Trait.CONVERTS | Trait.QUANTISES
        ):
            self.open.add(node)
            if _hides_its_choice(results):
                self.choices.add(node)
                return {}
        named = zip(node.outputs, permitted(results, got), strict=False)
        return {name: kept(call, result, self._static) for name, result in named if name}


def _hides_its_choice(results: Sequence[Result]) -> bool:
    """Whether a result is open though its extremes do not show where, as with repeated indices or an unsorted TopK."""
    return any(
        result.choose and not result.slack and not any(relative_error(end.value, result.value) for end in ends)
        for result, *ends in zip(results, extreme_choices(results, 1), extreme_choices(results, -1), strict=True)
    )
