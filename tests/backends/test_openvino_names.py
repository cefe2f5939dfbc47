"""OpenVINO renames the inputs and outputs that it merges with other tensors. Each must still get its own value."""

import numpy as np
import pytest

from tests.support.graphs import graph
from ulpine.backends.adapters.ov import OpenVino
from ulpine.backends.spec import parse
from ulpine.graph.evaluate import evaluate
from ulpine.graph.proto import to_proto

FEED = {name: np.float32([value, -value]) for name, value in (("c", 100), ("a", 1), ("b", 10))}
MODELS = [
    "(float[2] y) <int64 i = {1}> { s = SequenceConstruct(a, b) y = SequenceAt(s, i) }",
    "(float[2] y, float[2] z) { p = Dropout(c) q = Dropout(b) y = Sub(p, q) z = Identity(y) }",
    "(float[2] y, float[2] z, float[2] b) { y = Dropout(c) z = Dropout(c) }",
    "(float[2] y, float[2] c, float[2] z) { y = Dropout(c) z = Dropout(y) }",
    "(float[2] y, float[2] z, float[2] n) { y = Neg(c) z = Dropout(y) n = Sum(a) }",
    "(float[2] y) <float[2] w = {3, 4}> { p = Dropout(b) y = Mul(p, w) }",
]


@pytest.mark.parametrize("text", MODELS)
def test_the_adapter_and_its_script_keep_to_the_files_names(text, tmp_path):
    model, path = graph(f"g (float[2] a, float[2] b, float[2] c) => {text}"), tmp_path / "model.onnx"
    path.write_bytes(to_proto(model).SerializeToString())
    adapter, script = OpenVino(parse("openvino,precision=f32")), {}
    adapter.start()
    exec(adapter.script(), script)
    expected = {name: value.tolist() for name, value in evaluate(model, FEED).items()}
    for outputs in (adapter.build((str(path), list(FEED), [])).run(FEED), script["run"](path, FEED)):
        assert {name: value.tolist() for name, value in outputs.items()} == expected
