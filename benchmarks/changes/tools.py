"""The tools that change a model, each called as its documentation shows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx

from ulpine.graph.inputs import make_feed
from ulpine.graph.load import load_model

# Shape inference does not know the types behind ONNX Runtime's fused operators.
_UNTYPED = {"DefaultTensorType": onnx.TensorProto.FLOAT}


def calibration(source: Path, count: int = 2) -> list[dict]:
    graph = load_model(source)
    return [make_feed(graph, seed=100 + seed)[0] for seed in range(count)]


def dynamic(source: Path, target: Path, **settings) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target, extra_options=_UNTYPED, **settings)


def static(source: Path, target: Path, feeds: list[dict] | None = None, operators: bool = False, **settings) -> None:
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

    waiting = iter(feeds or calibration(source))

    class Reader(CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(waiting, None)

    settings.setdefault("per_channel", not operators and load_model(source).opsets[""] >= 13)
    if operators:
        settings |= {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8}
    quantize_static(source, target, Reader(), **settings)


def four_bits(source: Path, target: Path, **settings) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(source), **{"block_size": 32, "is_symmetric": True, **settings})
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def fused(source: Path, target: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(target))


def float16(source: Path, target: Path, keep_io_types: bool = True) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=keep_io_types)).save_model_to_file(str(target))


def slim(source: Path, target: Path) -> None:
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(source)), target)


def onnxscript(source: Path, target: Path) -> None:
    from onnxscript import optimizer

    onnx.save(optimizer.optimize(onnx.load(source)), target)


def nncf(source: Path, target: Path) -> None:
    import nncf

    onnx.save(nncf.quantize(onnx.load(source), nncf.Dataset(calibration(source, 4)), subset_size=4), target)


TOOLS: dict[str, Callable[[Path, Path], None]] = {
    "dynamic": dynamic,
    "static": static,
    "4-bit": four_bits,
    "fused": fused,
    "float16": float16,
    "onnxslim": slim,
    "onnxscript": onnxscript,
}
FURTHER: dict[str, Callable[[Path, Path], None]] = {
    "dynamic-channels": partial(dynamic, per_channel=True, reduce_range=True),
    "static-operators": partial(static, operators=True),
    "4-bit-asymmetric": partial(four_bits, is_symmetric=False, accuracy_level=4, block_size=128),
    "float16-throughout": partial(float16, keep_io_types=False),
    "nncf": nncf,
}
