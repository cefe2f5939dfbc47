"""Times every command and every Python entry point, as whole processes, on small and on large models.

    python -m benchmarks.commands [WORD]... [--size small|heavy|deep]... [--runs N] [--cpu]

A word chooses the rows that have it in their name. The table is Markdown. The first `bisect` installs three releases.
`ulpine.sweep`, `doctor`, `bisect`, `inspect` and `export_web` have no rows of their own: the commands only call them.
"""

from __future__ import annotations

import argparse
import shlex
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import workloads
from benchmarks.measuring import ULPINE, measure, run
from benchmarks.workloads import SIZES

NO_MODEL, HEAVY = ("small",), ("heavy",)


@dataclass(frozen=True)
class Row:
    """In its commands, a leading @ stands for the folder that holds the model."""

    name: str
    command: tuple[str, ...]
    sizes: tuple[str, ...] = tuple(SIZES)
    exits: tuple[int, ...] = (0,)
    setup: str = ""  # the arguments of a run of Ulpine that comes first, off the clock, unless it has been made


def command(name: str, arguments: str, **details) -> Row:
    return Row(f"`{name}`", (*ULPINE, *shlex.split(arguments)), **details)


def script(name: str, *parts: str, **details) -> Row:
    """The code finds the folder as `here`, and the model's path as `model`."""
    start = "import pathlib, sys, ulpine; here = pathlib.Path(sys.argv[1]); model = here / 'model.onnx'"
    return Row(name, (sys.executable, "-c", "\n".join([start, *parts]), "@"), **details)


_CHECK = "check @/model.onnx --on onnxruntime"
_SWEEP = "check @/four --on onnxruntime --out @/out"
_FRESH_SWEEP = f"{_SWEEP} --fresh"
_REPORTS = f"{_CHECK} --json @/report.json --html @/report.html --markdown @/report.md"
_BISECT = "--on onnxruntime --good 1.19.2 --bad 1.20.1"
_FEED = "import numpy; feed = dict(numpy.load(here / 'inputs.npz'))"
_MODULE = """
import torch
from torch import nn
blocks, width = {"small": (1, 32), "heavy": (2, 1536), "deep": (50, 16)}[here.name]
def block():
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))
module, x = nn.Sequential(*(block() for _ in range(blocks))).eval(), torch.randn(16, width)
"""
_TRAIN = """
from ulpine.training import SGD, Trainer
with Trainer(model, "mse", SGD(1e-3), on="onnxruntime", checkpoint="run.safetensors", **options) as trainer:
    trainer.fit(lambda step: (feed["x"], feed["x"]), steps=10)
    trainer.export("trained.onnx")
"""
_REREAD = """
report = ulpine.Report.from_json((here / "report.json").read_bytes())
report.text(nodes=True), report.to_html()
"""
_BROWSE = """
from playwright.sync_api import sync_playwright
from ulpine.web.chromium import launch_options
with sync_playwright() as playwright:
    page = playwright.chromium.launch(**launch_options()).new_page(offline=True)
    page.goto((here / "report.html").as_uri())
    page.fill(".nodes input", "tanh")
    page.wait_for_selector(".nodes tbody tr:first-child td:text('/blocks.0/Tanh')")
"""
_PYTEST = """
import pytest
pathlib.Path("test_it.py").write_text(f"def test_it(assert_sound): assert_sound({str(model)!a})")
sys.exit(pytest.main(["--ulpine-on", "onnxruntime"]))
"""
_SESSION = """
session = ulpine.Session(model, "onnxruntime")
for _ in range(10):
    session.run(feed)
"""

