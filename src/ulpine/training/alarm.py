"""What the guard raises."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from ulpine.errors import UlpineError
from ulpine.judge.results import Finding

Blame: TypeAlias = Literal["backend", "training", "data"]
_VERDICTS = {
    "backend": "the backend is at fault",
    "training": "the training is at fault",
    "data": "the data is at fault",
}


@dataclass(eq=False)
class Alarm(UlpineError):
    """Training was stopped, and the trainer and its checkpoint are at the last good state."""

    blame: Blame
    step: int  # the first that was found to be bad, counted from 1
    nodes: list[str]  # as named in the model, the culprit first
    cause: str
    kept: int = 0  # the step of the last good state
    repro: str | None = None  # a folder
    findings: tuple[Finding, ...] = ()  # of the audit of that step

    def __str__(self) -> str:
        lines = [f"Training stopped, because {_VERDICTS[self.blame]} at step {self.step}: {self.cause}."]
        if self.findings and self.findings[0].workaround:
            lines.append(f"Workaround: {self.findings[0].workaround}.")
        lines.append(f"The last good state is that of step {self.kept}.")
        return "\n".join([*lines, f"Repro: {self.repro}"] if self.repro else lines)
