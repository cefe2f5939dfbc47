"""Every example of the docs runs, in a folder of small stand-ins for the files that it names."""

import ast
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import save_file

import ulpine
from tests.docs.commands import commands_of, require_valid, run
from tests.docs.pages import ROOT, blocks
from tests.support.graphs import model, normal

NETWORK = """g (float[n,3,h,w] x) => (float[n,10] y) {
    conv = Conv<strides=[8,8]>(x, "conv.weight")  relu = Relu(conv)
    pool = GlobalAveragePool(relu)  flat = Flatten(pool)  y = MatMul(flat, dense)
}"""
X = normal(1, 3, 16, 16)
LANGUAGES = ("sh", "console", "python", "text", "js", "json", "toml", "yaml")


def runnable(language):
    return [block for block in blocks(language) if not block.excuse and not block.extends_ulpine]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    network = model(NETWORK, **{"conv.weight": normal(4, 3, 3, 3) / 5, "dense": normal(4, 10, seed=1)})
    (folder / "models").mkdir()
    for name in ("model.onnx", "encoder.onnx", "models/first.onnx", "models/second.onnx"):
        onnx.save(network, folder / name)
    for name in ("inputs.npz", "sample.npz"):
        np.savez(folder / name, x=X)
    np.savez(folder / "outputs.npz", **ulpine.Session(network, on="numpy").run({"x": X}))
    save_file({"dense": normal(4, 10)}, folder / "checkpoint.safetensors")
    (folder / "report.json").write_text(ulpine.check(network, "numpy").to_json(), encoding="utf-8")
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


@pytest.fixture
def workplace(stand_ins, tmp_path, monkeypatch):
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.parametrize("block", blocks(), ids=str)
def test_a_block_names_its_language_and_is_valid_even_if_it_is_not_run(block):
    assert block.language in LANGUAGES
    if block.language == "python":
        ast.parse(block.text)
    if block.language == "sh":
        for command in commands_of(block.text):
            require_valid(command)


@pytest.mark.parametrize("block", runnable("sh"), ids=str)
def test_shell(block, workplace):
    # A block of pytest's runs the tests that its page shows.
    tests = [b.text for b in blocks("python") if b.page == block.page and b.text.startswith("def test_")]
    Path("test_page.py").write_text("\n".join(tests), encoding="utf-8")
    for command in commands_of(block.text):
        code, output = run(command)
        # OpenVINO computes in bf16 on a processor that has it, and is then rightly `imprecise`.
        is_bf16 = code == 1 and output.startswith("imprecise") and "bf16" in output
        assert code == command.code or is_bf16, output


@pytest.mark.parametrize("block", runnable("console"), ids=str)
def test_a_transcript_shows_what_is_printed(block, workplace):
    """It may leave lines out. Digits are not compared, since times, versions and roundings vary."""

    def wording(text):
        return re.sub(r"[\d.]*\d", "0", " ".join(text.split()))

    for step in block.text.removeprefix("$ ").split("\n$ "):
        line, *shown = step.splitlines()
        (command,) = commands_of(line)
        printed = wording(run(command)[1])
        assert [line for line in shown if wording(line) not in printed] == [], printed


@pytest.mark.parametrize("block", runnable("python"), ids=str)
def test_python(block, workplace):
    taken_for_granted = {
        "np": np,
        "torch": torch,
        "ulpine": ulpine,
        "Path": Path,
        "model": onnx.load("model.onnx"),
        "module": torch.nn.Conv2d(3, 2, 1, stride=8),
        "x": X,
        "feed": {"x": X},
        "images": normal(64, 3, 3, 3),
        "labels": np.arange(64) % 10,
    }
    exec(compile(block.text, str(block), "exec"), taken_for_granted)
