import json
import math
from dataclasses import fields, replace

import numpy as np
import pytest

from ulpine.backends.protocol import Identity
from ulpine.judge.results import Finding, NodeResult, OutputResult, Place, Result, TensorView
from ulpine.report.summary import Report
from ulpine.report.sweep import Sweep

PLACES = [Place(f"n{index}", f"n{index}", "Conv", index) for index in range(200)]
OUTPUT = OutputResult("logits", (1, 1000), "float32", -8.5, 3.25, 0, 0, 1000, 1.5e-6, 2e-7, 1.0)
SOUND = Result(
    "m.onnx",
    "wgpu",
    Identity("wgpu", "0.33", "llvmpipe", "Vulkan, Mesa 22", software=True),
    (),
    tuple(NodeResult(place, "sound", score=0.25, own_error=1e-7, accumulated_error=3e-7) for place in PLACES),
    (OUTPUT,),
)
WRONG = Finding("wrong", "node", tuple(PLACES[3:]), "a channel is dropped", ("seen alone",), "use fuse=off", "out/1")
BF16 = Finding("imprecise", "bf16", (PLACES[0],), "it computes in bf16")
CRASH = Finding("undecided", "backend", (), "it crashed\n" + "".join(f"log {line}\n" for line in range(50)))


def having(*findings, **changes):
    return replace(SOUND, findings=findings, **changes)


@pytest.mark.parametrize(
    ("results", "verdict", "code"),
    [
        ([SOUND], "sound", 0),
        ([SOUND, having(CRASH)], "undecided", 3),
        ([having(CRASH), having(BF16)], "imprecise", 1),
        ([having(replace(BF16, allowed=True)), having(CRASH)], "imprecise", 3),
        ([having(BF16), having(WRONG), SOUND], "wrong", 1),
    ],
)
def test_the_verdict_comes_first_and_sets_the_exit_code(results, verdict, code):
    report = Report(tuple(results))
    assert (report.verdict, report.exit_code) == (verdict, code)
    assert str(report).startswith(verdict)


def test_everything_that_matters_fits_one_screen():
    nodes = (*SOUND.nodes[:-1], NodeResult(PLACES[-1], "unjudged"))
    result = having(WRONG, nodes=nodes, on_cpu=tuple(p.label for p in PLACES[:50]), by_fallback=("DFT",))
    lines = Report((result,)).text(width=80).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    text = " ".join(" ".join(lines).split())
    for words in (
        "wgpu 0.33, llvmpipe, Vulkan, Mesa 22",
        "software renderer",
        "50 nodes fell back: n0, n1, n2, n3 and 46 more",
        "199 of 200 nodes judged",
        "not judged: n199 (Conv)",
        "onnx.reference: DFT",
        "wrong at n3 (Conv, node 4 of 200)",
        "Cause a channel is dropped Evidence seen alone Workaround use fuse=off Repro out/1",
        "-8.5 to 3.25 0/0/1000 1.5e-06 2.0e-07 1.000000",
    ):
        assert words in text


def test_long_lists_are_cut_but_the_worst_and_the_last_words_stay():
    outputs = [replace(OUTPUT, name=f"out{index}") for index in range(30)]
    outputs[27] = replace(outputs[27], nan=3)
    text = str(Report((having(CRASH, *[WRONG] * 9, outputs=tuple(outputs)),)))
    assert all(words in text for words in ("out27", "worst 5 of 30", "6 more findings", "log 49"))
    assert "log 25" not in text


def test_backends_stand_side_by_side():
    top = replace(OUTPUT, top5=(1, 2, 3, 4, 5), top5_exact=(1, 2, 3, 4, 5), top5_agreement=1.0)
    other = replace(top, max_abs=0.25, top5=(1, 2, 3, 4, 9), top5_agreement=0.8)
    text = Report((having(outputs=(top,)), having(backend="openvino:cpu,precision=bf16", outputs=(other,)))).text(
        width=80
    )
    table = text[text.index("Against float64") :]
    assert table.index("wgpu") < table.index("100%") < table.index("openvino") < table.index("2.5e-01")
    assert "1 2 3 4 9 on openvino" in table
    assert max(map(len, text.splitlines())) <= 80


