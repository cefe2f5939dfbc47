"""The repro of an ONNX subgraph: the model, its tensors, and a script that needs no Ulpine."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ulpine.backends.protocol import Backend, Feed, Identity
from ulpine.explain.repro import Repro, verbatim, write_repro_folder
from ulpine.explain.words import words
from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import stored
from ulpine.graph.model import Port
from ulpine.graph.save import save
from ulpine.graph.tensors import write_npz
from ulpine.judge.causes.patterns import extent_of
from ulpine.judge.comparison import passes
from ulpine.judge.context import is_lone, lone_call
from ulpine.judge.faults import Failure
from ulpine.judge.precision.arithmetic import store_error
from ulpine.judge.results import Finding
from ulpine.numerics import script_checks
from ulpine.numerics.formats import Array, format_of, is_float
from ulpine.ops.traits import is_random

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
# A backend's own script builds the model for each run, so this one needs Ulpine to keep it.
_STATE_SCRIPT = '''"""Runs model.onnx on inputs.npz, fresh and after earlier inputs. Exits 1 if they differ."""

import sys
from pathlib import Path

import numpy as np
import ulpine

HERE = Path(__file__).resolve().parent


def outputs_after(files):
    session = ulpine.Session(HERE / "model.onnx", on={spec!r})
    return [session.run(file) for file in (*files, HERE / "inputs.npz")][-1]


fresh, used = outputs_after([]), outputs_after(sorted(HERE.glob("earlier-*.npz")))
changed = [name for name in fresh if not np.array_equal(fresh[name], used[name], equal_nan=True)]
print(f"outputs that depend on the earlier inputs: {{changed!a}}")
sys.exit(1 if changed else 0)
'''
_CHECKS = {"overflow": script_checks.is_not_finite, "type": script_checks.has_wrong_type}


def write_repro(out: Path, finding: Finding, failure: Failure, backend: Backend, identity: Identity, runs: int) -> Path:
    """The repro of a failing subgraph."""
    graph = failure.subgraph.graph
    parts = (Path(graph.name).stem, identity.runtime, graph.nodes[0].label)
    stem = "-".join(re.sub(r"[^A-Za-z0-9]+", "_", part).strip("_")[-40:] for part in parts)
    title = " + ".join(dict.fromkeys(node.op for node in graph.nodes))
    script, details = _script(finding, failure, backend, runs), _details(failure)
    return write_repro_folder(
        out, Repro(stem, title, script, partial(_write_tensors, failure), details), finding, backend.spec, identity
    )


def write_state_repro(out: Path, finding: Finding, model: Subgraph, spec: str, identity: Identity) -> Path:
    """The repro of a model that is wrong after it has run other inputs."""

    def write_files(folder: Path) -> None:
        save(model.graph, folder / "model.onnx")
        write_npz(folder / "inputs.npz", model.feed)
        for index, feed in enumerate(model.feed.earlier if isinstance(model.feed, Feed) else ()):
            write_npz(folder / f"earlier-{index}.npz", feed)

    stem = f"{Path(model.graph.name).stem[-40:]}-{identity.runtime}-state"
    repro = Repro(stem, "State between runs", _STATE_SCRIPT.format(spec=spec), write_files, finding.evidence)
    return write_repro_folder(out, repro, finding, spec, identity)


def _is_draw(subgraph: Subgraph) -> bool:
    return is_lone(subgraph) and is_random(lone_call(subgraph, {})[0])


def _script(finding: Finding, failure: Failure, backend: Backend, runs: int) -> str:
    subgraph = failure.subgraph
    functions: list[Callable[..., object]] = [_CHECKS.get(finding.kind, script_checks.has_wrong_values)]
    if finding.kind not in _CHECKS and _is_draw(subgraph):
        functions = [script_checks.has_wrong_distribution, script_checks.disparity]
    elif _fails_on_average(failure):
        functions = [script_checks.has_wrong_mean]
    checks = "\n\n".join(map(inspect.getsource, functions))
    run = backend.script(subgraph.graph).strip() + "\n"
    return _SCRIPT.format(run=run, runs=runs, checks=checks, check=functions[0].__name__)


def _fails_on_average(failure: Failure) -> bool:
    return all(c.passes or c.fails_on_average for c in failure.comparisons) and not passes(failure.comparisons)


def _write_tensors(failure: Failure, folder: Path) -> None:
    subgraph = failure.subgraph
    expected: dict[str, Array] = {}
    allowances: dict[str, Array] = {}
    for comparison in failure.comparisons:
        expected[comparison.name] = stored(comparison.exact, comparison.dtype)
        allowance = np.zeros(()) if comparison.misshapen else np.asarray(comparison.allowance)
        if _fails_on_average(failure):
            allowance = np.asarray(np.inf if comparison.mean_bound is None else comparison.mean_bound)
        elif is_float(comparison.dtype) and allowance.any():  # the expected values were rounded to be stored
            allowance = allowance + store_error(comparison.exact, format_of(comparison.dtype))
        allowances[comparison.name] = stored(allowance, np.dtype(np.float32))
    outputs = tuple(
        _sized(port, expected[port.name]) if port.name in expected else port for port in subgraph.graph.outputs
    )
    save(replace(subgraph.graph, outputs=outputs), folder / "model.onnx")
    files: Mapping[str, Mapping[str, Array]] = {"inputs": subgraph.feed, "expected": expected, "allowance": allowances}
    for name, tensors in files.items():
        write_npz(folder / f"{name}.npz", tensors)


def _sized(port: Port, value: Array) -> Port:
    return Port(port.name, value.dtype if port.dtype is None else port.dtype, value.shape)


def _details(failure: Failure) -> tuple[str, ...]:
    graph = failure.subgraph.graph
    listing = [f"{name}: {_type(value)}, input" for name, value in failure.subgraph.feed.items()]
    listing += [f"{name}: {_type(value)}, constant" for name, value in graph.weights.items()]
    for node in graph.nodes:
        attrs = ", ".join(f"{k}={v}" for k, v in node.attrs.items() if isinstance(v, int | float | str | list))
        listing.append(
            f"{', '.join(node.outputs)} = {node.op}({', '.join(node.inputs)}){f'  # {attrs}' if attrs else ''}"
        )
    return verbatim([f"opset {graph.opsets.get('')}", *listing]), *_remarks(failure)


def _remarks(failure: Failure) -> tuple[str, ...]:
    if not failure.comparisons:
        return ()
    if _is_draw(failure.subgraph):
        return ("`expected.npz` holds one right draw. The script compares the distributions, not the elements.",)
    computed = "`expected.npz` was computed in float64, and `allowance.npz` bounds what rounding can explain."
    return *map(words, extent_of(failure.comparisons)), computed


def _type(value: object) -> str:
    return f"{value.dtype.name}{list(value.shape)}" if isinstance(value, np.ndarray) else "sequence"
