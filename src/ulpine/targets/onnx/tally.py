"""The result on one backend, as it grows with each feed that is judged."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ulpine.backends.protocol import Backend
from ulpine.explain.agreement import sample_result
from ulpine.explain.effect import short_name
from ulpine.graph.branches import Turn
from ulpine.graph.given import names_text
from ulpine.judge.results import PRECEDENCE, Finding, Result, SampleResult, gravest
from ulpine.targets.onnx.merging import merged, repeat_of

_MOST_NAMES = 8


@dataclass(eq=False)
class Tally:
    backend: Backend
    result: Result
    taken: set[Turn]  # the branches on which it was judged
    samples: dict[str, SampleResult]  # by name
    _sightings: list[Finding] = field(default_factory=list)  # on the user's further samples, repeats included
    _left_out: dict[str, list[str]] = field(default_factory=dict)  # by the reason, the names of samples

    @classmethod
    def starting(cls, backend: Backend, sample: str, result: Result, taken: set[Turn]) -> Tally:
        return cls(backend, replace(result, outputs_of=sample), taken, {sample: _sample_result(sample, result)})

    def new_in(self, result: Result) -> list[Finding]:
        return [finding for finding in result.findings if repeat_of(finding, self.result.findings) is None]

    def tried(self, words: str) -> None:
        self.result = replace(self.result, tried=(*self.result.tried, words))

    def untried(self, words: str) -> None:
        self.result = replace(self.result, untried=tuple(dict.fromkeys((*self.result.untried, words))))

    def coarsen(self, sensitivity: float) -> None:
        """Some of what was tried could have hidden a fault of this size."""
        share = max(float(f"{min(sensitivity, 1):.1e}"), self.result.sensitivity or 0.0)
        self.result = replace(self.result, sensitivity=share)

    def charge(self, result: Result) -> None:
        """Counts the cost of a trial, whether or not its result is kept."""
        own = self.result
        self.result = replace(
            own, seconds=own.seconds + result.seconds, backend_runs=own.backend_runs + result.backend_runs
        )

    def add_sample(self, sample: str, result: Result) -> None:
        """The outputs that the report shows are those of the first sample with the gravest verdict."""
        self.samples[sample] = _sample_result(sample, result)
        self._sightings += result.findings
        is_graver = PRECEDENCE.index(result.verdict) < PRECEDENCE.index(self.result.verdict)
        told = set(map(_gist, self.result.notes))
        fresh = tuple(note for note in result.notes if _gist(note) not in told)
        self.result = merged(self.result, replace(result, notes=fresh))
        if is_graver and result.outputs:
            self.result = replace(self.result, inputs=result.inputs, outputs=result.outputs, outputs_of=sample)

    def add_finding(self, finding: Finding) -> None:
        """One on a sample that has been added."""
        known = self.samples[finding.sample]
        self.samples[finding.sample] = replace(known, verdict=gravest([known.verdict or "sound", finding.verdict]))
        self._sightings.append(finding)
        self.result = merged(self.result, Result("", "", None, (finding,), ()))

    def leave_out(self, sample: str, reason: str) -> None:
        """The user asked for it, so the result is no pass."""
        self.samples[sample] = SampleResult(sample, verdict="undecided")
        self._left_out.setdefault(reason, []).append(sample)

    def add_trial(self, result: Result, counted: Sequence[Finding]) -> None:
        """Of a trial's findings only those `counted` are kept, and a node keeps its result where the others lie."""
        known = {node.place.label: node for node in self.result.nodes}
        blamed = {place.label for finding in counted for place in finding.places}
        nodes = tuple(
            node
            if node.status == "sound" or node.place.label in blamed or node.place.label not in known
            else replace(known[node.place.label], place=node.place)
            for node in result.nodes
        )
        kept = Result("", "", None, tuple(counted), nodes, on_cpu=result.on_cpu, by_fallback=result.by_fallback)
        self.result = merged(self.result, replace(kept, sensitivity=result.sensitivity))

    def total(self) -> Result:
        """Each finding also says on which other samples it shows."""
        findings = list(self.result.findings)
        positions = [(repeat_of(sighting, findings), sighting.sample) for sighting in self._sightings]
        for index, finding in enumerate(findings):
            others = [name for at, name in positions if at == index and name != finding.sample]
            findings[index] = replace(finding, evidence=(*finding.evidence, *_same_on(others)))
        for reason, (name, *others) in self._left_out.items():
            findings.append(Finding("undecided", "unchecked", (), reason, _same_on(others), sample=name))
        left = [name for names in self._left_out.values() for name in names]
        untried = [f"{names_text(left, most=4)}, which could not be checked"] if left else []
        return replace(self.result, findings=tuple(findings), untried=(*untried, *self.result.untried))


def _gist(note: str) -> str:
    """Its first sentence without figures. Many samples give the same note, each with its own."""
    return re.sub(r"[\d.,e+-]*\d", "", note.partition(". ")[0])


def _same_on(samples: Sequence[str]) -> tuple[str, ...]:
    names = list(dict.fromkeys(samples))
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return (f"The same on {', '.join(map(short_name, names[:_MOST_NAMES]))}{more}.",) if names else ()


def _sample_result(sample: str, result: Result) -> SampleResult:
    figures = sample_result(sample, (output.agreement for output in result.outputs if output.agreement))
    return replace(figures, verdict=result.verdict)
