import ml_dtypes
import numpy as np
import pytest

import ulpine
from tests.backends.support import EXAMPLE, RELU, X, assert_same, program
from tests.support.graphs import graph, model, normal
from ulpine.backends.adapters.command import split
from ulpine.errors import BackendError, CrashError
from ulpine.graph.cut import expose
from ulpine.graph.proto import from_proto

PRELUDE = "import sys, numpy as np\nmodel, inputs, outputs = sys.argv[1:]\n"


@pytest.mark.parametrize(
    ("line", "windows", "words"),
    [
        (r'"C:\My Tools\run.exe" C:\it\'s {model}', True, [r"C:\My Tools\run.exe", r"C:\it\'s", "{model}"]),
        (r"./my\ run 'a b' #1 $HOME;ls", False, ["./my run", "a b", "#1", "$HOME;ls"]),
    ],
)
def test_splitting(line, windows, words):
    assert split(line, windows=windows) == words


def test_any_name_reaches_the_example_runner_and_comes_back(opened, scratch):
    proto = model("g (float[3] a) => (float[3] d) { b = Neg(a) c = Relu(b) d = Neg(c) }")
    names = {"a": "file", "b": "/layer.0/../out:0", "c": "c.npy", "d": "größe {model}"}
    for node in proto.graph.node:
        node.input[0], node.output[0] = names[node.input[0]], names[node.output[0]]
    proto.graph.input[0].name, proto.graph.output[0].name = names["a"], names["d"]
    outputs = opened(EXAMPLE).run(expose(from_proto(proto)), {"file": X}).outputs[0]
    assert_same(outputs, {names["b"]: -X, names["c"]: np.maximum(-X, 0), names["d"]: np.minimum(X, 0)})


def test_strings_travel_without_pickle(opened):
    words = np.array(["a", "ü b"], object)
    run = opened(EXAMPLE).run(graph("g (string[2] x) => (string[2] y) { y = Identity(x) }"), {"x": words})
    assert_same(run.outputs[0], {"y": words})


def test_the_model_is_one_valid_file_with_typed_outputs(opened, tmp_path):
    checker = """
import onnx
proto = onnx.load_from_string(open(model, "rb").read())
onnx.checker.check_model(proto, full_check=True)
np.savez(outputs, **{port.name: np.array(port.type.tensor_type.elem_type) for port in proto.graph.output})
"""
    text = "g (float[2000] x) => (bool[2000] y) { a = Add(x, w) n = Shape(a) y = Less(a, w) }"
    run = opened(program(tmp_path, PRELUDE + checker)).run(expose(graph(text, w=normal(2000))), {"x": normal(2000)})
    assert {name: int(value) for name, value in run.outputs[0].items()} == {"a": 1, "n": 7, "y": 9}


@pytest.mark.parametrize(
    ("declared", "written", "read"),
    [
        ("float", "np.array([0.1, 2, np.nan])", np.array([0.1, 2, np.nan], np.float32)),
        ("int64", "np.array([1, -2, 3], np.int32)", np.array([1, -2, 3])),
        ("bool", "np.array([1, 0, 1], np.uint8)", np.array([True, False, True])),
        ("int64", "np.array([1, 2.5, 3])", np.array([1, 2.5, 3])),
        ("uint8", "np.array([1, -1, 3], np.int8)", np.array([1, -1, 3], np.int8)),
    ],
)
def test_an_output_is_read_as_its_declared_type_unless_that_hides_a_fault(opened, tmp_path, declared, written, read):
    same = graph(f"g ({declared}[3] x) => ({declared}[3] y) {{ y = Identity(x) }}")
    run = opened(program(tmp_path, PRELUDE + f"np.savez(outputs, y={written})")).run(same, {"x": X})
    np.testing.assert_array_equal(run.outputs[0]["y"], read, strict=True)


@pytest.mark.parametrize("declared", ["float16", "bfloat16"])
def test_a_program_that_computes_16_bit_floats_in_float32_is_sound(opened, tmp_path, declared):
    backend = opened(program(tmp_path, PRELUDE + "np.savez(outputs, y=np.float32(np.load(inputs)['x']) ** 2)"))
    square = model(f"g ({declared}[64] x) => ({declared}[64] y) {{ y = Mul(x, x) }}")
    assert ulpine.check(square, backend, repeat=1).verdict == "sound"


@pytest.mark.parametrize(
    ("declared", "dtype"), [("float8e4m3fn", ml_dtypes.float8_e4m3fn), ("float8e5m2", ml_dtypes.float8_e5m2)]
)
def test_narrow_types_travel_as_float32(opened, tmp_path, declared, dtype):
    source = "x = np.load(inputs)['x']\nassert x.dtype == 'float32'\nnp.savez(outputs, y=x, z=x + 1e-3)"
    twice = graph(f"g ({declared}[3] x) => ({declared}[3] y, {declared}[3] z) {{ y = Identity(x) z = Identity(x) }}")
    x = X.astype(dtype)
    outputs = opened(program(tmp_path, PRELUDE + source)).run(twice, {"x": x}).outputs[0]
    assert_same(outputs, {"y": x, "z": X + 1e-3})


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("print('no kernel for Relu'); sys.exit(3)", "exited with status 3\nno kernel for Relu"),
        ("import os; print('bad shader', file=sys.stderr, flush=True); os.abort()", "SIGABRT\nbad shader"),
        (r"print('panic\n' + '  12: 0x5f - main\n      at src/a.rs:3:1\n' * 40); sys.exit(101)", "101\npanic$"),
        ("pass", "without writing"),
        ("open(outputs, 'w').write('1 0 3')", "not a .npz"),
        ("np.savez(outputs, y=np.array([{}], object))", "not a .npz of plain arrays"),
        ("np.savez(outputs, np.zeros(3))", "name each array as its output, such as 'y'"),
    ],
)
def test_a_failing_program_is_explained(opened, tmp_path, source, words):
    with pytest.raises(BackendError, match=words) as caught:
        opened(program(tmp_path, PRELUDE + source)).run(RELU, {"x": X})
    # The doctor excuses a refusal whose words say "not supported", and must never excuse a crash so.
    assert isinstance(caught.value, CrashError) == ("abort" in source)


def test_an_earlier_result_is_never_taken_for_a_later_one(opened, tmp_path):
    backend = opened(program(tmp_path, PRELUDE + "np.savez(outputs, y=np.load(inputs)['x'])"))
    assert_same(backend.run(RELU, {"x": X}).outputs[0], {"y": X})
    program(tmp_path, "pass")
    with pytest.raises(BackendError, match="without writing"):
        backend.run(RELU, {"x": X})
