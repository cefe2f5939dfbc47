"""One release put to the test, and whether it shows the fault that is being traced."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ulpine.backends import open_backend
from ulpine.errors import BackendError, CrashError, HangError, UsageError
from ulpine.judge.results import Finding, gravest
from ulpine.targets.onnx.course import Course

Standing: TypeAlias = Literal["good", "bad", "skipped"]
CRASH = "crash"  # the kind of finding that stands for a crash or a hang


@dataclass(frozen=True)
class Evidence:
    """What came of checking the model on one release."""

    findings: tuple[Finding, ...] = ()  # about the backend: the model's own faults are the same on every release
    obstacle: str = ""  # why there was no check

    @property
    def words(self) -> str:
        return self.obstacle or (told(self.findings[0]) if self.findings else "sound")


@dataclass(frozen=True)
class Trial:
    version: str
    standing: Standing
    reason: str


def gather(spec: str, course: Course, timeout: float | None) -> Evidence:
    try:
        backend = open_backend(spec, timeout=timeout)
    except UsageError as error:
        return Evidence(obstacle=str(error).rpartition("; ")[0] or str(error))  # without the advice to choose another
    with closing(backend):
        try:
            backend.identity()
        except (BackendError, UsageError) as error:
            return Evidence(obstacle=f"it does not start: {_first_line(error)}")
        try:
            backend.run(course.main.graph, course.main.feed)
        except (CrashError, HangError) as error:
            return Evidence((Finding("undecided", CRASH, (), _first_line(error)),))
        except BackendError as error:
            return Evidence(obstacle=f"it cannot load or run the model: {_first_line(error)}")
        (result,) = course.judge([backend])
    return Evidence(tuple(finding for finding in result.findings if finding.verdict != "model-fault"))


def told(finding: Finding) -> str:
    nodes = ", ".join(finding.nodes[:3]) + (" and more" if len(finding.nodes) > 3 else "")
    return f"{finding.verdict}{f' at {nodes}' if nodes else ''}: {finding.cause}"


def symptom_of(good: Evidence, bad: Evidence) -> list[Finding]:
    """The gravest faults that only the bad end has. What both ends share, such as bf16 by default, is no change."""
    new = [
        finding for finding in _beyond(good.findings, bad) if finding.verdict != "undecided" or finding.kind == CRASH
    ]
    verdict = gravest(finding.verdict for finding in new)
    return [finding for finding in new if finding.verdict == verdict]


def rule_on(version: str, evidence: Evidence, symptom: Sequence[Finding], good: Evidence) -> Trial:
    """A release is good only if it was seen to be free of the fault. Another fault could be hiding it."""
    if evidence.obstacle:
        return Trial(version, "skipped", evidence.obstacle)
    for finding in evidence.findings:
        if any(_is_same(finding, sign) for sign in symptom):
            return Trial(version, "bad", told(finding))
    for finding in _beyond(good.findings, evidence):
        if finding.verdict != "imprecise" or symptom[0].verdict == "imprecise":
            return Trial(version, "skipped", f"it has another fault, {told(finding)}")
    for finding in evidence.findings:
        if finding.verdict == "undecided" and (not finding.places or any(_overlap(finding, s) for s in symptom)):
            return Trial(version, "skipped", told(finding))
    return Trial(version, "good", evidence.words)


def _beyond(known: Sequence[Finding], evidence: Evidence) -> list[Finding]:
    return [finding for finding in evidence.findings if not any(_is_same(finding, other) for other in known)]


def _is_same(one: Finding, other: Finding) -> bool:
    """Releases fuse differently, so one fault may be laid at more nodes or at fewer."""
    if one.verdict != other.verdict:
        return False
    if one.verdict == "imprecise" or not (one.places and other.places):
        return one.kind == other.kind
    return _overlap(one, other)


def _overlap(one: Finding, other: Finding) -> bool:
    return not set(one.places).isdisjoint(other.places)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
