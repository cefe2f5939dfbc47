"""The runs of one model, and whether those that should agree do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulpine.errors import BackendError
from ulpine.judge.causes.patterns import extent_of
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.comparison import TOO_WIDE, Comparison, relative_error
from ulpine.judge.faults import Cause, Fault, cause
from ulpine.numerics.compare import magnitude
from ulpine.targets.ggml.capture import BATCH, Answer, Operation, Script, Written
from ulpine.targets.ggml.file import File
from ulpine.targets.ggml.recording import Recording
from ulpine.targets.ggml.runtime import Runtime

_SAMPLES_APART = 3  # times the distance between two runs that were both judged
_FLOAT32_NOISE = 2.0**-14  # of the logits' range: the judge's limit for a loss that is worth attention


class Runs:
    def __init__(self, runtime: Runtime, file: File) -> None:
        self._runtime, self._file, self.count = runtime, file, 0
        self._trace_file = runtime.new_file()
        self._worker = -1
        self.vocabulary_size, self.has_tokenizer = self._load()

    def _load(self) -> tuple[int, bool]:
        file = self._file
        sizes = {name: tensor.raw.size for name, tensor in file.tensors.items() if tensor.raw is not None}
        is_encoder = file.setting("attention.causal") is False or file.architecture.endswith("encoder")
        embeds = is_encoder or bool(file.setting("pooling_type"))
        self._runtime.identity()
        loaded = self._runtime.ask("load", str(file.path), self._runtime.device, sizes, embeds, str(self._trace_file))
        self._worker = self._runtime.workers
        return loaded[0], loaded[1]

    def _ask(self, *request: Any, **listener: Any) -> Any:
        if not self._runtime.is_running or self._worker != self._runtime.workers:  # a crash took the model with it
            self._load()
        return self._runtime.ask(*request, **listener)

    def tokenize(self, prompt: str) -> tuple[list[int], bool]:
        ids, is_chat = self._ask("tokenize", prompt)
        return ids, is_chat

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        return list(self._ask("pieces", list(tokens)))

    def run(self, script: Script, **listener: Any) -> Answer:
        self.count += 1
        answer: Answer = self._ask("run", script, **listener)
        return answer

    def attempt(self, script: Script, **listener: Any) -> Answer | BackendError:
        try:
            return self.run(script, **listener)
        except BackendError as error:
            return error

    def trace(self, script: Script) -> tuple[Recording, Answer | BackendError]:
        operations: list[Operation] = []

        def hear(event: Operation | Written) -> None:
            if isinstance(event, Written):
                event = (last := operations.pop())._replace(result=last.result._replace(at=event.at))
            operations.append(event)

        answer = self.attempt(replace(script, traced=True), hear=hear)
        batches = answer.prompt_batches if isinstance(answer, Answer) else -(-len(script.prompt) // BATCH)
        return Recording(operations, self._file, self._trace_file, self._runtime.device, batches), answer

    def changes(self, script: Script) -> dict[int, int]:
        """By turn, where the results lie that differ from the trace's."""
        changed: list[Written] = []
        self.run(script, hear=changed.append)
        return dict(changed)


def is_identical(one: Answer, other: Answer) -> bool:
    return all(np.array_equal(*pair, equal_nan=True) for pair in zip(one.outputs, other.outputs, strict=True))


def _distance(one: Answer, other: Answer) -> float:
    return relative_error(np.stack(one.outputs), np.stack(other.outputs))


def check_repeats(
    runs: Runs, script: Script, untouched: Answer, twin: Answer, traced: Answer, repeat: int
) -> tuple[Outcome, Cause | None]:
    """`twin` stops between the windows that were judged. It counts as a repeat if it is the untouched run's equal."""
    answers = [untouched, *[twin] * (is_identical(untouched, twin) and repeat > 1)]
    answers += [runs.run(script) for _ in range(repeat - len(answers))]
    facts = {"runs": len(answers), "pinned": False}
    varies = not all(is_identical(answer, untouched) for answer in answers)
    summary = cause("vary" if varies else "identical", **facts) if len(answers) > 1 else None
    furthest = max(answers, key=lambda answer: _distance(answer, twin))
    distance, limit = _distance(furthest, twin), max(_SAMPLES_APART * _distance(twin, traced), _FLOAT32_NOISE)
    if distance <= limit:
        return Outcome(sensitivity=min(2 * limit, 1) if distance else 0.0), summary
    got, right = np.stack(furthest.outputs), np.stack(twin.outputs)
    evidence = extent_of([Comparison("logits", got, right, got.dtype, lambda: limit * magnitude(right))])
    # Quantised activations and the choice of experts magnify any difference, but not to the size of the signal.
    if distance > TOO_WIDE:
        fault = Fault("wrong", "unstable" if varies else "group", (), cause("unconfined", name="logits"), evidence)
        return Outcome.of(fault), cause("vary-wrongly", first=None) if varies else summary
    why = f"they differ by {distance:.2g} of their range from those of a run that stops between its windows"
    return Outcome.of(Fault("undecided", "ambiguous", (), cause("outputs-unjudged", why=why), evidence)), summary
