"""The rows of the engine's benchmark, and their export with seeded weights."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zoo


@dataclass(frozen=True)
class Row:
    model: str
    batch: int = 1

    @property
    def name(self) -> str:
        return self.model if self.batch == 1 else f"{self.model}-{self.batch}"


TUNED = (
    Row("resnet50"),
    Row("resnet50", 32),
    Row("vit-b"),
    Row("vit-b", 16),
    Row("mobilenetv3"),
    Row("xcit-tiny"),
    Row("botnet26t"),
    Row("cait-xs24"),
    Row("yolo11x"),
    Row("bert-base"),
)
# The tilings' cost model was fitted without these.
_TIMM = {
    "convnext-tiny": ("convnext_tiny", 224),
    "swin-tiny": ("swin_tiny_patch4_window7_224", 224),
    "efficientnet-b0": ("efficientnet_b0", 224),
    "densenet121": ("densenet121", 224),
    "mobilevit-s": ("mobilevit_s", 256),
}
_OTHERS = ("gpt2", "llama-135m", "whisper-base", "wav2vec2", "unet", "vae-decoder")
UNTUNED = tuple(map(Row, (*_TIMM, *_OTHERS)))
ROWS = {row.name: row for row in TUNED + UNTUNED}


def _other(name: str) -> zoo.Network:
    """A model of transformers or diffusers, at the size at which it is published unless a comment says otherwise."""
    import diffusers
    import torch
    import transformers as hf

    class First(torch.nn.Module):
        """Passes the inputs by name, and returns the first result."""

        def __init__(self, inner: torch.nn.Module) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
            return self.inner(**dict(zip(inputs, tensors, strict=True)))[0]

    torch.manual_seed(0)
    eager = {"attn_implementation": "eager", "use_cache": False}  # the default has an IsNaN, which the peer lacks
    ids = torch.randint(1000, 30000, (1, zoo.TOKENS))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if name == "gpt2":
        module = First(hf.GPT2Model(hf.GPT2Config(**eager)))
    elif name == "llama-135m":
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
        module = First(hf.LlamaModel(hf.LlamaConfig(num_attention_heads=9, num_key_value_heads=3, **sizes, **eager)))
    elif name == "whisper-base":
        sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
        module = First(hf.WhisperModel(hf.WhisperConfig(decoder_layers=0, **sizes, **eager)).encoder)
        inputs = {"input_features": torch.randn(1, 80, 3000)}
    elif name == "wav2vec2":
        module, inputs = First(hf.Wav2Vec2Model(hf.Wav2Vec2Config(**eager))), {"input_values": torch.randn(1, 80000)}
    elif name == "unet":  # Stable Diffusion's, with 0.4 of its channels
        module = First(diffusers.UNet2DConditionModel(block_out_channels=(128, 256, 512, 512), cross_attention_dim=768))
        inputs = {"sample": torch.randn(1, 4, 64, 64), "timestep": torch.tensor([500.0])}
        inputs["encoder_hidden_states"] = torch.randn(1, 77, 768)
    else:  # Stable Diffusion's, for an image of 256 pixels
        blocks = {"up_block_types": ("UpDecoderBlock2D",) * 4, "down_block_types": ("DownEncoderBlock2D",) * 4}
        module = diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).decoder
        inputs = {"latents": torch.randn(1, 4, 32, 32)}
    return zoo.Network(module.eval(), inputs)


def prepare(row: Row, folder: Path) -> zoo.Network:
    """Writes NAME.onnx, its float16 form NAME-f16.onnx, inputs as NAME.npz, and PyTorch's result as NAME.npy."""
    import onnx
    import torch
    from onnxruntime.transformers.onnx_model import OnnxModel

    zoo.TIMM.update(_TIMM)
    network = _other(row.model) if row.model in _OTHERS else zoo.build(row.model, row.batch)
    # BERT's default attention is exported with an IsNaN in each layer, which the peer would leave to the CPU.
    choose_attention = network.module.bert.set_attn_implementation if row.model in zoo.BERT else lambda _: None
    choose_attention("eager")
    path = zoo.export(network, folder / f"{row.name}.onnx")
    choose_attention("sdpa")
    np.savez(folder / f"{row.name}.npz", **{name: tensor.numpy() for name, tensor in network.inputs.items()})
    with torch.no_grad():
        np.save(folder / f"{row.name}.npy", network.module.eval()(*network.inputs.values()).numpy())
    half = OnnxModel(onnx.load(path))
    half.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    half.topological_sort()
    onnx.save(half.model, folder / f"{row.name}-f16.onnx")
    return network
