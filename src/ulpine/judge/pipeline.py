"""The order of the judge's stages: record, infer precision, freeze, check. docs/judge.md explains each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ulpine.errors import BackendError
from ulpine.judge.checks.accuracy import amplification, noticeable, weak_formulas
from ulpine.judge.checks.expected import check_expected
from ulpine.judge.checks.formats import check_formats
from ulpine.judge.checks.influence import Influence
from ulpine.judge.checks.nodes import check_nodes
from ulpine.judge.checks.nonfinite import check_nonfinite
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.checks.repeats import check_determinism
from ulpine.judge.checks.stress import check_stressed
from ulpine.judge.checks.types import check_types
from ulpine.judge.checks.untouched import check_untouched
from ulpine.judge.comparison import Tensors, differ
from ulpine.judge.context import Context
from ulpine.judge.faults import Cause, Failure, Fault, cause
from ulpine.judge.options import Options
from ulpine.judge.precision.suspects import infer_precision
from ulpine.judge.record import record
from ulpine.judge.target import Target


@dataclass(frozen=True)
class Judgement:
    context: Context
    outcome: Outcome  # with a standing for every node
    outputs: Tensors  # of the untouched model; for a recording, those that it holds
    repeats: Cause | None


def judge(target: Target, options: Options, expected: Tensors) -> Judgement:
    """Raises `BackendError` if the model does not run at all."""
    recording = record(target, options.progress)
    context = Context(target, recording.trace, recording.precision, options)
    context, suspects = infer_precision(context, recording.checks)
    outcome = check_nodes(context, recording.checks, suspects)

    runs = () if isinstance(untouched := target.untouched(), BackendError) else untouched
    outputs, repeats = _furthest(context, runs), None
    witnesses: Mapping[str, Failure] = {}
    if target.is_live:
        determinism = check_determinism(context, outcome, runs)
        context, repeats = determinism.context, determinism.summary
        unstable = determinism.outcome.guilty
        outcome = replace(outcome, faults=tuple(f for f in outcome.faults if unstable.isdisjoint(f.nodes)))
        outcome += determinism.outcome
        fused = check_untouched(context, outcome, outputs if runs else None)
        context, witnesses, outcome = fused.context, fused.witnesses, outcome + fused.outcome
        if options.thorough:
            outcome += check_stressed(context, {node for fault in outcome.faults for node in fault.nodes})
        outcome += Outcome.of(*check_types(context, outputs))
    outcome += Outcome.of(*check_formats(context, witnesses))
    if runs and not any(fault.verdict == "wrong" for fault in outcome.faults):
        outcome += _check_damage(context, outcome, outputs)
    outcome += check_expected(context, outputs, expected)
    return Judgement(context, outcome + Outcome.of(*_gaps(context, outcome, runs)), runs[0] if runs else {}, repeats)


def _furthest(context: Context, runs: Sequence[Tensors]) -> Tensors:
    """The repeat that is furthest from float64."""
    others = [run for run in runs[1:] if differ(run, runs[0])]
    return max([runs[0], *others], key=Influence(context).distance) if others else runs[0] if runs else {}


def _check_damage(context: Context, known: Outcome, outputs: Tensors) -> Outcome:
    """The kernels are right. What do the model's own overflows, and weak formulas, do to its outputs?"""
    trace = context.trace
    fixed = trace.outputs_free_of(trace.pinned)  # behind a pinned node, only the trace can be set beside float64
    judged = {
        name: outputs[name] if name in fixed else value for name, value in trace.outputs.items() if name in outputs
    }
    loss = Influence(context).distance(judged)
    faults = check_nonfinite(context, known.nodes, judged, loss)
    if faults or loss <= noticeable(context):
        return Outcome.of(*faults)
    context.options.progress("tracing the outputs' error", 0, 0)
    faults = weak_formulas(context, known.nodes, loss)
    return Outcome.of(*faults) if faults or known.faults else Outcome(notes=(amplification(trace, loss),))


def _gaps(context: Context, known: Outcome, runs: Sequence[Tensors]) -> Iterator[Fault]:
    """Unknown is never a pass: a node that did not pass and that no fault names makes the verdict `undecided`."""
    named = {node for fault in known.faults if fault.verdict in ("wrong", "undecided") for node in fault.nodes}
    for node, check in known.nodes.items():
        is_beyond_recording = not context.target.is_live and context.trace.estimated.issuperset(node.writes)
        if check.outcome in ("failed", "unknown") and node not in named and not is_beyond_recording:
            yield Fault(
                "undecided", "unjudged", (node,), cause("unjudged", op=node.op, why=check.note or cause("incomplete"))
            )
    missing = [port.name for port in context.trace.graph.outputs for run in runs[:1] if port.name not in run]
    if missing and context.target.is_live:
        yield Fault("undecided", "backend", (), cause("missing-outputs", names=missing))
