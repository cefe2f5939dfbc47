"""Builds the models that the benchmarks use, into the user's cache folder.

    make zoo                                                every model that is not there yet
    .venv-zoo/bin/python -m benchmarks.zoo resnet50 minilm  just those

`build` and `export` also work without a network, with seeded weights and any batch size.
PyTorch and the model libraries are imported only where used, so `path` works without them.
"""

from __future__ import annotations

import argparse
import os
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

if TYPE_CHECKING:
    from torch import Tensor, nn

FOLDER = user_cache_path("ulpine") / "zoo"
OPSET = 17
TOKENS = 128  # the length of an example text
NOISE = 0.02  # the spread of the noise on a seeded weight

# The architecture, and the side of its square image.
TIMM = {
    "resnet50": ("resnet50.a1_in1k", 224),
    "vit-b": ("vit_base_patch16_224", 224),
    "swin-t": ("swin_tiny_patch4_window7_224.ms_in1k", 224),
    "mobilenetv3": ("mobilenetv3_large_100.ra_in1k", 224),
    "botnet26t": ("botnet26t_256", 256),
    "cait-xs24": ("cait_xs24_384", 384),
    "xcit-tiny": ("xcit_tiny_12_p8_224", 224),
}
BERT = {
    "minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    "bert-base": {"hidden_size": 768, "num_hidden_layers": 12, "intermediate_size": 3072},
}
YOLO = {"yolo11n": 640, "yolo11x": 640}

# Taken as their publisher exported them.
PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
}
PRETRAINED = ("resnet50", "vit-b", "swin-t", "mobilenetv3")
SEEDED = ("yolo11n", "xcit-tiny", "botnet26t", "cait-xs24", "yolo11x")
ZOO = (*PUBLISHED, *PRETRAINED, *SEEDED)


@dataclass(frozen=True)
class Network:
    module: nn.Module  # in evaluation mode; takes the inputs in order and returns one tensor
    inputs: dict[str, Tensor]


def path(name: str) -> Path:
    return FOLDER / f"{name}.onnx"


def build(name: str, batch: int = 1, seed: int = 0, pretrained: bool = False) -> Network:
    """Any model of TIMM, BERT or YOLO. Only `pretrained`, which applies to TIMM, needs a network."""
    import torch

    torch.manual_seed(seed)
    if name in BERT:
        module = _bert(name)
    elif name in YOLO:
        module = _yolo(name)
    else:
        import timm

        module = timm.create_model(TIMM[name][0], pretrained=pretrained)
    if not pretrained:
        enliven(module, _example(name, batch=2))
    return Network(module.eval(), _example(name, batch))


def export(network: Network, target: Path) -> Path:
    import torch

    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer warns of every shape that it fixes
        torch.onnx.export(
            network.module,
            tuple(network.inputs.values()),
            target,
            input_names=list(network.inputs),
            output_names=["output"],
            opset_version=OPSET,
            dynamo=False,
        )
    return target


def _example(name: str, batch: int) -> dict[str, Tensor]:
    import torch

    if name in BERT:
        ids = torch.randint(1000, 30000, (batch, TOKENS))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    side = YOLO[name] if name in YOLO else TIMM[name][1]
    return {"input": torch.randn(batch, 3, side, side)}


def enliven(module: nn.Module, example: dict[str, Tensor]) -> None:
    """An untrained model hides errors: some of its scales start at zero, and its activations fade."""
    import torch

    norms = [layer for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for weight in module.parameters():
            weight += NOISE * torch.randn_like(weight)
        module.eval()
        for norm in norms:
            norm.momentum = 1.0  # the running statistics become those of the one batch
            norm.train()
        if norms:
            module(*example.values())


def _bert(name: str) -> nn.Module:
    import torch
    from transformers import BertConfig, BertModel

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = BertModel(BertConfig(**BERT[name]), add_pooling_layer=False)

        def forward(self, ids: Tensor, mask: Tensor, types: Tensor) -> Tensor:
            return self.bert(input_ids=ids, attention_mask=mask, token_type_ids=types).last_hidden_state

    return Encoder()


def _yolo(name: str) -> nn.Module:
    """Ultralytics is under the AGPL, so nothing but the benchmarks may use it."""
    settings_folder = FOLDER / "ultralytics"  # so that the user's own settings stay as they are
    settings_folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(YOLO_CONFIG_DIR=str(settings_folder), YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    import torch
    from ultralytics import settings
    from ultralytics.nn.tasks import DetectionModel

    settings.update(sync=False)
    module = DetectionModel(f"{name}.yaml", verbose=False)
    # Centred on the kink of SiLU, a deep untrained stack is chaotic: it turns a change of 1e-6 into one of 1e-2.
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(layer.bias)
    head = module.model[-1]
    head.export, head.format = True, "onnx"
    return module


def _make(name: str, target: Path) -> str:
    """Writes one model of the zoo, and says where its weights came from."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    if name in PUBLISHED:
        shutil.copyfile(hf_hub_download(*PUBLISHED[name]), target)
        return "as published"
    if name in PRETRAINED:
        try:
            export(build(name, pretrained=True), target)
            return "pretrained"
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            print(f"{name}: the hub did not serve its weights ({type(error).__name__})")
    export(build(name), target)
    return "seeded"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ZOO))
    names = parser.parse_args().names or ZOO
    if unknown := set(names) - set(ZOO):
        parser.error(f"not in the zoo: {', '.join(sorted(unknown))}")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in names:
        target = path(name)
        origin = target.with_suffix(".txt")
        if not target.exists():
            unfinished = target.with_suffix(".part")
            origin.write_text(_make(name, unfinished))
            unfinished.replace(target)
        print(f"{target}: {target.stat().st_size / 1e6:.0f} MB, {origin.read_text()}", flush=True)


if __name__ == "__main__":
    main()
