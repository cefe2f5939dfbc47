"""Messages between Ulpine and its worker.

A message is pickled, except for its arrays: the two sides may have releases of NumPy that cannot read each other's
pickles, and large arrays should not be copied through a pipe. Those go into a file, which the receiver maps.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any

import numpy as np

from ulpine.graph.mapping import contents_of
from ulpine.numerics.narrow import is_narrow, narrow_type

_INLINE_BYTES = 2**20  # of one message; a file would cost the many small runs more than the copy does
_ALIGNMENT = 64
_SUFFIX = ".arrays"


def encode(message: Any, folder: Path) -> bytes:
    buffer = io.BytesIO()
    with ExitStack() as files:
        _Packer(buffer, folder, files).dump(message)
    return buffer.getvalue()


def decode(data: bytes) -> Any:
    """The message, with read-only arrays. Its file is gone from the folder, and from the disk once they are dropped."""
    return _Unpacker(io.BytesIO(data)).load()


def discard_unread(folder: Path) -> None:
    """Removes the files of messages that a crash kept from arriving."""
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(OSError):
            path.unlink()


class _Packer(pickle.Pickler):
    def __init__(self, buffer: IO[bytes], folder: Path, files: ExitStack) -> None:
        super().__init__(buffer, protocol=5)
        self._folder = folder
        self._files = files
        self._file: IO[bytes] | None = None
        self._room = _INLINE_BYTES

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, MappingProxyType):
            return "mapping", dict(value)
        if isinstance(value, np.dtype):
            return "dtype", value.name if is_narrow(value) else value.str, is_narrow(value)
        if isinstance(value, np.generic):
            return "scalar", np.asarray(value)
        if not isinstance(value, np.ndarray):
            return None
        if value.dtype.kind == "O":
            return "objects", value.shape, value.reshape(-1).tolist()
        if value.nbytes <= self._room:
            self._room -= value.nbytes
            return "inline", value.dtype, value.shape, value.tobytes()
        if self._file is None:
            spill = tempfile.NamedTemporaryFile(dir=self._folder, suffix=_SUFFIX, delete=False)  # noqa: SIM115
            self._file = self._files.enter_context(spill)
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        self._file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return "mapped", value.dtype, value.shape, self._file.name, offset


class _Unpacker(pickle.Unpickler):
    _mapping: mmap.mmap | bytes | None = None

    def persistent_load(self, record: tuple[Any, ...]) -> Any:
        match record:
            case "mapping", items:
                return items
            case "dtype", name, narrow:
                return narrow_type(name) if narrow else np.dtype(name)
            case "scalar", array:
                return array[()]
            case "objects", shape, items:
                return np.array(items, object).reshape(shape)
            case "inline", dtype, shape, data:
                return np.ndarray(shape, dtype, data)
            case "mapped", dtype, shape, path, offset:
                if self._mapping is None:
                    self._mapping = _map_and_remove(path)
                return np.ndarray(shape, dtype, self._mapping, offset)
        raise pickle.UnpicklingError(f"unknown record {record[0]!r}")


def _map_and_remove(path: str) -> mmap.mmap | bytes:
    # Windows cannot remove a mapped file, but it can be told to do so when the mapping ends.
    try:
        with os.fdopen(os.open(path, os.O_RDONLY | getattr(os, "O_TEMPORARY", 0)), "rb") as file:
            return contents_of(file)
    finally:
        with suppress(OSError):
            Path(path).unlink()
