"""Judging the model as it really runs. Stopping at every node turns fusion off, and so hides its faults.

So the model runs again and stops only between windows. Each window's results are read, and then replaced by those of
the trace, so that every window starts from the very operands on which its nodes were judged.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from ulpine.errors import NoReferenceError
from ulpine.judge.bounds.screen import expected_noise, within_noise
from ulpine.judge.causes.mutations import cause_of
from ulpine.judge.causes.patterns import extent_of
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.comparison import passes, sensitivity_of
from ulpine.judge.context import Context
from ulpine.judge.faults import Failure, Fault, cause
from ulpine.judge.reduce import fewest_nodes
from ulpine.ops import has_products
from ulpine.ops.node import Node
from ulpine.targets.ggml.capture import Written
from ulpine.targets.ggml.dataflow import Dataflow, overlap, view_of
from ulpine.targets.ggml.replay import kernels

_MOST_STUDIED = 2  # wrong groups of the same operators

Stops = Mapping[int, Sequence[Written]]


def windows_of(flow: Dataflow) -> list[range]:
    """No backend fuses a product with the nodes that make its factors, and their rounding there would be chaotic."""
    nodes, operations, starts = flow.recording.nodes, flow.recording.operations, [0]
    for index in range(1, len(nodes)):
        inner = [link for link in flow.links[index] if link and link.writer >= starts[-1]]
        rounds = has_products(nodes[index]) or nodes[index].op == "FLASH_ATTN_EXT"
        is_apart = (operations[index].step, nodes[index].device) != (
            operations[index - 1].step,
            nodes[index - 1].device,
        )
        if is_apart or (inner and rounds) or not all(link.is_whole for link in inner):
            starts.append(index)
    return [range(start, end) for start, end in zip(starts, [*starts[1:], len(nodes)], strict=True)]


def stops_of(flow: Dataflow, windows: Sequence[range]) -> Stops:
    """A window ends behind the views that follow its last node, since some fusions take those in."""
    operations, stops = flow.recording.operations, {}
    for window in windows:
        last, following = operations[window[-1]], operations[window.stop : window.stop + 1]
        turn = following[0].turn - 1 if following and following[0].step == last.step else last.turn
        stops[turn] = [Written(operations[i].turn, operations[i].result.at) for i in _lasting(flow, window)]
    return stops


def _lasting(flow: Dataflow, window: range) -> Iterator[int]:
    """The nodes whose results are still needed when the window ends. The others' memory may be reused or unwritten."""
    operations = flow.recording.operations
    for index in window:
        result = operations[index].result
        if not any(overlap(result, operations[later].result) for later in range(index + 1, window.stop)):
            readers = [reader for reader, _ in flow.readers.get(index, ())]
            if result.lasts or max(readers, default=window.stop) >= window.stop:
                yield index


def check_windows(
    context: Context, flow: Dataflow, windows: Sequence[range], changed: Mapping[int, int], unsettled: Collection[Node]
) -> Outcome:
    """`changed` gives, by turn, the place of each result that is not the trace's bit for bit."""
    operations, nodes = flow.recording.operations, kernels(context.trace.model)
    unsettled = set(unsettled)
    outcome, known = Outcome(), dict[tuple[str, ...], list[Fault]]()
    for number, window in enumerate(windows):
        context.options.progress("judging fused nodes", number, len(windows))
        for index in (index for index in window if operations[index].turn in changed):
            members = flow.upstream(index, window)
            if any(nodes[member] in unsettled for member in members):
                continue
            verdict = _judge(context, flow, members, window, changed[operations[index].turn])
            if not isinstance(verdict, Failure):
                outcome += verdict
                continue
            same = known.setdefault(tuple(nodes[member].op for member in members), [])
            same.append(_fault(context, flow, members, window, verdict, is_studied=len(same) < _MOST_STUDIED))
            outcome += Outcome.of(same[-1])
            unsettled.add(nodes[index])  # the rest of its window reads its wrong result
    return outcome


def _judge(context: Context, flow: Dataflow, members: Sequence[int], window: range, at: int) -> Failure | Outcome:
    nodes, result = kernels(context.trace.model), flow.recording.operations[members[-1]].result
    subgraph, reads = flow.subgraph(nodes, members, window)
    names, sides = (
        [port.name for port in subgraph.graph.outputs],
        (flow.recording.array(result, place) for place in (at, None)),
    )
    got, sample = ({name: view_of(x, result, read) for name, read in zip(names, reads, strict=True)} for x in sides)
    noise = expected_noise(context.trace, [(nodes[member], context.precision[nodes[member]]) for member in members])
    if (near := within_noise(got, sample, noise)) is not None:
        return Outcome(sensitivity=near)
    try:
        comparisons = context.compare(subgraph, got)
    except NoReferenceError as error:
        return Outcome.of(
            Fault("undecided", "unjudged", (nodes[members[-1]],), cause("outputs-unjudged", why=str(error)))
        )
    if passes(comparisons):
        return Outcome(sensitivity=min(sensitivity_of(comparisons), 1))
    return Failure(subgraph, got, comparisons, context.is_wrong)


def _fault(
    context: Context, flow: Dataflow, members: Sequence[int], window: range, seen: Failure, *, is_studied: bool
) -> Fault:
    nodes = kernels(context.trace.model)

    def replayed(rest: Sequence[int]) -> Failure | None:
        is_linked = list(rest) == flow.upstream(rest[-1], rest)
        return context.failure(flow.subgraph(nodes, rest, window)[0]) if is_linked else None

    failure = replayed(members) if is_studied else None
    if failure:
        index_of: Callable[[Sequence[Node]], list[int]] = lambda rest: [context.trace.graph.position[n] for n in rest]  # noqa: E731
        members = index_of(fewest_nodes([nodes[i] for i in members], lambda rest: bool(replayed(index_of(rest)))))
        failure = replayed(members) or failure
    why = cause("no-pattern")
    with suppress(NoReferenceError):
        why = cause_of(context, failure or seen)
    group = tuple(nodes[member] for member in reversed(members))
    evidence = (*extent_of((failure or seen).comparisons), *[cause("minimal")] * bool(failure))
    if len(group) == 1:
        return Fault("wrong", "node", group, cause("in-context", why=why), evidence, failure)
    return Fault("wrong", "group", group, cause("group", count=len(group), why=why), evidence, failure)
