"""What a sweep leaves on disk: its repros, and the results from which a later run resumes."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ulpine.api.targets import replacing, writing
from ulpine.backends import Identity
from ulpine.drafts import drafts_in, unused_path
from ulpine.errors import UsageError
from ulpine.judge.results import Result
from ulpine.report.summary import Report
from ulpine.sweeps.jobs import Answer
from ulpine.sweeps.parcels import Files, Parcel
from ulpine.version import __version__

_REUSED = "This result is from an earlier run of the sweep."


def fingerprint(files: Mapping[str, Files], options: Mapping[str, Any], machines: Collection[str]) -> str:
    """Stands for all that a result depends on, apart from the backend."""
    return _hashed([_build(), {role: own.digests() for role, own in files.items()}, options, sorted(machines)])


@cache
def _build() -> list[Any]:
    """The source counts too: in a checkout, the judge and the engine change while the version stays."""
    package = Path(__file__).parents[1]
    paths = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    sources = sorted(path.relative_to(package.parent).as_posix() for path in paths)
    return [__version__, Files(package, tuple(sources)).digests()]


def _hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


class Ledger:
    """Each result is a JSON report of its own, written whole, so that an interruption can spoil none."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._folder = out / "sweep"

    def recall(self, model: str, backend: str, fingerprint: str, present: Collection[Identity]) -> Result | None:
        """The earlier result, if its runtime, device and driver are among those `present` and its repros remain."""
        try:
            (result,) = Report.from_json(self._path(model, backend, fingerprint).read_bytes()).results
        except (OSError, UsageError):
            return None
        repros = [Path(finding.repro) for finding in result.findings if finding.repro]
        if result.identity not in present or not all(repro.is_dir() for repro in repros):
            return None
        return replace(result, notes=(*result.notes, _REUSED))

    def record(self, result: Result, backend: str, fingerprint: str) -> None:
        """A gap may come from a passing crash, and a runtime with no version may change unseen: neither stays."""
        with writing(self._folder):
            for stale in self._folder.glob(self._path(result.model, backend, "*").name):
                stale.unlink(missing_ok=True)
            has_gaps = any(finding.verdict == "undecided" for finding in result.findings)
            if has_gaps or result.identity is None or not result.identity.version:
                return
            self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._path(result.model, backend, fingerprint)) as file:
            file.write(Report((result,)).to_json().encode())

    def with_repros(self, answer: Answer) -> Result:
        """The result, with its repros written here."""
        homes = {far: str(self._land(parcel, Path(answer.result.model))) for far, parcel in answer.repros.items()}
        findings = tuple(replace(finding, repro=homes.get(finding.repro or "")) for finding in answer.result.findings)
        return replace(answer.result, findings=findings)

    def _land(self, repro: Parcel, model: Path) -> Path:
        # Where every file is called model.onnx, only its folder tells whose repro this is.
        owner = re.sub(r"[^A-Za-z0-9]+", "_", model.parent.name)[-40:] if model.stem == "model" else ""
        with writing(self._out):
            self._out.mkdir(parents=True, exist_ok=True)
            with drafts_in(self._out) as drafts:
                draft = repro.unpack(drafts)
                return draft.rename(unused_path(self._out, f"{owner}-{draft.name}" if owner else draft.name))

    def _path(self, model: str, backend: str, fingerprint: str) -> Path:
        return self._folder / f"{_hashed([model, backend])}-{fingerprint}.json"
