"""Running an OpenVINO inference request on values of any type."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import openvino as ov

from ulpine.numerics.narrow import is_narrow, narrow_type, packed, unpacked

if TYPE_CHECKING:
    from ulpine.numerics.formats import Array
    from ulpine.ops.record import Value

# OpenVINO shows these as NumPy types of the same size, and converts what it is fed by value: their ml_dtypes names.
_NARROW = {
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e8m0": "float8_e8m0fnu",
    "f4e2m1": "float4_e2m1fn",
    "i4": "int4",
    "u4": "uint4",
    "u2": "uint2",
}


def runner(
    request: Any, inputs: Sequence[str], outputs: Sequence[str]
) -> Callable[[Mapping[str, Value]], dict[str, Value]]:
    """`inputs` and `outputs` have the name of each of the request's, in its order."""
    types = [port.element_type for port in request.model_inputs]

    def run(feed: Mapping[str, Value]) -> dict[str, Value]:
        for index, name in enumerate(inputs):
            request.set_input_tensor(index, _to_runtime(feed[name], types[index]))
        request.start_async()  # `infer` would convert every output, and fail on one that NumPy has no type for
        request.wait()
        results = {}
        for index, name in enumerate(outputs):
            with suppress(RuntimeError):
                results[name] = _from_runtime(request.get_output_tensor(index))
        return results

    return run


def _to_runtime(value: Array, kind: Any) -> Any:
    if value.dtype.kind in "OSU":
        return ov.Tensor(value.astype(str))
    tensor = ov.Tensor(kind, ov.Shape(list(value.shape)))
    if value.size and is_narrow(value.dtype):
        tensor.data.reshape(-1).view(np.uint8)[:] = packed(value)
    elif value.size:
        tensor.data[...] = value
    return tensor


def _from_runtime(tensor: Any) -> Array:
    kind, shape = tensor.element_type.get_type_name(), tuple(tensor.shape)
    if kind == "string":
        return np.array(tensor.str_data, object).reshape(shape)
    if kind in _NARROW:
        return unpacked(tensor.data.tobytes(), narrow_type(_NARROW[kind]), shape)
    return np.asarray(tensor.data)
