import json
import pickle
import random
import struct
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper
from safetensors.numpy import save_file

from tests.support.graphs import graph, normal
from ulpine.errors import UsageError
from ulpine.graph.given import fit_expected, fit_inputs
from ulpine.graph.tensors import read_tensors, write_npz

DATA = Path(__file__).parent / "data"
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
IMAGE = normal(1, 3, 6, 8)
PAIR = "g (float[2,3] a, int64[2,3] b) => (float[2,3] y) { y = Neg(a) }"


def taking(declaration):
    return graph(f"g ({declaration} x) => ({declaration} y) {{ y = Identity(x) }}")


def values(model, given):
    return {name: fitted.value for name, fitted in fit_inputs(model, given).items()}


def assert_same(value, wanted):
    np.testing.assert_array_equal(value, wanted, strict=True)
    assert value.flags.c_contiguous


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npz", lambda path: np.savez(path, x=GRID)),
        ("x.npz", lambda path: np.savez_compressed(path, GRID)),
        ("x.npz", lambda path: np.savez(path, x=GRID, y=-GRID)),
        ("x.npy", lambda path: np.save(path, np.asfortranarray(GRID))),
        ("x.npy", lambda path: np.save(path, GRID.astype(">f4"))),
        ("x.safetensors", lambda path: save_file({"x": GRID}, path)),
        ("x.pb", lambda path: path.write_bytes(numpy_helper.from_array(GRID, "x").SerializeToString())),
        ("X.PB", lambda path: path.write_bytes(numpy_helper.from_array(GRID).SerializeToString())),
        ("x.pt", lambda path: path.write_bytes((DATA / "tensor.pt").read_bytes())),
    ],
)
def test_every_format_gives_the_same_tensor(name, save, tmp_path):
    save(tmp_path / name)
    assert_same(values(taking("float[2,3]"), tmp_path / name)["x"], GRID)


def test_positional_keys_count_past_nine(tmp_path):
    np.savez(tmp_path / "x.npz", *range(12))
    model = graph(f"g ({', '.join(f'int64 x{index}' for index in range(12))}) => (int64 y) {{ y = Neg(x0) }}")
    assert values(model, tmp_path / "x.npz") == {f"x{index}": index for index in range(12)}


def test_inputs_that_are_called_as_numpy_would_are_matched_by_name(tmp_path):
    np.savez(tmp_path / "x.npz", 0, 1)
    model = graph("g (int64 arr_1, int64 arr_0) => (int64 y) { y = Sub(arr_1, arr_0) }")
    assert values(model, tmp_path / "x.npz") == {"arr_0": 0, "arr_1": 1}


@pytest.mark.parametrize("names", [("a", "b"), ("", ""), ("data_0", "data_1")])
def test_a_test_data_folder(names, tmp_path):
    files = {"input_0": (GRID, names[0]), "input_1": (GRID.astype(np.int64), names[1]), "output_0": (-GRID, "")}
    for stem, tensor in files.items():
        (tmp_path / f"{stem}.pb").write_bytes(numpy_helper.from_array(*tensor).SerializeToString())
    assert_same(values(graph(PAIR), tmp_path)["b"], GRID.astype(np.int64))
    assert_same(fit_expected(graph(PAIR), tmp_path)["y"], -GRID)
    (tmp_path / "input_0.pb").unlink()
    with pytest.raises(UsageError, match=r"no input_0\.pb"):
        values(graph(PAIR), tmp_path)


