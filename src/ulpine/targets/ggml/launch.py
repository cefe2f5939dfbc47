"""The worker's first step. It opens the library before NumPy can bring in an older C++ runtime than that needs."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

LIBRARY_FILE = "library.txt"  # in the scratch folder, with the library's path


def serve(spec: str, scratch: Path, requests: IO[bytes], replies: IO[bytes]) -> None:
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or an abort starts a debugger
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # or threads spin while each node is read
    with suppress(OSError):  # which the worker then reports
        ctypes.CDLL(os.fsdecode((scratch / LIBRARY_FILE).read_bytes()))
    from ulpine.targets.ggml import worker

    worker.serve(spec, scratch, requests, replies)
