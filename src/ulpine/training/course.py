"""The course of one `fit`: rounds of steps, the watch on each, and audits that make a state good."""

from __future__ import annotations

import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count, takewhile

import numpy as np

from ulpine.backends.protocol import Loop
from ulpine.errors import BackendError
from ulpine.judge.results import Finding
from ulpine.numerics.formats import Array
from ulpine.training.alarm import Alarm
from ulpine.training.audit import Witness, condemns
from ulpine.training.batches import Feeds
from ulpine.training.checkpoint import Snapshot
from ulpine.training.guard import Sentry
from ulpine.training.inquiry import Inquiry, Suspicion, witnessed
from ulpine.training.standard import Standard
from ulpine.training.step import Arrays, Step
from ulpine.waiting import finished

_ROUND_SECONDS = 0.05  # between two looks at the readings
_LATEST = 5  # batches on which a state is tried, to tell its ruin from one hard batch
_MOST_PENDING = 4  # audits
_MOST_KEPT_BYTES = 1 << 30  # of batches that wait for a replay


@dataclass(frozen=True)
class _Pending:
    snapshot: Snapshot
    witness: Witness
    findings: Future[tuple[Finding, ...]]


class Course:
    """`keep` is told of each state that is good. Without a sentry, any finite state is."""

    def __init__(
        self,
        step: Step,
        loop: Loop,
        feeds: Feeds,
        start: Snapshot,
        sentry: Sentry | None,
        keep: Callable[[Snapshot], None],
        save_every: int | None,
    ) -> None:
        self._step, self._loop, self._feeds, self._sentry = step, loop, feeds, sentry
        self._keep, self._save_every = keep, save_every
        self._good, self._watch, self._first = start, start.watch, start.step + 1
        self._record: list[Array] = []  # the readings of each step since the good one
        self._pending: deque[_Pending] = deque()
        self._latest: deque[tuple[int, float]] = deque(maxlen=_LATEST)  # steps and their losses
        self._lag = 0  # the steps that were done during the latest audit
        self.done = start.step

    @cached_property
    def _standard(self) -> Standard:
        assert self._sentry is not None
        return Standard(self._step, self._sentry.new_loop(), self._feeds, self._good.state)

    def run(self, progress: Callable[[int, float], None] | None) -> list[float]:
        """Each step's loss. When it returns, the last state is good."""
        losses = []
        if self._sentry and self._feeds.has(self._first):
            self._sentry.prepare({**self._feeds[self._first], **self._good.state})
        try:
            for number, loss in enumerate(self._rounds(), self._first):
                losses.append(loss)
                if progress:
                    progress(number, loss)
        except Exception as error:
            if not isinstance(error, Alarm):  # the states that are under audit are still worth keeping
                self._settle(0)
            raise
        self._settle(0)
        if self._feeds.failure:
            raise self._feeds.failure
        return losses

    def _rounds(self) -> Iterator[float]:
        length = 1
        while self._feeds.has(self.done + 1):
            first, started = self.done + 1, time.perf_counter()
            if self._is_milestone(first):
                witness = witnessed(self._step, self._loop, self._feeds[first])
                losses = self._observe([witness.outputs])
                self._offer(witness)
            else:
                later = takewhile(lambda number: not self._is_milestone(number), range(first + 1, first + length))
                feeds = (self._feeds[number] for number in chain([first], later))
                losses = self._observe(self._loop.run(feeds))
                pace = (time.perf_counter() - started) / len(losses)
                length = max(min(int(_ROUND_SECONDS / max(pace, 1e-6)), 4 * length), 1)
            self._settle(0 if self._feeds.kept_bytes > _MOST_KEPT_BYTES else _MOST_PENDING)
            yield from losses

    def _is_milestone(self, number: int) -> bool:
        """Whether the state after this step is to be kept."""
        if not self._feeds.has(number + 1) or (self._save_every and number % self._save_every == 0):
            return True
        if self._feeds.kept_bytes > _MOST_KEPT_BYTES:
            return True
        if self._sentry is None:
            return False
        # A sample never waits for another audit, nor makes the last one wait.
        last = math.inf if self._feeds.last is None else self._feeds.last
        is_free = not self._pending and number + self._lag < last
        is_sampled = number % self._sentry.guard.audit_every == 0 and is_free
        return is_sampled or (number == self._first and not self._sentry.audits)

    def _observe(self, outputs: Sequence[Arrays]) -> list[float]:
        readings = self._step.readings(outputs)
        first, losses = self.done + 1, list(map(float, readings[:, 0]))
        self.done += len(losses)
        if self._sentry:
            self._record.extend(readings)
            for number, loss, total in zip(count(first), losses, readings.sum(axis=1)):
                self._look_at(number, loss, math.isfinite(total), self._sentry.guard.leap)
        return losses

    def _look_at(self, number: int, loss: float, is_finite: bool, leap: float) -> None:
        if not is_finite:
            self._inquire(Suspicion(number, f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite"))
        elif self._watch.is_leap(loss, leap):
            words = f"the loss leapt from {self._watch.lowest:.3g} to {loss:.3g}"
            shortfall = partial(self._standard.shortfall, losses=dict(self._latest), limit=self._watch.limit(leap))
            self._inquire(Suspicion(number, words, shortfall))
            self._watch = self._watch.reassured(loss)
        self._watch = self._watch.after(loss)
        self._latest.append((number, loss))

    def _offer(self, witness: Witness) -> None:
        """Starts the audit of the step just done."""
        state = {vector.name: witness.outputs[vector.output] for vector in self._step.state}
        snapshot = Snapshot(self.done, state, self._watch)
        tensors = self._step.unpacked(state).items()
        ruin = next((f"{name} is no longer finite" for name, array in tensors if not np.isfinite(array).all()), "")
        if self._sentry is None:
            if ruin:
                raise Alarm("training", self.done, [], f"{ruin}, and only the guard could tell why", self._good.step)
            self._bless(snapshot)
            return
        # The loss of a step is that of the state before it. The new state is tried too, before it is trusted.
        limit = self._watch.limit(self._sentry.guard.leap)
        if words := ruin or self._standard.shortfall(state, dict(list(self._latest)[-2:]), limit):
            self._inquire(Suspicion(self.done, words))
        self._pending.append(_Pending(snapshot, witness, self._sentry.start_audit(witness)))

    def _settle(self, most: int, before: float = math.inf) -> None:
        """Takes in the audits that have ended, and waits until at most `most` have not."""
        while self._pending and self._pending[0].snapshot.step < before:
            if len(self._pending) <= most and not self._pending[0].findings.done():
                return
            assert self._sentry is not None
            pending = self._pending.popleft()
            if pending.snapshot.step > self._first:  # the first audit also waits for its kernels to be built
                self._lag = self.done - pending.snapshot.step
            try:
                findings = finished(pending.findings).result()
            except BackendError:  # the auditor's process has failed, and the training's own has not
                findings = self._sentry.audit_here(pending.witness)
            if condemns(findings):
                self._pending.clear()
                self._inquire(Suspicion(pending.snapshot.step, findings[0].cause, findings=findings))
            if findings:
                warnings.warn(f"The guard could not audit all of a step: {findings[0].cause}", stacklevel=4)
            self._bless(pending.snapshot)

    def _bless(self, snapshot: Snapshot) -> None:
        self._keep(snapshot)
        del self._record[: snapshot.step - self._good.step]
        self._good = snapshot
        self._feeds.release(snapshot.step + 1 - _LATEST)

    def _inquire(self, suspicion: Suspicion) -> None:
        """Raises the alarm, unless it was only a hard batch."""
        assert self._sentry is not None
        self._settle(0, before=suspicion.step)
        sentry, record = self._sentry, np.array(self._record)
        inquiry = Inquiry(
            self._step, sentry.backend, sentry.new_loop(), self._feeds, self._good, record, sentry.allow, sentry.out
        )
        if alarm := inquiry.verdict(suspicion):
            raise alarm
