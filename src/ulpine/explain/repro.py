"""The repro folder. Whatever was judged, this writes it: the target's files, a script, and text for a bug report."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ulpine.backends.protocol import Identity
from ulpine.drafts import write_folder
from ulpine.errors import UlpineError
from ulpine.judge.results import Finding

FORMAT = 1


@dataclass(frozen=True)
class Repro:
    stem: str  # of the folder's name
    title: str
    script: str
    write_files: Callable[[Path], None]  # what the script reads
    details: Sequence[str]  # paragraphs of Markdown


def with_repro(finding: Finding, write: Callable[[], Path]) -> Finding:
    """The finding with the folder that `write` makes for it, or with the reason why it could not."""
    try:
        return replace(finding, repro=str(write()))
    except (OSError, UlpineError) as error:  # the verdict is worth having without it
        return replace(finding, evidence=(*finding.evidence, f"The repro could not be written: {error}"))


def write_repro_folder(out: Path, repro: Repro, finding: Finding, spec: str, identity: Identity) -> Path:
    facts = {
        "format": FORMAT,
        "backend": spec,
        "verdict": finding.verdict,
        "nodes": finding.nodes,
        "cause": finding.cause,
    }
    where = ", ".join(filter(None, (identity.device, identity.driver, *identity.settings)))
    first, *message = finding.cause.splitlines() or [""]  # a runtime's own words may run over many lines
    paragraphs = [
        f"# {repro.title}: {first}",
        f"{identity.runtime} {identity.version} on {where}.",
        verbatim(message),
        *repro.details,
        finding.workaround and f"Workaround: {finding.workaround}.",
        "To reproduce, run `python repro.py` in the attached folder. It exits 1 while the fault is there.",
    ]

    def fill(folder: Path) -> None:
        repro.write_files(folder)
        (folder / "repro.py").write_text(repro.script, encoding="utf-8")
        (folder / "repro.json").write_text(json.dumps(facts, indent=2) + "\n", encoding="utf-8")
        (folder / "report.md").write_text(
            "\n\n".join(filter(None, paragraphs)) + "\n", encoding="utf-8", errors="replace"
        )

    return write_folder(out, repro.stem, fill)


def verbatim(lines: Iterable[str]) -> str:
    """Indented, so that names stay text."""
    return "\n".join("    " + ascii(line)[1:-1] for line in lines)
