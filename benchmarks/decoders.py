"""Exports pretrained GPT-2 and Whisper-tiny with free batch and sequence lengths, each with an example of its inputs.

.venv-zoo/bin/python -m benchmarks.decoders [FOLDER]    by default into the cache, beside the zoo
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import DynamicCache, GPT2LMHeadModel, WhisperForConditionalGeneration

from benchmarks import zoo

FOLDER = zoo.FOLDER.with_name("decoders")
Tensors = Sequence[torch.Tensor]


class Calling(torch.nn.Module):
    """A function of tensors, as a module that owns the weights of `owner`."""

    def __init__(self, owner: torch.nn.Module, function: Callable[..., Tensors]) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        return self.function(*inputs)


def export(
    module: Calling, target: Path, outputs: Sequence[str], **inputs: tuple[torch.Tensor, dict[int, str]]
) -> None:
    """Each input is an example and the names of its free axes."""
    examples = {name: example for name, (example, _) in inputs.items()}
    torch.onnx.export(
        module.eval(),
        tuple(examples.values()),
        target,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_axes={name: {0: "batch", **axes} for name, (_, axes) in inputs.items()},
        opset_version=zoo.OPSET,
        dynamo=False,
    )
    np.savez(target.with_suffix(".npz"), **{name: example.numpy() for name, example in examples.items()})


def gpt2(folder: Path) -> None:
    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")

    def step(ids: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor) -> Tensors:
        cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)) or None)
        result = model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True)
        return result.logits, *(x for layer in result.past_key_values.layers for x in (layer.keys, layer.values))

    names = [f"{part}{layer}" for layer in range(model.config.n_layer) for part in ("key", "value")]
    outputs = ["logits", *(f"present_{name}" for name in names)]
    ids, mask = torch.randint(1000, 30000, (1, 18)), torch.ones(1, 18, dtype=torch.int64)
    prompt = {"input_ids": (ids[:, :16], {1: "tokens"}), "attention_mask": (mask[:, :16], {1: "tokens"})}
    export(Calling(model, step), folder / "gpt2.onnx", outputs, **prompt)
    _, *past = step(ids[:, :16], mask[:, :16])
    cached = {f"past_{name}": (x, {2: "past"}) for name, x in zip(names, past, strict=True)}
    more = {"input_ids": (ids[:, 16:], {1: "tokens"}), "attention_mask": (mask, {1: "total"})}
    export(Calling(model, step), folder / "gpt2-past.onnx", outputs, **more, **cached)


def whisper(folder: Path) -> None:
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")

    def encode(mel: torch.Tensor) -> Tensors:
        return (model.model.encoder(mel).last_hidden_state,)

    def decode(ids: torch.Tensor, audio: torch.Tensor) -> Tensors:
        return (model(None, None, ids, torch.ones_like(ids), encoder_outputs=(audio,), use_cache=False).logits,)

    mel, ids = torch.rand(1, 80, 3000) - 0.5, torch.randint(1000, 30000, (1, 8))
    export(Calling(model, encode), folder / "whisper-encoder.onnx", ["audio"], mel=(mel, {}))
    inputs = {"input_ids": (ids, {1: "tokens"}), "audio": (encode(mel)[0], {})}
    export(Calling(model, decode), folder / "whisper-decoder.onnx", ["logits"], **inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")  # the tracer warns of every shape that it fixes
    torch.manual_seed(0)
    with torch.no_grad():
        gpt2(folder)
        whisper(folder)


if __name__ == "__main__":
    main()
