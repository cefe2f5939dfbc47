"""The `torch` backend, on the CPU."""

import ast
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

import ulpine
from tests.backends.support import python
from tests.support.allowances import name_of, score, single
from tests.support.backends import Sabotaged, scaled
from tests.support.conformance import NOISE, OVERHANG, RANDOM, Excuse
from tests.support.graphs import graph, model, normal
from tests.support.judging import blamed, convnet, judge
from tests.support.node_tests import node_tests
from ulpine.backends import open_program
from ulpine.backends.adapters import adapter_for
from ulpine.backends.on_torch import source
from ulpine.backends.on_torch.interpreter import flags_set
from ulpine.backends.on_torch.rule import RULES
from ulpine.backends.spec import parse
from ulpine.errors import BackendError, UnsupportedError, UsageError
from ulpine.graph.cases import case_graphs
from ulpine.graph.cut import expose
from ulpine.graph.save import save
from ulpine.ops import records

OPERATORS = {op for family in source.families().values() for op in family}
WITH_RULES = {name_of(record): record for record in records().values() if name_of(record) in OPERATORS and record.cases}
PYTORCHS_OWN = (
    Excuse(r"attention_4d(_causal)?_fp16(_expanded)?", "It rounds to float16 at other steps."),
    Excuse(r"logsoftmax_small_log_probability_.*|sce_small_loss_.*", "It takes the logarithm of a sum near 1."),
    Excuse(r"geglu(_approximate_none|_float16)?(_expanded)?", "With AVX-512, 1 + erf cancels in Gelu's far tail."),
    Excuse(r"reduce_log_sum_exp_float16_large_sum", "Its sum overflows in float16."),
)


def run(built, feed):
    return open_program("torch", built).run(feed)


@pytest.mark.parametrize("name", WITH_RULES)
def test_each_rule_computes_its_records_cases(name, real):
    computed = 0
    for seed in range(3):
        for case, feed in case_graphs(WITH_RULES[name], seed):
            try:
                outputs = run(case, feed)
            except UnsupportedError:
                continue
            computed += 1
            assert [y.dtype for y in outputs.values()] == [port.dtype for port in case.outputs]
            # The judge knows more than one allowance does, such as float16 partial results.
            assert score(case, feed, list(outputs.values())) <= 1 or judge(case, real("torch"), feed).verdict == "sound"
    assert computed >= 3


def test_onnxs_node_tests_pass_or_are_refused():
    passed, missed = 0, {}
    for name, test in node_tests().items():
        try:
            outputs = run(test.graph, test.feed)
        except UnsupportedError:
            continue
        difference = test.difference(outputs[port.name] for port in test.graph.outputs)
        passed += not difference
        if difference and not any(excuse.covers(name) for excuse in (RANDOM, NOISE, OVERHANG, *PYTORCHS_OWN)):
            missed[name] = difference
    assert missed == {}
    assert passed > 1700


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "kernel"),
    [
        ("Conv", [normal(1, 2, 5, 5), normal(3, 2, 3, 3)], {"pads": [1, 1, 1, 1]}, "conv2d"),
        ("LayerNormalization", [normal(2, 5), normal(5)], {}, "layer_norm"),
        ("AveragePool", [normal(1, 2, 5, 5)], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}, "avg_pool2d"),
        ("Resize", [normal(1, 2, 5, 5), None, np.float32([1, 1, 2, 2])], {"mode": "linear"}, "interpolate"),
    ],
)
def test_the_usual_forms_reach_pytorchs_kernels_unpadded(op, operands, attrs, kernel):
    called = []

    class Listening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            called.append(function.__name__)
            return function(*arguments, **keywords or {})

    with Listening():
        run(*single(op, *operands, **attrs))
    assert kernel in called
    assert "pad" not in called


def test_what_has_no_rule_is_refused_by_name_even_in_a_body(real):
    inner = "then_branch = t () => (float[2] a) { a = example.Mystery(x) }"
    other = "else_branch = e () => (float[2] b) { b = Neg(x) }"
    branching = graph(f"g (bool c, float[2] x) => (float[2] y) {{ y = If <{inner}, {other}> (c) }}")
    with pytest.raises(UnsupportedError, match=r"^unsupported: .* no rule for example\.Mystery$"):
        real("torch").run(branching, {"c": np.array(False), "x": normal(2)})


