"""What the user can ask of a check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

# Told the stage in words, the steps done, and the steps in all (0 if unknown).
Progress: TypeAlias = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Options:
    seed: int = 0
    repeat: int = 3  # runs of the untouched model
    thorough: bool = False
    allow: frozenset[str] = frozenset()
    expected_as_declared: bool = False  # the expected outputs are known to come from the declared types
    out: Path | None = None  # where repro folders go; None writes none
    show: tuple[str, ...] = ()  # names or labels of nodes whose values the user wants to see
    progress: Progress = lambda stage, done, total: None
