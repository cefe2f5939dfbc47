"""One further feed to judge."""

from __future__ import annotations

from dataclasses import dataclass

from ulpine.graph.acceptance import Candidate


@dataclass(frozen=True)
class Trial:
    name: str  # such as "batch=3 tokens=37", or "steps=0"
    candidate: Candidate
    purpose: str = ""  # such as "smallest sizes"

    @property
    def words(self) -> str:
        return f"{self.name} ({self.purpose})" if self.purpose else self.name


@dataclass(frozen=True)
class Gap:
    """What there is no trial for."""

    what: str
    why: str

    @property
    def words(self) -> str:
        return f"{self.what}: {self.why}"