def test_a_form_without_a_kernel_leaves_the_check_undecided(real):
    case, feed = single("GRU", normal(2, 1, 3), normal(1, 6, 3), normal(1, 6, 2), hidden_size=2)
    result = judge(case, real("torch"), feed)
    assert (result.verdict, result.judged) == ("undecided", 0)
    assert result.findings[0].cause == "unsupported: GRU (node GRU): linear_before_reset=0"


def test_a_refusal_does_not_cost_a_gpu_its_worker(real, monkeypatch):
    backend = real("torch")
    monkeypatch.setattr(backend._adapter, "fragile", True)
    with pytest.raises(UnsupportedError):
        backend.run(*single("Mystery", normal(2), domain="example"))
    assert backend._worker.alive


def test_a_kernels_error_names_the_node():
    with pytest.raises(BackendError, match=r"^Add \(node Add\): ") as caught:
        run(*single("Add", normal(2), normal(3)))
    assert not isinstance(caught.value, UnsupportedError)


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "uint64", "bool"]
)
@pytest.mark.parametrize("form", ["raw", "typed", "external"])
def test_weights_are_read_however_they_are_stored(tmp_path, dtype, form):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    weight = np.array([[0, 1, -3], [127, -128, 2**40]]).clip(max=2**40 if dtype.itemsize > 2 else 99).astype(dtype)
    kind = helper.np_dtype_to_tensor_dtype(dtype)
    contents = weight.ravel() if form == "typed" else weight.tobytes()
    tensors = [helper.make_tensor(name, kind, weight.shape, contents, raw=form != "typed") for name in "vw"]
    ports = [helper.make_tensor_value_info("y", kind, None)]
    proto = helper.make_model(helper.make_graph([helper.make_node("Identity", ["w"], ["y"])], "g", [], ports, tensors))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=form == "external", size_threshold=0)
    y = ulpine.Session(tmp_path / "m.onnx", on="torch").run({})["y"]
    assert (y.dtype, y.tolist()) == (dtype, weight.tolist())


def test_a_type_that_pytorch_lacks_is_refused():
    with pytest.raises(UnsupportedError, match="element type"):
        run(*single("Cast", normal(2), to=TensorProto.INT4))


def test_a_session_gives_away_no_weight_and_leaves_pytorchs_settings_alone():
    proto = model("g () => (float[2] y) { y = Identity(w) }", w=np.float32([1, 2]))
    session = ulpine.Session(proto, on="torch,mkldnn=off")
    session.run({})["y"][0] = 9
    assert session.run({})["y"].tolist() == [1, 2]
    assert session.identity.settings == ("mkldnn=off",)
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", ["tf32 in convolutions only", "benchmark=off"]),
        (",tf32=on", ["tf32=on", "benchmark=off"]),
        (",TF32=off,benchmark=on", ["tf32=off", "benchmark=on"]),
    ],
)
def test_cudas_options_set_pytorchs_flags(monkeypatch, options, settings):
    """The flags exist in a build without CUDA too; only the device is pretended."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "a GPU")
    identity = adapter_for(parse(f"torch:cuda{options}")).start()
    assert identity.settings == (*settings, "half_sums=on", "cudnn=on")
    assert torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32


def test_tf32_can_be_chosen_after_a_program_has_set_fp32_precision():
    script = """
import torch
from ulpine.backends.on_torch.interpreter import flags_set
holders = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
torch.backends.fp32_precision = "tf32"
holders[1].fp32_precision = "ieee"
for wanted in (True, False):
    with flags_set({"cudnn.allow_tf32": wanted, "cuda.matmul.allow_tf32": wanted}):
        print(*(holder.fp32_precision for holder in holders))
