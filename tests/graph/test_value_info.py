"""Rewritten models keep the shapes that their file gave, for as long as those hold."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.support.graphs import model, normal
from ulpine.graph.cut import cut, expose
from ulpine.graph.model import Port
from ulpine.graph.proto import from_proto
from ulpine.graph.save import WeightStore, save

# No shape inference knows the first operator, so only the file can tell what follows it.
TEXT = """g (float[n,4] x) => (float[n,2,2] y) <float[n,4] a, float[n,4] b, float[n,2,2] c> {
    a = com.microsoft.Gelu(x)  b = Neg(a)  c = Reshape(b, shape)  y = Relu(c) }"""
WHOLE = {"a": ("n", 4), "b": ("n", 4), "c": ("n", 2, 2)}


@pytest.fixture
def graph():
    return from_proto(model(TEXT, shape=np.int64([-1, 2, 2])))


def shapes(graph, folder):
    save(graph, folder / "saved.onnx")
    saved, staged = (onnx.load(path) for path in (folder / "saved.onnx", WeightStore(folder).file_of(graph)))
    assert saved.graph.value_info == staged.graph.value_info
    return {name: port.shape for name, port in from_proto(saved).annotated.items()}


def test_exposed_models_and_subgraphs_keep_them(graph, tmp_path):
    assert shapes(expose(graph), tmp_path) == WHOLE
    values = {"a": (normal(3, 4), np.dtype("float32")), "shape": (graph.weights["shape"], np.dtype("int64"))}
    piece = cut(graph, graph.nodes[1:], values, {"shape"})
    assert shapes(piece.graph, tmp_path) == {name: WHOLE[name] for name in "bc"}
    assert shapes(piece.with_operands({"a": normal(3, 8)}).graph, tmp_path) == {}


def test_none_is_kept_after_a_change_that_could_make_it_stale(graph, tmp_path):
    for port in (Port("x", np.dtype("float32"), (3, 8)), Port("x", np.dtype("float64"), (3, 4)), Port("x")):
        assert shapes(replace(graph, inputs=(port,)), tmp_path) == {}
    assert shapes(replace(graph, weights={"shape": np.int64([-1, 4, 1])}), tmp_path).keys() == {"a", "b"}
    first, second, *rest = graph.nodes
    assert shapes(replace(graph, nodes=(first, replace(second), *rest)), tmp_path).keys() == {"a"}
