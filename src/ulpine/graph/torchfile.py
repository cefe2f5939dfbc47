"""Tensors saved by `torch.save`, read without PyTorch and without running anything that the file names."""

from __future__ import annotations

import io
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ulpine.errors import UsageError
from ulpine.graph.files import require_modest
from ulpine.numerics.formats import Array

_STORAGES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
_REMEDY = "save a tensor, or a plain list or dict of tensors, with torch.save"


def read_torch(path: Path) -> dict[str, Array] | list[Array]:
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is truncated, or not in the format of PyTorch 1.6 and later; {_REMEDY}.")
    with zipfile.ZipFile(path) as archive:
        content = _TensorUnpickler(archive, path).load()
    if isinstance(content, dict):
        return {str(name): _tensor(value, path) for name, value in content.items()}
    return [_tensor(value, path) for value in (content if isinstance(content, list | tuple) else [content])]


def _tensor(value: object, path: Path) -> Array:
    if not isinstance(value, np.ndarray | bool | int | float):
        raise UsageError(f"{path} holds a {type(value).__name__} in place of a tensor; {_REMEDY}.")
    return np.asarray(value)


class _TensorUnpickler(pickle.Unpickler):
    """Knows a handful of names, and answers them with stand-ins of its own."""

    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        self._read = cache(archive.read)  # many tensors may share one storage
        self._path = path
        self._folder = archive.namelist()[0].partition("/")[0]
        program = archive.read(f"{self._folder}/data.pkl")
        # The unpickler would allocate a table as long as any slot number that the file mentions.
        for opcode, slot, _ in pickletools.genops(program):
            if opcode.name.endswith("PUT") and int(slot or 0) > len(program):
                raise pickle.UnpicklingError("a memo slot is out of range")
        super().__init__(io.BytesIO(program))

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return lambda: OrderedDict()  # PyTorch fills it afterwards; an argument could be endless
            case "torch._utils", "_rebuild_tensor_v2":
                return partial(_view, self._path)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", storage if storage in _STORAGES:
                return _STORAGES[storage]
        raise UsageError(f"{self._path} holds the Python object {module}.{name}, which Ulpine never loads; {_REMEDY}.")

    def persistent_load(self, pid: Any) -> Array:
        _, dtype, key, *_ = pid
        if dtype not in _STORAGES.values():
            raise pickle.UnpicklingError("a storage has no known type")
        return np.frombuffer(self._read(f"{self._folder}/data/{key}"), dtype)


def _view(
    path: Path,
    storage: Array,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    _requires_grad: bool = False,
    _hooks: object = None,
    pending: dict[str, bool] | None = None,  # operations that PyTorch has noted but not yet applied
) -> Array:
    require_modest(path, shape)  # with strides of 0, one stored element stands for any number
    size = storage.itemsize
    steps = [stride * size for stride in strides]
    # This constructor refuses a view that leaves its buffer.
    view: Array = np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * size, steps)
    if pending and pending.get("conj"):
        view = view.conj()
    return -view if pending and pending.get("neg") else view
