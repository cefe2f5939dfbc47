"""Files, paths and arguments as people really give them."""

import gzip
import json
import os
import stat
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from safetensors.numpy import save

import ulpine
from tests.guards.bombs import nested
from tests.support.graphs import model, normal
from ulpine.cli import app
from ulpine.errors import UsageError
from ulpine.graph.inputs import make_feed
from ulpine.graph.load import load_model

X = np.round(normal(1, 3, 6, 8) * 8)
W = normal(4, 3, 1, 1)


def convolution():
    return model("g (float[n,3,6,8] x) => (float[n,4,6,8] y) { y = Conv(x, w) }", w=W)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    onnx.save(convolution(), "m.onnx")


def cli(*arguments):
    return CliRunner().invoke(app, arguments)


def refusal(*arguments):
    run = cli(*arguments)
    assert (run.exit_code, run.stdout, run.stderr.count("\n")) == (2, "", 1), run.output
    return run.stderr


def test_all_the_slips_at_once_give_the_clean_result():
    home = Path("mes modèles")
    home.mkdir()
    onnx.save(convolution(), home / "réseau 1.onnx", save_as_external_data=True, location="à.data", size_threshold=0)
    np.savez_compressed(home / "entrée.NPZ.npz", np.asfortranarray(X[0].transpose(1, 2, 0)).astype(">f8"))
    np.savez("x.npz", x=X)
    slips = [f"~/{home}/réseau 1.onnx", f"--inputs=~/{home}/entrée.NPZ.npz", "--outputs=~/y.npz", "--shape=x:1,3,6,8"]
    assert cli("run", *slips, "--on", "OnnxRuntime:CPU").exit_code == 0
    assert cli("run", "m.onnx", "--inputs=x.npz", "--outputs=clean.npz", "--on", "onnxruntime").exit_code == 0
    np.testing.assert_array_equal(np.load("y.npz")["y"], np.load("clean.npz")["y"], strict=True)


@pytest.mark.parametrize("name", ["~m.onnx", os.fsdecode(b"mod\xe8le.onnx") if sys.platform == "linux" else "-.onnx"])
def test_an_odd_name(name):
    Path("m.onnx").rename(name)
    assert cli("check", "--on", "onnxruntime", "--json", "~r.json", "--html", "r.html", "--", name).exit_code == 0
    assert json.loads(Path("~r.json").read_bytes())["results"][0]["model"] == name


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>404</html>", "is a web page"),
        (b'{"error":"Invalid credentials"}', 'is text that begins \'{"error":"Invalid'),
        (gzip.compress(convolution().SerializeToString()), "is an archive"),
        (save({"w": W}), "is a safetensors file"),
        (b"GGUF\3\0\0\0", "is a GGUF file"),
        (b"\x1c\0\0\0TFL3\0", "is a TensorFlow Lite model"),
        (b"\x14\0\0\0ORTM\0", ".ort format"),
        (onnx.printer.to_text(convolution()).encode(), "written as text"),
        (bytes(4096), "all zeros"),
        (convolution().SerializeToString().replace(b"\n", b"\r\n"), "truncated or damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_file_in_place_of_a_model_is_named(content, words):
    Path("m.onnx").write_bytes(content)
    with pytest.raises(UsageError) as error:
        load_model("m.onnx")
    assert words in str(error.value)


@pytest.mark.parametrize(
    "command",
    [
        "check {} --on numpy",
        "run {} --on numpy",
        "inspect {}",
        "export-web {} site",
        "bisect {} --on onnxruntime --good 1 --bad 2",
    ],
)
def test_every_command_names_the_cause(command):
    Path("pointer.onnx").write_bytes(b"version https://git-lfs.github.com/spec/v1\r\n")
    Path("link.onnx").symlink_to("blobs/0123")
    onnx.save(convolution(), "alone.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    Path("w.data").unlink()
    causes = {
        "pointer.onnx": "git lfs pull",
        "link.onnx": "is a link to",
        "alone.onnx": "'w.data', which is missing",
        "https://example.org/m.onnx": "hf://",
        "": "name is empty",
    }
    for name, words in causes.items():
        assert words in refusal(*(word.format(name) for word in command.split()))
    assert not Path("site").exists()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda node: node.attribute.pop(), "lacks its then_branch"),
        (lambda node: node.attribute[0].g.output.add(name="x"), "gives its outputs"),
        (lambda node: node.attribute[0].g.node[0].ClearField("input"), "lacks its operand X"),
        (lambda node: setattr(node.attribute[0].g.node[0], "op_type", "Cast"), "lacks its attribute to"),
    ],
)
def test_a_malformed_node_is_named_at_any_depth(spoil, words):
    proto = nested(1)
    spoil(proto.graph.node[0])
    with pytest.raises(UsageError, match=words):
        load_model(proto)


