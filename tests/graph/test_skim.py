"""The skimming reader against protobuf's own."""

import io

import ml_dtypes
import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from ulpine.graph.load import load_model
from ulpine.graph.skim import skim

TYPES = (np.float32, np.float16, np.int64, np.bool_, ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.float8_e4m3fn)


def weights():
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 7, (size, 3)).astype(dtype) for dtype in TYPES for size in (1, 2731)]
    return {f"w{index}": array for index, array in enumerate(arrays)}


def model_bytes():
    tensors = [numpy_helper.from_array(array, name) for name, array in weights().items()]
    tensors.append(helper.make_tensor("listed", onnx.TensorProto.FLOAT, [2000], range(2000)))
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph([helper.make_node("Relu", ["w1"], ["y"])], "g", [], [output], tensors)
    return helper.make_model(graph, doc_string="x" * 5000).SerializeToString()


def restored(content):
    skimmed = skim(io.BytesIO(content))
    for tensor in skimmed.model.graph.initializer:
        if (data := skimmed.raw_data(tensor)) is not None:
            tensor.raw_data = data.tobytes()
    return skimmed.model


def test_weights_of_every_type_arrive_aligned_and_read_only(tmp_path):
    (tmp_path / "m.onnx").write_bytes(model_bytes())
    for graph in (load_model(tmp_path / "m.onnx"), load_model(model_bytes())):
        for name, array in weights().items():
            np.testing.assert_array_equal(graph.weights[name], array, strict=True)
            assert graph.weights[name].flags.aligned and not graph.weights[name].flags.writeable
        np.testing.assert_array_equal(graph.weights["listed"], np.arange(2000))


def test_large_weights_stay_out_of_the_message():
    assert sum(len(tensor.raw_data) for tensor in skim(io.BytesIO(model_bytes())).model.graph.initializer) < 200 + 4096


def test_weights_outlive_their_file(tmp_path):
    (tmp_path / "m.onnx").write_bytes(model_bytes())
    graph = load_model(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").write_bytes(b"")
    np.testing.assert_array_equal(graph.weights["w1"], weights()["w1"])


def test_two_messages_in_a_row_merge_as_protobuf_merges_them():
    assert restored(model_bytes() * 2) == onnx.load_model_from_string(model_bytes() * 2)


@pytest.mark.parametrize("seed", range(2))
def test_a_damaged_file_is_read_or_refused_as_protobuf_does(seed):
    rng, content = np.random.default_rng(seed), model_bytes()
    headers = [content.index(name.encode()) for name in weights()]
    for _ in range(200):
        damaged = bytearray(content[: rng.integers(len(content))] if rng.random() < 0.1 else content)
        damaged[(rng.choice(headers) + rng.integers(-12, 12)) % len(damaged)] = rng.integers(256)
        try:
            wanted = onnx.load_model_from_string(bytes(damaged))
        except DecodeError:
            with pytest.raises(DecodeError):
                restored(bytes(damaged))
        else:
            assert restored(bytes(damaged)).SerializeToString() == wanted.SerializeToString()
