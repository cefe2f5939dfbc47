"""From what the user names to a `Graph`, or to one sentence on why not."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from ulpine.errors import UsageError
from ulpine.graph import hub
from ulpine.graph.external import DataFiles, external_tensors, is_external, locations
from ulpine.graph.files import OPENING_BYTES, first_line, not_a_model, require_file
from ulpine.graph.model import Graph
from ulpine.graph.parts import too_deep
from ulpine.graph.proto import from_proto
from ulpine.graph.skim import Skimmed, skim
from ulpine.graph.validity import require_valid
from ulpine.numerics.formats import Array
from ulpine.paths import user_path

ModelSource: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | bytes

_IR_VERSION_TAG = b"\x08"  # the first byte of a model, as every known exporter writes it
_NONSENSE = (ValueError, TypeError, LookupError, RuntimeError, OSError, DecodeError, onnx.checker.ValidationError)


def load_model(source: ModelSource) -> Graph:
    """Loads a path, an `hf://` address, a message or its bytes. Raises `UsageError` for anything but a whole model."""
    if isinstance(source, str | os.PathLike):
        return _load_file(os.fspath(source))
    if not isinstance(source, onnx.ModelProto | bytes):
        raise UsageError(f"A {type(source).__name__} is not a model; pass an ONNX file's path or an onnx.ModelProto.")
    subject = "The model"
    with _malformed(subject):
        skimmed = _parse(io.BytesIO(source), subject) if isinstance(source, bytes) else Skimmed(source)
        if any(external_tensors(skimmed.model)):
            raise UsageError("The model keeps its weights in other files; pass its path, so that they can be found.")
        graph = from_proto(skimmed.model, skimmed.read)
        require_valid(graph, subject)
    return graph


def files_of(name: str) -> tuple[Path, list[str]]:
    """A model's file, and the names of its data files, which lie below its folder."""
    opened = _open(name)
    return opened.path, list(opened.files.paths)


def model_path(name: str) -> Path:
    """The file that a path or an `hf://` address names, fetched if need be."""
    if not name:
        raise UsageError("The model's name is empty; name a file.")
    path = hub.download(name) if name.startswith(hub.SCHEME) else user_path(name)
    require_file(path)
    return path


@dataclass(frozen=True)
class _Opened:
    path: Path
    skimmed: Skimmed
    files: DataFiles
    inner: list[onnx.TensorProto]  # the external tensors that are not weights of the main graph

    def read(self, tensor: onnx.TensorProto) -> Array:
        return self.files.read(tensor) if is_external(tensor) else self.skimmed.read(tensor)

    @property
    def suits_runtimes(self) -> bool:
        """They refuse a path that is not UTF-8, and data files that are links, as in the Hugging Face cache."""
        has_links = any(data.is_symlink() for data in self.files.paths.values())
        return str(self.path.absolute()).isprintable() and not has_links


def _open(name: str) -> _Opened:
    path = model_path(name)
    with _malformed(name), path.open("rb") as file:
        skimmed = _parse(file, name)
        weights, inner = external_tensors(skimmed.model)
        for location in locations(weights + inner) if name.startswith(hub.SCHEME) else ():
            hub.download(hub.sibling(name, location))
        return _Opened(path, skimmed, DataFiles(weights + inner, path.parent), inner)


def _load_file(name: str) -> Graph:
    opened = _open(name)
    with _malformed(name):
        for tensor in opened.inner:
            opened.files.embed(tensor)
        graph = from_proto(opened.skimmed.model, opened.read)
        require_valid(graph, name)
    is_usable = opened.suits_runtimes and _is_plain(opened.skimmed.model, graph)
    return replace(graph, name=name, source=opened.path.absolute() if is_usable else None)


@contextmanager
def _malformed(subject: str) -> Iterator[None]:
    """onnx and NumPy report a message that parses but makes no sense with errors of many types."""
    try:
        yield
    except _NONSENSE as error:
        raise UsageError(f"{subject} is damaged ({first_line(error)}); export or download it again.") from error


def _parse(file: BinaryIO, subject: str) -> Skimmed:
    opening = file.read(OPENING_BYTES)
    try:
        skimmed = skim(file)
        model = skimmed.model
        if model.HasField("graph") and (model.opset_import or 0 < model.ir_version < 3):
            return skimmed
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise too_deep() from None
    if opening.startswith(_IR_VERSION_TAG):
        raise UsageError(f"{subject} is truncated or damaged; export or download it again.")
    raise not_a_model(subject, opening)


def _is_plain(model: onnx.ModelProto, graph: Graph) -> bool:
    """Whether the file holds the graph node for node, in a form that no runtime refuses."""
    if model.functions or model.graph.sparse_initializer:
        return False
    is_sorted = [tuple(node.output) for node in model.graph.node] == [node.outputs for node in graph.nodes]
    return is_sorted and all(node.label == node.name for node in graph.nodes if node.name)
