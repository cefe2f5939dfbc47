"""A float32 model in fewer bits. Each function reads one file and writes another."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper, version_converter

BFLOAT16_OPSET = 22  # the first in which Conv and the pools take it


def float16(source: Path, target: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source)), target)


def bfloat16(source: Path, target: Path) -> None:
    """Every float32 tensor, as `module.bfloat16()` would have it. ONNX Runtime has no converter for that."""
    model = version_converter.convert_version(onnx.load(source), BFLOAT16_OPSET)
    graph, largest = model.graph, float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))):
        if tensor.data_type == TensorProto.FLOAT:
            x = numpy_helper.to_array(tensor)
            x = np.where(np.isinf(x), x, np.clip(x, -largest, largest))  # a mask of the lowest float32 stays finite
            tensor.CopyFrom(numpy_helper.from_array(x.astype(ml_dtypes.bfloat16), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.BFLOAT16
    for port in (*graph.input, *graph.output, *graph.value_info):
        if port.type.tensor_type.elem_type == TensorProto.FLOAT:
            port.type.tensor_type.elem_type = TensorProto.BFLOAT16
    onnx.save(model, target)


# Weights get 7 bits, since 8 really do saturate on a CPU without VNNI, and a check would time that fault's search.


def dynamic_int8(source: Path, target: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target, op_types_to_quantize=["MatMul"], reduce_range=True)


def static_int8(source: Path, target: Path) -> None:
    """QDQ, for a model with one input of fixed shape. It is calibrated on noise like that which a check feeds."""
    from onnxruntime.quantization import QuantType, quantize_static

    (port,) = onnx.load(source).graph.input
    shape, rng = [axis.dim_value for axis in port.type.tensor_type.shape.dim], np.random.default_rng(0)
    feeds = ({port.name: rng.standard_normal(shape, np.float32)} for _ in range(4))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(source, target, reader, activation_type=QuantType.QUInt8, per_channel=True, reduce_range=True)
