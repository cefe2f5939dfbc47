"""A device that is elsewhere, judged from the tensors that it wrote."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import save_file

import ulpine
from tests.judge.test_groups import deep
from tests.judge.test_precision import STEPS, summing_in
from tests.support import backends
from tests.support.backends import Stepped, dropping, faulty, named
from tests.support.graphs import graph, model, normal
from tests.support.judging import blamed, convnet
from ulpine.backends.protocol import Run
from ulpine.graph.cut import expose
from ulpine.graph.evaluate import declared_step
from ulpine.graph.proto import to_proto
from ulpine.numerics.formats import BFLOAT16, FLOAT16

HEALTHY = Stepped(lambda call, _: declared_step(call))
FEED = {"x": normal(1, 3, 14, 14)}


def checked(tmp_path, device, keep=None, net=None, feed=FEED, **options):
    net = net or convnet()
    tensors = device.run(expose(net), feed).outputs[0]
    np.savez(tmp_path / "dump.npz", **{name: x for name, x in tensors.items() if keep is None or name in keep})
    return ulpine.check(to_proto(net), f"dump:{tmp_path / 'dump.npz'}", inputs=feed, **options).results[0]


def test_the_exposed_model_runs_elsewhere_and_its_dump_is_sound(tmp_path):
    onnx.save(to_proto(convnet()), tmp_path / "m.onnx")
    ulpine.expose(tmp_path / "m.onnx", tmp_path / "exposed.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "exposed.onnx")
    tensors = dict(zip((port.name for port in session.get_outputs()), session.run(None, FEED), strict=True))
    save_file({**FEED, **tensors}, tmp_path / "phone.safetensors")
    command = [sys.executable, "-m", "ulpine", "check", "m.onnx", "--on", "dump:phone.safetensors"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, encoding="utf-8", check=False)
    text = " ".join(shown.stdout.split())
    assert (shown.returncode, "10 of 10 nodes judged" in text) == (0, True), shown.stderr
    assert "A dump cannot show" in text
    assert "Repeats" not in text


@pytest.mark.parametrize("format", [None, *STEPS])
def test_the_guilty_node_is_named_without_a_rerun(tmp_path, format):
    result = checked(tmp_path, faulty(named("c2"), dropping(5, axis=1), STEPS.get(format, declared_step)))
    assert blamed(result) == [["c2"]]
    assert result.findings[0].cause == "input channel 5 of 24 is ignored"
    assert "alone" not in " ".join(result.findings[0].evidence)
    assert result.backend_runs == 0


@pytest.mark.parametrize("fault", [backends.scaled, backends.one_element, backends.shifted_row])
def test_a_small_fault_is_not_taken_for_arithmetic_that_cannot_be_probed(tmp_path, fault):
    assert blamed(checked(tmp_path, faulty(named("c2"), fault))) == [["c2"]]


@pytest.mark.parametrize("keep", [None, {"r1", "r2", "y"}, {"y"}])
@pytest.mark.parametrize("format", ["bf16", "float16"])
def test_lower_precision_is_recognised(tmp_path, format, keep):
    result = checked(tmp_path, Stepped(lambda call, _: STEPS[format](call)), keep, allow=format)
    assert [(finding.verdict, finding.kind) for finding in result.findings] == [("imprecise", format)]


def test_float16_sums_are_recognised_and_hide_no_dropped_channel(tmp_path):
    net = graph("g (float16[8,512] x) => (float16[8,16] y) { y = MatMul(x, w) }", w=normal(512, 16, dtype=np.float16))
    feed, step = {"x": normal(8, 512, seed=1, dtype=np.float16)}, summing_in(np.float16)
    (finding,) = checked(tmp_path, Stepped(lambda call, _: step(call)), None, net, feed).findings
    assert (finding.verdict, finding.kind) == ("imprecise", "float16-accumulation")
    assert blamed(checked(tmp_path, faulty(named("y"), dropping(7, axis=1), step), None, net, feed)) == [["y"]]


def test_between_dumped_tensors_the_span_is_named(tmp_path):
    keep = {"r1", "r2", "y"}
    healthy = checked(tmp_path, HEALTHY, keep)
    assert (healthy.verdict, healthy.judged) == ("sound", 10)
    assert "lacks 7 tensors" in healthy.notes[1]
    (finding,) = checked(tmp_path, faulty(named("c2"), backends.scaled), keep).findings
    assert (finding.verdict, sorted(finding.nodes)) == ("wrong", ["c2", "r2", "s"])
    assert "add the tensors c2, s" in finding.evidence[-1]


def test_the_outputs_alone_are_judged(tmp_path):
    assert checked(tmp_path, HEALTHY, {"y"}).verdict == "sound"
    assert checked(tmp_path, faulty(named("c2"), dropping(5, axis=1)), {"y"}).verdict == "wrong"


def test_nodes_after_the_last_dumped_tensor_are_named_as_not_judged(tmp_path):
    result = checked(tmp_path, HEALTHY, {"c1", "r1", "c2"})
    assert (result.verdict, result.judged) == ("sound", 3)


def test_tensors_too_far_apart_are_undecided_and_the_report_says_which_to_add(tmp_path):
    device, feed = Stepped(lambda call, _: STEPS["bf16"](call)), {"x0": normal(20, 24)}
    result = checked(tmp_path, device, {"x40"}, deep(40), feed, allow="bf16")
    assert result.exit_code == 3
    assert "; add " in result.findings[-1].cause


def test_tensors_may_be_flat_or_in_another_type(tmp_path):
    tensors = HEALTHY.run(expose(convnet()), FEED).outputs[0]
    np.savez(tmp_path / "dump.npz", other=np.ones(2), **{name: x.ravel().astype(">f8") for name, x in tensors.items()})
    (result,) = ulpine.check(to_proto(convnet()), f"dump:{tmp_path / 'dump.npz'}", inputs=FEED).results
    assert (result.verdict, result.judged) == ("sound", 10)
    assert "no tensors named 'other'" in result.notes[-1]


def test_the_repro_takes_the_devices_outputs(tmp_path):
    device = faulty(named("c2"), backends.scaled)
    folder = Path(checked(tmp_path, device, out=tmp_path / "out").findings[0].repro)
    command = [sys.executable, str(folder / "repro.py")]
    assert subprocess.run(command, capture_output=True, check=False).returncode == 2
    np.savez(folder / "outputs.npz", c2=np.load(tmp_path / "dump.npz")["c2"])
    assert subprocess.run(command, capture_output=True, check=False).returncode == 1


@pytest.mark.parametrize(
    ("held", "inputs", "words"),
    [
        ({"z": np.ones(3)}, {"x": np.ones(3, np.float32)}, "holds no tensor that"),
        ({"y": np.ones(3)}, None, "pass 'x' with --inputs"),
        ({"x": np.zeros(3), "y": np.zeros(3)}, {"x": np.ones(3, np.float32)}, "another input"),
    ],
)
def test_a_dump_that_does_not_belong_to_the_model_is_refused(tmp_path, held, inputs, words):
    np.savez(tmp_path / "dump.npz", **held)
    with pytest.raises(ulpine.UsageError, match=words):
        ulpine.check(
            model("g (float[3] x) => (float[3] y) { y = Relu(x) }"), f"dump:{tmp_path / 'dump.npz'}", inputs=inputs
        )


def check_dump(tmp_path, net, tensors, feed, **options):
    np.savez(tmp_path / "dump.npz", **tensors)
    return ulpine.check(to_proto(net), f"dump:{tmp_path / 'dump.npz'}", inputs=feed, **options).results[0]


def test_labels_alone_prove_nothing_and_a_flipped_one_accuses_no_one(tmp_path):
    net = graph("g (float[256,32] x) => (y) { s = MatMul(x, w)\n y = ArgMax<axis=1>(s) }", w=normal(32, 16))
    feed, device = {"x": normal(256, 32, seed=1)}, Stepped(lambda call, _: STEPS["bf16"](call))
    labels = [one.run(net, feed).outputs[0] for one in (HEALTHY, device)]
    assert (labels[0]["y"] != labels[1]["y"]).any()
    assert [check_dump(tmp_path, net, tensors, feed).verdict for tensors in labels] == ["undecided"] * 2


def test_the_branch_that_the_device_took_is_judged(tmp_path):
    net = graph(
        """g (float[4,8] x) => (float[4,8] y) {
            m = ReduceMax<keepdims=0>(x)
            c = Greater(m, zero)
            y = If(c) <then_branch = t () => (float[4,8] p) { [dense] p = MatMul(x, w) },
                       else_branch = e () => (float[4,8] n) { n = Neg(x) }>
        }""",
        w=normal(8, 8),
        zero=np.float32(0),
    )
    feed = {"x": normal(4, 8, seed=1)}
    right = feed["x"] @ net.weights["w"]
    tensors = {"m": feed["x"].max(), "c": np.True_, "p": 2 * right, "y": 2 * right}
    assert blamed(check_dump(tmp_path, net, tensors, feed)) == [["dense"]]
    tf32 = Stepped(lambda call, _: STEPS["tf32"](call)).run(net, feed).outputs[0]
    assert check_dump(tmp_path, net, tf32, feed, allow="tf32").exit_code == 0


def test_sequences_are_read_stacked_or_by_element(tmp_path):
    net = graph("g (float[3,4] x) => (y) { s = SplitToSequence(x)\n y = ConcatFromSequence<axis=0>(s) }")
    feed = {"x": normal(3, 4)}
    parts = np.split(feed["x"], 3)
    for sequence in ({"s": parts}, {f"s.{index}": part for index, part in enumerate(parts)}):
        result = check_dump(tmp_path, net, {**sequence, "y": feed["x"]}, feed)
        assert (result.verdict, result.judged) == ("sound", 2)


def test_an_output_under_another_name_is_no_pass(tmp_path):
    tensors = HEALTHY.run(expose(convnet()), FEED).outputs[0]
    assert check_dump(tmp_path, convnet(), {"c1": tensors["c1"], "y:0": tensors["y"]}, FEED).verdict == "undecided"
    with pytest.raises(ulpine.UsageError, match="not a tensor of numbers"):
        check_dump(tmp_path, convnet(), {"c1": tensors["c1"].view("V4")}, FEED)


class Saving:
    """A float32 device whose tensors are rounded only as they are written."""

    def __init__(self, format):
        self.format = format

    def run(self, graph, feed):
        tensors = HEALTHY.run(graph, feed).outputs[0]
        return Run([{name: self.format.round(x) if x.dtype == np.float32 else x for name, x in tensors.items()}])


@pytest.mark.parametrize("keep", [None, {"m", "y"}])
@pytest.mark.parametrize("format", [BFLOAT16, FLOAT16], ids=lambda format: format.name)
@pytest.mark.parametrize("last", ["y = QuantizeLinear(t, scale)", "v, y = TopK(t, k)", "y = Cast<to=7>(u)"])
def test_a_step_behind_a_tensor_that_was_saved_in_16_bits_is_not_accused(tmp_path, last, format, keep):
    text = f"g (float[9,16] x) => (y) {{ m = MatMul(x, w)\n t = Sigmoid(m)\n u = Div(t, scale)\n {last} }}"
    net = graph(text, w=normal(16, 300) / 4, scale=np.float32(1 / 200), k=np.int64([100]))
    result = checked(tmp_path, Saving(format), keep, net, {"x": normal(9, 16, seed=1)}, allow=format.name)
    assert blamed(result) == []
    assert keep or result.exit_code == 0


@pytest.mark.parametrize(("factor", "guilty"), [(1, []), (0, [["h"]]), (-1, [["h"]])])
def test_the_last_step_of_an_lstm_in_bf16_is_judged(tmp_path, factor, guilty):
    def edit(y):
        y[-1] *= factor

    text = "g (float[30,2,6] x) => (y) { h = LSTM<hidden_size=8>(x, w, r)\n y = MatMul(h, v) }"
    net = graph(text, w=normal(1, 32, 6) * 0.4, r=normal(1, 32, 8, seed=1) * 0.4, v=normal(8, 5))
    device = faulty(named("h"), backends.editing(edit), STEPS["bf16"])
    result = checked(tmp_path, device, None, net, {"x": normal(30, 2, 6, seed=2)}, allow="bf16")
    assert (blamed(result), result.exit_code) == (guilty, int(factor != 1))
    assert "is ignored" not in result.findings[0].cause


def test_a_saturated_output_proves_nothing_of_the_nodes_before_it(tmp_path):
    text = "g (float[1,16] x) => (y) { m = MatMul(x, w)\n z = Add(m, b)\n y = Sigmoid(z) }"
    net, feed = graph(text, w=normal(16, 4) / 4, b=np.float32([30] * 4)), {"x": normal(1, 16, seed=1)}
    assert checked(tmp_path, HEALTHY, {"y"}, net, feed).verdict == "undecided"


def test_a_span_may_end_in_a_mask_that_float16_holds_at_its_end(tmp_path):
    text = "g (float[2,8] x, float[2,8] k) => (y) { i = Sub(one, k)\n b = Mul(i, low)\n m = MatMul(x, w)\n"
    net = graph(text + "s = Add(m, b)\n y = Softmax(s) }", w=normal(8, 8), one=np.float32(1), low=np.finfo("f").min)
    feed, device = {"x": normal(2, 8), "k": np.float32(np.tri(2, 8, 4))}, Stepped(lambda c, _: STEPS["float16"](c))
    assert checked(tmp_path, device, {"b", "m", "s", "y"}, net, feed, allow="float16").exit_code == 0


def test_a_loops_result_may_be_saved_flat_and_wide(tmp_path):
    body = "b (int64 i, bool c, float16[n,8] h) => (bool d, float16[n,8] t) { d = Identity(c)\n t = Tanh(h) }"
    net = graph(f"g (float16[n,8] x) => (y) {{ y = Loop<body = {body}>(n, go, x) }}", n=np.int64(3), go=np.True_)
    feed = {"x": normal(2, 8).astype(np.float16)}
    np.savez(tmp_path / "dump.npz", y=np.float32(HEALTHY.run(net, feed).outputs[0]["y"]).ravel())
    assert ulpine.check(to_proto(net), f"dump:{tmp_path / 'dump.npz'}", inputs=feed).verdict == "sound"


def test_a_dump_of_other_token_ids_is_refused(tmp_path):
    net = graph("g (int64[2] ids) => (y) { y = Gather(w, ids) }", w=normal(3000, 2))
    np.savez(tmp_path / "dump.npz", ids=[2999, 7], y=net.weights["w"][[2999, 7]])
    with pytest.raises(ulpine.UsageError, match="another input 'ids'"):
        ulpine.check(to_proto(net), f"dump:{tmp_path / 'dump.npz'}", inputs={"ids": np.int64([2999, 8])})
