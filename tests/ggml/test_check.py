"""`check` on conda-forge's llama.cpp, as `make llama` installs it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import ulpine
from benchmarks.ggml.models import write
from benchmarks.ggml.planting import planted
from ulpine.errors import UsageError


@pytest.mark.parametrize("architecture", ["gemma2", "gpt2", "gpt-oss", "mamba", "rwkv7", "qwen35", "bert"])
def test_a_healthy_build_is_sound_with_every_node_judged(model, cpu, architecture):
    (result,) = ulpine.check(model(architecture), cpu, tokens=1, repeat=1, thorough=True).results
    assert (result.verdict, result.exit_code) == ("sound", 0)
    assert result.judged == len(result.nodes) > 50
    assert 0 < result.outputs[0].max_rel < 0.25


def test_the_report_names_the_arithmetic_and_the_tokens(model, cpu):
    report = ulpine.check(model("llama"), cpu, prompt="no tokenizer reads this", tokens=3)
    text, (result,) = " ".join(report.text().split()), report.results
    for phrase in ("activations in Q8_0", "activations in Q8_K", "float16 queries and sums", "has no tokenizer"):
        assert phrase in text
    assert len(result.generations[0].tokens) == 3
    assert result.stability == "3 runs are bit-identical"
    assert ulpine.Report.from_json(report.to_json()).results[0].nodes[5] == result.nodes[5]
    assert "attn_norm-0" in report.to_html()


@pytest.mark.parametrize(
    ("op", "name", "damage", "when", "cause"),
    [
        ("MUL_MAT", "ffn_gate-1", "×1.0005", "in the model", "factor of 1.0005, though only within the whole model"),
        ("FLASH_ATTN_EXT", "__fattn__-1", "×0.99", "in the model", "factor of 0.99"),
        ("SWIGLU", "ffn_swiglu-1", "nan", "always", "it gives NaN"),
        ("ADD", "ffn_inp-1", "one element", "afterwards", "its result changed before"),
        ("MUL", "attn_norm-1", "×1.01", "fused", "2 nodes are wrong only together"),
    ],
)
def test_a_planted_fault_is_traced_to_its_node_alone(model, cpu, op, name, damage, when, cause):
    with planted(op, name, damage, when):
        report = ulpine.check(model("llama"), cpu, tokens=0, repeat=1)
    (finding,) = report.findings
    assert (finding.verdict, finding.places[0].op, finding.nodes[0]) == ("wrong", op, name)
    assert finding.places[0].module == "blk.1"
    assert cause in finding.cause


def test_a_crash_is_undecided_and_names_its_node(model, cpu, tmp_path):
    with planted("ROPE", "Qcur-1", "crash"):
        report = ulpine.check(model("llama"), cpu, out=tmp_path)
    (finding,), (result,) = report.findings, report.results
    assert (report.exit_code, finding.kind, finding.places[0].op, finding.nodes) == (3, "backend", "ROPE", ["Qcur-1"])
    assert result.judged == len(result.nodes) - 1 > 20
    assert finding.repro


def test_a_nan_among_the_weights_is_the_fault_of_the_model(runtime, cpu, tmp_path):
    def edit(name, x):
        return np.where(np.arange(len(x)) == 3, np.nan, x).astype(x.dtype) if name == "blk.0.ffn_norm.weight" else x

    path = write(tmp_path / "nan.gguf", "llama", ["q8_0"], runtime, edit=edit)
    (finding,) = ulpine.check(path, cpu, tokens=0).findings
    assert (finding.verdict, finding.nodes) == ("model-fault", ["ffn_norm-0"])
    assert [(one.tensor, one.kind) for one in ulpine.inspect(path).weights.problems] == [
        ("blk.0.ffn_norm.weight", "nan")
    ]


def test_a_split_model_is_taken_by_any_part_and_refused_without_one(runtime, cpu, tmp_path):
    write(tmp_path / "split.gguf", "llama", ["q8_0"], runtime, split_max_tensors=8)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    assert ulpine.check(parts[1], cpu, tokens=0, repeat=1).verdict == "sound"
    assert ulpine.inspect(parts[0]).weights.tensors == 20
    parts[2].unlink()
    with pytest.raises(UsageError, match=f"{parts[2].name} is missing"):
        ulpine.check(parts[0], cpu)


def test_the_command_finds_the_library_beside_llama_cli(model, prefix, tmp_path):
    environment = os.environ | {"PATH": str(prefix / "bin"), "GGML_DISABLE_VULKAN": "1"}
    words = [sys.executable, "-m", "ulpine", "check", model("llama"), "--tokens", "1", "--json", "-"]
    ran = subprocess.run(words, env=environment, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert [(one["backend"], one["verdict"]) for one in json.loads(ran.stdout)["results"]] == [("ggml:cpu", "sound")]


@pytest.mark.parametrize(
    ("on", "settings", "message"),
    [
        ("ggml:tpu,lib={}", {}, "has no device tpu; it has .*cpu"),
        ("ggml,lib={}/share", {}, "There is no libllama in"),
        ("ggml,lib={}/lib/libggml-base.so", {}, "cannot read safely, as it has no function llama_"),
        ("ggml,lib={},fast=1", {}, "no option 'fast'"),
        ("onnxruntime", {}, "cannot run a GGUF model"),
        ("ggml,lib={}", {"shapes": {"x": (1,)}}, "takes a prompt, and no shapes"),
        ("ggml,lib={}", {"tokens": 4000}, "the model holds 2,048"),
    ],
)
def test_bad_usage_is_refused(model, prefix, on, settings, message):
    with pytest.raises(UsageError, match=message):
        ulpine.check(model("llama"), on.format(prefix), **settings)
