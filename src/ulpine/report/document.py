"""The JSON report."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from ulpine.judge.results import Finding, Floor, NodeResult, Result, Verdict
from ulpine.version import __version__

FORMAT = 1
_DERIVED: dict[type, tuple[str, ...]] = {Finding: ("nodes",), NodeResult: ("allowance",), Floor: ("met",)}


def to_json(results: Sequence[Result], verdict: Verdict, exit_code: int) -> str:
    document = {
        "format": FORMAT,
        "ulpine": __version__,
        "verdict": verdict,
        "exit_code": exit_code,
        "results": [result_entry(result) for result in results],
    }
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def document_of(command: str, result: Any, **derived: Any) -> str:
    """The JSON of a command whose result is one dataclass."""
    head = {"format": FORMAT, "ulpine": __version__, "command": command}
    return json.dumps(head | derived | plain(result), indent=1, allow_nan=False) + "\n"


def result_entry(result: Result) -> dict[str, Any]:
    unjudged = [node.place.name for node in result.nodes if node.status == "unjudged"]
    head = {
        "model": result.model,
        "backend": result.backend,
        "verdict": result.verdict,
        "exit_code": result.exit_code,
        "coverage": {"judged": result.judged, "total": len(result.nodes), "unjudged": unjudged},
    }
    body: dict[str, Any] = plain(result)
    body["nodes"] = body.pop("nodes")  # by far the longest, so it goes last
    return head | body


def plain(value: Any) -> Any:
    if is_dataclass(value):
        names = (*(field.name for field in fields(value)), *_DERIVED.get(type(value), ()))
        return {name: plain(getattr(value, name)) for name in names}
    if isinstance(value, list | tuple):
        return [plain(element) for element in value]
    if hasattr(value, "item"):  # a NumPy scalar
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # JSON has no such numbers, so they become "NaN", "Infinity" and "-Infinity"
    return value