print(*(holder.fp32_precision for holder in holders))
torch.backends.fp32_precision = "ieee"
print(holders[0].fp32_precision)
"""
    assert python(script).splitlines() == ["tf32 tf32 tf32", "ieee ieee ieee", "tf32 ieee tf32", "ieee"]


class OnMetal(torch.Tensor):
    """Stands in for a tensor on `mps`: whatever is computed from it is there too, and cannot be float64."""

    is_mps = True

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        result = super().__torch_function__(function, types, arguments, options)
        if isinstance(result, torch.Tensor) and result.as_subclass(torch.Tensor).dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64")
        return result


def test_no_rule_hands_metal_float64_of_its_own_accord(monkeypatch):
    def on_metal(rule):
        return lambda node, *given: rule(node, *(x.as_subclass(OnMetal) if torch.is_tensor(x) else x for x in given))

    codes = np.arange(4, dtype=np.uint8).reshape(1, 1, 2, 2)
    text = """g (float[1,1,2,2] x, uint8[1,1,2,2] q, int32[1,1,2,2] i) => (float y) {
        y = Pow(x, two)  a = Pow(x, odd)  b = Pow(i, half)  c = MatMulInteger(q, q)  d = ConvInteger(q, q)
        e = QLinearMatMul(q, half, z, q, half, z, half, z)  f = QLinearConv(q, half, z, q, half, z, half, z)
        g = ReduceL2(i)  h = ReduceLogSum(i)  j = ReduceLogSumExp(i) }"""
    whole = expose(graph(text, two=np.int64(2), odd=np.int64(2**24 + 1), half=np.float32(0.5), z=np.uint8(0)))
    feed = {"x": codes.astype(np.float32) / 3 - 1, "q": codes, "i": codes.astype(np.int32)}
    expected = open_program("numpy", whole).run(feed)
    program = open_program("torch", whole)
    for node in whole.nodes:
        monkeypatch.setitem(RULES, node.op, on_metal(RULES[node.op]))
    outputs = program.run(feed)
    assert outputs.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(outputs[name], value, rtol=1e-6, err_msg=name)


def test_flags_are_restored_after_a_failure():
    with pytest.raises(ZeroDivisionError), flags_set({"cudnn.benchmark": True}):
        raise ZeroDivisionError
    assert not torch.backends.cudnn.benchmark


def test_remedies_turn_off_only_what_is_on():
    remedies = adapter_for(parse("torch:cuda:1,tf32=off,benchmark=on,half_sums=off")).remedies()
    assert [remedy.spec for remedy in remedies] == [
        "torch:cuda:1,tf32=off,half_sums=off,benchmark=off",
        "torch:cuda:1,tf32=off,benchmark=on,half_sums=off,cudnn=off",
        "torch",
    ]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("torch:tpu", "no device 'tpu'"),
        ("torch,tf32=off", "torch:cpu has no option 'tf32'"),
        ("torch:cuda,tf32=maybe", "choose from on, off"),
        ("torch:cuda:63", "finds no device cuda:63"),
    ],
)
def test_a_bad_spec_gets_one_sentence(spec, words):
    with pytest.raises(UsageError, match=words):
        open_program(spec, convnet())


def test_a_network_is_sound_and_a_small_fault_in_it_is_caught(real):
    healthy = judge(convnet(), real("torch"))
    assert (healthy.verdict, healthy.judged) == ("sound", 10)
    sabotaged = Sabotaged(real("torch"), "c2", scaled)
    sabotaged.remedies = tuple
    assert blamed(judge(convnet(), sabotaged)) == [["c2"]]


def test_the_repro_script_needs_only_numpy_and_pytorch(tmp_path, real):
    network, x = replace(convnet(), source=None), normal(1, 3, 14, 14)
    save(network, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", x)
    script = real("torch").script(network)
    barred = "import sys\nsys.modules.update(dict.fromkeys(['ulpine', 'onnx', 'google', 'ml_dtypes']))\n"
    driver = "np.save('y.npy', run('model.onnx', {'x': np.load('x.npy')})['y'])"
    (tmp_path / "repro.py").write_text(barred + script + driver, encoding="utf-8")
    subprocess.run([sys.executable, "repro.py"], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), run(network, {"x": x})["y"], atol=1e-6)
    assert "conv_transpose" in script
    assert "pack_padded_sequence" not in script


def test_the_joined_source_is_whole_and_defines_each_name_once():
    whole, names = source.joined(), Counter()
    for statement in ast.parse(whole).body:
        targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
        names.update(filter(None, (getattr(target, "id", getattr(target, "name", "")) for target in targets)))
    assert [name for name, count in names.items() if count > 1] == []
    assert not re.search(r"(from|import) ulpine", whole)
    scope = {"__name__": "__main__"}
    exec(whole, scope)
    adapter_for(parse("torch")).start()
    assert scope["RULES"].keys() == RULES.keys() == OPERATORS
