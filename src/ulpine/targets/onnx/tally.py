"""The result on one backend, as it grows with each feed that is judged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ulpine.backends.protocol import Backend
from ulpine.graph.branches import Turn
from ulpine.judge.results import PRECEDENCE, Finding, Result
from ulpine.targets.onnx.merging import merged, repeat_of

_MOST_NAMES = 8


@dataclass(eq=False)
class Tally:
    backend: Backend
    result: Result
    taken: set[Turn]  # the branches on which it was judged
    _sightings: list[Finding] = field(default_factory=list)  # on the user's further samples, repeats included

    def new_in(self, result: Result) -> list[Finding]:
        return [finding for finding in result.findings if repeat_of(finding, self.result.findings) is None]

    def tried(self, words: str) -> None:
        self.result = replace(self.result, tried=(*self.result.tried, words))

    def untried(self, words: str) -> None:
        self.result = replace(self.result, untried=tuple(dict.fromkeys((*self.result.untried, words))))

    def charge(self, result: Result) -> None:
        """Counts the cost of a trial, whether or not its result is kept."""
        own = self.result
        self.result = replace(
            own, seconds=own.seconds + result.seconds, backend_runs=own.backend_runs + result.backend_runs
        )

    def add_sample(self, result: Result) -> None:
        """The outputs that the report shows are those of the first sample with the gravest verdict."""
        self._sightings += result.findings
        is_graver = PRECEDENCE.index(result.verdict) < PRECEDENCE.index(self.result.verdict)
        self.result = merged(self.result, result)
        if is_graver and result.outputs:
            self.result = replace(self.result, inputs=result.inputs, outputs=result.outputs)
        if result.effect and not self.result.effect:
            self.result = replace(self.result, effect=f"On {', '.join(result.tried[:1])}: {result.effect}")

    def leave_out(self, sample: str, reason: str) -> None:
        """The user asked for it, so the result is no pass."""
        self.add_sample(Result("", "", None, (Finding("undecided", "unchecked", (), reason, sample=sample),), ()))
        self.untried(f"{sample}: {reason}")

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
            others = [*dict.fromkeys(name for at, name in positions if at == index and name != finding.sample)]
            if others:
                more = f" and {len(others) - _MOST_NAMES} more" if len(others) > _MOST_NAMES else ""
                sentence = f"The same on {', '.join(others[:_MOST_NAMES])}{more}."
                findings[index] = replace(finding, evidence=(*finding.evidence, sentence))
        return replace(self.result, findings=tuple(findings))
