import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ulpine
from tests.guards import bombs
from tests.support.graphs import graph
from tests.support.node_tests import node_tests
from ulpine import limits
from ulpine.graph.forecast import forecast
from ulpine.graph.inputs import make_feed
from ulpine.graph.load import load_model

ROOT = Path(__file__).parents[2]
COMMANDS = {
    "run": ["run", "--on", "onnxruntime"],
    "profile": ["run", "--profile"],
    "gradients": ["check", "--on", "numpy", "--gradients"],
    "bisect": ["bisect", "--on", "onnxruntime", "--good", "1.19.0", "--bad", "1.20.0"],
}


def capped(folder, lines, **environment):
    """Each line's exit code and message, from one process with 1 GiB of memory and a minute of CPU time."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.guards.bombs"],
        input=json.dumps(list(lines.values())),
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return dict(zip(lines, json.loads(done.stdout), strict=True))


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bombs")
    (folder / "shared.data").write_bytes(bytes(2**20 + 1))
    for name, (proto, _) in bombs.MODELS.items():
        (folder / f"{name}.onnx").write_bytes(proto.SerializeToString())
    check = ["check", "--on", "onnxruntime"]
    lines = {name: [*check, f"{name}.onnx"] for name in bombs.MODELS}
    lines |= {name: [*check, "Tile.onnx", "--inputs", name] for name in bombs.write_tensor_files(folder)}
    lines |= {name: [*command, "long loop.onnx"] for name, command in COMMANDS.items()}
    lines |= {"export": ["export-web", "Expand.onnx", "site"], "inspect": ["inspect", "doubling calls.onnx"]}
    return capped(folder, lines)


def test_whatever_is_past_a_limit_is_refused_in_one_sentence_under_a_cap(refusals):
    for name, (code, message) in refusals.items():
        words = bombs.MODELS[name][1] if name in bombs.MODELS else "Ulpine's limit"
        assert (code, message.count("\n")) == (2, 1), (name, message)
        assert words in message, name


def test_a_trusted_file_can_pass_the_limits(tmp_path):
    onnx.save(bombs.looping(bombs.NEGATE, n=30_000), tmp_path / "m.onnx")
    line = {"run": ["run", "m.onnx", "--on", "onnxruntime"]}
    assert capped(tmp_path, line, ULPINE_NO_LIMITS="1") == {"run": [0, ""]}


@pytest.mark.parametrize(
    "proto",
    [
        bombs.looping("d = Less(i, few)  z = Neg(a)", few=5),  # a `while`, as exporters write it
        bombs.looping(bombs.NEGATE, go=False),
        bombs.nested(24),
        bombs.calling(["y = NEXT(x)"] * 23 + ["y = Neg(x)"]),
    ],
    ids=["while", "never entered", "nesting", "calls"],
)
def test_what_is_within_the_limits_is_judged(proto, real):
    assert ulpine.check(proto, real("numpy")).verdict == "sound"


def test_a_branch_that_is_not_taken_may_be_of_any_size():
    branches = "then_branch = t () => (p) { p = Neg(x) }, else_branch = e () => (q) { q = Expand(x, s) }"
    assert make_feed(load_model(bombs.sized(f"y = If(go) <{branches}>", go=True, s=bombs.HUGE)))[0].keys() == {"x"}


@pytest.mark.parametrize("branches", [("Neg(x)", "Expand(x, s)"), ("Expand(x, s)", "Neg(x)")])
def test_so_may_one_that_the_data_could_avoid(branches):
    assert make_feed(load_model(bombs.branching(*branches)))[0].keys() == {"x"}


def test_a_result_may_be_as_large_as_a_weight():
    model = graph("g () => (y) { y = Transpose(w) }", w=0)
    model.weights["w"] = np.broadcast_to(np.float16(0), (2**18, 2**13))
    assert forecast(model, {})["y"].shape == (2**13, 2**18)


def test_the_forecast_is_right_on_onnxs_node_tests():
    whole = 0
    for test in node_tests().values():
        ports = forecast(test.graph, test.feed)
        for output, value in zip(test.graph.outputs, test.expected, strict=True):
            if (port := ports.get(output.name)) and port.shape is not None:
                assert port.dtype == value.dtype, test.name
                assert all(size in (None, true) for size, true in zip(port.shape, value.shape, strict=True)), test.name
                whole += port.shape == value.shape
    assert whole > 1500


def test_the_manual_states_each_limit():
    table = re.findall(r"\| ([\d,]+) \|$", (ROOT / "docs/limits.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert table == [f"{limit:,}" for name, limit in vars(limits).items() if name.startswith("MOST_")]
