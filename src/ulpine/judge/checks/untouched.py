"""Judging the untouched model. Exposing its tensors forbids fusions and buffer reuse, and so hides their faults."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulpine.errors import BackendError, NoReferenceError
from ulpine.graph.cut import Subgraph, expose, upstream
from ulpine.judge.bounds.screen import expected_noise, resolution, within_noise, within_sample
from ulpine.judge.causes.patterns import extent_of, pattern_of
from ulpine.judge.checks.fusions import FusionSearch, with_known_errors
from ulpine.judge.checks.influence import Influence
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.checks.repeats import check_state
from ulpine.judge.checks.windows import dilution
from ulpine.judge.comparison import (
    TOO_WIDE,
    Comparison,
    Comparisons,
    Tensors,
    differ,
    failing,
    pairs,
    passes,
    sensitivity_of,
    worst_of,
)
from ulpine.judge.context import Context
from ulpine.judge.faults import Failure, Fault, cause
from ulpine.judge.precision.infer import explain_by_arithmetic
from ulpine.judge.record import NodeCheck
from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import is_float
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has

# Levels in a window. Five hold a product with its bias and a spelled-out Gelu, or a spelled-out layer norm; ten a
# block of attention. Each phase costs a build, so a large model has its groups of up to ten levels in two long phases.
_SHORT, _MEDIUM, _LONG = 5, 10, 20
_SMALL_MODEL = 2**25  # bytes of all its tensors
_COARSE = 2.0**-14  # outputs that cannot show a fault of this size leave the work to windows
_SMALL_FAULT = 0.05  # of a node's range
_TAILS = 30  # times its bound: where rounding decides an output, sixteen reruns may fall this far short of its spikes
_WORSE = 3  # times as far from float64 as another run
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Untouched:
    outcome: Outcome
    context: Context  # with the precision of fused kernels
    witnesses: Mapping[str, Failure]


def check_untouched(context: Context, known: Outcome, outputs: Tensors | None) -> Untouched:
    """`known` holds what is settled so far. `outputs` is None if the untouched model did not run."""
    trace, influence = context.trace, Influence(context)
    blamed = {node for fault in known.faults for node in fault.nodes}
    in_context = [node for node, check in known.nodes.items() if check.outcome == "failed" and node not in blamed]
    errors = _small_errors(context, known)
    unusable = {node for node, check in known.nodes.items() if check.note and check.note.topic == "saturated"}

    def is_absent(failure: Failure) -> bool:
        return influence.of_values(failure.got) > _WORSE * max(influence.distance(outputs or {}), 2.0**-10)

    barred = (blamed - errors.keys()) | unusable
    search = FusionSearch(with_known_errors(context, errors), barred, is_absent if outputs else None, in_context)
    for node in in_context:
        search.exhaust(search.around(node))
    outcome = Outcome()
    if outputs is not None:
        outcome = _check_outputs(search, influence, outputs, blamed | {*in_context})
    outcome += search.outcome
    if drawn := [node for node in trace.in_order(trace.random) if node.writes[0] in trace.graph.consumers]:
        outcome += Outcome(notes=(cause("unfused", nodes=drawn),))
    outcome += _check_in_context(context, known + outcome, in_context)
    entries = {node: replace(search.context.precision[node], excess=0.0) for node in trace.graph.nodes}
    fused = {node: entry for node, entry in entries.items() if entry != context.precision[node]}
    return Untouched(outcome, context.assuming(fused), search.witnesses)


def _small_errors(context: Context, known: Outcome) -> dict[Node, float]:
    """For nodes with a small fault, a generous bound on the error that it makes on other operands."""
    faulty = (fault.nodes[0] for fault in known.faults if fault.kind == "node" and not fault.within)
    errors = {node: known.nodes[node].error or np.inf for node in faulty if node not in context.trace.pinned}
    results = {node: context.trace.results(node)[0] for node, error in errors.items() if error <= _SMALL_FAULT}
    return {node: 4 * errors[node] * magnitude(x) for node, x in results.items() if is_float(np.asarray(x).dtype)}


def _check_outputs(search: FusionSearch, influence: Influence, outputs: Tensors, blamed: set[Node]) -> Outcome:
    context = search.context
    trace, nodes = context.trace, context.trace.graph.nodes
    sample = {
        name: trace.outputs[name] for name in trace.outputs_free_of(trace.random) & outputs.keys() & trace.exact.keys()
    }
    is_quantised = any(has(node, Trait.QUANTISES) or context.precision[node].int8 for node in nodes)
    differs = differ(outputs, sample) or bool(trace.random)
    near = 0.0 if not differs else within_sample(outputs, sample, trace.exact, chaotic=is_quantised)
    if differs and blamed:  # the trace's distance from float64 is then no measure of rounding
        near = within_noise(outputs, sample, expected_noise(trace, [(n, context.precision[n]) for n in nodes]))
        near = near and near / np.sqrt(len(nodes))
    _log.info("the untouched outputs agree with the trace to %s", near)
    is_needed = near is None or near > _COARSE or bool(trace.random) or context.options.thorough
    is_small = sum(getattr(value, "nbytes", 0) for value, _ in trace.values.values()) <= _SMALL_MODEL
    if not is_needed and not (differs and is_small):
        # A fault too small to change one rounding leaves even identical outputs as they are.
        finest = max(
            (resolution(expected_noise(trace, [(node, context.precision[node])])) for node in nodes), default=0
        )
        return Outcome(sensitivity=max((near or 0.0) * dilution(trace, nodes), finest))
    if differs and (state := check_state(context, outputs, blamed)).faults:
        return state
    is_thorough = is_small or context.options.thorough
    search.sweep([*search.phases(_SHORT), *search.phases(*((_MEDIUM, 1) if is_thorough else (_LONG, _MEDIUM)))])
    if (near is None and not search.faults) or context.options.thorough:
        search.sweep(search.phases(_LONG, _SHORT))
    outcome = Outcome()
    if near is None or trace.random:
        outcome = _check_far_outputs(search, influence, outputs, blamed)
    if uncovered := search.uncovered:
        if is_needed and not outcome.faults:
            return Outcome.of(Fault("undecided", "unjudged", (), cause("no-windows", nodes=uncovered)))
        outcome += Outcome(sensitivity=(near or 0.0) * dilution(trace, nodes))
    return outcome


def _check_far_outputs(search: FusionSearch, influence: Influence, outputs: Tensors, blamed: set[Node]) -> Outcome:
    """Holds the outputs to the bound of the whole model, as far as they have one and no fault accounts for them."""
    context, trace = search.context, search.context.trace
    context.options.progress("bounding the outputs", 0, 0)
    blamed = blamed | {node for fault in search.faults for node in fault.nodes}
    clean = trace.outputs_free_of(blamed) & outputs.keys()
    fixed, drawn = clean & trace.outputs_free_of(trace.pinned), clean - trace.outputs_free_of(trace.random)
    bound = context.monte_carlo(influence.model)

    def is_wrong(_: Subgraph, got: Tensors) -> Comparisons | None:
        return failing([*compare(got), *_finite(got, trace.outputs, drawn)])

    def compare(got: Tensors) -> Comparisons:
        return bound.compare({name: got[name] for name in fixed if name in got}) if fixed else ()

    try:
        comparisons = is_wrong(trace.model, outputs)
    except NoReferenceError as error:
        return Outcome.of(Fault("undecided", "unjudged", (), cause("outputs-unjudged", why=str(error))))
    if comparisons is None:
        if search.uncovered and sensitivity_of(compare(outputs)) > TOO_WIDE:
            return Outcome()
        return _behind_choices(context, outputs, clean - fixed - drawn)
    failed = worst_of(comparisons)
    _log.info("%s scores %.2g, at a sensitivity of %.2g", failed.name, failed.score, sensitivity_of([failed]))
    if failed.score < _TAILS and sensitivity_of([failed]) > TOO_WIDE:
        why = cause("chaotic", name=failed.name)
        return Outcome.of(Fault("undecided", "ambiguous", (), why, extent_of(comparisons)))
    count, failure = len(search.faults), Failure(trace.model, outputs, comparisons, is_wrong)
    search.exhaust(search.nodes)
    if len(search.faults) > count:
        return Outcome()
    if not trace.pinned and (explanation := explain_by_arithmetic(context, [failure]).get(failure)):
        kinds = [kind for entry in explanation.claim.entries.values() for kind in entry.kinds]
        if explanation.is_proved and kinds:
            return Outcome.of(
                Fault(
                    "imprecise",
                    kinds[-1],
                    (),
                    cause("fused-format", format=kinds[-1]),
                    (cause(explanation.claim.topic, format=kinds[-1]),),
                )
            )
    if search.context.precision is not context.precision and passes(search.context.compare(influence.model, outputs)):
        return Outcome()
    return Outcome.of(_unconfined(context, failure))


def _behind_choices(context: Context, outputs: Tensors, names: Collection[str]) -> Outcome:
    """Outputs behind a node that no window can hold. Its faulty fusion shows only here, as does another choice."""
    trace = context.trace
    sample = {name: trace.outputs[name] for name in names if name in trace.exact}
    nodes = trace.in_order(trace.choices & upstream(trace.graph, sample))
    if not nodes or context.repeat > 1 or within_sample(outputs, sample, trace.exact) is not None:
        return Outcome()
    try:
        comparisons = failing(context.monte_carlo(trace.model).compare({name: outputs[name] for name in sample}))
    except NoReferenceError:  # an unknown node, which is reported as such
        return Outcome()
    if not comparisons:
        return Outcome()
    why = cause("open-choice", name=worst_of(comparisons).name, op=nodes[0].op)
    return Outcome.of(Fault("undecided", "ambiguous", tuple(nodes), why, extent_of(comparisons)))


def _finite(outputs: Tensors, traced: Tensors, names: Collection[str]) -> Iterator[Comparison]:
    """All that can be asked of outputs that depend on random draws: no NaN or infinity, if the trace has none."""
    for output in names:
        for name, got, seen in pairs(output, outputs.get(output), traced.get(output)):
            if is_float(got.dtype) and got.shape == seen.shape and np.isfinite(seen).all():
                yield Comparison(name, got, seen, got.dtype, lambda: np.inf, resolution=0.0)


def _unconfined(context: Context, failure: Failure) -> Fault:
    """A fault that no window shows. It is traced to the tensor whose exposure cures it, if there is just one such."""
    failed, graph = worst_of(failure.comparisons), context.trace.graph
    evidence = [cause("in-output", why=pattern_of(failed)), *extent_of(failure.comparisons)]

    def cures(names: Sequence[str]) -> bool:
        runs = context.target.rerun(names, 1, warm=True)
        return not isinstance(runs, BackendError) and not any(failure.test(failure.subgraph, got) for got in runs)

    names = [port.name for port in expose(graph).outputs[len(graph.outputs) :]]
    while len(names) > 1 and context.repeat == 1:
        curing = [half for half in (names[: len(names) // 2], names[len(names) // 2 :]) if cures(half)]
        names = curing[0] if len(curing) == 1 else []
    nodes: tuple[Node, ...] = ()
    if len(names) == 1 and cures(names):
        nodes = (graph.producers[names[0]], *graph.consumers.get(names[0], ()))
        evidence.append(cause("cured-by-exposing", name=names[0]))
    kind = "unstable" if context.repeat > 1 else "group"
    repro = context.failure(failure.subgraph)
    return Fault("wrong", kind, nodes, cause("unconfined", name=failed.name), tuple(evidence), repro)


def _check_in_context(context: Context, known: Outcome, nodes: Sequence[Node]) -> Outcome:
    """Settles the nodes that are wrong in the trace and right when they are replayed."""
    trace, outcome = context.trace, Outcome()
    blamed = {node for fault in known.faults for node in fault.nodes}
    accused = {node for fault in known.faults if fault.failure for node in fault.failure.subgraph.graph.nodes}
    final = {port.name for port in trace.graph.outputs}
    misread = {name for n, c in known.nodes.items() if c.note and c.note.topic == "window" for name in n.reads}
    whole: list[Failure | None] = []
    for node in (node for node in nodes if node not in blamed):
        subgraph = trace.cut([node])
        if node in accused or any(
            trace.graph.producers.get(name) in accused for name in node.reads
        ):  # fused with it, or overwritten
            outcome += Outcome(nodes={node: NodeCheck("passed", cause("behind-fault"))})
        elif final.isdisjoint(node.writes) and misread.issuperset(node.writes):
            outcome += Outcome(nodes={node: NodeCheck("passed", cause("exposed-copy"))})
        elif comparisons := context.is_wrong(subgraph, trace.tensors(subgraph)):
            exposed = Subgraph(expose(trace.graph), trace.model.feed)
            whole = whole or [context.failure(trace.model) or context.failure(exposed)]
            why = cause("in-context", why=pattern_of(worst_of(comparisons)))
            evidence = (*extent_of(comparisons), cause("right-alone"))
            outcome += Outcome.of(Fault("wrong", "node", (node,), why, evidence, whole[0]))
    return outcome
