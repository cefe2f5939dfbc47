"""Telling one fault from another, when many cases show the same."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from ulpine.checkup.outcomes import STATUSES, Outcome, Status
from ulpine.judge.results import Finding


@dataclass(frozen=True)
class Sighting:
    outcome: Outcome
    finding: Finding

    @property
    def status(self) -> Status:
        if self.finding.verdict in ("wrong", "imprecise"):
            return self.finding.verdict
        is_error = self.finding.kind == "backend" and self.outcome.status != "wrong"
        return self.outcome.status if is_error else "undecided"

    @property
    def operators(self) -> tuple[str, ...]:
        """Those that the finding names; where it names none, as after a crash, those of the case."""
        places = self.finding.places or [node.place for node in self.outcome.result.nodes]
        return tuple(dict.fromkeys(place.op for place in places))

    @property
    def is_general(self) -> bool:
        """A narrower format is a trait of the backend, whichever operators show it."""
        return self.status == "imprecise" and self.finding.kind not in ("weak-formula", "skipped-rounding")

    @property
    def signature(self) -> Hashable:
        if self.is_general:
            return self.outcome.backend, self.finding.kind
        if self.finding.kind == "unjudged" and not self.finding.places:
            return self.outcome.backend, self.finding.cause
        subject = frozenset(self.operators) or self.outcome.case
        pattern = "" if self.finding.kind == "backend" else re.sub(r"[-+.,×\d]+", "", self.finding.cause)
        return self.outcome.backend, self.status, subject, pattern


def distinct_faults(outcomes: Iterable[Outcome]) -> list[list[Sighting]]:
    """The sightings of each fault, the gravest fault first, and first among its sightings that in the simplest case."""
    by_signature: dict[Hashable, list[Sighting]] = {}
    for outcome in outcomes:
        for finding in outcome.faults:
            sighting = Sighting(outcome, finding)
            by_signature.setdefault(sighting.signature, []).append(sighting)
    faults = [sorted(same, key=lambda one: len(one.outcome.result.nodes)) for same in by_signature.values()]
    # A vendor's operators are grouped under their domain, and matter to fewer models than the standard ones.
    return sorted(faults, key=lambda same: (STATUSES.index(same[0].status), "." in same[0].outcome.group))
