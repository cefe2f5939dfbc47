import sys
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest

from benchmarks.ggml.models import write
from ulpine.targets.ggml.runtime import Runtime


@pytest.fixture(scope="session")
def prefix():
    folder = Path(sys.prefix, "llama")
    assert folder.is_dir(), "run `make llama`"
    return folder


@pytest.fixture(scope="session")
def cpu(prefix):
    return f"ggml:cpu,lib={prefix}"


@pytest.fixture(scope="session")
def runtime(cpu):
    with closing(Runtime(cpu)) as opened:
        yield opened


@pytest.fixture(scope="session")
def model(runtime, tmp_path_factory):
    """A seeded model of an architecture, with weights in several formats."""
    folder, formats = tmp_path_factory.mktemp("gguf"), ["q4_K", "q8_0", "q4_1", "f16", "q6_K", "bf16", "q5_0"]
    return cache(lambda architecture: write(folder / f"{architecture}.gguf", architecture, formats, runtime))