def test_a_number_cannot_stand_for_a_word():
    with pytest.raises(UsageError, match="lacks a text in its attribute auto_pad"):
        ulpine.gradient(model("g (float[1,3,6,8] x) => (float y) { y = Conv<auto_pad=3>(x, w) }", w=W), wrt=["x"])


def test_nan_among_the_inputs_is_pointed_out(real):
    (result,) = ulpine.check("m.onnx", real("numpy"), inputs=np.full_like(X, np.nan)).results
    assert "144 of 144 are NaN" in result.inputs[0]


def test_so_it_is_in_a_type_that_numpy_lacks():
    narrow = load_model(model("g (bfloat16[2] x) => (y) { y = Neg(x) }"))
    assert make_feed(narrow, np.float32([np.nan, 1]))[1][0].endswith("1 of 2 are NaN")


def test_so_is_infinity(real):
    (result,) = ulpine.check("m.onnx", real("numpy"), inputs=np.full_like(X, -np.inf)).results
    assert result.inputs[0].endswith("144 of 144 are infinite")


def test_an_opened_npz_of_unnamed_arrays_counts_as_its_file(real):
    np.savez("x.npz", X)
    with np.load("x.npz") as arrays:
        (result,) = ulpine.check("m.onnx", real("numpy"), inputs=arrays).results
    assert result.inputs == ("x float32[1, 3, 6, 8]: given",)


def test_expected_outputs_without_their_inputs_are_pointed_out(real):
    expected = np.einsum("nchw,mc->nmhw", X, W[:, :, 0, 0])
    forgotten, given = (ulpine.check("m.onnx", real("numpy"), inputs=x, expected=expected) for x in (None, X))
    assert (forgotten.verdict, given.verdict) == ("model-fault", "sound")
    assert ["were made here" in str(report) for report in (forgotten, given)] == [True, False]


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ({"on": 3}, "not a backend"),
        ({"seed": "1"}, "whole number"),
        ({"repeat": 1.5}, "1.5 times"),
        ({"timeout": "60"}, "number of seconds"),
        ({"out": True}, "not a path"),
        ({"shapes": (1, 3, 6, 8)}, "give a dict"),
        ({"allow": [16]}, "cannot be allowed"),
        ({"inputs": {"x": None}}, "is None"),
        ({"inputs": "a\0b"}, "not a path"),
    ],
)
def test_an_argument_of_the_wrong_type(argument, words, real):
    with pytest.raises(UsageError, match=words):
        ulpine.check("m.onnx", **{"on": real("numpy"), **argument})


def test_a_glob_and_numpys_integers(real):
    report = ulpine.check(Path().glob("*.onnx"), real("numpy"), seed=np.int64(3), shapes={"n": np.int64(2)})
    assert report.results[0].inputs == ("x float32[2, 3, 6, 8]: made up (standard normal), seed 3",)


def test_numpy_says_when_it_ran_for_lack_of_anything_else(monkeypatch):
    monkeypatch.setattr("ulpine.api.checking.default_specs", lambda: ["numpy"])
    assert "No runtime and no GPU" in str(ulpine.check("m.onnx"))


def test_a_private_report_stays_private():
    Path("r.json").touch(0o600)
    before = stat.S_IMODE(Path("r.json").stat().st_mode)
    assert cli("inspect", "m.onnx", "--json", "r.json").exit_code == 0
    assert (stat.S_IMODE(Path("r.json").stat().st_mode), Path("r.json").read_text()[0]) == (before, "{")


def test_a_read_only_file_stays(monkeypatch):
    Path("r.json").write_text("mine")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to anything
    assert "read-only" in refusal("inspect", "m.onnx", "--json", "r.json")


def test_a_link_to_the_model_is_not_written_through():
    os.link("m.onnx", "hard.json")
    Path("soft.json").symlink_to("m.onnx")
    for name in ("hard.json", "soft.json"):
        assert "one of the files to read" in refusal("inspect", "m.onnx", "--json", name)


def test_a_variable_that_was_never_set_is_no_folder():
    assert cli("export-web", "m.onnx", "").exit_code == 2
    assert os.listdir() == ["m.onnx"]  # noqa: PTH208
