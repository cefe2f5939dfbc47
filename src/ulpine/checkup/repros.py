"""Repros of faults that the judge cannot write one for: crashes, errors, distributions and drivers."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ulpine.backends.protocol import Backend, Identity
from ulpine.checkup.case import Case
from ulpine.checkup.trial import WHEN_EXPOSED
from ulpine.diagnose.arithmetic import Arithmetic
from ulpine.diagnose.bench import Failure
from ulpine.diagnose.envelope import Envelope
from ulpine.diagnose.repro import write_notes, write_repro
from ulpine.drafts import write_folder
from ulpine.graph.cut import Piece, expose
from ulpine.graph.save import save
from ulpine.graph.tensors import write_npz
from ulpine.judge.results import Finding

_RUNS = 8  # the fault may not show in every run

_SCRIPT = '''"""Runs model.onnx on inputs.npz and tests the result. Exits 1 if the fault shows."""

import sys
from pathlib import Path

import numpy as np

{run}

HERE = Path(__file__).resolve().parent

{test}'''


def write_case(out: Path, case: Case, finding: Finding, backend: Backend, identity: Identity) -> Path:
    """The whole case, not shrunk, which takes no further run of the backend."""
    if case.script and finding.kind == "distribution":

        def fill(folder: Path) -> None:
            save(case.piece.graph, folder / "model.onnx")
            write_npz(folder / "inputs.npz", case.piece.feed)
            script = _SCRIPT.format(run=backend.script(case.piece.graph), test=case.script)
            (folder / "repro.py").write_text(script, encoding="utf-8")
            write_texts(folder, case.name, finding, backend.spec, identity)

        return write_folder(out, f"{case.name}-{identity.runtime}", fill)
    graph = expose(case.piece.graph) if finding.cause.startswith(WHEN_EXPOSED) else case.piece.graph
    piece = Piece(replace(graph, name=case.group), case.piece.feed)
    ruling = Envelope(piece, Arithmetic(shader=identity.shader)).widest()
    return write_repro(out, finding, Failure(piece, {}, ruling, lambda *_: None), backend, identity, _RUNS)


def write_texts(folder: Path, title: str, finding: Finding, spec: str, identity: Identity) -> None:
    where = ", ".join(filter(None, (identity.device, identity.driver, *identity.settings)))
    paragraphs = [
        f"# {title}: {finding.cause}",
        f"{identity.runtime} {identity.version} on {where}.",
        *finding.evidence,
        "To reproduce, run `python repro.py` in the attached folder. It exits 1 while the fault is there.",
    ]
    write_notes(folder, finding, spec, "\n\n".join(paragraphs) + "\n")
