"""Whatever a model calls its nodes and tensors stays text, in every place where Ulpine writes it."""

import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ulpine
from tests.backends.support import EXAMPLE
from tests.support.backends import faulty
from tests.support.graphs import model, normal
from ulpine.cli import app

# Each piece would end the text around it in some language, and then leave a trace of the word "steered".
NAME = "".join(
    [
        "../../steered/",
        "\x1b]0;steered\x07\x1b[2J\x9b2J\u202e\r",
        "</script></title></style>--><steered onx='1'>\"><steered>",
        "\n*/ steered!\u2028steered!\x0bsteered!\n",
        "\"\"\"'''\nopen('steered', 'w')\n#\\",
        "[/steered]{steered}{{ steered }}%s`|",
    ]
)
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u202e]")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Two levels down, so that a way up stays in sight."""
    (tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a" / "b")
    onnx.save(hostile(), "m.onnx")
    yield
    assert not [path for path in tmp_path.rglob("steered*") if path.name.split(".")[0] == "steered"]
    assert [path.name for path in (*tmp_path.iterdir(), *(tmp_path / "a").iterdir())] == ["a", "b"]


def hostile():
    proto = model("g (float[n,16] x) => (float[n,8] y) { a = MatMul(x, w)  b = Tanh(a)  y = Neg(b) }", w=normal(16, 8))
    graph = proto.graph
    proto.producer_name = proto.doc_string = graph.name = NAME
    for part in (*graph.input, *graph.output, *graph.initializer, *graph.node):
        part.name = NAME + part.name
    for node in graph.node:
        node.input[:] = [NAME + name for name in node.input]
        node.output[:] = [NAME + name for name in node.output]
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = NAME
    return proto


def cli(*arguments, code=0):
    run = CliRunner().invoke(app, arguments, color=True)
    assert run.exit_code == code, run.output
    assert not CONTROL.search(run.output)
    return run.output


def tags_of(page):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *(name for name, _ in attributes)])
    parser.feed(page)
    return tags


@pytest.mark.parametrize("spec", ["onnxruntime", "torch", EXAMPLE], ids=["onnxruntime", "torch", "command"])
def test_a_report_and_its_repro(spec, real):
    backend = faulty(lambda node, _: node.op == "Tanh", lambda compute, operands: compute(operands) * 1.01)
    backend.script = real(spec).script
    report = ulpine.check("m.onnx", backend, out="out", show=NAME + "b")
    (finding,) = report.findings
    assert json.loads(report.to_json())["results"][0]["findings"][0]["nodes"] == [NAME + "b"]
    assert not CONTROL.search(report.text(nodes=True) + report.to_markdown())
    assert not {"steered", "onx"} & set(tags_of(report.to_html()))
    assert Path(finding.repro).parent == Path("out")
    assert not CONTROL.search(Path(finding.repro, "report.md").read_text(encoding="utf-8"))
    rerun = subprocess.run([sys.executable, Path(finding.repro, "repro.py")], capture_output=True, text=True)
    assert (rerun.returncode, rerun.stderr) == (0, "")  # the real runtime lacks the planted fault
    assert not CONTROL.search(rerun.stdout)


@pytest.mark.parametrize("spec", ["onnxruntime", "openvino:cpu,precision=f32", "wgpu,dump=wgsl"])
def test_a_check(spec):
    assert "steered" in cli("check", "m.onnx", "--on", spec, "--nodes", "--repeat", "1")
    assert Path("wgsl").exists() == ("dump" in spec)
    for shader in Path("wgsl").glob("*"):
        assert not re.search("^(?! *//).*steered!|[\u2028\x0b]", shader.read_text(encoding="utf-8"), re.MULTILINE)


def test_a_refusal_in_the_runtimes_words():
    proto = hostile()
    proto.graph.node[1].op_type = proto.graph.node[1].domain = NAME
    onnx.save(proto, "m.onnx")
    assert "steered" in cli("check", "m.onnx", "--on", "onnxruntime", "--html", "r.html", code=3)
    assert not {"steered", "onx"} & set(tags_of(Path("r.html").read_text(encoding="utf-8")))
    assert "steered" in cli("run", "m.onnx", "--on", "onnxruntime", code=3)
    assert "steered" in cli("check", "m.onnx", "--on", "numpy", "--shape", "z=1", code=2)


def test_the_other_commands():
    assert "steered" in cli("inspect", "m.onnx")
    assert "steered" in cli("run", "m.onnx", "--profile", "--outputs", "y.npz")
    assert np.load("y.npz").files == [NAME + "y"]
    assert "steered" in cli("export-web", "m.onnx", "site")
    assert not {"steered", "onx"} & set(tags_of(Path("site/index.html").read_text(encoding="utf-8")))
    assert not [path for path in Path("site").glob("*.js") if "steered" in path.read_text(encoding="utf-8")]
