"""`--repair` beside NNCF's `quantize_with_accuracy_control`, on models that 8 bits damage.

    python -m benchmarks.changes.repair [MODEL]...

Both get the same samples and the same floor on the lowest cosine, and start from NNCF's own quantised model. The floor
asks for two thirds of the lost cosine back. The time of that quantisation is taken off NNCF's.
Times are CPU seconds, with those of the backend's worker.
"""

from __future__ import annotations

import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import nncf
import numpy as np
import onnx
import onnxruntime
import psutil

import ulpine
from benchmarks.changes.__main__ import model_file
from ulpine.backends import open_backend
from ulpine.explain.agreement import measure
from ulpine.graph.inputs import make_feed
from ulpine.graph.load import load_model
from ulpine.ops import has_products

SAMPLES = 16
MODELS = ("mobilenetv3", "efficientnet-b0")


def cpu_seconds() -> float:
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (own, *own.children(recursive=True)))


def pictures(path: Path) -> list[dict]:
    """Noise with the spectrum of a photograph, whose amplitude falls in proportion to frequency."""
    ((name, example),) = make_feed(load_model(path))[0].items()
    rng, side = np.random.default_rng(0), example.shape[-1]
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 1 / side
    noise = rng.standard_normal((SAMPLES, 1, 3, side, side)) / 3 + rng.standard_normal((SAMPLES, 1, 1, side, side))
    images = np.fft.irfft2(np.fft.rfft2(noise) / frequency, (side, side))
    return [{name: (image / image.std()).astype(np.float32)} for image in images]


def runner(model: onnx.ModelProto) -> Callable[[dict], dict]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feed: {"output": session.run(None, feed)[0]}


def products_in_float(model: onnx.ModelProto) -> int:
    graph = load_model(model)
    return sum(has_products(node) and node.inputs[1] in graph.weights for node in graph.nodes)


def race(name: str) -> None:
    original, feeds = onnx.load(model_file(name)), pictures(model_file(name))
    answers = list(map(runner(original), feeds))
    data = nncf.Dataset(list(range(SAMPLES)), feeds.__getitem__)

    def validate(model: onnx.ModelProto, indices) -> tuple[float, list[float]]:
        run = runner(model)
        cosines = [measure("", run(feeds[index]), answers[index]).cosine for index in indices]
        return min(cosines), cosines

    start = cpu_seconds()
    quantised = nncf.quantize(original, data, subset_size=SAMPLES)
    quantising = cpu_seconds() - start
    damaged = validate(quantised, range(SAMPLES))[0]
    floor = 1 - (1 - damaged) / 3
    print(f"{name}: quantised in {quantising:.0f} s, lowest cosine {damaged:.4f}, floor {floor:.4f}", flush=True)

    with tempfile.TemporaryDirectory() as folder, closing(open_backend("onnxruntime")) as backend:
        start, target = cpu_seconds(), Path(folder, "repaired.onnx")
        report = ulpine.compare(original, quantised, backend, samples=feeds, require={"cosine": floor}, repair=target)
        seconds, repair = cpu_seconds() - start, report.results[0].repair
        repaired = onnx.load(target) if repair.path else quantised
    print(
        f"  Ulpine: {report.verdict}, {seconds:.1f} s, {len(repair.restored)} layers, "
        f"{products_in_float(repaired)} products in float, lowest cosine {validate(repaired, range(SAMPLES))[0]:.4f}",
        flush=True,
    )
    start = cpu_seconds()
    controlled = nncf.quantize_with_accuracy_control(
        original, data, data, validate, max_drop=1 - floor, subset_size=SAMPLES
    )
    print(
        f"  NNCF: {cpu_seconds() - start - quantising:.1f} s, {products_in_float(controlled)} products in float, "
        f"lowest cosine {validate(controlled, range(SAMPLES))[0]:.4f}",
        flush=True,
    )


def main() -> None:
    warnings.simplefilter("ignore")
    nncf.set_log_level(logging.INFO)
    for name in sys.argv[1:] or MODELS:
        race(name)


if __name__ == "__main__":
    main()
