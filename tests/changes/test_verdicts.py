"""Each verdict of `compare`, on changes written by hand."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ulpine
from benchmarks.changes import tools
from tests.support.backends import editing, faulty
from tests.support.changes import compared, through, weights
from tests.support.graphs import model, normal
from ulpine.explain.agreement import agreement

pytestmark = pytest.mark.filterwarnings("ignore")
W, V, B = weights(32, 32, seed=1), weights(32, 8, seed=2), normal(32, seed=3)


def mlp(middle="a = Add(p, b)\n r = Relu(a)", first="p = MatMul(x, w)", opset=21, **changed):
    text = f"g (float[n,32] x) => (float[n,8] y) {{ {first}\n {middle}\n s = MatMul(r, v)\n y = Tanh(s) }}"
    return model(text, opset, **{"w": W, "v": V, "b": B, **changed})


def renamed(proto):
    def new(name):
        return name if name in ("x", "y") else f"t{sum(map(ord, name))}"

    for node in proto.graph.node:
        node.name, node.input[:], node.output[:] = f"n{new(node.name)}", map(new, node.input), map(new, node.output)
    for tensor in proto.graph.initializer:
        tensor.name = new(tensor.name)
    return proto


def quantised(weight, scale=None):
    scale = np.float32(np.abs(weight).max() / 127) if scale is None else scale
    return np.rint(weight / scale).astype(np.int8), scale


@pytest.mark.parametrize(
    "changed",
    [
        mlp("r = Relu(p)", "p = Gemm<transB=1>(x, w, b)", w=W.T.copy()),
        mlp("a = Add(p, b)\n r = Relu(a)", w=W * 3, b=B * 3, v=V / 3),
        mlp("a = Add(b, p)\n r = Max(a, zero)", zero=np.float32(0)),
    ],
    ids=["fused", "a factor moved", "other operators"],
)
def test_another_way_to_the_same_function_is_sound(changed):
    result = compared(mlp(), renamed(changed))
    assert (result.verdict, result.judged) == ("sound", len(result.nodes))
    assert result.sensitivity < 1e-3


@pytest.mark.parametrize(
    ("changed", "node", "original_node", "words"),
    [
        (mlp("a = Sub(p, b)\n r = Relu(a)"), "a", "a", "Sub stands for the original's Add"),
        (mlp("r = Relu(p)"), "r", "a", "Add is missing"),
        (mlp("a = Add(p, b)\n r = Identity(a)"), "r", "r", "Relu"),
        (mlp(b=0 * B), "a", "a", "constant"),
        (mlp(w=W * np.float32(1.0002)), "p", "p", "1.0002"),
        (mlp(w=W.T.copy()), "p", "p", "transposed"),
        (mlp("r = Relu(p)", "p = Gemm<transB=1, beta=0.5>(x, w, b)", w=W.T.copy()), "p", "a", "Gemm"),
    ],
)
def test_a_changed_function_is_named_in_both_files_without_the_help_of_names(changed, node, original_node, words):
    (finding,) = compared(mlp(), renamed(changed)).findings
    assert (finding.verdict, finding.nodes[0]) == ("wrong", f"nt{ord(node)}")
    assert original_node in finding.original_nodes
    assert words in finding.cause


def test_two_changes_are_both_found():
    findings = compared(mlp(), mlp(w=W * 2, v=-V)).findings
    assert [finding.nodes for finding in findings] == [["p"], ["s"]]


def test_a_small_fault_does_not_hide_in_the_noise_of_quantisation():
    codes, scale = quantised(W)
    first = "w = DequantizeLinear(codes, scale)\n p = MatMul(x, w)"

    def changed(factor):
        proto = mlp(first=first, codes=codes, scale=scale * np.float32(factor))
        del proto.graph.initializer[0]
        return proto

    healthy = compared(mlp(), changed(1), allow="int8")
    assert (healthy.verdict, healthy.exit_code, healthy.findings[0].original_nodes) == ("imprecise", 0, ("p",))
    assert compared(mlp(), changed(1.02), allow="int8", require="cosine=0.5").exit_code == 1


def test_weights_that_were_rescaled_before_they_were_quantised_are_only_imprecise():
    """As SmoothQuant and AWQ do."""
    factors = np.exp(normal(32, seed=5) / 3)
    codes, scale = quantised(W * factors[:, None])
    first = "smooth = Div(x, f)\n q = DequantizeLinear(codes, scale)\n p = MatMul(smooth, q)"
    assert compared(mlp(), mlp(first=first, f=factors, codes=codes, scale=scale)).verdict == "imprecise"


def test_a_bias_that_makes_up_for_quantisation_is_no_fault_but_a_lost_one_is():
    codes, scale = quantised(W)
    x = normal(16, 32) + 1
    correction = (x @ (W - codes * scale)).mean(0)
    first = "q = DequantizeLinear(codes, scale)\n p = MatMul(x, q)"
    for bias, verdict in ((B + correction, "imprecise"), (0 * B, "wrong"), (B * np.float32(1.05), "wrong")):
        changed = mlp(first=first, codes=codes, scale=scale, b=bias.astype(np.float32))
        assert compared(mlp(), changed, inputs={"x": x}).verdict == verdict


def norm():
    text = """g (float[n,32] x) => (float[n,8] y) { square = Mul(x, x)\n mean = ReduceMean<axes=[1]>(square)
        root = Sqrt(mean)\n unit = Div(x, root)\n y = MatMul(unit, v) }"""
    return model(text, 17, v=V)


def test_an_overflow_that_this_cpu_hides_is_found_on_the_one_sample_that_has_it(real, tmp_path):
    samples = [{"x": normal(2, 32, seed=seed) * (300 if seed == 7 else 1)} for seed in range(12)]
    changed = through(tools.float16, norm(), tmp_path)
    result = compared(norm(), changed, real("onnxruntime"), samples=samples, out=tmp_path)
    first = result.findings[0]
    assert (first.verdict, first.nodes, first.original_nodes) == ("model-fault", ["square"], ("square",))
    assert (first.sample, min(sample.cosine for sample in result.samples) > 0.999) == ("sample 7", True)
    assert subprocess.run([sys.executable, Path(first.repro, "repro.py")], capture_output=True).returncode == 1
    assert compared(norm(), changed, real("onnxruntime"), samples=samples[:7]).verdict == "imprecise"


def test_an_underflow_that_makes_nan_is_the_models_fault(tmp_path):
    result = compared(norm(), through(tools.float16, norm(), tmp_path), inputs={"x": normal(2, 32) * 1e-5})
    assert (result.verdict, result.findings[0].nodes) == ("model-fault", ["unit"])


def test_a_size_that_a_tool_froze_is_found_without_inputs(real):
    def changed(size):
        return mlp("a = Add(p, b)\n m = Relu(a)\n r = Reshape(m, size)", size=np.int64([size, 32]))

    assert compared(mlp(), changed(-1), real("onnxruntime")).verdict == "sound"
    frozen = compared(mlp(), changed(1), real("onnxruntime"))
    assert (frozen.verdict, frozen.findings[0].nodes[0]) == ("wrong", "r")


def branching(other):
    return model(
        f"""g (float[n,32] x, bool c) => (float[n,32] y) {{ y = If(c) <
            then_branch = t () => (float[n,32] a) {{ a = MatMul(x, w) }},
            else_branch = e () => (float[n,32] b) {{ b = {other}(x) }} > }}""",
        w=W,
    )


def test_a_change_in_either_branch_is_found():
    samples = [{"x": normal(2, 32), "c": np.array(c)} for c in (True, True, False)]
    assert compared(branching("Tanh"), branching("Tanh"), samples=samples).verdict == "sound"
    assert compared(branching("Tanh"), branching("Erf"), samples=samples).verdict == "wrong"
    assert compared(branching("Tanh"), branching("Erf")).verdict == "wrong"
    untaken = compared(branching("Tanh"), branching("Erf"), samples=samples[:2])
    assert untaken.verdict != "sound" or "branch" in untaken.untried[0]


def test_the_repro_fails_until_the_change_is_undone(real, tmp_path):
    (finding,) = compared(mlp(), mlp(b=B * 2), real("onnxruntime"), out=tmp_path).findings
    folder = Path(finding.repro)

    def exit_code():
        return subprocess.run([sys.executable, folder / "repro.py"], capture_output=True).returncode

    assert exit_code() == 1
    (folder / "original.onnx").replace(folder / "model.onnx")
    assert exit_code() == 0


def test_a_backends_fault_on_the_changed_model_is_no_pass_and_is_laid_on_the_backend():
    backend = faulty(lambda node, graph: node.op == "Max", editing(lambda y: y * 1.1))
    (finding,) = compared(mlp(), mlp("a = Add(p, b)\n r = Max(a, zero)", zero=np.float32(0)), backend).findings
    assert (finding.verdict, finding.nodes, "backend's doing" in finding.evidence[0]) == ("undecided", ["r"], True)


def test_an_operator_that_nothing_can_run_is_undecided():
    changed = mlp("a = Add(p, b)\n r = com.microsoft.Mystery(a)")
    assert compared(mlp(), changed).verdict == compared(changed, mlp()).verdict == "undecided"


def test_an_unreadable_sample_is_named_and_is_no_pass(tmp_path):
    np.savez(tmp_path / "a.npz", x=normal(2, 32))
    (tmp_path / "b.npz").write_bytes(b"cut")
    (finding,) = compared(mlp(), mlp(), samples=tmp_path).findings
    assert (finding.verdict, finding.sample) == ("undecided", "b.npz")


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ("(float[n,32] z) => (float[n,32] y) { y = Relu(z) }", "inputs do not match: only the original has 'x'"),
        ("(float[n,31] x) => (float[n,31] y) { y = Relu(x) }", r"'x' is float32 \[n, 32\] in the original"),
        ("(float[n,32] x) => (int64[n,8] y) { y = ArgMax(x) }", "outputs do not match"),
    ],
)
def test_models_that_do_not_match_get_one_sentence(header, words):
    with pytest.raises(ulpine.UsageError, match=words):
        compared(mlp(), model(f"g {header}"))


def test_the_command_writes_reports_that_open_again(tmp_path):
    onnx.save(mlp(), tmp_path / "a.onnx")
    onnx.save(mlp(b=-B), tmp_path / "b.onnx")
    command = [sys.executable, "-m", "ulpine", "compare", "a.onnx", "b.onnx", "--on", "numpy"]
    options = ["--json", "r.json", "--html", "r.html", "--markdown", "r.md"]
    shown = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert (shown.returncode, "does not compute what a.onnx does" in shown.stdout) == (1, True)
    (finding,) = ulpine.Report.from_json((tmp_path / "r.json").read_text()).findings
    assert (finding.nodes, finding.original_nodes) == (["a"], ("a",))
    assert all(finding.cause[:14] in (tmp_path / name).read_text(encoding="utf-8") for name in ("r.html", "r.md"))


def test_the_same_function_in_a_formula_that_cancels_is_imprecise():
    header = "g (float[4,32] x) => (float[4,1] y) { far = Add(x, offset)\n mean = ReduceMean<axes=[1]>(far)\n"
    stable = "d = Sub(far, mean)\n s = Mul(d, d)\n y = ReduceMean<axes=[1]>(s) }"
    weak = "s = Mul(far, far)\n m = ReduceMean<axes=[1]>(s)\n mm = Mul(mean, mean)\n y = Sub(m, mm) }"
    original, changed = (model(header + body, 17, offset=np.float32(300)) for body in (stable, weak))
    (finding,) = compared(original, changed).findings
    assert (finding.verdict, finding.kind, "y" in finding.nodes) == ("imprecise", "weak-formula", True)


@pytest.mark.parametrize(
    ("changed", "kind"),
    [
        (mlp(w=W.astype(np.float16).astype(np.float32)), "float16"),
        (mlp(w=np.multiply(*quantised(W, np.abs(W).max(0) / 127), dtype=np.float32)), "int8"),
        (
            mlp(first="f = Cast<to=1>(c)\n q = Mul(f, t)\n p = MatMul(x, q)", c=quantised(W)[0], t=quantised(W)[1]),
            "int8",
        ),
    ],
)
def test_weights_that_were_rounded_without_a_quantised_operator_are_imprecise(changed, kind):
    assert [(f.verdict, f.kind, f.nodes[0]) for f in compared(mlp(), changed).findings] == [("imprecise", kind, "p")]


def test_noise_of_the_size_of_a_rounding_is_no_rounding():
    assert compared(mlp(), mlp(w=W + normal(32, 32, seed=9) * 1e-3)).verdict == "wrong"


def test_a_mask_that_float16_shrinks_is_still_one(tmp_path):
    text = "g (float[2,32] x) => (float[2,32] logits) { p = MatMul(x, w)\n logits = Where(keep, p, lowest) }"
    original = model(text, 17, w=W, keep=np.arange(32) < 20, lowest=np.finfo(np.float32).min)
    assert compared(original, through(tools.float16, original, tmp_path)).verdict == "imprecise"


def test_outputs_that_are_no_plain_results_are_compared_too():
    def several(second):
        text = "g (float[2,32] x) => (float[2,32] x, float[32] b, seq(float[]) parts, int64[2,1] best) {"
        return model(f"{text} r = {second}(x)\n parts = SequenceConstruct(x, r)\n best = ArgMax<axis=1>(x) }}", b=B)

    assert compared(several("Relu"), several("Relu")).verdict == "sound"
    assert compared(several("Relu"), several("Abs")).findings[0].nodes[0] == "r"


def test_a_limit_that_usual_values_do_not_reach_is_tried_without_inputs():
    original = mlp("a = Add(p, b)\n r = Clip(a, zero, six)", zero=np.float32(0), six=np.float32(6))
    assert compared(original, mlp()).findings[0].nodes == ["r"]


def test_a_zero_point_that_is_off_by_one_is_wrong():
    codes, scale = quantised(W)
    changed = mlp(first="q = DequantizeLinear(c, t, z)\n p = MatMul(x, q)", c=codes, t=scale, z=np.int8(1))
    assert compared(mlp(), changed).verdict == "wrong"


def test_a_constant_that_became_infinite_is_an_overflow():
    header = "g (float[2,32] x) => (float[2,32] y) {"
    changed = model(header + "h = Cast<to=10>(x)\n k = Div(h, c)\n y = Cast<to=1>(k) }", c=np.float16(np.inf))
    first = compared(model(header + "y = Div(x, c) }", c=np.float32(1e5)), changed).findings[0]
    assert (first.verdict, first.nodes[0]) == ("model-fault", "k")


def test_weights_that_are_quantised_inside_a_loop_are_imprecise():
    def looping(product, **more):
        body = f"k2 = Identity(k)\n {product}\n o = Tanh(p)"
        loop = f"y = Loop(n, c, x)<body=b (int64 i, bool k, float[2,32] s) => (bool k2, float[2,32] o) {{ {body} }}>"
        return model(f"g (float[2,32] x) => (float[2,32] y) {{ {loop} }}", n=np.int64(3), c=np.True_, **more)

    (codes, scale), original = quantised(W), looping("p = MatMul(s, w)", w=W)
    for factor, verdict in ((1, "imprecise"), (1.5, "wrong")):
        changed = looping("w = DequantizeLinear(q, t)\n p = MatMul(s, w)", q=codes, t=scale * np.float32(factor))
        assert compared(original, changed).verdict == verdict


def test_outputs_that_are_nan_in_both_models_prove_nothing():
    middle = "a = Add(p, b)\n r = Log(a)"
    assert compared(mlp(middle), mlp(middle, v=-V)).verdict == "undecided"


@pytest.mark.parametrize("tool", [tools.onnxscript, tools.float16, tools.dynamic])
def test_a_changed_row_of_a_table_is_found_though_no_sample_reads_it(tmp_path, tool):
    def embedding(table):
        return model("g (int64[2,3] ids) => (float[2,3,32] y) { e = Gather(table, ids)\n y = Tanh(e) }", table=table)

    damaged, feed = W * (np.arange(32) != 30)[:, None], {"ids": np.arange(6).reshape(2, 3)}
    assert compared(embedding(W), through(tool, embedding(W), tmp_path), inputs=feed).verdict != "wrong"
    first = compared(embedding(W), through(tool, embedding(damaged), tmp_path), inputs=feed).findings[0]
    assert (first.verdict, first.original_nodes, "1 row: 30" in first.cause) == ("wrong", ("e",), True)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_the_top_1_of_a_map_of_scores_is_taken_along_its_classes(axes):
    scores = normal(1, 5, 8, 8) + 100 * np.arange(8)
    swapped = scores[:, ::-1]
    changed = np.count_nonzero(scores.argmax(1) != swapped.argmax(1))
    found = agreement("logits", swapped.transpose(axes), scores.transpose(axes))
    assert (found.rows, found.changed) == (64, changed)
