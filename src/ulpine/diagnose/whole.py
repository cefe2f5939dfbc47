"""Judging the untouched model. Exposing its tensors forbids fusions and buffer reuse, and so hides their faults."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ulpine.diagnose.agreement import COVER, Agreement, agreement
from ulpine.diagnose.audit import Audit, differ
from ulpine.diagnose.bench import Bench, Failure, Outputs
from ulpine.diagnose.envelope import Envelope
from ulpine.diagnose.explain import describe, explain_values
from ulpine.diagnose.faults import Fault
from ulpine.diagnose.groups import narrow_together
from ulpine.diagnose.influence import Influence
from ulpine.diagnose.localise import Search
from ulpine.diagnose.ruling import Comparison, Ruling, pairs, passes, worst_of
from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Piece, expose, upstream
from ulpine.graph.model import Graph, Port
from ulpine.judge.options import Progress
from ulpine.numerics.formats import BFLOAT16, FLOAT16, format_of, is_float

_WORSE = 3  # times as far from float64 as another run


def whole_faults(
    bench: Bench,
    audit: Audit,
    search: Search,
    influence: Influence,
    untouched: Graph,
    outputs: Outputs,
    progress: Progress,
) -> list[Fault]:
    """Searches the model for failing groups if its outputs call for it. Gives the fault that no group accounts for."""
    exposed = audit.exposed
    unjudged = any(result.status == "unjudged" for result in audit.results.values())
    state = Agreement.APART if unjudged or audit.opaque else agreement(outputs, exposed, audit.exact)
    differs = differ(outputs, exposed)
    narrow = _narrow_when_untouched(bench, audit, influence, outputs) if state == Agreement.APART else []
    # A fault that would move the outputs much further than they are off is not in the untouched model.
    search.is_absent = lambda failure: (
        influence.of_values(failure.got) > _WORSE * max(influence.distance(outputs), COVER)
    )
    windows = search.windows()
    if state > Agreement.SAME or (differs and len(windows) == 1):  # one window costs one run
        search.sweep(progress, windows, screen=len(windows) > 1)
    if (not search.faults and _is_worse(audit, influence, outputs)) or (differs and _rounds_to_bf16(bench, audit)):
        search.sweep(progress, search.combs(), screen=True)
    if state < Agreement.APART or search.faults or narrow:
        return narrow
    if search.barred:  # some outputs depend on nodes that are known to be wrong, or that cannot be recomputed
        search.sweep(progress, [search.order], screen=True)
    faults = _output_faults(bench, audit, search, influence, Piece(untouched, audit.model.feed), outputs, progress)
    return faults or _doubts_behind_choices(bench, audit, search, outputs)


def _output_faults(
    bench: Bench, audit: Audit, search: Search, influence: Influence, model: Piece, outputs: Outputs, progress: Progress
) -> list[Fault]:
    """Holds the outputs to the envelope of the whole model, as far as they have one."""
    progress("bounding the outputs", 0, 0)
    envelope, free = Envelope(influence.piece, bench.arithmetic, bench.seed), audit.free_of(search.barred)
    drawn = audit.free_of(search.barred - audit.draws) - free

    def is_wrong(_: Piece, got: Outputs) -> Ruling | None:
        fixed = {name: got[name] for name in free if name in got}
        ruling = [*(envelope.rule(fixed) if fixed else ()), *_finite(got, audit.exposed, drawn)]
        return None if passes(ruling) else ruling

    try:
        if not (ruling := is_wrong(model, outputs)):
            return []
    except NoReferenceError as error:
        return [Fault("undecided", "unjudged", (), f"the untouched model's outputs could not be judged: {error}")]
    known = len(search.faults)
    search.exhaust(search.order)
    return [] if len(search.faults) > known else [_unconfined(bench, audit, Failure(model, outputs, ruling, is_wrong))]


def _doubts_behind_choices(bench: Bench, audit: Audit, search: Search, outputs: Outputs) -> list[Fault]:
    """Outputs behind a node whose result ONNX leaves open, which are right in the exposed run and not in the untouched.

    No piece holds such a node, so a fault in its fusion shows only here. But the backend may just have chosen anew.
    """
    choices = {node for node in audit.opaque - audit.draws if audit.results[node].status == "sound"}
    behind = audit.free_of(search.barred - choices) - audit.free_of(search.barred)
    got = {name: outputs[name] for name in behind if name in outputs}
    if bench.repeat > 1 or agreement(got, audit.exposed, audit.exact) < Agreement.APART:
        return []
    envelope = Envelope(audit.model, bench.arithmetic, bench.seed)
    try:
        if passes(ruling := envelope.rule(got)) or not passes(envelope.rule({n: audit.exposed[n] for n in got})):
            return []
    except NoReferenceError:
        return []
    nodes = tuple(sorted(choices & upstream(audit.graph, got), key=audit.graph.position.__getitem__))
    cause = (
        f"the output {worst_of(ruling).name} is right only while the inner tensors are outputs too: the backend has a "
        f"fault, or makes another choice where ONNX leaves the result of {nodes[0].op} open"
    )
    return [Fault("undecided", "ambiguous", nodes, cause, describe(ruling))]


def _is_worse(audit: Audit, influence: Influence, outputs: Outputs) -> bool:
    """Whether the untouched outputs are far from float64, and much further than the exposed ones."""
    usual = influence.distance(audit.exposed)
    if audit.draws and usual <= COVER:  # other draws are always further off, so only coarse rounding calls for a search
        return False
    return influence.distance(outputs) > _WORSE * max(usual, COVER)


def _rounds_to_bf16(bench: Bench, audit: Audit) -> bool:
    """Eight bits leave a long window's envelope wider than a fault of several percent."""
    declared = {dtype for _, dtype in audit.values.values() if dtype is not None and is_float(dtype)}
    return BFLOAT16 in (bench.arithmetic.storage, *map(format_of, declared))


