"""The repro of a few ggml nodes: their fields, their bytes, and a script that needs only NumPy and the library."""

from __future__ import annotations

import inspect
import json
import re
from pathlib import Path

import numpy as np

from ulpine.explain.repro import Repro, verbatim, write_repro_folder
from ulpine.explain.words import words
from ulpine.graph.tensors import write_npz
from ulpine.judge.causes.patterns import extent_of
from ulpine.judge.comparison import passes, worst_of
from ulpine.judge.faults import Failure
from ulpine.judge.results import Finding
from ulpine.numerics import script_checks
from ulpine.targets.ggml import binding
from ulpine.targets.ggml.recording import tensor_text
from ulpine.targets.ggml.replay import kernels, program_of
from ulpine.targets.ggml.runtime import Runtime

_SCRIPT = '''"""Runs the nodes of graph.json on inputs.npz, and compares with expected.npz. Exits 1 if the fault shows.

usage: python repro.py [LIBLLAMA [DEVICE]]
"""

import json
import os

{binding}

{check}

def main():
    here = Path(__file__).resolve().parent
    graph = json.loads((here / "graph.json").read_text(encoding="utf-8"))
    for key, value in graph["switches"].items():
        os.environ.setdefault(key, value)
    path, device = [*sys.argv[1:], *(graph["library"], graph["device"])[len(sys.argv) - 1 :]]
    data = {{int(index): raw for index, raw in np.load(here / "inputs.npz").items()}}
    try:
        raws = Library(Path(path)).run(device, graph["tensors"], data)
    except (OSError, LookupError, NotImplementedError) as error:
        print(f"The graph did not run, so nothing was tested: {{error!a}}")
        return 2
    allowances, faulty = np.load(here / "allowance.npz"), False
    for index, expected in np.load(here / "expected.npz").items():
        entry = graph["tensors"][int(index)]
        dtype = entry["type"][0] + str(int(entry["type"][1:]) // 8)
        got = np.ndarray(entry["ne"][::-1], dtype, raws[int(index)], 0, entry["nb"][::-1])
        print(f"{{entry['name']!a}}:", end=" ")
        faulty |= {name}(got, expected, allowances[index])
    return int(faulty)


if __name__ == "__main__":
    sys.exit(main())
'''


def write_repro(out: Path, model: str, finding: Finding, failure: Failure, runtime: Runtime) -> Path:
    """A failure without comparisons is a crash."""
    program, nodes = program_of(failure.subgraph), [node for node in kernels(failure.subgraph) if node.op != "VIEW"]
    index = {entry["name"]: str(number) for number, entry in enumerate(program.tensors)}
    on_average = not passes(failure.comparisons) and worst_of(failure.comparisons).fails_on_average
    check = script_checks.has_wrong_mean if on_average else script_checks.has_wrong_values
    shown = [c for c in failure.comparisons if not c.passes and c.fails_on_average == on_average]

    def write_files(folder: Path) -> None:
        graph = {"format": 1, "library": str(runtime.library), "device": program.device, "switches": runtime.switches}
        (folder / "graph.json").write_text(json.dumps(graph | {"tensors": program.tensors}, indent=1), encoding="utf-8")
        write_npz(folder / "inputs.npz", {str(number): raw for number, raw in program.data.items()})
        write_npz(folder / "expected.npz", {index[c.name]: c.exact for c in shown})
        write_npz(folder / "allowance.npz", {index[c.name]: np.asarray(c.allowance) for c in shown})

    source = inspect.getsource(binding).split('"""', 2)[2].strip() + "\n"
    script = _SCRIPT.format(binding=source, check=inspect.getsource(check), name=check.__name__)
    listing = [f"{name}: {tensor_text(x)}" for name, x in failure.subgraph.operands.items()]
    for node in failure.subgraph.graph.nodes:
        attrs = ", ".join(f"{key}={value}" for key, value in node.attrs.items() if value)
        listing.append(f"{node.label} = {node.op}({', '.join(node.inputs)})" + f"  # {attrs}" * bool(attrs))
    details = verbatim(line.replace("×", "x") for line in listing), *map(words, extent_of(failure.comparisons))
    parts = Path(model).stem, "ggml", nodes[-1].label
    stem = "-".join(re.sub(r"[^A-Za-z0-9]+", "_", part).strip("_")[-40:] for part in parts)
    repro = Repro(stem, " + ".join(dict.fromkeys(node.op for node in nodes)), script, write_files, details)
    return write_repro_folder(out, repro, finding, runtime.spec, runtime.identity())
