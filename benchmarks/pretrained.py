"""Gathers trained models as users bring them, to look for false alarms.

    .venv-zoo/bin/python -m benchmarks.pretrained [NAME]...   into the cache, beside the zoo

Some are ONNX files as their publishers wrote them. The others are exported from published weights, and then
rewritten by ONNX Runtime's own tools. Trained weights have what seeded ones lack: outlier channels, saturated
softmaxes and sums that cancel.
"""

from __future__ import annotations

import shutil
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import zoo
from benchmarks.wild import First

FOLDER = zoo.FOLDER.with_name("pretrained")
TOKENS = 12

PUBLISHED = {
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "kokoro-int8": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"),
}


class Cached(torch.nn.Module):
    """One step of a language model, with its cache of keys and values as plain tensors."""

    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, input_ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        from transformers import DynamicCache

        cache = DynamicCache(config=self.inner.config)
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.inner(input_ids, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


class Named(First):
    """A model whose inputs are given by name."""

    def __init__(self, inner: torch.nn.Module, names: list[str]) -> None:
        super().__init__(inner)
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.inner(**dict(zip(self.names, inputs, strict=True)))[0]


def _ids() -> torch.Tensor:
    return torch.randint(5, 1000, (1, TOKENS))


def _named(inner: torch.nn.Module, **inputs: torch.Tensor) -> zoo.Network:
    return zoo.Network(Named(inner, list(inputs)).eval(), inputs)


def _cached(inner: torch.nn.Module, layers: int, heads: int) -> zoo.Network:
    names = [f"past_key_values.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    past = {name: torch.randn(1, heads, TOKENS, 64) for name in names}
    return zoo.Network(Cached(inner).eval(), {"input_ids": _ids()[:, :2], **past})


def build(name: str) -> zoo.Network:
    import timm
    import transformers as hf

    torch.manual_seed(0)
    if name == "whisper-tiny":
        inner = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
        inner.config.use_cache = False
        return _named(inner, input_features=torch.randn(1, 80, 3000), decoder_input_ids=_ids())
    if name == "distilgpt2":
        return _cached(hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), layers=6, heads=12)
    if name == "t5-small":
        inner = hf.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small", use_cache=False)
        return _named(inner, input_ids=_ids(), decoder_input_ids=_ids())
    if name == "dinov2-small":
        return _named(hf.AutoModel.from_pretrained("facebook/dinov2-small"), pixel_values=torch.randn(1, 3, 112, 112))
    if name == "detr":
        inner = hf.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
        return _named(inner, pixel_values=torch.randn(1, 3, 128, 160))
    if name == "wav2vec2":
        inner = hf.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
        return _named(inner, input_values=torch.randn(1, 8000))
    if name == "resnet18":
        module = timm.create_model("resnet18.a1_in1k", pretrained=True)
        return zoo.Network(module.eval(), {"input": torch.randn(1, 3, 128, 128)})
    raise KeyError(name)


def _export(name: str, target: Path) -> None:
    network = build(name)
    if name in NEW_EXPORTER:
        arguments, names = tuple(network.inputs.values()), list(network.inputs)
        torch.onnx.export(network.module, arguments, target, input_names=names, external_data=False, verbose=False)
    else:
        zoo.export(network, target)


def _float16(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def _fused(source: Path, target: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(target))


def _four_bits(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def _normal_floats(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantiser = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, block_size=64)
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def _dynamic_uint8(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    untyped = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # shape inference does not know the fused operators
    quantize_dynamic(source, target, weight_type=QuantType.QUInt8, extra_options=untyped)


def _static_int8(source: Path, target: Path) -> None:
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    images = ({"input": image.numpy()} for image in torch.randn(4, 1, 3, 128, 128, generator=torch.manual_seed(0)))

    class Reader(CalibrationDataReader):
        def get_next(self) -> dict[str, object] | None:
            return next(images, None)

    quantize_static(source, target, Reader(), per_channel=True)


EXPORTED = ("whisper-tiny", "distilgpt2", "t5-small", "dinov2-small", "detr", "wav2vec2", "resnet18")
NEW_EXPORTER = ("distilgpt2", "whisper-tiny")
REWRITTEN: dict[str, tuple[str, Callable[[Path, Path], None]]] = {
    "minilm-f16": ("minilm", _float16),
    "minilm-q4": ("minilm", _four_bits),
    "minilm-bnb4": ("minilm", _normal_floats),
    "minilm-uint8": ("minilm", _dynamic_uint8),
    "minilm-fused": ("minilm", _fused),
    "minilm-fused-f16": ("minilm-fused", _float16),
    "minilm-fused-uint8": ("minilm-fused", _dynamic_uint8),
    "dinov2-small-f16": ("dinov2-small", _float16),
    "resnet18-qdq": ("resnet18", _static_int8),
}
NAMES = (*PUBLISHED, *EXPORTED, *REWRITTEN)


def obtain(name: str) -> Path:
    """The model's file, which is made if it is not there yet."""
    from huggingface_hub import hf_hub_download

    if name in zoo.PUBLISHED:
        return Path(hf_hub_download(*zoo.PUBLISHED[name]))
    target = FOLDER / f"{name}.onnx"
    if target.exists():
        return target
    if name in PUBLISHED:
        shutil.copyfile(hf_hub_download(*PUBLISHED[name]), target)
    elif name in REWRITTEN:
        source, rewrite = REWRITTEN[name]
        rewrite(obtain(source), target)
    else:
        _export(name, target)
    return target


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or NAMES:
        try:
            print(obtain(name), flush=True)
        except Exception as error:  # one exporter's refusal should not cost the other models
            print(f"{name}: not exported ({type(error).__name__}: {str(error)[:200]})", flush=True)


if __name__ == "__main__":
    main()
