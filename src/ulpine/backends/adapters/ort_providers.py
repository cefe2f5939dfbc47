"""Where ONNX Runtime's providers come from, and which of their options bear on precision."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec

from ulpine.backends.adapters.base import release_of

# The package of the build that has each provider. All of them are imported as `onnxruntime`.
BUILDS = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "dml": "onnxruntime-directml",
    "openvino": "onnxruntime-openvino",
    "qnn": "onnxruntime-qnn",
    "migraphx": "onnxruntime-migraphx",
    "rocm": "onnxruntime-rocm",
    "cann": "onnxruntime-cann",
}
# The module of each known plugin, which is also its package's name. Others are found as `onnxruntime_ep_PROVIDER`.
PLUGINS = {
    "webgpu": "onnxruntime_ep_webgpu",
    "nvtensorrtrtx": "onnxruntime_ep_nv_tensorrt_rtx",
    "qnn": "onnxruntime_qnn",
}

_TF32_OFF = ("turn TF32 off", "use_tf32", "0")
# Words, option and value of the settings that give more bits than a provider's default.
_MORE_BITS = {
    "cuda": [_TF32_OFF],
    "tensorrt": [_TF32_OFF],
    "webgpu": [("accumulate matrix products in float32", "enableMatmulFp32Accumulation", "1")],
    "coreml": [
        ("use Core ML's ML Program format, which keeps the model's types", "ModelFormat", "MLProgram"),
        ("keep Core ML off the GPU and the Neural Engine", "MLComputeUnits", "CPUOnly"),
    ],
    "openvino": [("compute in float32", "precision", "FP32")],
}
# Options that are off by default, and cost bits.
_FEWER_BITS = {
    f"{prefix}_{short}_enable": words
    for prefix in ("trt", "migraphx")
    for short, words in {"fp16": "turn float16 off", "bf16": "turn bf16 off", "int8": "turn int8 off"}.items()
}


def module_of(device: str) -> str:
    return PLUGINS.get(device, f"onnxruntime_ep_{device}")


def plugin_of(device: str, version: str) -> str:
    """The module of the provider's plugin; empty if the provider is part of a build."""
    if version:  # onnxruntime-qnn was a whole build until its release 2
        is_plugin = device in PLUGINS and (device != "qnn" or release_of(version) >= (2,))
    else:
        is_plugin = find_spec(module_of(device)) is not None or (device == "webgpu" and not _has_webgpu_build())
    return module_of(device) if is_plugin else ""


def chain_of(device: str, options: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """The options of each provider to register. TensorRT is deployed with CUDA behind it, on the same device."""
    if device != "tensorrt":
        return {device: dict(options)}
    return {
        "tensorrt": {key: value for key, value in options.items() if key != "use_tf32"},
        "cuda": {key: value for key, value in options.items() if key in ("device_id", "use_tf32")},
    }


def precision_changes(device: str, options: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """The words, option and value of each change that might restore precision."""
    turned_on = [key for key, value in options.items() if key in _FEWER_BITS and value.lower() not in ("0", "false")]
    # TensorRT's options take only True and False, as Python spells them.
    turned_off = [(_FEWER_BITS[key], key, "False" if device == "tensorrt" else "0") for key in turned_on]
    return [*turned_off, *_MORE_BITS.get(device, ())]


def _has_webgpu_build() -> bool:
    from importlib.metadata import distributions

    return any(distributions(name="onnxruntime-webgpu"))
