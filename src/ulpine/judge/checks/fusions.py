"""Finding the smallest groups of nodes that are wrong together although each is right alone."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Subgraph
from ulpine.judge.bounds.screen import expected_noise, within_noise, within_sample
from ulpine.judge.checks.groups import group_fault, skipped_rounding
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.checks.windows import connected, levels_of, matching_groups, partition
from ulpine.judge.comparison import TOO_WIDE, Tensors, passes, sensitivity_of, worst_of
from ulpine.judge.context import Context, is_lone
from ulpine.judge.faults import Failure, Fault, cause
from ulpine.judge.precision.hypotheses.claim import Hypothesis
from ulpine.judge.precision.infer import HYPOTHESES, KNOWN_FORMATS, explain_by_arithmetic
from ulpine.judge.reduce import fewest_nodes
from ulpine.ops import record_of
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has
from ulpine.waiting import finished

_BLUNT = 0.05  # a window that cannot show a fault of this size is followed by a shorter one
_FEEDERS = 4  # steps back from a group: past the nodes that it may absorb, to those that compute
_log = logging.getLogger(__name__)

Windows = Sequence[Sequence[Node]]


class FusionSearch:
    """Replays windows on the tensors of the trace. What it proves of fused kernels stays in its own `context`."""

    def __init__(
        self,
        context: Context,
        barred: Collection[Node],
        is_absent: Callable[[Failure], bool] | None = None,
        doubted: Collection[Node] = (),
    ) -> None:
        """`is_absent` tells whether the untouched model's outputs prove that it does not have a failure.

        The trace is no sample of right rounding at the `doubted` nodes.
        """
        self.context = context
        self.faults: list[Fault] = []
        self.witnesses: dict[str, Failure] = {}  # by kind, a window that shows a precision which no lone node does
        self.unavailable: set[Node] = set()
        self._trace, self._is_absent, self._doubted = context.trace, is_absent, set(doubted)
        self._barred = {*barred, *self._trace.pinned}
        self.nodes = [
            node
            for node in self._trace.graph.nodes
            if node not in self._barred and not has(node, Trait.CONSTANT) and record_of(node)
        ]
        self._levels = levels_of(self._trace, self.nodes)
        self._failures: dict[frozenset[Node], Failure | None] = {}
        self._covered: set[Node] = set()
        self._sensitivity, self._too_wide = 0.0, 0
        self._cut_only: list[Sequence[Node]] = []

    @property
    def outcome(self) -> Outcome:
        notes = [cause("cut-only", nodes=list(nodes)) for nodes in self._cut_only[:1]]  # the rest tend to be repeats
        notes += [cause("windows-too-wide", count=self._too_wide)] * bool(self._too_wide)
        return Outcome(tuple(self.faults), notes=tuple(notes), sensitivity=self._sensitivity)

    @property
    def uncovered(self) -> list[Node]:
        """The nodes of windows that did not run, and of no other."""
        return self._trace.in_order(self.unavailable - self._covered)

    def phases(self, depth: int, stride: int = 1) -> list[Windows]:
        count = min(depth, max(self._levels.values(), default=0) + 1)
        return [partition(self._trace, self._levels, depth, -phase % depth) for phase in range(0, count, stride)]

    def around(self, node: Node, before: int = 12, after: int = 3) -> list[Node]:
        level = self._levels.get(node, 0)
        return [other for other in self.nodes if -after <= self._levels[other] - level <= before]

    def sweep(self, phases: Sequence[Windows]) -> None:
        """The target builds each phase while the one before it is judged."""
        fresh, seen = [], set(self._failures)
        for phase in phases:
            fresh.append([window for window in phase if frozenset(window) not in seen])
            seen.update(map(frozenset, phase))
        shorter: list[Sequence[Node]] = []
        pool = ThreadPoolExecutor(1)
        try:
            ahead = pool.submit(self._replay, fresh[0]) if fresh else None
            for index, windows in enumerate(fresh):
                self.context.options.progress("testing groups of nodes", index, len(fresh))
                runs = finished(ahead).result() if ahead else []
                ahead = pool.submit(self._replay, fresh[index + 1]) if index + 1 < len(fresh) else None
                shorter += self._judge_phase(windows, runs)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if shorter:
            self.sweep([list({frozenset(window): window for window in shorter}.values())])

    def exhaust(self, nodes: Sequence[Node]) -> None:
        """Takes failing groups out of `nodes` until the rest is right."""
        while failure := self._fails(nodes := [node for node in nodes if node not in self._barred]):
            misshapen = worst_of(failure.comparisons).misshapen

            def fails(rest: Sequence[Node], misshapen: bool = misshapen) -> bool:
                smaller = self._fails(rest)
                return smaller is not None and worst_of(smaller.comparisons).misshapen >= misshapen

            group = fewest_nodes(nodes, fails)
            if not self._settle(group):
                nodes = [node for node in nodes if node not in group]
                self._settle_copies(group)

    def _settle_copies(self, group: Sequence[Node]) -> None:
        """A faulty fusion tends to repeat in every block. All those places are tried in one build, with no search."""
        if len(group) == 1 or self._barred.isdisjoint(group):
            return
        among = dict.fromkeys(node for node in self.nodes if node not in self._barred)
        twins = list(matching_groups(self._trace, group, among))
        verdicts = (got and self._judge(subgraph, got) for subgraph, got in self._replay(twins))
        failed = {v: twin for v, twin in zip(verdicts, twins, strict=True) if isinstance(v, Failure)}
        skipped = {failure: skipped_rounding(self.context, failure) for failure in failed}
        is_new = self._prove_precision([failure for failure in failed if not skipped[failure]], HYPOTHESES)
        for failure, twin in failed.items():
            if self._barred.isdisjoint(twin) and (not is_new or self.context.is_wrong(failure.subgraph, failure.got)):
                self.faults.append(skipped[failure] or group_fault(self.context, failure))
                self._barred.update(twin)

    def _replay(self, windows: Windows) -> list[tuple[Subgraph, Tensors | None]]:
        subgraphs = [self._trace.window(window) for window in windows]
        return list(zip(subgraphs, self.context.target.replay_all(subgraphs), strict=True))

    def _judge_phase(self, windows: Windows, runs: Sequence[tuple[Subgraph, Tensors | None]]) -> list[Sequence[Node]]:
        """Gives the shorter windows that have to take the place of some."""
        failed: dict[Failure, Sequence[Node]] = {}
        shorter: list[Sequence[Node]] = []
        for window, (subgraph, got) in zip(windows, runs, strict=True):
            if not self._barred.isdisjoint(window):  # it holds a group that was found since the phase was planned
                shorter += self._rest_of(window)
                continue
            verdict = None if got is None else self._judge(subgraph, got)
            if isinstance(verdict, Failure):
                failed[verdict] = window
                continue
            if self.context.repeat > 1:  # one right run says little of a target that varies
                self.exhaust(window)
            self._failures.setdefault(frozenset(window), None)
            shorter += self._passed(window, verdict)
            self._trace.release(window)
        is_new = self._prove_precision(list(failed), KNOWN_FORMATS)
        for failure, window in failed.items():
            if not self._barred.isdisjoint(window):
                shorter += self._rest_of(window)
                continue
            verdict = self._judge(failure.subgraph, failure.got) if is_new else failure
            if isinstance(verdict, Failure):
                self.exhaust(window)
            else:
                shorter += self._passed(window, verdict)
        return shorter

    def _rest_of(self, window: Sequence[Node]) -> Windows:
        return connected(self._trace, [node for node in window if node not in self._barred])

    def _passed(self, window: Sequence[Node], sensitivity: float | None) -> Windows:
        if sensitivity is None:
            self.unavailable.update(window)
        elif sensitivity <= TOO_WIDE:
            self._covered.update(window)
            self._sensitivity = max(self._sensitivity, sensitivity)
        else:
            self._too_wide += 1
        _log.debug("%s to %s: sensitivity %s", window[0].label, window[-1].label, sensitivity)
        if sensitivity is not None and sensitivity <= _BLUNT:
            return ()
        last, first = min(self._levels[node] for node in window), max(self._levels[node] for node in window)
        if first - last < 2:
            return ()
        return connected(self._trace, [node for node in window if self._levels[node] <= (first + last + 1) // 2])

    def _judge(self, subgraph: Subgraph, got: Tensors) -> Failure | float | None:
        """The failure, or the sensitivity of the cheapest test that passes; None if none can be made."""
        context, nodes = self.context, subgraph.graph.nodes
        sample, precision = self._trace.tensors(subgraph), context.precision.fused(nodes)
        try:
            if not is_lone(subgraph) and self._doubted.isdisjoint(nodes) and len(sample) == len(subgraph.graph.outputs):
                moving = [(node, precision[node]) for node in nodes if not self._trace.static.issuperset(node.writes)]
                quantised = any(has(node, Trait.QUANTISES) or entry.int8 for node, entry in moving)
                near = within_noise(got, sample, expected_noise(self._trace, moving), quantised=quantised)
                if near is not None:
                    return near
                _log.info("%d nodes up to %s fail the screen", len(nodes), nodes[-1].label)
                bound = context.monte_carlo(subgraph)
                near = within_sample(got, sample, bound.exact)
                if near is not None and near <= _BLUNT and not any(precision[node].excess for node in nodes):
                    return near
                comparisons = bound.compare(got) if sample.keys() <= got.keys() else context.compare(subgraph, got)
            else:
                comparisons = context.compare(subgraph, got)
        except NoReferenceError:
            return None
        if passes(comparisons):
            return sensitivity_of(comparisons)
        return Failure(subgraph, got, comparisons, context.is_wrong)

    def _fails(self, nodes: Sequence[Node]) -> Failure | None:
        key = frozenset(nodes)
        if nodes and key not in self._failures:
            subgraph = self._trace.window(nodes)
            verdicts = (self._judge(subgraph, got) for got in self.context.replay(subgraph))
            self._failures[key] = next((verdict for verdict in verdicts if isinstance(verdict, Failure)), None)
        return self._failures.get(key)

    def _prove_precision(self, failures: Sequence[Failure], hypotheses: Sequence[Hypothesis]) -> bool:
        proved = {f: e for f, e in explain_by_arithmetic(self.context, failures, hypotheses).items() if e.is_proved}
        entries = {node: entry for e in proved.values() for node, entry in e.claim.entries.items()}
        is_new = any(self.context.precision[node] != entry for node, entry in entries.items())
        for failure, explanation in proved.items():
            for kind in (kind for entry in explanation.claim.entries.values() for kind in entry.kinds):
                known = self.witnesses.setdefault(kind, failure)
                if len(failure.subgraph.graph.nodes) < len(known.subgraph.graph.nodes):
                    self.witnesses[kind] = failure
        if is_new:
            self.context = self.context.assuming(entries)
            self._failures = {key: None for key, failure in self._failures.items() if not failure}
        return is_new

    def _settle(self, group: Sequence[Node]) -> bool:
        """Deals with a smallest failing group. True if it stays in the search, held to a precision that it proved."""
        failure = self._fails(group)
        assert failure is not None
        operators = tuple(sorted(node.op for node in group))
        is_repeat = any(operators == tuple(sorted(node.op for node in known)) for known in self._cut_only)
        if self._is_of_the_cut(group, failure, is_repeat):
            self._cut_only.append(group)
            return False
        skipped = skipped_rounding(self.context, failure)
        if not skipped and self._prove_precision([failure], HYPOTHESES):
            return True
        self.faults.append(skipped or group_fault(self.context, failure))
        self._barred.update(group)
        return False

    def _is_of_the_cut(self, group: Sequence[Node], failure: Failure, is_repeat: bool) -> bool:
        """A runtime treats a graph's inputs unlike its inner tensors, so it may have a fault for the subgraph alone."""
        if self._is_absent is None or self.context.repeat > 1 or is_lone(failure.subgraph):
            return False
        wider = set(group)
        for _ in range(_FEEDERS):
            feeders = (self._trace.graph.producers.get(name) for node in wider for name in node.reads)
            wider.update([node for node in feeders if node in self._levels and node not in self._barred])
        subgraph = self._trace.window(wider)
        verdicts = [self._judge(subgraph, got) for got in self.context.replay(subgraph)] if wider != set(group) else []
        is_cured = bool(verdicts) and all(isinstance(v, float) and v <= TOO_WIDE for v in verdicts)
        return is_cured and (is_repeat or self._is_absent(failure))


def with_known_errors(context: Context, errors: Mapping[Node, float]) -> Context:
    """A node with a small fault of its own stays in the search, since a larger one may lie in its fusion."""
    return context.assuming({node: replace(context.precision[node], excess=error) for node, error in errors.items()})
