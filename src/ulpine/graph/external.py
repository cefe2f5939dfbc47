"""Tensors that a model keeps in files beside it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ulpine import limits
from ulpine.errors import UsageError
from ulpine.graph.files import is_lfs_pointer
from ulpine.graph.mapping import contents_of
from ulpine.graph.parts import inner_tensors
from ulpine.numerics.formats import Array
from ulpine.numerics.narrow import is_narrow


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def external_tensors(model: onnx.ModelProto) -> tuple[list[onnx.TensorProto], list[onnx.TensorProto]]:
    """Those that are weights of the main graph, and all others."""
    return list(filter(is_external, model.graph.initializer)), list(filter(is_external, inner_tensors(model)))


def locations(tensors: Iterable[onnx.TensorProto]) -> list[str]:
    """The data files that external tensors name, each as a relative path that stays below the model's folder."""
    names = list(dict.fromkeys(_fields(tensor).get("location", "") for tensor in tensors))
    for name in names:
        path = PureWindowsPath(name)  # knows both separators, and drives
        if not path.parts or path.anchor or ".." in path.parts:
            raise _outside(name)
    return names


def decoded(tensor: onnx.TensorProto, data: Array | None) -> Array:
    """The tensor's values. `data` is its bytes, if its message lacks them; where possible they are not copied."""
    if data is None:
        return numpy_helper.to_array(tensor)
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
    if is_narrow(dtype) and dtype.itemsize == 1:  # some of these types pack several elements in a byte
        packed = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)
    return np.require(data.view(dtype), requirements="A").reshape(tuple(tensor.dims))


class DataFiles:
    """The data files of one model, mapped into memory, so that only the parts in use are read."""

    def __init__(self, tensors: Sequence[onnx.TensorProto], folder: Path) -> None:
        self.paths = {name: folder / name for name in locations(tensors)}
        found = {name: _find(name, folder) for name in self.paths}
        largest_first = sorted(found, key=lambda name: -found[name].stat().st_size)  # should not all be mapped
        self._contents = {name: _map(name, found[name]) for name in largest_first}
        held = sum(content.size for content in self._contents.values())
        shared = sum(self._bytes(tensor).size for tensor in tensors) - held
        if shared > limits.MOST_UNPACKED_BYTES:
            fact = f"The model's weights take {shared:,} bytes more than its data files hold"
            raise limits.past_limit(fact, limits.MOST_UNPACKED_BYTES, "bytes", "export it again")

    def read(self, tensor: onnx.TensorProto) -> Array:
        return decoded(tensor, self._bytes(tensor))

    def embed(self, tensor: onnx.TensorProto) -> None:
        """Moves the tensor's data into its message."""
        tensor.CopyFrom(numpy_helper.from_array(self.read(tensor), tensor.name))

    def _bytes(self, tensor: onnx.TensorProto) -> Array:
        fields = _fields(tensor)
        content = self._contents[fields["location"]]
        offset = int(fields.get("offset") or 0)
        unpacked = math.prod(tensor.dims) * np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type)).itemsize
        length = int(fields.get("length") or 0) or min(unpacked, max(content.size - offset, 0))
        if not 0 <= offset <= offset + length <= content.size:
            raise UsageError(
                f"The model's data file {fields['location']!r} ends before its tensor {tensor.name!r} does; "
                "copy or download it again."
            )
        return content[offset : offset + length]


def _fields(tensor: onnx.TensorProto) -> dict[str, str]:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    if len(fields) < len(tensor.external_data):  # a runtime might follow another entry than the one that was checked
        raise UsageError(f"The tensor {tensor.name!r} says twice where its data lies; export the model again.")
    return fields


def _outside(name: str) -> UsageError:
    return UsageError(
        f"The model's data file {name!r} lies outside the model's folder, where Ulpine does not read; "
        "save the model again with its data beside it."
    )


def _find(name: str, folder: Path) -> Path:
    path = (folder / name).resolve()
    if not any(path.is_relative_to(root) for root in _roots(folder.resolve())):
        raise _outside(name)
    if not path.is_file():
        raise UsageError(
            f"The model keeps weights in {name!r}, which is missing; put that file in {folder.absolute()}."
        )
    if not os.access(path, os.R_OK):
        raise UsageError(f"The model's data file {name!r} cannot be read; check its permissions.")
    return path


def _map(name: str, path: Path) -> Array:
    try:
        if is_lfs_pointer(path):
            raise UsageError(f"The model's data file {name!r} is only a Git LFS pointer; fetch it with `git lfs pull`.")
        with path.open("rb") as file:
            contents = contents_of(file) if path.stat().st_size else b""
    except OSError as error:  # which says nothing of the file's contents
        raise UsageError(
            f"The model's data file {name!r} cannot be read ({error.strerror}); check the disk and `ulimit -a`."
        ) from error
    return np.ndarray(len(contents), np.uint8, contents)


def _roots(folder: Path) -> Iterator[Path]:
    """Where data may lie. In the Hugging Face cache, files are links into the blobs of the repository or the cache."""
    yield folder
    for parent in folder.parents:
        repository = parent.parent
        if parent.name == "snapshots" and repository.name.startswith(("models--", "datasets--", "spaces--")):
            yield from (repository / "blobs", repository.parent / "blobs")
