"""Repros of faults that the judge cannot write one for: crashes, errors, distributions and drivers."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ulpine.backends.protocol import Backend, Identity
from ulpine.checkup.case import Case
from ulpine.checkup.trial import WHEN_EXPOSED
from ulpine.explain.repro import Repro, write_repro_folder
from ulpine.graph.cut import Subgraph, expose
from ulpine.graph.save import save
from ulpine.graph.tensors import write_npz
from ulpine.judge.checks.crashes import unanswered
from ulpine.judge.results import Finding
from ulpine.targets.onnx.repro import write_repro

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

        def write_files(folder: Path) -> None:
            save(case.piece.graph, folder / "model.onnx")
            write_npz(folder / "inputs.npz", case.piece.feed)

        script = _SCRIPT.format(run=backend.script(case.piece.graph), test=case.script)
        repro = Repro(f"{case.name}-{identity.runtime}", case.name, script, write_files, finding.evidence)
        return write_repro_folder(out, repro, finding, backend.spec, identity)
    graph = expose(case.piece.graph) if finding.cause.startswith(WHEN_EXPOSED) else case.piece.graph
    failure = unanswered(Subgraph(replace(graph, name=case.group), case.piece.feed), identity.shader)
    return write_repro(out, finding, failure, backend, identity, _RUNS)