# A floor is the least that the rows below it must do, done without Ulpine.
ROWS = (
    command("--help", "--help", sizes=NO_MODEL),
    script("floor: `onnx.load`", "import onnx; onnx.load(model)"),
    command("inspect MODEL", "inspect @/model.onnx"),
    command("inspect WEIGHTS", "inspect @/weights.safetensors"),
    script("`gradient`", "ulpine.gradient(model, 'x')"),
    script("floor: ONNX Runtime", _FEED, "import onnxruntime as ort; ort.InferenceSession(model).run(None, feed)"),
    script("`Session`, 10 runs", _FEED, _SESSION),
    command("run", "run @/model.onnx --on onnxruntime --outputs outputs.npz"),
    command("run --on wgpu", "run @/model.onnx --on wgpu"),
    command("export-web", "export-web @/model.onnx site"),
    command("check", _CHECK),
    command("check --json --html --markdown", _REPORTS),
    command("check --repeat 20", f"{_CHECK} --repeat 20"),
    command("check --inputs --expected", f"{_CHECK} --inputs @/inputs.npz --expected @/expected.npz"),
    command("check --thorough", f"{_CHECK} --thorough"),
    command("check --gradients", f"{_CHECK} --gradients"),
    command("check FOLDER_OF_4", _FRESH_SWEEP),
    command("check FOLDER_OF_4 # resumed", _SWEEP, setup=_FRESH_SWEEP),
    script("`check` of a `ModelProto`", "import onnx; ulpine.assert_sound(onnx.load(model), 'onnxruntime')"),
    script("`assert_sound` under pytest", _PYTEST),
    script("a stored report, as text and HTML", _REREAD, setup=_REPORTS),
    script("a report, opened and searched in Chromium", _BROWSE, setup=_REPORTS),
    command("bisect", f"bisect @/padded.onnx {_BISECT}", setup=f"bisect @/tiny.onnx {_BISECT}"),
    command("doctor --only layers", "doctor --on onnxruntime --only layers", sizes=NO_MODEL),
    command("doctor", "doctor --on onnxruntime --html report.html", sizes=NO_MODEL, exits=(0, 1)),
    script("`Trainer`, 10 steps, no guard", _FEED, "options = {'guard': None}", _TRAIN),
    script("`Trainer`, 10 steps, guarded", _FEED, "options = {}", _TRAIN, sizes=("small", "deep")),
    script("`Trainer`, guarded, one matrix", _FEED, "options = {'parameters': ['weight11']}", _TRAIN, sizes=HEAVY),
    script("floor: `torch.onnx.export`", _MODULE, "torch.onnx.export(module, (x,), verbose=False).model_proto"),
    script("`check` of a module", _MODULE, "ulpine.assert_sound(module, 'onnxruntime', inputs=x)"),
)


def _cell(row: Row, folder: Path, runs: int, is_cpu: bool, done: list[list[str]]) -> str:
    def placed(words) -> list[str]:
        return [f"{folder}{word[1:]}" if word.startswith("@") else word for word in words]

    if folder.name not in row.sizes:
        return ""
    setup, timed = placed((*ULPINE, *shlex.split(row.setup))), placed(row.command)
    try:
        if row.setup and setup not in done:
            run(setup, folder)
        cost = measure([timed], runs, row.exits)
        done += [setup, timed]
    except RuntimeError as error:  # the other rows are still worth having
        print(error, file=sys.stderr)
        return "failed"
    return f"{cost.cpu_seconds if is_cpu else cost.seconds:.2f} s, {cost.mebibytes:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--size", action="append", choices=SIZES)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--cpu", action="store_true", help="CPU time in place of wall time, for a busy machine")
    arguments = parser.parse_args()
    sizes = arguments.size or tuple(SIZES)
    rows = [row for row in ROWS if not arguments.words or any(word in row.name for word in arguments.words)]
    failures, done = 0, []
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, size) for size in sizes]
        for folder in folders:
            folder.mkdir()
            workloads.write(SIZES[folder.name], folder)
        print(f"| | {' | '.join(sizes)} |\n|{'---|' * (len(sizes) + 1)}")
        for row in rows:
            cells = [_cell(row, folder, arguments.runs, arguments.cpu, done) for folder in folders]
            failures += cells.count("failed")
            print(f"| {row.name} | {' | '.join(cells)} |", flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
