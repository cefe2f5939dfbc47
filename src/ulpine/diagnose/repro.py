"""The repro folder: a failing piece, a script that needs no Ulpine, and text for a bug report."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ulpine.backends.protocol import Backend, Identity
from ulpine.diagnose import repro_checks
from ulpine.diagnose.arithmetic import store_error
from ulpine.diagnose.bench import Failure
from ulpine.diagnose.draws import is_draw
from ulpine.diagnose.explain import describe
from ulpine.drafts import write_folder
from ulpine.errors import UlpineError
from ulpine.graph.cut import Piece
from ulpine.graph.evaluate import stored
from ulpine.graph.model import Port
from ulpine.graph.save import save
from ulpine.graph.tensors import write_npz
from ulpine.judge.results import Finding
from ulpine.numerics.formats import Array, format_of, is_float

FORMAT = 1

_SCRIPT = '''"""Runs model.onnx on inputs.npz and compares the result with expected.npz. Exits 1 if the fault shows."""

{run}

import sys
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
RUNS = {runs}


{checks}

def shows_fault():
    outputs = run(str(HERE / "model.onnx"), dict(np.load(HERE / "inputs.npz")))
    allowances = np.load(HERE / "allowance.npz")
    faulty = False
    for name, expected in np.load(HERE / "expected.npz").items():
        got = np.asarray(outputs[name])
        print(f"{{name!a}}:", end=" ")
        if got.shape == expected.shape:
            faulty |= {check}(got, expected, allowances[name])
        else:
            print(f"shape {{got.shape}}, expected {{expected.shape}}")
            faulty = True
    return faulty


if __name__ == "__main__":
    sys.exit(1 if any(shows_fault() for _ in range(RUNS)) else 0)
'''
_CHECKS = {"overflow": repro_checks.is_not_finite, "type": repro_checks.has_wrong_type}


def with_repro(finding: Finding, write: Callable[[], Path]) -> Finding:
    """The finding with the folder that `write` makes for it, or with the reason why it could not."""
    try:
        return replace(finding, repro=str(write()))
    except (OSError, UlpineError) as error:  # the verdict is worth having without it
        return replace(finding, evidence=(*finding.evidence, f"The repro could not be written: {error}"))


def write_repro(out: Path, finding: Finding, failure: Failure, backend: Backend, identity: Identity, runs: int) -> Path:
    def fill(folder: Path) -> None:
        _write_tensors(folder, failure)
        (folder / "repro.py").write_text(_script(finding, failure.piece, backend, runs), encoding="utf-8")
        write_notes(folder, finding, backend.spec, _report(finding, failure, identity))

    words = (Path(failure.piece.graph.name).stem, identity.runtime, failure.piece.graph.nodes[0].label)
    return write_folder(out, "-".join(re.sub(r"[^A-Za-z0-9]+", "_", word).strip("_")[-40:] for word in words), fill)


def write_notes(folder: Path, finding: Finding, spec: str, report: str) -> None:
    """What a repro says of itself, to programs and to people."""
    facts = {
        "format": FORMAT,
        "backend": spec,
        "verdict": finding.verdict,
        "nodes": finding.nodes,
        "cause": finding.cause,
    }
    (folder / "repro.json").write_text(json.dumps(facts, indent=2) + "\n", encoding="utf-8")
    (folder / "report.md").write_text(report, encoding="utf-8", errors="replace")


def _script(finding: Finding, piece: Piece, backend: Backend, runs: int) -> str:
    functions: list[Callable[..., object]] = [_CHECKS.get(finding.kind, repro_checks.has_wrong_values)]
    if finding.kind not in _CHECKS and is_draw(piece):
        functions = [repro_checks.has_wrong_distribution, repro_checks.disparity]
    checks = "\n\n".join(map(inspect.getsource, functions))
    run = backend.script(piece.graph).strip() + "\n"
    return _SCRIPT.format(run=run, runs=runs, checks=checks, check=functions[0].__name__)


def _write_tensors(folder: Path, failure: Failure) -> None:
    piece = failure.piece
    expected: dict[str, Array] = {}
    allowances: dict[str, Array] = {}
    for comparison in failure.ruling:
        expected[comparison.name] = stored(comparison.exact, comparison.dtype)
        allowance = np.zeros(()) if comparison.misshapen else np.asarray(comparison.allowance)
        if is_float(comparison.dtype) and allowance.any():  # the expected values were rounded to be stored
            allowance = allowance + store_error(comparison.exact, format_of(comparison.dtype))
        allowances[comparison.name] = stored(allowance, np.dtype(np.float32))
    outputs = tuple(
        _sized(port, expected[port.name]) if port.name in expected else port for port in piece.graph.outputs
    )
    save(replace(piece.graph, outputs=outputs), folder / "model.onnx")
    files: Mapping[str, Mapping[str, Array]] = {"inputs": piece.feed, "expected": expected, "allowance": allowances}
    for name, tensors in files.items():
        write_npz(folder / f"{name}.npz", tensors)


def _sized(port: Port, value: Array) -> Port:
    return Port(port.name, value.dtype if port.dtype is None else port.dtype, value.shape)


def _report(finding: Finding, failure: Failure, identity: Identity) -> str:
    graph = failure.piece.graph
    listing = [f"{name}: {_type(value)}, input" for name, value in failure.piece.feed.items()]
    listing += [f"{name}: {_type(value)}, constant" for name, value in graph.weights.items()]
    for node in graph.nodes:
        attrs = ", ".join(f"{k}={v}" for k, v in node.attrs.items() if isinstance(v, int | float | str | list))
        listing.append(
            f"{', '.join(node.outputs)} = {node.op}({', '.join(node.inputs)}){f'  # {attrs}' if attrs else ''}"
        )
    where = ", ".join(filter(None, (identity.device, identity.driver, *identity.settings)))
    title, *message = finding.cause.splitlines() or [""]  # a runtime's own words may run over many lines
    lines = [
        f"# {' + '.join(dict.fromkeys(node.op for node in graph.nodes))}: {title}",
        "",
        f"{identity.runtime} {identity.version} on {where}; opset {graph.opsets.get('')}.",
        "",
        *("    " + ascii(line)[1:-1] for line in (*message, *listing)),  # indented, so that names stay text
        "",
        *_remarks(failure),
        *(["", f"Workaround: {finding.workaround}."] if finding.workaround else []),
        "",
        "To reproduce, run `python repro.py` in the attached folder. It fails while the fault is there.",
    ]
    return "\n".join(lines) + "\n"


def _remarks(failure: Failure) -> tuple[str, ...]:
    if not failure.ruling:
        return ()
    if is_draw(failure.piece):
        return ("`expected.npz` holds one right draw. The script compares the distributions, not the elements.",)
    computed = "`expected.npz` was computed in float64, and `allowance.npz` bounds what rounding can explain."
    return *describe(failure.ruling), computed


def _type(value: object) -> str:
    return f"{value.dtype.name}{list(value.shape)}" if isinstance(value, np.ndarray) else "sequence"
