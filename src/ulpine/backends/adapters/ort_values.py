"""Running an ONNX Runtime session on values of any type."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

from ulpine.numerics.narrow import narrow_type, packed, packed_size, unpacked

if TYPE_CHECKING:
    from ulpine.ops.record import Value

# `InferenceSession.run` refuses these types, or returns their bytes as integers: ml_dtypes' name and ONNX's number.
_NARROW = {
    "tensor(bfloat16)": ("bfloat16", 16),
    "tensor(float8e4m3fn)": ("float8_e4m3fn", 17),
    "tensor(float8e4m3fnuz)": ("float8_e4m3fnuz", 18),
    "tensor(float8e5m2)": ("float8_e5m2", 19),
    "tensor(float8e5m2fnuz)": ("float8_e5m2fnuz", 20),
    "tensor(uint4)": ("uint4", 21),
    "tensor(int4)": ("int4", 22),
    "tensor(float4e2m1)": ("float4_e2m1fn", 23),
    "tensor(float8e8m0)": ("float8_e8m0fnu", 24),
    "tensor(uint2)": ("uint2", 25),
    "tensor(int2)": ("int2", 26),
}


def runner(session: Any) -> Callable[[Mapping[str, Value]], dict[str, Value]]:
    inputs = {port.name: port.type for port in session.get_inputs()}
    outputs = {port.name: port.type for port in session.get_outputs()}
    names = list(outputs)

    def run_plain(feed: Mapping[str, Value]) -> dict[str, Value]:
        given = {name: feed[name] for name in inputs if name in feed}
        return dict(zip(names, session.run(names, given), strict=True))

    def run_narrow(feed: Mapping[str, Value]) -> dict[str, Value]:
        given = {name: _to_runtime(feed[name], kind) for name, kind in inputs.items() if name in feed}
        # Python can neither make an OrtValue of strings or of a sequence, nor read one of a sequence.
        raw = [name for name, kind in outputs.items() if kind.startswith("tensor")]
        plain = [name for name in names if name not in raw and not _holds_narrow(outputs[name])]
        if not all(isinstance(value, ort.OrtValue) for value in given.values()):
            raw, plain = [], plain + [name for name in raw if outputs[name] not in _NARROW]
        results = {}
        if raw:
            values = session.run_with_ort_values(raw, given)
            results = {name: _from_runtime(value, outputs[name]) for name, value in zip(raw, values, strict=True)}
        if plain:
            results.update(zip(plain, session.run(plain, given), strict=True))
        return results

    kinds = {*inputs.values(), *outputs.values()}
    return run_narrow if any(map(_holds_narrow, kinds)) else run_plain


def _holds_narrow(kind: str) -> bool:
    return any(narrow in kind for narrow in _NARROW)


def _to_runtime(value: Value, kind: str) -> Any:
    if kind in _NARROW:
        tensor = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape), _NARROW[kind][1])
        if data := packed(value).tobytes():
            ctypes.memmove(tensor.data_ptr(), data, len(data))
        return tensor
    if kind.startswith("tensor") and kind != "tensor(string)":
        return ort.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))
    return value


def _from_runtime(tensor: Any, kind: str) -> Value:
    if kind not in _NARROW:
        return tensor.numpy().copy()  # the array would not keep the runtime's memory alive in every release
    dtype = narrow_type(_NARROW[kind][0])
    size = packed_size(dtype, tensor.shape())
    return unpacked(ctypes.string_at(tensor.data_ptr(), size) if size else b"", dtype, tensor.shape())