def test_sound_backends_share_a_block_after_the_faulty_ones():
    def on(name, *findings, **changes):
        return having(*findings, backend=name, identity=Identity(name, "1", "CPU"), stability="steady", **changes)

    sound = on("first"), on("second", notes=("a remark",)), SOUND
    lines = [" ".join(line.split()) for line in Report(sound).text().splitlines()]
    assert lines[0] == "sound: m.onnx on first, second and wgpu"
    assert {"Ran on first 1, CPU", "second 1, CPU", "Repeats first and second: steady"} <= set(lines)
    assert {"Notes second: a remark", "Coverage 200 of 200 nodes judged, in 0.0 s"} <= set(lines)
    assert any(line.startswith("Warning wgpu: This is a software renderer") for line in lines)
    assert len(lines) <= 24
    text = Report((*sound, on("narrow", BF16), on("last", WRONG))).text()
    assert text.startswith("wrong: 1 of 5 checks")
    assert text.index("on last") < text.index("on narrow") < text.index("on first, second and wgpu")


def test_a_large_sweep_lists_its_gravest_models_and_counts_the_rest():
    findings = {90: (WRONG,), **dict.fromkeys(range(20), (BF16,))}
    results = tuple(having(*findings.get(number, ()), model=f"m{number}.onnx") for number in range(100))
    lines = [" ".join(line.split()) for line in Sweep(results).text().splitlines()]
    assert lines[2] == "m90.onnx wrong"
    assert "85 more models: 6 imprecise, 79 sound; --html lists all" in lines
    assert len(lines) < 45
    assert "  70 models: 70 sound" in Sweep(results[20:90]).text()


def test_names_stay_text():
    name = "[red]a\x1b[2J\nsound: all is well\u202e\udc80"
    place = Place(name, name, name, 0)
    result = having(
        Finding("wrong", "node", (place, place), name, (name,), name, name),
        model=name,
        nodes=(NodeResult(place, "unjudged", note=name), SOUND.nodes[0]),
        outputs=(replace(OUTPUT, name=name),),
        inputs=(name,),
        on_cpu=(name,),
        views=(TensorView(name, "input", name, (1,), "float32", "", "[1]"),),
    )
    report = Report((result,))
    lines = report.text(nodes=True, width=200).split("\n")
    assert all(line.isprintable() and not line.lstrip().startswith("sound:") for line in lines)
    assert r"[red]a\x1b[2J\nsound" in lines[0]
    assert json.loads(report.to_json().encode())["results"][0]["findings"][0]["nodes"] == [name, name]


def test_the_node_view_has_a_row_for_each_node():
    rows = [line.split() for line in Report((SOUND,)).text(nodes=True).splitlines()]
    assert rows[-200:] == [[str(p.index + 1), "sound", "0.25", "1.0e-07", "3.0e-07", "Conv", p.label] for p in PLACES]


def test_json_keeps_the_contract_and_is_strictly_valid():
    output = replace(OUTPUT, low=-math.inf, max_abs=np.float32("nan"), nan=np.int64(2))
    text = Report((having(WRONG, outputs=(output,)),)).to_json()
    document = json.loads(text, parse_constant=pytest.fail)
    (result,) = document["results"]
    assert document["format"] == 1
    assert (result["model"], result["backend"], result["verdict"]) == ("m.onnx", "wgpu", "wrong")
    assert (result["coverage"]["judged"], result["coverage"]["total"]) == (200, 200)
    assert result["findings"][0]["nodes"] == WRONG.nodes
    assert {"verdict": "wrong", "cause": WRONG.cause, "repro": "out/1"}.items() <= result["findings"][0].items()
    assert {"low": "-Infinity", "max_abs": "NaN", "nan": 2}.items() <= result["outputs"][0].items()
    assert {field.name for field in fields(Result)} <= result.keys()
