import gguf
import numpy as np
import pytest

import ulpine
from ulpine.errors import UsageError
from ulpine.targets.ggml.file import read


def test_the_header_is_read_as_the_gguf_package_reads_it(model):
    mine, theirs = read(model("qwen35")), gguf.GGUFReader(model("qwen35"))
    assert list(mine.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        own = mine.tensors[tensor.name]
        assert (own.type, own.shape) == (tensor.tensor_type.name, tuple(tensor.shape[::-1]))
        assert own.raw.tobytes() == tensor.data.tobytes()
    assert mine.setting("block_count") == 2


def test_inspect_tells_the_architecture_and_finds_a_ruined_block(model, tmp_path):
    healthy = ulpine.inspect(model("llama"))
    assert (healthy.kind, healthy.healthy, healthy.settings["architecture"]) == ("gguf", True, "llama")
    content = bytearray(model("llama").read_bytes())
    tensor = next(one for one in gguf.GGUFReader(model("llama")).tensors if one.tensor_type.name == "Q8_0")
    content[tensor.data_offset : tensor.data_offset + 2] = np.float16("nan").tobytes()
    (tmp_path / "ruined.bin").write_bytes(content)
    (problem,) = ulpine.inspect(tmp_path / "ruined.bin").weights.problems
    assert (problem.tensor, problem.dtype, problem.kind, problem.count) == (tensor.name, "Q8_0", "nan", 32)


@pytest.mark.parametrize("length", [0, 3, 10, 100, 1500, 5000, -40])
def test_a_partial_file_is_refused(model, cpu, tmp_path, length):
    (tmp_path / "part.gguf").write_bytes(model("llama").read_bytes()[:length])
    with pytest.raises(UsageError, match=r"truncated or damaged|not a GGUF file|is empty"):
        ulpine.check(tmp_path / "part.gguf", cpu)


def test_a_damaged_header_is_read_or_refused(model, tmp_path):
    rng, whole, refused = np.random.default_rng(0), np.fromfile(model("llama"), np.uint8), 0
    for trial in range(60):
        content = whole.copy()
        content[rng.integers(4, 1700, 3)] = rng.integers(0, 256, 3)
        content.tofile(path := tmp_path / f"{trial}.gguf")
        try:
            read(path)
        except UsageError:
            refused += 1
        path.unlink()
    assert 10 < refused < 60
