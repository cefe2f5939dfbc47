"""External data stays in the model's folder, wherever in the model its tensor lies."""

import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.backends.support import python
from tests.guards.bombs import calling, nested, sparse
from tests.support.graphs import model
from ulpine.errors import UsageError
from ulpine.graph.load import load_model

VALUE = np.float32([7])


def in_a_branch(proto):
    return proto.graph.node[0].attribute[1].g


def attribute(holder, kind):
    return holder.add(name="extra", type=getattr(onnx.AttributeProto, kind))


def values_of(tensor):
    tensor.CopyFrom(sparse("s", 2))
    return tensor.values


# Each makes a tensor at another place of a model that has a branch and a function.
PLACES = {
    "weight": lambda m: m.graph.initializer.add(),
    "sparse weight": lambda m: values_of(m.graph.sparse_initializer.add()),
    "weight of a branch": lambda m: in_a_branch(m).initializer.add(),
    "sparse weight of a branch": lambda m: values_of(in_a_branch(m).sparse_initializer.add()),
    "attribute": lambda m: attribute(m.graph.node[0].attribute, "TENSOR").t,
    "attribute in a branch": lambda m: attribute(in_a_branch(m).node[0].attribute, "TENSOR").t,
    "list of tensors": lambda m: attribute(m.graph.node[0].attribute, "TENSORS").tensors.add(),
    "sparse attribute": lambda m: values_of(attribute(m.graph.node[0].attribute, "SPARSE_TENSOR").sparse_tensor),
    "list of sparse": lambda m: values_of(attribute(m.graph.node[0].attribute, "SPARSE_TENSORS").sparse_tensors.add()),
    "list of graphs": lambda m: attribute(m.graph.node[0].attribute, "GRAPHS").graphs.add().initializer.add(),
    "function": lambda m: attribute(m.functions[0].node[0].attribute, "TENSOR").t,
    "default of a function": lambda m: attribute(m.functions[0].attribute_proto, "TENSOR").t,
    "training": lambda m: m.training_info.add().algorithm.initializer.add(),
}


def saved(folder, place, *locations):
    proto = calling(["y = Neg(x)"])
    proto.graph.CopyFrom(nested(1).graph)
    proto.graph.node.append(helper.make_node("F0", ["x"], ["unused"], domain="l"))
    tensor = PLACES[place](proto)
    tensor.CopyFrom(numpy_helper.from_array(VALUE, "s"))
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for location in locations:
        tensor.external_data.add(key="location", value=location)
    (folder / "secret").write_bytes(VALUE.tobytes())
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model" / "own").write_bytes(VALUE.tobytes())
    (folder / "model" / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "model" / "m.onnx"


@pytest.mark.parametrize("place", PLACES)
def test_data_is_read_only_from_the_models_folder(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_model(saved(tmp_path, place, "own")).nodes
    (tmp_path / "model" / "up").symlink_to(tmp_path, target_is_directory=True)
    for location in ("../secret", str(tmp_path / "secret"), "up/secret"):
        with pytest.raises(UsageError, match="outside the model's folder"):
            load_model(saved(tmp_path, place, location))
    with pytest.raises(UsageError, match="missing"):  # though the working folder has it
        load_model(saved(tmp_path, place, "secret"))
    with pytest.raises(UsageError, match="pass its path"):
        load_model(saved(tmp_path, place, "secret").read_bytes())


def test_a_second_location_cannot_hide_the_first(tmp_path):
    with pytest.raises(UsageError, match="says twice"):
        load_model(saved(tmp_path, "weight", "../secret", "own"))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
@pytest.mark.parametrize(("hard", "mapped"), [(256, 128), (1024, 300)])
def test_more_data_files_than_the_process_may_open(tmp_path, hard, mapped):
    """macOS lets a process open 256 files, unless it asks for more."""
    weights = {f"w{number}": np.full(4, number, np.float32) for number in range(300)}
    proto = model(f"g (float[4] x) => (float[4] y) {{ y = Sum(x, {', '.join(weights)}) }}", **weights)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard}))
from ulpine.graph import load, mapping
graph = load.load_model("m.onnx")
print(len(mapping._live), sum(int(weight[0]) for weight in graph.weights.values()))
import ulpine
print(ulpine.check("m.onnx", "numpy").verdict)
"""
    assert python(script, cwd=tmp_path).split() == [str(mapped), str(sum(range(300))), "sound"]
