import gc
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.backends.support import RELU, assert_same
from tests.support.graphs import graph, normal
from ulpine.graph.cut import expose
from ulpine.graph.model import Port
from ulpine.graph.save import WeightStore, save, with_typed_outputs
from ulpine.numerics.narrow import packed, packed_size, unpacked

WEIGHTS = {
    "small": normal(3),
    "transposed": normal(50, 40).T,
    "repeated": np.broadcast_to(np.float16(2), (3001,)),
    "bits": normal(5001) > 0,
    "bf16": normal(3001).astype(ml_dtypes.bfloat16),
    "int4": (np.arange(5001) % 16 - 8).astype(ml_dtypes.int4),
    "words": np.array(["a", "ü"] * 400, object),
}
HEAVY = replace(RELU, weights=WEIGHTS)


def weights_in(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def test_a_model_is_one_file(tmp_path):
    save(HEAVY, tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    assert_same(weights_in(tmp_path / "m.onnx"), WEIGHTS)


def test_a_model_beyond_the_limit_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("ulpine.graph.save._LARGEST_FILE", 10_000)
    save(HEAVY, tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").stat().st_size < 10_000 < (tmp_path / "m.onnx.data").stat().st_size
    assert_same(weights_in(tmp_path / "m.onnx"), WEIGHTS)


def test_variants_share_one_data_file(tmp_path):
    store = WeightStore(tmp_path)
    assert_same(weights_in(store.file_of(HEAVY)), WEIGHTS)
    (data,) = tmp_path.glob("*.data")
    written = data.stat()
    some = {"renamed": WEIGHTS["transposed"], "twin": WEIGHTS["transposed"], "small": WEIGHTS["small"]}
    path = store.file_of(replace(RELU, weights=some))
    assert_same(weights_in(path), some)
    assert path.stat().st_size < 1000
    assert [file.stat().st_mtime_ns for file in tmp_path.glob("*.data")] == [written.st_mtime_ns]
    inline = [tensor.name for tensor in onnx.load(path, load_external_data=False).graph.initializer if tensor.raw_data]
    assert inline == ["small"]


def test_passing_weights_are_neither_confused_nor_hoarded(tmp_path):
    store = WeightStore(tmp_path)
    for seed in range(20):
        path = store.file_of(replace(RELU, weights={"w": normal(2000, seed=seed)}))
        assert_same(weights_in(path), {"w": normal(2000, seed=seed)})
        gc.collect(0)
    assert len(list(tmp_path.glob("*.data"))) == 1


def test_inference_types_the_outputs():
    text = "g (float[N,2000] x) => (float[N,2000] y) { y = Add(x, w) r = Reshape(y, shape) i = ArgMax(r) }"
    exposed = expose(graph(text, w=normal(2000), shape=[0, 2, 1000]))
    typed = with_typed_outputs(replace(exposed, outputs=(*exposed.outputs, Port("x"), Port("w"))))
    assert typed.outputs[1:] == (
        Port("r", np.dtype("float32"), ("N", 2, 1000)),
        Port("i", np.dtype("int64"), (1, 2, 1000)),
        Port("x", np.dtype("float32"), ("N", 2000)),
        Port("w", np.dtype("float32"), (2000,)),
    )


@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn", "uint2", "float8_e5m2", "bfloat16"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 3), (2, 4)])
def test_narrow_types_are_packed_as_onnx_packs_them(name, shape):
    array = (
        np.random.default_rng(0)
        .integers(0 if name.startswith("u") else -4, 4, shape)
        .astype(np.float32)
        .astype(getattr(ml_dtypes, name))
    )
    data = numpy_helper.from_array(array).raw_data
    assert packed(array).tobytes() == data
    assert packed_size(array.dtype, shape) == len(data)
    assert_same({"x": unpacked(data, array.dtype, shape)}, {"x": array})
