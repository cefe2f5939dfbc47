"""Exports small trained models for this benchmark, beside those of benchmarks/pretrained.py.

.venv-zoo/bin/python -m benchmarks.changes.models
"""

from __future__ import annotations

import timm
import torch
import transformers

from benchmarks import zoo
from benchmarks.pretrained import FOLDER, Named

TIMM = {
    "efficientnet-b0": ("efficientnet_b0.ra_in1k", 128),
    "convnext-atto": ("convnext_atto.d2_in1k", 128),
    "deit-tiny": ("deit_tiny_patch16_224.fb_in1k", 224),
}


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, (weights, side) in TIMM.items():
        if (FOLDER / f"{name}.onnx").exists():
            continue
        network = zoo.Network(
            timm.create_model(weights, pretrained=True).eval(), {"input": torch.randn(1, 3, side, side)}
        )
        zoo.export(network, FOLDER / f"{name}.onnx")
    ranker = transformers.AutoModelForSequenceClassification.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    inputs = {"input_ids": torch.randint(5, 1000, (2, 24)), "attention_mask": torch.ones(2, 24, dtype=torch.int64)}
    zoo.export(zoo.Network(Named(ranker, list(inputs)).eval(), inputs), FOLDER / "ms-marco.onnx")


if __name__ == "__main__":
    main()
