"""Holding the model itself to outputs that another program computed."""

from __future__ import annotations

from dataclasses import replace

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import upstream
from ulpine.judge.bounds.montecarlo import MonteCarlo
from ulpine.judge.bounds.screen import within_noise
from ulpine.judge.causes.patterns import extent_of, has_sign_of_fault, pattern_of
from ulpine.judge.checks.influence import Influence
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.comparison import TOO_WIDE, Comparison, Comparisons, Tensors, passes, sensitivity_of, worst_of
from ulpine.judge.context import Context
from ulpine.judge.faults import Failure, Fault, cause
from ulpine.judge.precision.arithmetic import is_float_tensor, store_error
from ulpine.judge.precision.hypotheses.narrow import likely_formats
from ulpine.judge.precision.proof import grid_of
from ulpine.numerics.formats import FLOAT32, Format, is_float
from ulpine.ops.traits import Trait, has

_SAME = 16 * FLOAT32.u  # the mean deviation between two float32 runs of a model that amplifies nothing


def check_expected(context: Context, outputs: Tensors, expected: Tensors) -> Outcome:
    """Expected outputs must be the target's own, or within rounding of what the graph computes."""
    trace = context.trace
    differing = {name: x for name, x in expected.items() if within_noise(outputs, {name: x}, _SAME) is None}
    comparable = trace.outputs_free_of(trace.random | trace.unknown)
    outcome = Outcome()
    if loose := [name for name in differing if name not in comparable]:
        outcome = Outcome.of(Fault("undecided", "unjudged", (), cause("expected-random", names=loose)))
    try:
        return outcome + _compare(context, {name: x for name, x in differing.items() if name in comparable})
    except NoReferenceError as error:
        return Outcome.of(Fault("undecided", "unjudged", (), cause("expected-unjudged", why=str(error))))


def _compare(context: Context, expected: Tensors) -> Outcome:
    if not expected:
        return Outcome()
    trace = context.trace
    model = Influence(context).model if trace.random | trace.unknown else trace.model
    model = replace(
        model, graph=replace(model.graph, outputs=tuple(p for p in model.graph.outputs if p.name in expected))
    )
    # What this target was proved to drop says nothing of the program that made the expected outputs.
    declared = replace(context, precision=context.precision.as_declared())
    bound = declared.monte_carlo(model)
    comparisons = bound.compare(expected, any_choice=False)
    if not passes(comparisons) and bound.is_open:  # it need not have made this target's choices
        plain = MonteCarlo(model, declared.precision, context.options.seed).compare(expected, any_choice=False)
        comparisons = plain if passes(plain) else comparisons
    if passes(comparisons):
        if sensitivity_of(comparisons) <= TOO_WIDE:
            return Outcome()
        name = max(comparisons, key=lambda comparison: comparison.sensitivity()).name
        return Outcome.of(Fault("undecided", "unjudged", (), cause("expected-too-wide", name=name)))
    failed, failure = worst_of(comparisons), Failure(model, expected, comparisons, declared.is_wrong)
    nodes = tuple(filter(None, [trace.graph.producers.get(failed.name)]))
    evidence = (cause("in-expected", why=pattern_of(failed)), *extent_of(comparisons))
    if ranking := [node for node in trace.choices & upstream(trace.graph, [failed.name]) if has(node, Trait.SELECTS)]:
        why = cause("expected-open", name=failed.name, op=ranking[0].op)
        return Outcome.of(Fault("undecided", "expected", nodes, why, evidence))
    if (
        (grid := grid_of(comparisons, context.known_formats))
        and passes(stored := [_stored(c, grid) for c in comparisons])
        and sensitivity_of(stored) <= TOO_WIDE
    ):
        return _imprecise(failed, grid, comparisons)
    formats = (
        []
        if is_float_tensor(failed.got) and has_sign_of_fault(pattern_of(failed))
        else likely_formats(declared, failure)
    )
    for format, entries in sorted(formats, key=lambda found: found[0].name not in context.options.allow):
        narrow = declared.assuming(entries).monte_carlo(model).compare(expected, any_choice=False)
        is_sharp, is_named = sensitivity_of(narrow) <= TOO_WIDE, format.name in context.options.allow or format is grid
        if not passes(narrow) or not (is_sharp or is_named):
            continue
        if is_sharp and is_named:
            return _imprecise(failed, format, comparisons)
        if is_named:
            return Outcome.of(Fault("undecided", "unjudged", (), cause("expected-too-wide", name=failed.name)))
        if context.options.expected_as_declared:
            break
        why = cause("expected-unproved", name=failed.name, format=format.name)
        return Outcome.of(Fault("undecided", "expected", nodes, why, evidence))
    return Outcome.of(Fault("model-fault", "expected", nodes, cause("expected", name=failed.name), evidence))


def _stored(comparison: Comparison, format: Format) -> Comparison:
    """For a program that computed as the model declares, and only saved its outputs in a narrower format."""
    if not is_float(comparison.dtype) or comparison.misshapen:
        return comparison
    rounding = store_error(comparison.exact, format)
    mean_bound = None if comparison.mean_bound is None else comparison.mean_bound + rounding
    return replace(comparison, find_bound=lambda: comparison.bound + rounding, mean_bound=mean_bound)


def _imprecise(failed: Comparison, format: Format, comparisons: Comparisons) -> Outcome:
    why = cause("expected-format", name=failed.name, format=format.name)
    return Outcome.of(Fault("imprecise", format.name, (), why, extent_of(comparisons)))
