"""Reading a model's file without handing its large weights to protobuf, which would copy each of them twice more."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from ulpine.graph.external import decoded
from ulpine.numerics.formats import Array

_SMALL = 4096  # bytes: a field up to this size is left to protobuf
_MOST_FIELDS = 2**18  # of one message; protobuf walks through any further ones faster
_ALIGNMENT = 64

# Protobuf's wire types, and the bytes that those of a fixed size take.
_VARINT, _SIZED = 0, 2
_FIXED = {1: 8, 5: 4}


@dataclass(frozen=True)
class Skimmed:
    """A model whose large weights lack their `raw_data`."""

    model: onnx.ModelProto
    # By the identity of the tensor, which the entry keeps alive.
    _raw: dict[int, tuple[onnx.TensorProto, Array]] = field(default_factory=dict)

    def raw_data(self, tensor: onnx.TensorProto) -> Array | None:
        """The bytes that were taken out of this tensor, if any."""
        return self._raw[id(tensor)][1] if id(tensor) in self._raw and not tensor.HasField("raw_data") else None

    def read(self, tensor: onnx.TensorProto) -> Array:
        return decoded(tensor, self.raw_data(tensor))


def skim(file: BinaryIO) -> Skimmed:
    """Raises `DecodeError` for anything but a protocol buffer."""
    model = onnx.ModelProto()
    places: list[tuple[onnx.TensorProto, int, int]] = []

    def enter_graph(end: int) -> None:
        _merge(model.graph, file, end, onnx.GraphProto.INITIALIZER_FIELD_NUMBER, enter_tensor)

    def enter_tensor(end: int) -> None:
        tensor = model.graph.initializer.add()

        def note(end: int) -> None:
            tensor.ClearField("raw_data")  # of a field that is given twice, the last counts
            places.append((tensor, file.tell(), end - file.tell()))

        _merge(tensor, file, end, onnx.TensorProto.RAW_DATA_FIELD_NUMBER, note)

    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    _merge(model, file, size, onnx.ModelProto.GRAPH_FIELD_NUMBER, enter_graph)

    # One large array gets large pages, which many small ones would not.
    room = np.empty(sum(length + _ALIGNMENT for _, _, length in places), np.uint8)
    raw = {}
    for tensor, offset, length in places:
        room = room[-room.ctypes.data % _ALIGNMENT :]
        data, room = room[:length], room[length:]
        file.seek(offset)
        if file.readinto(data) < length:  # type: ignore[attr-defined]
            raise DecodeError("the file shrank")
        raw[id(tensor)] = tensor, data
    return Skimmed(model, raw)


def _merge(message: Message, file: BinaryIO, end: int, number: int, enter: Callable[[int], None]) -> None:
    """Parses the file up to `end` into `message`. Each large field `number` is left to `enter`, with its end."""
    parsed = file.tell()
    for _ in range(_MOST_FIELDS):
        if (start := file.tell()) == end:
            break
        key, kind = divmod(_varint(file), 8)
        if kind not in (_VARINT, _SIZED, *_FIXED):
            break  # for protobuf to judge
        value = _FIXED.get(kind) or _varint(file)
        body = file.tell()
        after = body if kind == _VARINT else body + value
        if after > end:
            raise DecodeError("a field is longer than its message")
        if (key, kind) == (number, _SIZED) and value > _SMALL:
            file.seek(parsed)
            message.MergeFromString(file.read(start - parsed))
            file.seek(body)
            enter(after)
            parsed = after
        file.seek(after)
    file.seek(parsed)
    message.MergeFromString(file.read(end - parsed))


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number has no end")
