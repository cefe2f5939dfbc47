"""`--prompt` and `--tokens`."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ulpine
from tests.support.backends import Stepped, faulty, named, narrow_step
from tests.support.graphs import model, normal
from tests.support.language import TEMPLATE, WORDS, greedy, weights, write_decoder, write_tokenizer
from ulpine.cli import app
from ulpine.errors import BackendError
from ulpine.explain.generation import with_cause
from ulpine.graph.data.reader import Reader
from ulpine.graph.load import load_model
from ulpine.graph.samples import Sample
from ulpine.numerics.formats import BFLOAT16
from ulpine.sweeps.companions import companion_files
from ulpine.sweeps.jobs import Job, perform
from ulpine.sweeps.parcels import Files

PROMPT, IDS = "w1 w2 w3", [5, 6, 7]


def at_length(length, fault):
    """A backend whose Concat is faulty only where the cache reaches this length."""

    def concat(compute, operands):
        y = np.array(compute(operands))
        return fault(y) if y.ndim == 3 and y.shape[1] == length else y

    return faulty(named("present_key"), concat)


def test_both_sides_generate_the_models_own_text(real, tmp_path):
    report = ulpine.check(write_decoder(tmp_path, TEMPLATE), real("onnxruntime"), prompt=PROMPT, tokens=12)
    (generation,), tokens = report.results[0].generations, greedy([1, *IDS, 2], 12)
    assert (report.verdict, list(generation.tokens), generation.first_difference) == ("sound", tokens, None)
    assert generation.text.split() == generation.reference_text.split() == [WORDS[token] for token in tokens]
    assert report.results[0].tried[1:3] == ("the step to token 2", "the step to token 12")
    assert "in the chat template" in report.results[0].inputs[0]
    assert ulpine.Report.from_json(report.to_json()) == report
    assert all(
        " ".join(generation.text.split()[:6]) in x for x in (str(report), report.to_markdown(), report.to_html())
    )


def test_a_fault_at_one_step_is_the_cause_of_the_other_text(tmp_path):
    report = ulpine.check(write_decoder(tmp_path), at_length(9, lambda y: y[..., ::-1] * 9), prompt=PROMPT, tokens=12)
    (generation,), (finding,) = report.results[0].generations, report.findings
    assert (generation.first_difference, generation.cause, finding.nodes) == (6, "fault", ["present_key"])
    assert list(generation.reference_tokens) == greedy(IDS, 12) != list(generation.tokens)
    assert str(report).splitlines()[1].strip() == "Against float64, the text differs from token 7 on (fault)."


@pytest.mark.parametrize("length", range(5, 14, 2))
def test_a_fault_that_changes_no_token_is_found(tmp_path, length):
    backend = at_length(length, lambda y: y * np.float32(1.0002))
    report = ulpine.check(write_decoder(tmp_path), backend, prompt=PROMPT, tokens=12)
    assert (report.verdict, report.results[0].generations[0].first_difference) == ("wrong", None)
    assert f"It shows in the step to token {length - 2}." in report.findings[0].evidence


def test_a_near_tie_is_told_from_drift(tmp_path):
    head, first = weights()["head"], greedy(IDS, 1)[0]
    twin = 4 if first > 4 else 5
    head[:, twin] = head[:, first] = BFLOAT16.round(head[:, first])
    bias = weights()["bias"]
    bias[max(twin, first)] = 1e-5  # which bf16 loses
    path = write_decoder(tmp_path, head=head, bias=bias)
    report = ulpine.check(
        path, Stepped(lambda call, _: narrow_step(BFLOAT16)(call)), prompt=PROMPT, tokens=4, allow="bf16"
    )
    (generation,) = report.results[0].generations
    assert (report.exit_code, generation.first_difference, generation.cause) == (0, 0, "near tie")
    assert generation.margin == pytest.approx(1e-5, rel=1e-3)
    assert with_cause(replace(generation, margin=0.5), "imprecise").cause == "drift"


def test_a_backend_that_fails_on_the_way_is_no_pass(tmp_path):
    def refuse(y):
        raise BackendError("too long")

    report = ulpine.check(write_decoder(tmp_path), at_length(8, refuse), prompt=PROMPT, tokens=12)
    assert (report.exit_code, len(report.results[0].generations[0].tokens)) == (3, 5)


def test_the_text_ends_at_its_last_token(tmp_path):
    tokens = greedy(IDS, 12)
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [0, {tokens[3]}]}}')
    (generation,) = ulpine.check(write_decoder(tmp_path), "numpy", prompt=PROMPT, tokens=12).results[0].generations
    assert list(generation.tokens) == tokens[: tokens.index(tokens[3]) + 1]


@pytest.mark.parametrize("backend", ["wgpu", "onnxruntime"])
def test_run_streams_the_text(tmp_path, backend):
    words = ["run", str(write_decoder(tmp_path)), "--on", backend, "--prompt", PROMPT, "--tokens", "9"]
    done = CliRunner().invoke(app, words)
    assert (done.exit_code, done.stdout.split()) == (0, [WORDS[token] for token in greedy(IDS, 9)])


ENCODER = """g (int64[1,{0}] input_ids, int64[1,{0}] attention_mask) => (float[1,{0},4] hidden) {{
    hidden = Gather(table, input_ids)
}}"""


@pytest.mark.parametrize(
    ("length", "ids", "mask"), [("n", IDS, [1, 1, 1]), (5, [*IDS, 0, 0], [1, 1, 1, 0, 0]), (2, IDS[:2], [1, 1])]
)
def test_text_is_fitted_to_the_model_and_not_to_the_tokenizers_training(tmp_path, length, ids, mask):
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<end>"}
    write_tokenizer(tmp_path, padding=padding)
    (tmp_path / "text.txt").write_text(PROMPT + "\r\n", encoding="utf-16")
    reader = Reader(load_model(model(ENCODER.format(length), table=normal(32, 4))), tmp_path / "onnx" / "m.onnx")
    for sample in (Sample("", None, prompt=PROMPT), Sample("", tmp_path / "text.txt")):
        assert [one.value.tolist() for one in reader.given(sample).values()] == [[ids], [mask]]


def test_what_cannot_generate_is_refused_with_the_cause(tmp_path):
    onnx.save(model(ENCODER.format("n"), table=normal(32, 4)), path := tmp_path / "m.onnx")
    with pytest.raises(ulpine.UsageError, match="--tokenizer"):
        ulpine.check(path, "numpy", prompt=PROMPT)
    write_tokenizer(tmp_path)
    for arguments, words in (
        ({"prompt": PROMPT, "tokens": 3}, "no logits"),
        ({"tokens": 3}, "--prompt"),
        ({"prompt": PROMPT, "tokens": 0}, "at least one"),
        ({"prompt": ""}, "some text"),
    ):
        with pytest.raises(ulpine.UsageError, match=words):
            ulpine.check(path, "numpy", **arguments)


def test_a_prompt_stays_text_in_the_template(tmp_path):
    path = write_decoder(tmp_path, TEMPLATE)
    assert Reader(load_model(path), path).tokenizer.encode("{{ 1 + 1 }}").ids == [1, 3, 3, 3, 3, 3, 2]


def test_a_sweep_checks_again_when_the_tokenizer_changes(tmp_path):
    write_decoder(tmp_path)
    options = {"prompt": PROMPT, "tokens": 2, "require": {"top1": 1}, "out": tmp_path / "out", "jobs": 1}
    ulpine.sweep(tmp_path, "numpy", **options)
    write_tokenizer(tmp_path, TEMPLATE)
    sweep = ulpine.sweep(tmp_path, "numpy", **options)
    (result,) = sweep.results
    assert (sweep.reused, result.floors[0].met, list(result.generations[0].tokens)) == (
        0,
        True,
        greedy([1, *IDS, 2], 2),
    )


def test_a_tokenizer_travels_to_another_machine(tmp_path):
    for name in ("model", "other"):
        (tmp_path / name).mkdir()
    path = write_decoder(tmp_path / "model")
    write_tokenizer(tmp_path / "other", TEMPLATE)
    options = {
        "prompt": [PROMPT],
        "tokens": 2,
        "tokenizer": str(tmp_path / "other"),
        "preprocess": None,
        "timeout": None,
    }
    files = {"model": Files.of_model(str(path)), **companion_files(str(path), {}, options)}
    job = Job("m", "numpy", {role: own.pack() for role, own in files.items()}, options, False, False)
    for name in ("model", "other"):
        shutil.rmtree(tmp_path / name)
    assert list(perform(job).result.generations[0].tokens) == greedy([1, *IDS, 2], 2)