def test_bfloat16_from_every_file_that_can_hold_it(tmp_path):
    narrow = normal(2, 3).astype(ml_dtypes.bfloat16)
    header = json.dumps({"x": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]}}).encode()
    (tmp_path / "x.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + narrow.tobytes())
    np.savez(tmp_path / "nameless.npz", x=narrow)
    write_npz(tmp_path / "ours.npz", {"x": narrow})
    for path in tmp_path.iterdir():
        assert_same(values(taking("bfloat16[2,3]"), path)["x"], narrow)


def test_any_name_and_text_survive_writing(tmp_path):
    write_npz(tmp_path / "x.npz", {"file": GRID, "/a/b:0": np.array(["é"], object)})
    read = read_tensors(tmp_path / "x.npz", "input", [])
    assert_same(read["file"], GRID)
    assert read["/a/b:0"].tolist() == ["é"]


def test_pytorchs_views_and_types():
    wanted = {
        "transposed": GRID.T,
        "sliced": GRID[1, 1:],
        "expanded": GRID[[0, 0]],
        "bfloat16": GRID.astype(ml_dtypes.bfloat16),
        "bool": GRID > 2,
        "parameter": GRID,
        "scalar": np.array(GRID[1, 2]),
        "empty": np.zeros((0, 3), np.float32),
        "conjugate": np.complex64([1 - 2j]),
    }
    read = read_tensors(DATA / "dict.pt", "input", [])
    assert read.keys() == wanted.keys()
    for name, value in wanted.items():
        np.testing.assert_array_equal(read[name], value, strict=True)
    assert_same(values(graph(PAIR), DATA / "tuple.pt")["b"], GRID.astype(np.int64))


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_code_never_runs(tmp_path):
    payload = Touching(tmp_path / "touched")
    with zipfile.ZipFile(tmp_path / "x.pt", "w") as archive:
        archive.writestr("x/data.pkl", pickle.dumps(payload))
    np.savez(tmp_path / "x.npz", x=np.array([payload]))
    np.save(tmp_path / "x.npy", {"x": payload})
    for path in (*tmp_path.iterdir(), DATA / "module.pt"):
        with pytest.raises(UsageError, match="never loads"):
            read_tensors(path, "input", [])
    assert not payload.path.exists()


def test_an_archive_that_claims_a_huge_size_is_not_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.getinfo("x.npy").file_size = 2**40
    with pytest.raises(UsageError, match="limit"):
        read_tensors(tmp_path / "x.npz", "input", [])


def test_a_damaged_pytorch_file_is_read_or_refused(tmp_path):
    with zipfile.ZipFile(DATA / "dict.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    rng = random.Random(0)
    refused = 0
    for _ in range(600):
        program = bytearray(members["dict/data.pkl"])
        program[rng.randrange(len(program))] = rng.randrange(256)
        with zipfile.ZipFile(tmp_path / "x.pt", "w") as archive:
            for name, content in {**members, "dict/data.pkl": bytes(program)}.items():
                archive.writestr(name, content)
        try:
            read_tensors(tmp_path / "x.pt", "input", [])
        except UsageError:
            refused += 1
    assert 300 < refused < 600


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("x.npz", b"PK\x03\x04 cut short", "is truncated"),
        ("x.npz", b"1,2,3", "not a NumPy file"),
        ("x.npy", b"", "is empty"),
        ("x.safetensors", b"not that", "cannot be read"),
        ("x.pb", b"not that", "cannot be read"),
        ("x.pt", (DATA / "legacy.pt").read_bytes(), "PyTorch 1.6"),
        ("x.csv", b"1,2,3", "use one of .npz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_gets_its_cause_named(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=words):
        read_tensors(tmp_path / name, "input", [])


@pytest.mark.parametrize(
    ("declaration", "given", "wanted", "said"),
    [
        ("float[2,3]", GRID.astype(np.float64), GRID, "converted from float64 without loss"),
        ("float[1]", np.float64([0.1]), np.float32([0.1]), "rounded from float64"),
        ("int64[2]", np.int32([1, -2]), np.int64([1, -2]), "converted from int32 without loss"),
        ("bool[2]", np.int64([1, 0]), np.array([True, False]), "converted from int64 without loss"),
        ("float[n,3,6,8]", IMAGE[0], IMAGE, "batch axis added"),
        ("float[n,3,h,w]", IMAGE.transpose(0, 2, 3, 1), IMAGE, "channels moved first"),
        ("float[1,3,6,8]", IMAGE[0].transpose(1, 2, 0), IMAGE, "channels moved first"),
        ("float[1,6,8,3]", IMAGE, IMAGE.transpose(0, 2, 3, 1), "channels moved last"),
        ("float", np.float32([2]), np.array(2, np.float32), "made a scalar"),
    ],
)
def test_an_ordinary_change_is_made_and_said(declaration, given, wanted, said):
    fitted = fit_inputs(taking(declaration), {"x": given})["x"]
    assert_same(fitted.value, wanted)
    assert fitted.story[-1] == said


@pytest.mark.parametrize(
    ("declaration", "given", "words"),
    [
        ("float[2,3]", {"z": GRID}, "no input 'z' .*'x'"),
        ("float[2,3]", {"y": GRID}, "no input 'y'"),
        ("float[2,3]", [GRID, GRID], "2 unnamed tensors"),
        ("float[2,3]", GRID.T, r"shape \[3, 2\].*\[2, 3\]"),
        ("float[2,3]", {"x": [[1], [2, 3]]}, "not an array"),
        ("int64[1]", np.float32([0.5]), "int64 cannot hold"),
        ("int32[1]", np.int64([2**40]), "int32 cannot hold"),
        ("uint8[1]", np.int8([-1]), "uint8 cannot hold"),
        ("float[1]", np.int64([2**53 + 1]), "float32 cannot hold"),
        ("double[1]", np.int64([2**53 + 1]), "float64 cannot hold"),
        ("float16[1]", np.float32([1e6]), "float16 cannot hold"),
        ("float[1]", np.array(["1"]), "is text"),
        ("float[1]", np.complex64([1j]), "is complex64"),
    ],
)
def test_a_change_that_would_lose_something_is_refused(declaration, given, words):
    with pytest.raises(UsageError, match=words):
        fit_inputs(taking(declaration), given)


def test_expected_floats_keep_their_precision():
    exact = np.float64([0.1, 0.2])
    assert_same(fit_expected(taking("float[1,2]"), exact)["y"], exact[np.newaxis])