def _narrow_when_untouched(bench: Bench, audit: Audit, influence: Influence, outputs: Outputs) -> list[Fault]:
    """A format that the backend uses only while no one looks. It has to be known before groups are judged."""
    ruling = [
        Comparison(name, got, exact, got.dtype, float)
        for output, value in audit.exact.items()
        for name, got, exact in pairs(output, outputs.get(output), value)
        if is_float(exact.dtype) and not FLOAT16.holds(exact)  # else the model's own Cast puts it on a grid
    ]
    if bench.arithmetic.storage or not ruling:
        return []
    format = narrow_together(bench, Failure(influence.piece, outputs, ruling, bench.is_imprecise))
    cause = f"the backend computes in {format}, though only while the model's inner tensors are not outputs"
    return [Fault("imprecise", format, (), cause, (f"Every output value lies on {format}'s grid.",))] if format else []


def _finite(outputs: Outputs, exposed: Outputs, names: Collection[str]) -> Iterator[Comparison]:
    """All that can be asked of outputs that depend on random draws: no NaN or infinity, if the exposed run had none."""
    for output in names:
        for name, got, seen in pairs(output, outputs.get(output), exposed.get(output)):
            if is_float(got.dtype) and got.shape == seen.shape and np.isfinite(seen).all():
                yield Comparison(name, got, seen, got.dtype, lambda: np.finfo(np.float64).max)


def _unconfined(bench: Bench, audit: Audit, failure: Failure) -> Fault:
    """A fault that no piece shows. It is traced to the tensor whose exposure cures it, if there is just one such."""
    failed, graph = worst_of(failure.ruling), failure.piece.graph
    cause = f"the output {failed.name} is wrong, though no node or group of nodes is when cut out"
    evidence = [f"In that output, {explain_values(failed)[1]}.", *describe(failure.ruling)]

    def cures(names: Sequence[str]) -> bool:
        watched = replace(graph, outputs=(*graph.outputs, *map(Port, names)), source=None)
        attempts = bench.attempts(Piece(watched, failure.piece.feed))
        return bool(attempts) and not any(failure.test(failure.piece, got) for got in attempts)

    names = [port.name for port in expose(graph).outputs[len(graph.outputs) :]]
    while len(names) > 1 and bench.repeat == 1:
        curing = [half for half in (names[: len(names) // 2], names[len(names) // 2 :]) if cures(half)]
        names = curing[0] if len(curing) == 1 else []
    suspects = [node for node in graph.nodes if node not in audit.results]  # the Ifs, which no piece holds
    if len(names) == 1 and cures(names):
        suspects = [graph.producers[names[0]], *graph.consumers.get(names[0], ())]
        evidence.append(f"The fault vanishes when the tensor {names[0]} is made an output.")
    labels = {node.label for node in suspects}
    nodes = tuple(node for node in audit.results if node.label in labels)
    # Shrinking would need another envelope, so the repro is the whole model.
    repro = bench.trial(failure.piece, bench.is_wrong)
    return Fault("wrong", "unstable" if bench.repeat > 1 else "group", nodes, cause, tuple(evidence), repro)
