"""A comparison on one backend: a cheap pass over every sample, and an examination of those that tell the most."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from ulpine.backends.protocol import Backend
from ulpine.changes.emulation import distance_of
from ulpine.changes.examination import Examination, Examiner
from ulpine.changes.findings import Teller
from ulpine.changes.layers import Layer
from ulpine.changes.models import Feeds, Models
from ulpine.changes.ranges import Ranges
from ulpine.changes.remedies import Remedies, Writer
from ulpine.changes.screening import REFERENCE, Screening
from ulpine.errors import BackendError
from ulpine.explain.agreement import measure
from ulpine.explain.effect import effect_line, settled
from ulpine.explain.generation import with_cause
from ulpine.explain.views import output_results
from ulpine.explain.words import words
from ulpine.graph.branches import unfolded
from ulpine.graph.cut import Subgraph
from ulpine.graph.given import names_text
from ulpine.graph.model import Graph
from ulpine.graph.samples import Sample
from ulpine.judge.comparison import Tensors
from ulpine.judge.faults import cause
from ulpine.judge.options import Options
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.judge.results import Finding, Floor, Result, Verdict
from ulpine.ops.record import Value
from ulpine.targets.onnx.examine import examine as judge_backend
from ulpine.targets.onnx.merging import merged

_MADE_FOR_REPAIR = 16  # sets of inputs
# A backend whose outputs are this many times further off than the reference's in the same types is judged itself.
_APART, _NOTICEABLE = 4, 2.0**-14
_THE_BACKENDS = "This is the backend's doing, not the change's."


@dataclass(frozen=True)
class Request:
    samples: Sequence[Sample]
    floors: tuple[Floor, ...]
    tokens: int
    options: Options
    write: Writer | None  # of the repaired model


@dataclass(frozen=True)
class _Examined:
    name: str  # of the sample
    examination: Examination
    teller: Teller
    observed: Result  # what the backend's own outputs show


class Course:
    def __init__(self, models: Models, request: Request, backend: Backend) -> None:
        self._models, self._request, self._backend = models, request, backend
        self._progress = request.options.progress
        self._screening = Screening(models, backend, self._progress)
        self._examiner = Examiner(self._replay, self._progress)
        self._faults: list[tuple[Feeds, Examination]] = []  # for a repair
        self._informative: set[str] = set()  # the outputs that were numbers on some sample
        self._verdicts: dict[str, Verdict] = {}  # by sample
        self._is_worst = True  # the sample that is examined next

    def result(self) -> Result:
        start, request, screening = time.perf_counter(), self._request, self._screening
        blank = Result(self._models.changed.name, self._backend.spec, None, (), ())
        blank = replace(blank, original=self._models.original.name, reference=REFERENCE)
        try:
            blank = replace(blank, identity=self._backend.identity())
        except BackendError as error:
            return replace(blank, findings=(Finding("undecided", "backend", (), str(error)),))
        screening.run(request.samples, request.tokens, _MADE_FOR_REPAIR if request.write else 1)
        result = self._examine_all(blank) if screening.seen else blank
        result = merged(result, replace(blank, findings=tuple(screening.findings), untried=tuple(screening.untried)))
        samples = tuple(replace(seen.result, verdict=self._verdicts.get(seen.result.name)) for seen in screening.seen)
        is_alone = len(request.samples) == 1 and len(self._verdicts) <= 1
        return replace(
            result,
            findings=tuple(
                replace(f, sample="") if is_alone or f.verdict == "imprecise" else f for f in result.findings
            ),
            samples=samples,
            effect=effect_line(samples, REFERENCE),
            floors=settled(request.floors, samples),
            generations=tuple(with_cause(one, result.verdict) for one in screening.generations),
            seconds=time.perf_counter() - start,
        )

    def _examine_all(self, blank: Result) -> Result:
        screening, request, order = self._screening, self._request, self._screening.worst_first
        first = self._examine(order[0].read(), blank)
        ranges = Ranges(self._models.changed, first.examination.pairing, self._backend)
        table_findings = tuple(first.teller.of_tables())
        first = replace(first, observed=replace(first.observed, findings=first.observed.findings + table_findings))
        further = screening.further(ranges)
        if request.samples[0].is_made and not first.examination.lossy:  # a narrow type would only overflow
            further = chain(further, screening.louder(request.samples[0]))
        others = [self._told(self._examine(feeds, blank)) for feeds in further]
        usable = [seen.read for seen in order if seen.result.error is not None]
        # A repaired model keeps its branches.
        is_unfolded = request.write and first.teller.graph is not self._models.changed
        basis = self._examine(order[0].read(), blank, unfold=False) if is_unfolded else first
        remedies = Remedies(basis.examination, basis.teller, self._backend, self._progress)
        if request.write:
            faults = [examination for _, examination in self._faults]
            remedies.repair(
                screening.original, usable, request.floors, request.write, faults, table_findings, self._is_cured
            )
        elif usable and not first.examination.changes:
            remedies.rank([usable[0]().changed])
        result = self._told(first, remedies.order(first.examination))
        for other in others:
            result = merged(result, other)
        if names := [name for name in first.examination.outputs if name not in self._informative]:
            why = f"the original gives NaN for {names_text(names)}, so nothing is proved; give other inputs"
            result = merged(result, replace(blank, findings=(Finding("undecided", "unjudged", (), why),)))
        tried = [first.name, *(name for name in self._verdicts if name != first.name)]
        if rest := sum(seen.result.name not in self._verdicts for seen in order):
            tried.append(f"{rest:,} more by their outputs")
        return replace(
            result,
            tried=tuple(tried) if len(tried) > 1 else (),
            notes=(*result.notes, *remedies.notes),
            layers=remedies.layers,
            repair=remedies.done,
        )

    def _examine(self, feeds: Feeds, blank: Result, unfold: bool = True) -> _Examined:
        original, changed = (
            Subgraph(unfolded(graph, feed) if unfold else graph, feed)
            for graph, feed in ((self._models.original, feeds.original), (self._models.changed, feeds.changed))
        )
        right: Tensors = {}
        got: Tensors = {}
        with suppress(BackendError):
            right = self._screening.original(feeds.original)
            got = self._screening.changed(feeds.changed)
        error = (measure("", got, right).error or 0) if got else 0
        is_off = error == math.inf or (error > _NOTICEABLE and self._is_worst)
        examination, self._is_worst = self._examiner(original, changed, is_off=is_off), False
        if self._request.write and unfold and (examination.changes or examination.overflow):
            self._faults.append((feeds, examination))
        self._informative.update(name for name, value in examination.outputs.items() if not _is_mostly_nan(value))
        outputs = tuple(output_results(got, right, {}))
        observed = replace(blank, inputs=feeds.phrases, outputs_of=feeds.name, outputs=outputs)
        if is_off and _is_unexplained(examination, got, right):
            observed = self._with_backend_judged(observed, feeds, bool(examination.lossy))
        teller = Teller(examination, changed.graph, self._backend, self._request.options)
        if is_off and _is_less_stable(examination, right):
            observed = replace(observed, findings=(*observed.findings, teller.of_weak_formula()))
        return _Examined(feeds.name, examination, teller, observed)

    def _is_cured(self, repaired: Graph) -> bool:
        examiner = Examiner(self._replay, self._progress)
        for feeds, _ in self._faults:
            sides = Subgraph(self._models.original, feeds.original), Subgraph(repaired, feeds.changed)
            if (found := examiner(*sides, is_off=True)).changes or found.overflow:
                return False
        return True

    def _told(self, examined: _Examined, order: Sequence[Layer] | None = None) -> Result:
        result = examined.teller.result(examined.observed, examined.examination.lossy if order is None else order)
        self._verdicts[examined.name] = result.verdict
        return replace(result, findings=tuple(replace(one, sample=examined.name) for one in result.findings))

    def _with_backend_judged(self, observed: Result, feeds: Feeds, is_lossy: bool) -> Result:
        """A kernel's fault is not the change's, and no pass. Saturation is what 8 bits cost on that processor."""
        (judged,) = judge_backend(self._models.changed, feeds.changed, [self._backend], self._request.options)
        findings, notes, saturation = [], [], (words(cause("saturation")), words(cause("eighth-bit")))
        for finding in judged.findings:
            finding = replace(finding, evidence=(_THE_BACKENDS, *finding.evidence))
            if is_lossy and (finding.verdict != "wrong" or finding.cause in saturation):
                remedy = f" Workaround: {finding.workaround}." if finding.workaround else ""
                notes.append(f"{self._backend.spec} adds to the loss: {finding.cause}.{remedy}")
            else:
                is_fault = finding.verdict == "wrong"
                findings.append(replace(finding, verdict="undecided", kind="backend") if is_fault else finding)
        return replace(observed, findings=tuple(findings), notes=tuple(notes))

    def _replay(self, subgraph: Subgraph) -> Tensors:
        return self._backend.run(subgraph.graph, subgraph.feed).outputs[0]


def _is_mostly_nan(value: Value) -> bool:
    return is_float_tensor(value) and 2 * np.count_nonzero(np.isnan(value)) > value.size


def _is_less_stable(examination: Examination, right: Tensors) -> bool:
    """Whether the same function, in the same types, is now written so that rounding moves it much further."""
    if examination.changes or examination.overflow or examination.lossy or not examination.emulation:
        return False
    exact = examination.outputs
    return distance_of(examination.emulation.outputs, exact) > _APART * distance_of(right, exact) + _NOTICEABLE


def _is_unexplained(examination: Examination, got: Tensors, right: Tensors) -> bool:
    """Whether the backend's outputs for the two models are further apart than the change makes them."""
    if examination.changes or examination.overflow:
        return False
    exact, emulation = examination.outputs, examination.emulation
    due = distance_of(emulation.outputs, exact) if emulation else 0.0
    return distance_of(got, exact) > _APART * (due + distance_of(right, exact)) + _NOTICEABLE
