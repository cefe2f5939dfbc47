"""Which feeds a model is judged on: every sample of the user's, and then trials of Ulpine's own making."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from ulpine.backends.protocol import Backend
from ulpine.errors import UsageError
from ulpine.explain.effect import effect_line, settled, short_name, text_line
from ulpine.graph.backward import backward_pass
from ulpine.graph.branches import Turn
from ulpine.graph.cut import Subgraph
from ulpine.graph.data.reader import Reader
from ulpine.graph.given import names_text
from ulpine.graph.inputs import Made, resized
from ulpine.graph.model import Graph
from ulpine.graph.samples import Sample
from ulpine.graph.sizes import Shapes
from ulpine.graph.trials.branches import branch_trials, turns_of, untaken, words_for
from ulpine.graph.trials.edges import edge_trials
from ulpine.graph.trials.empties import filling_trials, idle
from ulpine.graph.trials.sizes import size_trials
from ulpine.graph.trials.trial import Gap, Trial
from ulpine.judge.options import Options
from ulpine.judge.results import Finding, Floor, Result
from ulpine.targets.onnx.feeding import Feeding, is_dump
from ulpine.targets.onnx.generating import judge_generation
from ulpine.targets.onnx.loading import Loaded, Loader
from ulpine.targets.onnx.sampling import ONE_RUN, Sampling
from ulpine.targets.onnx.tally import Tally

_MADE_INPUTS = "The inputs were made here. If the expected outputs come from others, give those with --inputs."
_MOST_WORDS = 16


@dataclass(frozen=True)
class Extras:
    """What may be asked beyond a verdict on each sample."""

    gradients: bool = False
    tokens: int = 0  # to generate from each text
    floors: tuple[Floor, ...] = ()


class Course:
    """One model with its samples, ready to be judged on any backend."""

    def __init__(
        self,
        graph: Graph,
        samples: Sequence[Sample],
        shapes: Shapes | None,
        options: Options,
        extras: Extras | None = None,
        reader: Reader | None = None,
    ) -> None:
        """Raises `UsageError` unless some sample suits the model. The first that does is the main one."""
        self._samples, self._options, self._extras = samples, options, extras or Extras()
        self._gradients = self._extras.gradients
        self._load = Loader(graph, reader or Reader(graph), shapes, options.seed)
        if self._extras.tokens:
            if not all(sample.is_text for sample in samples):
                raise UsageError("--tokens generates from text; give it --prompt or .txt files, and no other samples.")
            self._load.reader.text_model.require_decoder()
        errors: list[UsageError] = []
        for sample in samples:
            try:
                self._main = self._load(sample)
                break
            except UsageError as error:
                errors = errors or [error]
        else:
            raise errors[0]
        if self._gradients:
            backward_pass(Subgraph(self.main.graph, self.main.feed), options.seed)

    @property
    def main(self) -> Made:
        return self._main.made

    def judge(self, backends: Sequence[Backend]) -> list[Result]:
        """One result for each backend."""
        if self._gradients and any(map(is_dump, backends)):
            raise UsageError("A dump holds no backward pass; check it without --gradients.")
        tallies = [self._start(backend) for backend in backends]
        # Where the main feed did not run, Ulpine's own would only fail again.
        working = [tally for tally in tallies if tally.result.judged and not _refusal(tally.result)]
        running = [tally for tally in working if not is_dump(tally.backend)]
        started, seconds = time.perf_counter(), sum(tally.result.seconds for tally in tallies)
        # The cheap pass sees neither gradients nor dense and edge values.
        judges_all = self._gradients or self._options.thorough or bool(self._extras.tokens)
        Sampling(self._samples, self._main, self._load, self._add_sample, self._options.progress, judges_all).run(
            tallies
        )
        for tally, sample in product(tallies, self._samples if self._extras.tokens else ()):
            judge_generation(tally, sample, self._extras.tokens, self._load, self._add_sample, self._options.progress)
        unclaimed = time.perf_counter() - started - sum(tally.result.seconds for tally in tallies) + seconds
        for tally in tallies:
            tally.result = replace(tally.result, seconds=tally.result.seconds + unclaimed / len(tallies))
        if running and self._main.sample.is_made:
            for trials in size_trials(self.main, self._options.thorough):
                self._try(running, trials)
        if running and self._options.thorough:
            for trial in edge_trials(self.main):
                self._try(running, [trial])
        for tally in working:
            self._try_branches(tally)
            self._try_idle_nodes(tally)
        return [self._with_effect(tally) for tally in tallies]

    def _with_effect(self, tally: Tally) -> Result:
        """For one tensor, the judge tells of the effect only if it is large."""
        result, main = tally.total(), self._main.sample
        samples = tuple(tally.samples[sample.name] for sample in self._samples)
        effect = effect_line(samples) if len(samples) > 1 or main.is_text or main.is_picture else ""
        floors = settled(self._extras.floors, samples)
        return replace(
            result, samples=samples, floors=floors, effect=text_line(result.generations) or effect or result.effect
        )

    def _start(self, backend: Backend) -> Tally:
        loaded, main = self._main, self.main
        result = Feeding(backend, main, self._options, self._gradients, loaded.other_size, loaded.expected).judge()
        notes = [_MADE_INPUTS] if loaded.expected and main.graph.inputs and loaded.sample.is_made else []
        if result.identity and main.sizes and _refusal(result) and (misfit := main.misfit):
            # `make` has looked for other sizes already if shape inference foresaw this.
            if not main.survey.misfits and (made := resized(main)):
                self._main = replace(loaded, made=made)
                return self._start(backend)
            request = " ".join(f"--shape {entry}" for entry in main.recipe.requests(main.sizes))
            notes.append(
                f"The model rejects the sizes that Ulpine guessed, and no others were found ({misfit.reason}). "
                f"Give the right ones in place of these: {request}"
            )
        result = self._on_sample(replace(result, notes=(*result.notes, *notes)), loaded)
        return Tally.starting(backend, loaded.sample.name, result, turns_of(main))

    def _add_sample(self, tally: Tally, loaded: Loaded, step: str = "") -> Result:
        options = self._options_for(tally, step or short_name(loaded.sample.name))
        feeding = Feeding(tally.backend, loaded.made, options, self._gradients, expected=loaded.expected)
        result = feeding.judge()
        findings = feeding.with_repros(result.findings, tally.new_in(result), self._options.out)
        result = self._on_sample(replace(result, findings=tuple(findings)), loaded, step)
        tally.add_sample(loaded.sample.name, result)
        tally.taken |= turns_of(loaded.made)
        return result

    def _on_sample(self, result: Result, loaded: Loaded, step: str = "") -> Result:
        result = replace(result, inputs=loaded.made.phrases)
        if len(self._samples) == 1 and not self._extras.tokens:
            return result
        name, where = loaded.sample.name, (f"It shows in {step}.",) if step else ()
        is_unpaired = loaded.sample.expected is None and any(other.expected is not None for other in self._samples)
        words = step or short_name(name) + " (no expected outputs)" * is_unpaired
        return replace(
            result,
            findings=tuple(replace(one, sample=name, evidence=(*one.evidence, *where)) for one in result.findings),
            tried=(words, *result.tried),
        )

    def _try_branches(self, tally: Tally) -> None:
        given_up: set[Turn] = set()
        while way := untaken(self.main, tally.taken, given_up):
            given_up.add(way[-1])
            if is_dump(tally.backend):
                tally.untried(f"{words_for(way[-1])}: {ONE_RUN}")
            elif self._try([tally], branch_trials(self.main, way, self._options.thorough)):
                tally.taken.update(way)

    def _try_idle_nodes(self, tally: Tally) -> None:
        def labels() -> list[str]:
            return idle(self.main, [node.place.label for node in tally.result.nodes if 0 in (node.shape or ())])

        if labels() and not is_dump(tally.backend):
            largest = max(math.prod(node.shape or ()) for node in tally.result.nodes)
            self._try([tally], filling_trials(self.main, labels(), largest))
        if left := labels():
            tally.untried(f"nodes that computed nothing, as their results were empty: {names_text(left, most=4)}")

    def _try(self, tallies: Sequence[Tally], alternatives: Iterable[Trial | Gap]) -> bool:
        """Gives each backend the trials in turn until it has been judged on one. Tells whether all have."""
        waiting = list(tallies)
        for trial in alternatives:
            for tally in list(waiting):
                if isinstance(trial, Gap):
                    tally.untried(trial.words)
                elif obstacle := self._add_trial(tally, trial):
                    tally.untried(f"{trial.words}: {obstacle}")
                else:
                    tally.tried(trial.words)
                    waiting.remove(tally)
            if not waiting:
                break
        return not waiting

    def _add_trial(self, tally: Tally, trial: Trial) -> str:
        """Returns what kept the trial from counting, if anything did."""
        candidate, main = trial.candidate, self.main
        turns = turns_of(candidate)
        # Dense and edge values for each node are worth their cost only on nodes that have not had them.
        thorough = self._options.thorough and (candidate.graph is not main.graph or not turns <= tally.taken)
        options = replace(self._options_for(tally, trial.name), repeat=1, thorough=thorough)
        is_resized = isinstance(candidate, Made) and candidate.sizes != main.sizes
        feeding = Feeding(tally.backend, candidate, options, self._gradients, main.feed if is_resized else None)
        try:
            result = feeding.judge()
        except UsageError as error:  # there is no backward pass for these inputs
            return str(error)
        tally.charge(result)
        new, refusal = tally.new_in(result), _refusal(result)
        if new and (reason := candidate.rejection(main, by_values=True)):
            return f"the model rejects it: {reason}"
        counted = [finding for finding in result.findings if _is_the_backends(finding)]
        counted += [refusal] if refusal and feeding.crashes() else []
        faults, doubts = [one for one in new if one in counted], [one for one in new if one not in counted]
        if refusal and not faults:
            return f"the backend fails on it: {_last_words(refusal)}"
        if (damage := next((one for one in doubts if one.verdict == "model-fault"), None)) and not faults:
            return f"the model rejects it: {_first_line(damage)}"
        counted = feeding.with_repros(counted, faults, self._options.out)
        tally.add_trial(result, [replace(finding, sample=trial.name) for finding in counted])
        tally.taken |= turns
        for doubt in [one for one in doubts if one.verdict == "undecided"][:1]:
            tally.untried(f"part of {trial.name}: {_first_line(doubt)}")
        return ""

    def _options_for(self, tally: Tally, name: str) -> Options:
        """For a further feed. Most of its findings are repeats, which need no workaround and no repro."""
        options = self._options
        known = {finding.kind for finding in tally.result.findings if finding.verdict == "imprecise"}
        return replace(
            options,
            allow=options.allow | known,
            out=None,
            show=(),
            progress=lambda stage, done, total: options.progress(f"{name}: {stage}", done, total),
        )


def _is_the_backends(finding: Finding) -> bool:
    """Whether it holds whoever chose the inputs. A weak formula counts by its share of the outputs, so it does not."""
    return finding.verdict in ("wrong", "imprecise") and finding.kind != "weak-formula"


def _refusal(result: Result) -> Finding | None:
    return next((finding for finding in result.findings if finding.kind == "backend"), None)


def _first_line(finding: Finding) -> str:
    return finding.cause.strip().partition("\n")[0]


def _last_words(refusal: Finding) -> str:
    """A runtime's message starts with codes and source files, and ends with the reason."""
    words = refusal.cause.split()
    return " ".join(words if len(words) <= _MOST_WORDS else ["...", *words[-_MOST_WORDS:]])
