"""The guard's settings, and what it keeps at hand from one `fit` to the next."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from ulpine.api.arguments import allowed_kinds
from ulpine.backends.protocol import Backend, Loop
from ulpine.errors import UsageError
from ulpine.graph.model import Graph
from ulpine.judge.results import Finding
from ulpine.paths import user_path
from ulpine.training.audit import Witness, audit
from ulpine.training.auditor import Auditor
from ulpine.training.step import Arrays


@dataclass(frozen=True)
class Guard:
    """How closely training is guarded.

    Args:
        audit_every: steps between the audits that are a sample. One is left out while another is still under way.
        leap: by what factor the loss may exceed its lowest level before the step is looked into.
        allow: kinds of `imprecise` finding to accept, as for `ulpine.check`.
        out: a folder for the repro of an alarm. With None, none is written.
    """

    audit_every: int = 500
    leap: float = 4.0
    allow: str | Iterable[str] = ()
    out: str | os.PathLike[str] | None = "ulpine-out"

    def __post_init__(self) -> None:
        if self.audit_every < 1:
            raise UsageError(f"Audits cannot be {self.audit_every} steps apart; choose at least 1.")
        if not self.leap > 1:
            raise UsageError(f"A leap by a factor of {self.leap} is no leap; choose more than 1.")


class Sentry:
    """Audits steps: through the auditor if there is one, and otherwise on `backend`, at once."""

    def __init__(
        self, guard: Guard, graph: Graph, backend: Backend, new_loop: Callable[[], Loop], auditor: Auditor | None
    ) -> None:
        self.guard, self.backend, self.new_loop = guard, backend, new_loop
        self.allow = allowed_kinds(guard.allow)
        self.out = None if guard.out is None else user_path(guard.out)
        self.audits = 0
        self._graph, self._auditor = graph, auditor
        self._is_prepared = False
        self._waiter = ThreadPoolExecutor(1, "ulpine-audit")

    def prepare(self, feed: Arrays) -> None:
        """Comes before the first audit, with inputs for the whole graph."""
        if self._auditor and not self._is_prepared:
            self._waiter.submit(self._auditor.brief, self._graph, self.allow, feed)
        self._is_prepared = True

    def start_audit(self, witness: Witness) -> Future[tuple[Finding, ...]]:
        self.audits += 1
        if self._auditor:
            return self._waiter.submit(self._auditor.audit, witness)
        done: Future[tuple[Finding, ...]] = Future()
        done.set_result(self.audit_here(witness))
        return done

    def audit_here(self, witness: Witness) -> tuple[Finding, ...]:
        return audit(self._graph, witness, self.backend, self.allow)

    def close(self) -> None:
        self._waiter.shutdown(wait=False, cancel_futures=True)
        if self._auditor:
            self._auditor.close()
        self._auditor = None
