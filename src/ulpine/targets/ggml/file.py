"""Reading a GGUF file, or all parts of a split one. The tensors are mapped, not read.

The header is parsed here because the gguf package makes two arrays for each token of a vocabulary, which takes seconds.
"""

from __future__ import annotations

import math
import mmap
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ulpine.errors import UsageError

MAGIC = b"GGUF"
_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TEXT, _LIST = 8, 9
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


@dataclass(frozen=True)
class Length:
    """Stands for a list in the metadata."""

    count: int


@dataclass(frozen=True)
class Stored:
    type: str  # as the gguf package names it
    shape: tuple[int, ...]  # in NumPy's order
    raw: np.ndarray[Any, Any] | None  # None for a type that the package does not know


@dataclass(frozen=True)
class File:
    path: Path  # of the first part
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Stored]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def setting(self, key: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}")


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC


def require_package() -> None:
    if find_spec("gguf") is None:
        raise UsageError("The gguf package is not installed; run `pip install 'ulpine[ggml]'`.")


def part_names(name: str) -> list[str]:
    """Of all parts of a split model, from that of any one; none if the name is no part's."""
    parts = _PART.fullmatch(name)
    return [f"{parts[1]}-{n + 1:05}-of-{parts[2]}.gguf" for n in range(int(parts[2]))] if parts else []


def read(path: Path) -> File:
    require_package()
    own = _part(path)
    count = own.metadata.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return own
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise UsageError(f"{path} is one of {count} parts; name them as NAME-00001-of-{count:05}.gguf and so on.")
    if missing := [part for part in paths if not part.is_file()]:
        raise UsageError(f"{path} is split, and its part {missing[0].name} is missing; put that beside it.")
    parts = [_part(part) for part in paths]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) != own.metadata.get("split.tensors.count", len(tensors)):
        raise UsageError(f"The parts of {path} do not belong together; download them again.")
    return File(paths[0], parts[0].metadata, tensors)


def _part(path: Path) -> File:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise UsageError(f"{path} is not a GGUF file; download or convert it again.")
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        return File(path, *_Header(content).parse())
    except (struct.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        why = error if isinstance(error, ValueError) else "its header cannot be read"
        raise UsageError(f"{path} is truncated or damaged ({why}); download or convert it again.") from error


class _Header:
    def __init__(self, content: mmap.mmap) -> None:
        self._content, self._at = content, len(MAGIC)

    def parse(self) -> tuple[dict[str, Any], dict[str, Stored]]:
        version, tensors, keys = self._take("IQQ")
        if version not in (2, 3):
            raise ValueError(f"it has version {version}, or another byte order")
        metadata = {self._text(): self._value(*self._take("I")) for _ in range(keys)}
        entries: list[tuple[Any, ...]] = [
            (self._text(), self._take(f"{min(*self._take('I'), 5)}Q"), *self._take("IQ")) for _ in range(tensors)
        ]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment}")
        start = self._at + -self._at % alignment
        return metadata, {name: self._tensor(name, ne, kind, start + offset) for name, ne, kind, offset in entries}

    def _tensor(self, name: str, ne: tuple[int, ...], kind: int, start: int) -> Stored:
        import gguf

        if kind not in gguf.GGML_QUANT_SIZES:
            return Stored(f"type {kind}", ne[::-1], None)
        format = gguf.GGMLQuantizationType(kind)
        length, size = gguf.GGML_QUANT_SIZES[format]
        if len(ne) > 4 or (ne and ne[0] % length):
            raise ValueError(f"{name} has an impossible shape")
        if (short := start + (size := math.prod(ne) // length * size) - len(self._content)) > 0:
            raise ValueError(f"it ends {short:,} bytes before the end of {name}")
        return Stored(format.name, ne[::-1], np.ndarray(size, np.uint8, self._content, start))

    def _take(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._content, self._at)
        self._at += struct.calcsize(f"<{codes}")
        return values

    def _skip(self, size: int) -> None:
        self._at += size
        if self._at > len(self._content):
            raise ValueError("it ends within its header")

    def _text(self) -> str:
        (size,) = self._take("Q")
        self._skip(size)
        return self._content[self._at - size : self._at].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind != _LIST:
            return self._text() if kind == _TEXT else self._take(_CODES[kind])[0]
        kind, count = self._take("IQ")
        if kind in _CODES:
            self._skip(count * struct.calcsize(_CODES[kind]))
        else:
            for _ in range(count):
                self._skip(*self._take("Q")) if kind == _TEXT else self._value(kind)
        return Length(count)
