"""`ulpine doctor` as users run it."""

import json

import pytest
from click.testing import CliRunner

from ulpine.checkup import devices
from ulpine.cli import app


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, ["doctor", *arguments])


def test_layers_have_a_column_for_each_backend_and_a_result_for_each_case(doctor, tmp_path):
    result = doctor("--on", "onnxruntime", "--on", "numpy", "--only", "layers", "--json", "report.json")
    assert result.exit_code == 0
    row = next(line for line in result.stdout.splitlines() if "Conv2d: uniform weights" in line)
    assert row.count("sound") == 2
    assert result.stdout.rstrip().endswith("```")
    document = json.loads((tmp_path / "report.json").read_text())
    assert (document["format"], len(document["results"])) == (1, 34)
    entry = document["results"][0]
    assert (entry["model"], entry["backend"]) == ("layers/Linear: random weights", "onnxruntime")
    assert (entry["verdict"], entry["findings"], entry["coverage"]["judged"]) == ("sound", [], 1)
    assert not (tmp_path / "ulpine-out").exists()


def test_operators_narrow_the_suites(doctor):
    result = doctor("--on", "numpy", "--only", "layers,tanh", "--only", "MaxPool", "--json", "-")
    document = json.loads(result.stdout)
    assert [entry["case"] for entry in document["results"]] == ["MaxPool2d", "Tanh"]
    assert "layers; only MaxPool, Tanh" in document["paste"]


def test_a_fault_exits_1_and_leaves_one_repro(doctor, tmp_path):
    result = doctor("--on", "onnxruntime", "--only", "random", "--json", "-")
    document = json.loads(result.stdout)
    findings = [finding for entry in document["results"] for finding in entry["findings"]]
    (folder,) = (tmp_path / "ulpine-out").iterdir()
    assert (result.exit_code, document["verdict"]) == (1, "wrong")
    assert [tmp_path / finding["repro"] for finding in findings] == [folder, folder]
    assert document["results"][0]["statistics"][0]["name"] == "mean"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "layer"], "(did you mean layers?); choose from devices, layers"),
        (["--on", "numpy", "--only", "random,Conv"], "No case of random has Conv"),
        (["--on", "tensorflow"], "no backend called"),
        (["--seed", "-1"], "not negative"),
        (["--on", "numpy", "--timeout", "0"], "positive number"),
        (["--on", "numpy", "--only", "driver"], "add --on wgpu"),
    ],
)
def test_bad_usage_exits_2(doctor, arguments, words):
    result = doctor(*arguments)
    assert (result.exit_code, words in result.stderr) == (2, True)


def test_a_software_renderer_gets_a_warning_and_a_remedy(real):
    tested, *others = devices.survey({"wgpu": real("wgpu").identity()}, True, (), 60)
    assert tested.used
    assert "software renderer" in tested.warning
    assert "If this machine has a GPU" in tested.warning
    assert {"onnxruntime", "openvino"} <= {device.backend for device in others if not device.used}


def test_the_reference_alone_gets_a_warning(real):
    tested, *_ = devices.survey({"numpy": real("numpy").identity()}, False, (), 60)
    assert "only Ulpine's own reference ran" in tested.warning


def test_a_real_gpu_beside_a_software_renderer_is_the_remedy(real, monkeypatch):
    card = {"index": 3, "name": "A card", "api": "Vulkan", "driver": "", "software": False}
    monkeypatch.setattr(devices, "list_adapters", lambda timeout: [card])
    tested, *_ = devices.survey({"wgpu": real("wgpu").identity()}, True, (), 60)
    assert "--on wgpu:3" in tested.warning
