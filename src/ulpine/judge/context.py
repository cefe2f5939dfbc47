"""What every check is given: the target, its trace, and the precision that is frozen for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ulpine.errors import BackendError, NoReferenceError
from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import call_of, typed
from ulpine.judge.bounds.montecarlo import MonteCarlo
from ulpine.judge.comparison import Comparisons, Tensors, failing
from ulpine.judge.faults import Failure, Test
from ulpine.judge.options import Options
from ulpine.judge.precision.arithmetic import Precision, PrecisionMap
from ulpine.judge.precision.proof import NARROW_FORMATS, Judged, judge_node
from ulpine.judge.target import Target
from ulpine.judge.trace import Trace
from ulpine.numerics.formats import Format
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value


@dataclass(frozen=True, eq=False)
class Context:
    target: Target
    trace: Trace
    precision: PrecisionMap
    options: Options
    repeat: int = 1  # runs of each subgraph; more once the target is seen to vary

    def assuming(self, entries: Mapping[Node, Precision]) -> Context:
        return replace(self, precision=self.precision.with_entries(entries))

    @property
    def known_formats(self) -> set[Format]:
        """Those that other nodes proved, here or on other inputs, or that the user expects. They take less proof."""
        return self.precision.formats | {format for format in NARROW_FORMATS if format.name in self.options.allow}

    def monte_carlo(self, subgraph: Subgraph) -> MonteCarlo:
        return MonteCarlo(subgraph, self.precision, self.options.seed, self.trace.values)

    def judge_alone(self, subgraph: Subgraph, got: Tensors) -> Judged:
        call, results = lone_call(subgraph, got)
        return judge_node(call, results, subgraph.graph.weights, self.precision[call.node], self.known_formats)

    def compare(self, subgraph: Subgraph, got: Tensors) -> Comparisons:
        """Raises `NoReferenceError` if the subgraph has no right result, or if `got` lacks part of it."""
        if missing := [port.name for port in subgraph.graph.outputs if port.name not in got]:
            raise NoReferenceError(f"the backend did not deliver {missing[0]}")
        if is_lone(subgraph):
            return self.judge_alone(subgraph, got).comparisons
        return self.monte_carlo(subgraph).compare(got)

    def is_wrong(self, subgraph: Subgraph, got: Tensors) -> Comparisons | None:
        """The test for a result that no rounding explains."""
        return failing(self.compare(subgraph, got))

    def replay(self, subgraph: Subgraph) -> Sequence[Tensors]:
        """Nothing if it is unavailable, so that a crash is never taken for the fault."""
        runs = self.target.replay(subgraph, self.repeat)
        return () if isinstance(runs, BackendError) else runs

    def failure(self, subgraph: Subgraph, test: Test | None = None) -> Failure | None:
        """Replays a subgraph. None means that no failure was seen, which is not a pass: `is_right` asks for that."""
        test = test or self.is_wrong
        try:
            shown = ((got, test(subgraph, got)) for got in self.replay(subgraph))
            return next((Failure(subgraph, got, comparisons, test) for got, comparisons in shown if comparisons), None)
        except NoReferenceError:
            return None

    def is_right(self, subgraph: Subgraph, runs: Sequence[Tensors] | None = None) -> bool:
        """Whether the target runs this subgraph, and gets it right."""
        runs = self.replay(subgraph) if runs is None else runs
        try:
            return bool(runs) and not any(self.is_wrong(subgraph, got) for got in runs)
        except NoReferenceError:
            return False


def is_lone(subgraph: Subgraph) -> bool:
    """Whether one record's bound covers the subgraph. A node with bodies is a graph of its own."""
    return len(subgraph.graph.nodes) == 1 and not subgraph.graph.nodes[0].has_bodies


def lone_call(subgraph: Subgraph, got: Tensors) -> tuple[Call, list[Value]]:
    """The one node of a subgraph with its operands, and the target's results for it."""
    (node,) = subgraph.graph.nodes
    scope = {name: typed(value) for name, value in subgraph.operands.items()}
    return call_of(node, scope), [got.get(name) for name in node.outputs]
