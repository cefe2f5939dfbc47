"""After an alarm: replaying from the last good state, to find the step, the node, and who is to blame."""

from __future__ import annotations

import json
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ulpine.backends import Backend, open_program
from ulpine.backends.protocol import Loop
from ulpine.drafts import write_folder
from ulpine.errors import UlpineError
from ulpine.graph.save import save
from ulpine.graph.tensors import write_npz
from ulpine.judge.results import Finding
from ulpine.numerics.formats import Array, is_float
from ulpine.training.alarm import Alarm
from ulpine.training.audit import Witness, audit, blames_backend
from ulpine.training.batches import Feeds
from ulpine.training.checkpoint import Snapshot
from ulpine.training.step import Arrays, Step

# Two healthy runs drift apart gradually. A step at which their readings part this suddenly is worth an audit.
_SUDDEN, _VISIBLE, _ROUNDING = 30.0, 1e-3, 1e-6
_ABRUPT = 1000.0  # more than a step does to rounding, so that such a parting from its own replay accuses a backend
_PARTED = 0.1  # beyond this, the two runs have nothing more to say of each other
_SECOND_OPINION_SECONDS = 120.0


def witnessed(step: Step, loop: Loop, feed: Arrays) -> Witness:
    """Runs one step."""
    before = loop.state()
    (outputs,) = loop.run([feed])
    after = loop.state()
    return Witness({**feed, **before}, outputs | {vector.output: after[vector.name] for vector in step.state})


@dataclass(frozen=True)
class Suspicion:
    step: int
    words: str  # what was seen
    # For a leap of the loss, which may be only a hard batch: what is amiss with the state that met it, if anything.
    shortfall: Callable[[Arrays], str] | None = None
    findings: tuple[Finding, ...] = ()  # of an audit that failed


@dataclass(frozen=True)
class _Parting:
    step: int
    parameter: str  # whose gradient differs most
    sharpness: float  # the gap as a multiple of any before it


