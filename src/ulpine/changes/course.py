"""A comparison on one backend: a cheap pass over every sample, and an examination of those that tell the most."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ulpine.backends.protocol import Backend
from ulpine.backends.runner import BackendRunner
from ulpine.changes.emulation import distance_of
from ulpine.changes.examination import Examination, examine
from ulpine.changes.findings import Teller
from ulpine.changes.models import Feeds, Models
from ulpine.changes.ranges import Ranges
from ulpine.changes.remedies import Remedies, Writer
from ulpine.errors import BackendError, UsageError
from ulpine.explain.agreement import measure
from ulpine.explain.effect import effect_line, settled, short_name
from ulpine.explain.generation import generate_both, with_cause
from ulpine.explain.views import output_results
from ulpine.graph.branches import unfolded
from ulpine.graph.cut import Subgraph
from ulpine.graph.data.generating import Side
from ulpine.graph.samples import Sample
from ulpine.judge.comparison import Tensors
from ulpine.judge.options import Options
from ulpine.judge.results import Finding, Floor, Generation, Result, SampleResult
from ulpine.targets.onnx.examine import examine as judge_backend
from ulpine.targets.onnx.merging import merged

REFERENCE = "the original"
_MOST_EXAMINED = 6  # samples
_MADE_FOR_REPAIR = 16
# A backend whose outputs are this many times further off than the reference's in the same types is judged itself.
_APART, _NOTICEABLE = 4, 2.0**-14


@dataclass(frozen=True)
class Request:
    samples: Sequence[Sample]
    floors: tuple[Floor, ...]
    tokens: int
    options: Options
    write: Writer | None  # of the repaired model


@dataclass(frozen=True)
class _Seen:
    """One sample after the cheap pass. Its tensors are read again if they are needed."""

    read: Callable[[], Feeds]
    shapes: tuple[object, ...]
    result: SampleResult

    @property
    def badness(self) -> tuple[bool, bool, float]:
        result = self.result
        is_changed = bool(result.changed and result.has_scores)
        return result.error is None, is_changed, result.error or 0.0 if result.snr is None else -result.snr


class Course:
    def __init__(self, models: Models, request: Request, backend: Backend) -> None:
        self._models, self._request, self._backend = models, request, backend
        self._original, self._changed = (BackendRunner(backend, g) for g in (models.original, models.changed))
        self._progress = request.options.progress
        self._seen: list[_Seen] = []
        self._steps: list[Feeds] = []  # of generated texts, to be examined
        self._generations: list[Generation] = []
        self._findings: list[Finding] = []
        self._untried: list[str] = []

    def result(self) -> Result:
        start, models = time.perf_counter(), self._models
        blank = Result(models.changed.name, self._backend.spec, None, (), ())
        blank = replace(blank, original=models.original.name, reference=REFERENCE)
        try:
            blank = replace(blank, identity=self._backend.identity())
        except BackendError as error:
            return replace(blank, findings=(Finding("undecided", "backend", (), str(error)),))
        self._cheap_pass()
        result = self._examined(blank) if self._seen else blank
        samples = tuple(seen.result for seen in self._seen)
        result = merged(result, replace(blank, findings=tuple(self._findings), untried=tuple(self._untried)))
        return replace(
            result,
            samples=samples,
            effect=effect_line(samples, REFERENCE),
            floors=settled(self._request.floors, samples),
            generations=tuple(with_cause(one, result.verdict) for one in self._generations),
            seconds=time.perf_counter() - start,
        )

    def _cheap_pass(self) -> None:
        """Raises `UsageError` if no sample can be read."""
        samples, errors = self._request.samples, []
        for index, sample in enumerate(samples):
            self._progress("running both models", index, len(samples))
            try:
                self._add(sample)
            except UsageError as error:
                errors.append(error)
                self._findings.append(Finding("undecided", "unchecked", (), str(error), sample=sample.name))
        if len(errors) == len(samples):
            raise errors[0]

    def _add(self, sample: Sample) -> None:
        models = self._models

        def read(name: str = sample.name, seed: int | None = None) -> Feeds:
            made = models.made(sample, seed)
            return models.feeds(name, made.feed, made.phrases)

        if self._request.tokens and (prompt := models.reader.prompt_of(sample)) is not None:
            self._generate(prompt, read)
        elif not sample.is_made:
            self._see(read)
        elif self._see(partial(read, "made inputs")):
            for seed in range(1, _MADE_FOR_REPAIR if self._request.write else 1):
                self._see(partial(read, f"made inputs {seed + 1}", models.seed + seed))
            for alternatives in models.other_sizes(models.made(sample)):
                any(self._see(partial(replace, feeds), is_optional=True) for feeds in alternatives)

    def _see(self, read: Callable[[], Feeds], *, is_optional: bool = False) -> bool:
        """Tells whether the original took the sample."""
        feeds = read()
        try:
            right = self._original(feeds.original)
        except BackendError as error:
            if is_optional:
                self._untried.append(f"{feeds.name}: the original fails on it")
            else:
                self._refused(f"{self._models.original.name} does not run: {error}", feeds.name)
            return False
        try:
            result = measure(feeds.name, self._changed(feeds.changed), right)
        except BackendError as error:
            self._refused(f"{self._models.changed.name} does not run: {error}", feeds.name)
            result = SampleResult(feeds.name)
        self._seen.append(_Seen(read, feeds.shapes, result))
        return True

    def _refused(self, why: str, sample: str) -> None:
        if not any(finding.kind == "backend" for finding in self._findings):
            self._findings.append(Finding("undecided", "backend", (), why, sample=self._named(sample)))

    def _named(self, sample: str) -> str:
        return sample if len(self._request.samples) > 1 or len(self._seen) + len(self._steps) > 1 else ""

    def _generate(self, prompt: str, read: Callable[[], Feeds]) -> None:
        models, reader = self._models, self._models.reader
        sides = Side(reader.text_model, self._original), Side(models.text_model, self._changed)
        try:
            duet = generate_both(*sides, reader.tokenizer, prompt, self._request.tokens, self._progress)
        except BackendError as error:
            return self._refused(f"{models.original.name} does not run: {error}", prompt)
        if duet.failure:
            self._refused(f"{models.changed.name} does not run: {duet.failure}", prompt)
        self._generations.append(replace(duet.generation, reference=REFERENCE))
        self._seen.append(_Seen(read, read().shapes, duet.sample))
        name = short_name(prompt)
        self._steps += [models.feeds(f"{name}, token {n + 1}", feeds[0]) for n, feeds in duet.feeds.items() if n]

    def _examined(self, blank: Result) -> Result:
        by_badness = sorted(self._seen, key=lambda seen: seen.badness, reverse=True)
        feeds = by_badness[0].read()
        examination, teller, own = self._examine(feeds, blank)
        usable = [seen.read for seen in by_badness if seen.result.error is not None]
        remedies = Remedies(examination, teller, self._backend, self._progress)
        if self._request.write and own.identity:
            whole = self._examine(feeds, blank, unfold=False)[:2] if teller.graph is not self._models.changed else None
            remedies = Remedies(*whole, self._backend, self._progress) if whole else remedies
        further = list(self._further(by_badness, examination))
        results = [self._told(self._examine(other, blank), other) for other in further]
        is_repaired = self._request.write is not None
        if is_repaired and self._request.write:
            others = [finding for result in results for finding in result.findings]
            remedies.repair(self._original, usable, self._request.floors, self._request.write, others)
        elif usable and not examination.changes:
            remedies.rank([usable[0]().changed])
        result = self._told((examination, teller, own), feeds, remedies)
        for other in results:
            result = merged(result, other)
        names = [feeds.name, *(other.name for other in further)]
        if rest := len(self._seen) - len({*names} & {seen.result.name for seen in self._seen}):
            names.append(f"{rest:,} more by their outputs")
        return replace(
            result, tried=tuple(names) if len(names) > 1 else (), layers=remedies.layers, repair=remedies.done
        )

    def _further(self, by_badness: Sequence[_Seen], first: Examination) -> Iterator[Feeds]:
        """The worst sample of each other shape, and one for each other set of tensors that overflow."""
        chosen = list({seen.shapes: seen for seen in reversed(by_badness)}.values())
        chosen = sorted(chosen, key=lambda seen: seen.badness, reverse=True)
        if len(chosen) > _MOST_EXAMINED:
            self._untried.append(f"{len(chosen) - _MOST_EXAMINED:,} more shapes of input, except by their outputs")
        chosen = chosen[:_MOST_EXAMINED]
        ranges = Ranges(self._models.changed, first.pairing, self._backend)
        if ranges.watched and len(chosen) < len(by_badness) and not first.overflow:
            try:
                by_overflows: dict[frozenset[str], _Seen] = {}
                for index, seen in enumerate(sorted(by_badness, key=lambda seen: seen not in chosen)):
                    self._progress("looking for overflows", index, len(by_badness))
                    by_overflows.setdefault(frozenset(ranges.overflowing(seen.read().changed)), seen)
                chosen += [seen for key, seen in by_overflows.items() if key and seen not in chosen][:_MOST_EXAMINED]
            except BackendError:
                self._untried.append("overflow on the samples that were not examined: the backend shows no peaks")
        yield from (seen.read() for seen in chosen if seen is not by_badness[0])
        yield from self._steps[:_MOST_EXAMINED]

    def _examine(self, feeds: Feeds, blank: Result, unfold: bool = True) -> tuple[Examination, Teller, Result]:
        """With what the backend's own outputs show."""
        models, options = self._models, self._request.options
        sides = [
            Subgraph(unfolded(graph, feed) if unfold else graph, feed)
            for graph, feed in ((models.original, feeds.original), (models.changed, feeds.changed))
        ]
        right: Tensors = {}
        got: Tensors = {}
        with suppress(BackendError):
            right = self._original(feeds.original)
            got = self._changed(feeds.changed)
        is_spoilt = bool(got) and measure("", got, right).error == float("inf")
        examination = examine(sides[0], sides[1], self._replay, self._progress, is_spoilt)
        own = replace(blank, inputs=feeds.phrases, outputs_of=feeds.name, outputs=tuple(output_results(got, right, {})))
        if got and not examination.changes and not examination.overflow:
            own = replace(own, findings=tuple(self._of_backend(examination, feeds, got, right)))
        return examination, Teller(examination, sides[1].graph, self._backend, options), own

    def _told(
        self, found: tuple[Examination, Teller, Result], feeds: Feeds, remedies: Remedies | None = None
    ) -> Result:
        examination, teller, own = found
        result = teller.result(own, remedies.order(examination) if remedies else examination.lossy)
        named = (
            replace(f, sample="" if f.verdict == "imprecise" else self._named(feeds.name)) for f in result.findings
        )
        for index, seen in enumerate(self._seen):
            if seen.result.name == feeds.name:
                self._seen[index] = replace(seen, result=replace(seen.result, verdict=result.verdict))
        return replace(result, findings=tuple(named), notes=(*result.notes, *(remedies.notes if remedies else ())))

    def _of_backend(self, examination: Examination, feeds: Feeds, got: Tensors, right: Tensors) -> Iterator[Finding]:
        """If the change does not explain how far apart the outputs are, a kernel may."""
        exact, emulation = examination.outputs, examination.emulation
        due = distance_of(emulation.outputs, exact) if emulation else 0.0
        mine, theirs = distance_of(got, exact), distance_of(right, exact)
        if mine > _APART * (due + theirs) + _NOTICEABLE:
            self._progress("judging the backend", 0, 0)
            for finding in judge_backend(self._models.changed, feeds.changed, [self._backend], self._request.options)[
                0
            ].findings:
                yield replace(finding, evidence=("This is the backend's doing, not the change's.", *finding.evidence))

    def _replay(self, subgraph: Subgraph) -> Tensors:
        return self._backend.run(subgraph.graph, subgraph.feed).outputs[0]
