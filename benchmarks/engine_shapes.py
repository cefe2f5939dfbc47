"""Times BERT-base on texts of changing length, on Ulpine's engine and on ONNX Runtime WebGPU.

    python benchmarks/engine_shapes.py

Each contestant meets every length up to 128 in a shuffled order, and then meets them all again.
"""

from __future__ import annotations

import statistics
import tempfile
import time
import warnings
from pathlib import Path

import engine_runners as runners
import numpy as np
import zoo


def export(target: Path) -> runners.Feed:
    import torch

    network = zoo.build("bert-base")
    network.module.bert.set_attn_implementation("eager")  # the default has an IsNaN, which the peer lacks
    names, axes = list(network.inputs), {name: {1: "tokens"} for name in network.inputs}
    options = {"input_names": names, "output_names": ["output"], "dynamic_axes": axes, "opset_version": zoo.OPSET}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network.module, tuple(network.inputs.values()), target, dynamo=False, **options)
    return {name: tensor.numpy() for name, tensor in network.inputs.items()}


def one_pass(run: runners.Run, feeds: list[runners.Feed]) -> str:
    times = []
    for feed in feeds:
        started = time.perf_counter()
        run(feed)
        times.append(1000 * (time.perf_counter() - started))
    return f"{statistics.median(times):.1f} ({statistics.mean(times):.1f})"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "bert.onnx"
        whole = export(path)
        lengths = np.random.default_rng(0).permutation(zoo.TOKENS) + 1
        feeds = [{name: value[:, :length].copy() for name, value in whole.items()} for length in lengths]
        print("| Milliseconds, median (mean) | A new length | A length met before |\n|---|---|---|")
        for who, opener in (("Engine", runners.engine_opener), ("Peer", runners.peer_opener)):
            run = opener()(path)
            run(whole)
            print(f"| {who} | {one_pass(run, feeds)} | {one_pass(run, feeds)} |", flush=True)


if __name__ == "__main__":
    main()
