"""The files in which people keep inputs and expected outputs."""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import IO, BinaryIO, TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from ulpine import limits
from ulpine.errors import UsageError
from ulpine.graph.files import first_line, require_file, require_modest, starts_with
from ulpine.numerics.formats import Array
from ulpine.numerics.narrow import is_narrow

# By name, or by position.
Tensors: TypeAlias = dict[str, Array] | list[Array]

_ZIP_MAGIC = b"PK\x03\x04"
SAFETENSORS_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def is_test_data_set(folder: Path) -> bool:
    return any(re.fullmatch(r"(in|out)put_\d+\.pb", path.name) for path in folder.iterdir())


def read_tensors(path: Path, role: str, names: Collection[str]) -> Tensors:
    """The tensors of a file or an ONNX test data folder. `role` is "input" or "output"; `names` are the model's."""
    if path.is_dir():
        return _read_folder(path, role, names)
    require_file(path)
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise UsageError(
            f"{path} is not a kind of tensor file that Ulpine reads; use one of {', '.join(_READERS)}, "
            "as from numpy.savez(path, NAME=array). Pictures go as JPEG or PNG."
        )
    try:
        _require_sound_archive(path)
        tensors = reader(path)
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # each format's library has errors of its own, and leaks those of zlib, zip and pickle
        raise UsageError(
            f"{path} cannot be read as a {path.suffix} file ({first_line(error)}); save or copy it again."
        ) from error
    if not tensors:
        raise UsageError(f"{path} holds no tensors in the format of its ending; save it again.")
    for value in tensors.values() if isinstance(tensors, dict) else tensors:
        require_modest(path, value.shape)
    return tensors


def write_npz(target: Path | BinaryIO, arrays: Mapping[str, Array]) -> None:
    """Like `numpy.savez`, for any names, in types that NumPy alone can read. Reading them for a graph loses nothing."""
    with zipfile.ZipFile(target, "w") as archive:
        for name, value in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, portable(value), allow_pickle=False)


def portable(value: Array) -> Array:
    """Text as NumPy's own strings, and the narrow types that NumPy lacks as float32, which holds all their values."""
    if value.dtype.kind == "O":
        return value.astype(str)
    return value.astype(np.float32) if is_narrow(value.dtype) else value


def _require_sound_archive(path: Path) -> None:
    if starts_with(path, _ZIP_MAGIC):
        if not zipfile.is_zipfile(path):  # its table of contents stands at the end
            raise UsageError(f"{path} is truncated; save or copy it again.")
        with zipfile.ZipFile(path) as archive:
            _require_unpackable(path, sum(member.file_size for member in archive.infolist()))


def _require_unpackable(path: Path, size: int) -> None:
    if size > limits.MOST_UNPACKED_BYTES:
        raise limits.past_limit(
            f"{path} unpacks to {size:,} bytes", limits.MOST_UNPACKED_BYTES, "bytes", "use less data"
        )


def _read_folder(folder: Path, role: str, names: Collection[str]) -> Tensors:
    numbered = {
        int(match[1]): path for path in folder.iterdir() if (match := re.fullmatch(rf"{role}_(\d+)\.pb", path.name))
    }
    if not numbered or sorted(numbered) != list(range(len(numbered))):
        missing = min(set(range(len(numbered) + 1)) - set(numbered))
        raise UsageError(f"{folder} has no {role}_{missing}.pb; name a tensor file or an ONNX test_data_set folder.")
    files = [read_tensors(numbered[index], role, names) for index in range(len(numbered))]
    named = {name: value for file in files if isinstance(file, dict) for name, value in file.items() if name in names}
    if len(named) == len(files):
        return named
    # By ONNX's convention the numbers count, and published test data often carries names that its model lacks.
    return [value for file in files for value in (file.values() if isinstance(file, dict) else file)]


def _read_numpy(path: Path) -> Tensors:
    if starts_with(path, np.lib.format.MAGIC_PREFIX):
        with path.open("rb") as file:
            return [_read_array(file, path)]
    if not starts_with(path, _ZIP_MAGIC):
        raise UsageError(f"{path} is not a NumPy file; save it with numpy.savez(path, NAME=array).")
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                # Archives made by a Mac's Finder hold more than arrays.
                if member.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
                    arrays[name.removesuffix(".npy")] = _read_array(member, path)
    return arrays


def _read_array(file: IO[bytes], path: Path) -> Array:
    """The header is read first, since NumPy sets aside whatever it claims."""
    npy = np.lib.format
    file.seek(0)
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise UsageError(
            f"{path} holds pickled Python objects, such as a dict, which Ulpine never loads; "
            "save plain arrays of numbers or `str` with numpy.savez(path, **arrays)."
        )
    require_modest(path, shape)
    _require_unpackable(path, math.prod(shape) * dtype.itemsize)
    file.seek(0)
    array: Array = npy.read_array(file)
    return array


def _read_safetensors(path: Path) -> Tensors:
    from safetensors import deserialize  # its NumPy loader does not know the narrow floats

    return {
        name: np.frombuffer(entry["data"], SAFETENSORS_TYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in deserialize(path.read_bytes())
    }


def _read_proto(path: Path) -> Tensors:
    tensor = onnx.TensorProto.FromString(path.read_bytes())
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise UsageError(f"{path} only points to data in another file; save the tensor itself.")
    require_modest(path, tensor.dims)
    value = numpy_helper.to_array(tensor)
    return {tensor.name: value} if tensor.name else [value]


def _read_torch(path: Path) -> Tensors:
    from ulpine.graph.torchfile import read_torch

    return read_torch(path)


_READERS: Mapping[str, Callable[[Path], Tensors]] = {
    ".npz": _read_numpy,
    ".npy": _read_numpy,
    ".safetensors": _read_safetensors,
    ".pb": _read_proto,
    ".pt": _read_torch,
    ".pth": _read_torch,
}
