"""The cheap pass: both models on every sample, on the backend, and the choice of the samples to examine."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ulpine.backends.protocol import Backend
from ulpine.backends.runner import BackendRunner, Runner
from ulpine.changes.models import Feeds, Models
from ulpine.changes.ranges import Ranges
from ulpine.errors import BackendError, UsageError
from ulpine.explain.agreement import measure
from ulpine.explain.effect import short_name
from ulpine.explain.generation import generate_both
from ulpine.graph.acceptance import Candidate
from ulpine.graph.branches import Turn
from ulpine.graph.data.generating import Side
from ulpine.graph.inputs import Made
from ulpine.graph.samples import Sample
from ulpine.graph.trials.branches import branch_trials, untaken, words_for
from ulpine.graph.trials.sizes import size_trials
from ulpine.graph.trials.trial import Gap, Trial
from ulpine.judge.options import Progress
from ulpine.judge.precision.arithmetic import is_float_tensor, is_small_whole
from ulpine.judge.results import Finding, Generation, SampleResult

REFERENCE = "the original"
_LOUDER = 16
_MOST_EXAMINED = 4  # samples, for each reason


@dataclass(frozen=True, eq=False)
class Seen:
    """One sample after the cheap pass. Its tensors are read again if they are needed."""

    read: Callable[[], Feeds]
    shapes: tuple[object, ...]
    turns: frozenset[Turn]
    result: SampleResult

    @property
    def badness(self) -> tuple[bool, float]:
        result = self.result
        return result.error is None, (result.error or -math.inf) if result.snr is None else -result.snr


class Screening:
    def __init__(self, models: Models, backend: Backend, progress: Progress) -> None:
        self._models, self._progress = models, progress
        self.original, self.changed = (BackendRunner(backend, graph) for graph in (models.original, models.changed))
        self.seen: list[Seen] = []
        self.generations: list[Generation] = []
        self.findings: list[Finding] = []
        self.untried: list[str] = []
        self._steps: list[Feeds] = []  # of generated texts

    def run(self, samples: Sequence[Sample], tokens: int, made: int) -> None:
        """`made` sets of inputs stand in if none are given. Raises `UsageError` if no sample can be read."""
        errors, main = [], None
        for index, sample in enumerate(samples):
            self._progress("running both models", index, len(samples))
            try:
                self._add(sample, tokens, made)
                main = main or sample
            except UsageError as error:
                errors.append(error)
                self.findings.append(Finding("undecided", "unchecked", (), str(error), sample=sample.name))
        if main is None:
            raise errors[0]
        if self.seen:
            self._try_branches(self._models.made(main))

    @property
    def worst_first(self) -> list[Seen]:
        return sorted(self.seen, key=lambda seen: seen.badness, reverse=True)

    def further(self, ranges: Ranges | None) -> Iterator[Feeds]:
        """After the worst sample: the worst for each set of branches, of shapes, and of tensors that overflow."""
        order = self.worst_first
        chosen = [order[0]]
        for key in ("turns", "shapes"):
            firsts = list({getattr(seen, key): seen for seen in reversed(order)}.values())
            chosen += sorted(firsts, key=lambda seen: seen.badness, reverse=True)[:_MOST_EXAMINED]
        chosen += order if len(order) <= _MOST_EXAMINED else []
        chosen += self._overflowing(ranges, chosen) if ranges and ranges.watched else []
        yield from (seen.read() for seen in list(dict.fromkeys(chosen))[1:])
        yield from self._steps[:_MOST_EXAMINED]

    def _overflowing(self, ranges: Ranges, chosen: Sequence[Seen]) -> list[Seen]:
        if not (others := [seen for seen in self.seen if seen not in chosen]):
            return []
        found: dict[frozenset[str], Seen] = {}
        try:
            for index, seen in enumerate((*chosen, *others)):
                self._progress("looking for overflows", index, len(self.seen))
                found.setdefault(frozenset(ranges.overflowing(seen.read().changed)), seen)
        except BackendError:
            self.untried.append("overflow on the samples that had only the cheap pass: the backend shows no peaks")
        return [seen for names, seen in found.items() if names and seen not in chosen][:_MOST_EXAMINED]

    def _add(self, sample: Sample, tokens: int, made: int) -> None:
        models = self._models

        def read(name: str = sample.name, seed: int | None = None) -> Feeds:
            return models.feeds(name, models.made(sample, seed))

        if tokens and (prompt := models.reader.prompt_of(sample)) is not None:
            self._generate(prompt, tokens, read)
        elif not sample.is_made:
            self._see(read)
        elif self._see(partial(read, "made inputs")):
            for index in range(1, made):
                self._see(partial(read, f"made inputs {index + 1}", models.seed + index))
            for trials in list(size_trials(models.made(sample), thorough=False))[:2]:  # awkward sizes, and the smallest
                self._try(trials)

    def louder(self, sample: Sample) -> Iterator[Feeds]:
        """Made inputs of a size that reaches the limits of a Clip. Flags and masks stay as they are."""
        made = self._models.made(sample)
        scaled = {
            n: x * x.dtype.type(_LOUDER) for n, x in made.feed.items() if is_float_tensor(x) and not is_small_whole(x)
        }
        read = partial(
            self._models.feeds, f"values {_LOUDER} times as large", Candidate(made.graph, {**made.feed, **scaled})
        )
        if scaled and self._see(read, is_optional=True):
            yield read()

    def _try_branches(self, main: Made) -> None:
        given_up: set[Turn] = set()
        while way := untaken(main, {turn for seen in self.seen for turn in seen.turns}, given_up):
            given_up.add(way[-1])
            if not self._try(one for one in branch_trials(main, way, thorough=False) if isinstance(one, Trial)):
                self.untried.append(f"{words_for(way[-1])}: no sample takes it")

    def _try(self, alternatives: Iterable[Trial | Gap]) -> bool:
        for trial in alternatives:
            if isinstance(trial, Gap):
                self.untried.append(trial.words)
            elif self._see(partial(self._models.feeds, trial.name, trial.candidate), is_optional=True):
                return True
        return False

    def _see(self, read: Callable[[], Feeds], *, is_optional: bool = False) -> bool:
        """Tells whether the original took the sample."""
        feeds = read()
        try:
            right = self.original(feeds.original)
        except BackendError as error:
            if is_optional:
                self.untried.append(f"{feeds.name}: the original fails on it")
            else:
                self._refused(self._models.original.name, error, feeds.name)
            return False
        try:
            result = measure(feeds.name, self.changed(feeds.changed), right)
        except BackendError as error:
            self._refused(self._models.changed.name, error, feeds.name)
            result = SampleResult(feeds.name)
        self.seen.append(Seen(read, feeds.shapes, feeds.turns, result))
        return True

    def _refused(self, model: str, error: BackendError, sample: str) -> None:
        if not any(finding.kind == "backend" for finding in self.findings):
            self.findings.append(Finding("undecided", "backend", (), f"{model} does not run: {error}", sample=sample))

    def _generate(self, prompt: str, tokens: int, read: Callable[[], Feeds]) -> None:
        models, reader = self._models, self._models.reader
        reader.text_model.require_decoder()
        sides = Side(reader.text_model, self.original), Side(models.text_model, self.changed)
        try:
            duet = generate_both(*sides, reader.tokenizer, prompt, tokens, self._progress)
        except BackendError as error:
            return self._refused(models.original.name, error, prompt)
        if duet.failure:
            self._refused(models.changed.name, duet.failure, prompt)

        def score(run: Runner) -> SampleResult:
            other = Side(models.text_model, run)
            return generate_both(sides[0], other, reader.tokenizer, prompt, tokens).sample

        first = replace(read(), score=score)
        self.generations.append(replace(duet.generation, reference=REFERENCE))
        self.seen.append(Seen(lambda: first, first.shapes, first.turns, duet.sample))
        for index, (feed, _) in duet.feeds.items():
            made = models.made(Sample("", feed)) if index else None
            self._steps += [models.feeds(f"{short_name(prompt)}, token {index + 1}", made)] if made else []