@dataclass
class Inquiry:
    step: Step
    backend: Backend
    loop: Loop  # on that backend, and apart from the one that trains
    feeds: Feeds
    good: Snapshot
    record: Array  # the readings of each step since the good one
    allow: frozenset[str]
    out: Path | None
    _states: dict[int, Arrays] = field(default_factory=dict)  # after some steps of the replay
    _audits: dict[int, tuple[Finding, ...]] = field(default_factory=dict)

    def verdict(self, suspicion: Suspicion) -> Alarm | None:
        """None if it was only a hard batch."""
        self._states[self.good.step] = self.good.state
        self.record = self.record[: suspicion.step - self.good.step]
        alarm = self._backend_fault(suspicion) or self._data_fault(suspicion) or self._training_fault(suspicion)
        if alarm is None:
            return None
        return replace(alarm, kept=self.good.step, repro=alarm.repro or self._write_step(alarm))

    @property
    def _first(self) -> int:
        return self.good.step + 1

    def _replayed(self, number: int) -> Arrays:
        """The state after this step."""
        if number not in self._states:
            start = max(known for known in self._states if known < number)
            self.loop.load(self._states[start])
            self.loop.run(map(self.feeds.__getitem__, range(start + 1, number + 1)))
            self._states[number] = self.loop.state()
        return self._states[number]

    def _audit(self, number: int, out: Path | None = None) -> tuple[Finding, ...]:
        if number not in self._audits or out is not None:
            self.loop.load(self._replayed(number - 1))
            witness = witnessed(self.step, self.loop, self.feeds[number])
            self._audits[number] = audit(self.step.graph, witness, self.backend, self.allow, out)
        return self._audits[number]

    def _is_wrong(self, number: int) -> bool:
        return number >= self._first and blames_backend(self._audit(number))

    def _parting(self, loop: Loop, deadline: float = np.inf) -> _Parting | None:
        """Where a replay on `loop` parts most suddenly from the record, if it does."""
        loop.load(self.good.state)
        drift, sharpest, found = _ROUNDING, _SUDDEN, None
        for number, recorded in enumerate(self.record, self._first):
            (replayed,) = self.step.readings(loop.run([self.feeds[number]]))
            with np.errstate(all="ignore"):
                # A gradient that should be zero is all rounding, so each is measured against the whole as well.
                gaps = np.abs(recorded - replayed) / (np.abs(replayed) + 1e-3 * np.linalg.norm(replayed[1:]) + 1e-30)
            gaps = np.where(np.isfinite(replayed), np.nan_to_num(gaps, nan=np.inf), 0)
            if gaps.max() > max(_VISIBLE, sharpest * drift):
                sharpest = gaps.max() / drift
                found = _Parting(number, self.step.parameter_names[int(gaps[1:].argmax())], float(sharpest))
            drift = max(drift, gaps.max())
            if drift > _PARTED or time.monotonic() > deadline:
                break
        return found

    def _second_opinion(self) -> _Parting | None:
        """Only a hint of where to look, so any other backend will do."""
        for spec in ("onnxruntime", "numpy"):
            if not self.backend.spec.startswith(spec):
                with suppress(UlpineError):
                    loop = open_program(spec, self.step.graph).loop(self.step.carried)
                    return self._parting(loop, time.monotonic() + _SECOND_OPINION_SECONDS)
        return None

    @cached_property
    def _unrepeated(self) -> _Parting | None:
        return self._parting(self.loop)

    def _backend_fault(self, suspicion: Suspicion) -> Alarm | None:
        if (onset := self._onset(suspicion.step)) is not None:
            findings = self._audit(onset, self.out)
            return _accusation(onset, findings if blames_backend(findings) else suspicion.findings)
        if blames_backend(suspicion.findings):
            alarm = _accusation(suspicion.step, suspicion.findings)
            return replace(alarm, cause=f"{alarm.cause}; a replay of the step was right, so the fault comes and goes")
        if (parting := self._unrepeated) and parting.sharpness >= _ABRUPT:
            cause = (
                f"the gradient of {parting.parameter} came out otherwise in a replay of the step, which was right, "
                "so the fault comes and goes"
            )
            return Alarm("backend", parting.step, self._readers(parting.parameter), cause)
        return None

    def _onset(self, last: int) -> int | None:
        """The first step that the backend gets wrong."""
        hint = self._second_opinion()
        if hint and self._is_wrong(hint.step):
            # A device that has gone bad for good spoils the replay of earlier steps too, which were right at the time.
            has_gone_bad = self._unrepeated is not None and self._unrepeated.step < hint.step
            if has_gone_bad or not self._is_wrong(hint.step - 1):
                return hint.step
            last = hint.step - 1
        elif not self._is_wrong(last):
            last -= 1  # which made the state that the suspect step found
            if not self._is_wrong(last):
                return None
        return self._first + bisect_left(range(self._first, last), True, key=self._is_wrong)

    def _data_fault(self, suspicion: Suspicion) -> Alarm | None:
        feed = self.feeds[suspicion.step]
        for port in self.step.batch if suspicion.shortfall is None else ():
            if is_float(feed[port.name].dtype) and not np.isfinite(feed[port.name]).all():
                cause = f"its batch has NaN or infinity in {port.name}, and {suspicion.words}"
                return Alarm("data", suspicion.step, self._readers(port.name), cause)
        return None

    def _training_fault(self, suspicion: Suspicion) -> Alarm | None:
        number = suspicion.step
        if suspicion.shortfall and not suspicion.shortfall(self._replayed(number - 1)):
            return None
        cause = f"{suspicion.words}, though the backend computed it right; the learning rate is probably too high"
        if overflow := next((f for f in self._audit(number) if f.verdict == "model-fault"), None):
            findings = self._audit(number, self.out)
            cause = f"{cause} ({overflow.cause})"
            return Alarm("training", number, overflow.nodes, cause, repro=findings[0].repro, findings=findings)
        moved = self._most_moved(number)
        return Alarm("training", number, self._readers(moved), f"{cause} ({moved} has moved the most)")

    def _most_moved(self, number: int) -> str:
        before, after = (self.step.weights(state) for state in (self.good.state, self._replayed(number)))
        moves = {
            name: np.abs(after[name].astype(np.float64) - before[name]).mean() for name in self.step.parameter_names
        }
        return max(moves, key=lambda name: np.nan_to_num(moves[name], nan=np.inf))

    def _readers(self, tensor: str) -> list[str]:
        return [node.name or node.label for node in self.step.model.consumers.get(tensor, ())]

    def _write_step(self, alarm: Alarm) -> str | None:
        """The whole step as a repro, where the judge has no smaller one."""
        if self.out is None:
            return None

        def fill(folder: Path) -> None:
            save(self.step.graph, folder / "model.onnx")
            write_npz(folder / "inputs.npz", {**self.feeds[alarm.step], **self._replayed(alarm.step - 1)})
            command = f"ulpine check model.onnx --inputs inputs.npz --on {json.dumps(self.backend.spec)}"
            report = (
                f"# Step {alarm.step} of training\n\n    {alarm.cause!a}\n\nTo judge the step again:\n\n    {command}\n"
            )
            (folder / "report.md").write_text(report, encoding="utf-8")

        with suppress(OSError, UlpineError):  # the verdict is worth having without it
            return str(write_folder(self.out, f"step-{alarm.step}", fill))
        return None


def _accusation(number: int, findings: Sequence[Finding]) -> Alarm:
    first = next((f for f in findings if f.verdict in ("wrong", "imprecise")), None)
    if first is None:
        return Alarm("backend", number, [], "one audit of the step failed and the next did not")
    cause = first.cause
    if first.places and f" {first.nodes[0]}: " not in cause:
        cause = f"node {first.nodes[0]}: {cause}"
    if first.verdict == "imprecise":
        cause += f" (accept it with Guard(allow={first.kind!r}))"
    return Alarm("backend", number, first.nodes, cause, repro=first.repro, findings=tuple(findings))
