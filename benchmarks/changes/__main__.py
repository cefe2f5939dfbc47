"""How `ulpine compare` does on trained models after real tools: healthy, and with one planted change.

    python -m benchmarks.changes [--models NAME...] [--tools NAME...] [--planted N] [--seed N]

It needs onnxslim, and the models of models.py, ../pretrained.py and ../zoo.py. A planted change counts if it moves
the backend's outputs by a thousandth of their range. It is traced if the first `wrong` finding names its node.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

import ulpine
from benchmarks.changes.planted import plant
from benchmarks.changes.tools import FURTHER, TOOLS
from ulpine.backends import Backend, open_backend
from ulpine.errors import BackendError
from ulpine.graph.inputs import make_feed
from ulpine.graph.load import load_model
from ulpine.graph.save import save
from ulpine.judge.comparison import relative_error

CACHE = user_cache_path("ulpine")
MODELS = ["minilm", "ms-marco", "resnet18", "mobilenetv3", "efficientnet-b0", "convnext-atto", "deit-tiny"]
MODELS += ["dinov2-small", "resnet50", "distilgpt2"]
_ATTEMPTS = 8


def model_file(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    if name == "minilm":
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return next(path for folder in ("pretrained", "zoo", "wild") if (path := CACHE / folder / f"{name}.onnx").exists())


def changed_file(name: str, tool: str) -> Path:
    if not (target := CACHE / "changes" / f"{name}-{tool}.onnx").exists():
        target.parent.mkdir(exist_ok=True)
        (TOOLS | FURTHER)[tool](model_file(name), target)
    return target


def trials(original: Path, changed: Path, backend: Backend, planted: int, seed: int) -> Iterator[tuple[str, str]]:
    """The outcome of each trial, with its particulars."""
    graph, feed = load_model(changed), make_feed(load_model(original))[0]
    start = time.process_time()
    report = ulpine.compare(original, changed, backend, inputs=feed)
    (result,) = report.results
    causes = [f"{f.verdict} {f.nodes[:3]}: {f.cause[:200]}" for f in report.findings if f.verdict != "imprecise"]
    yield (
        f"healthy, {report.verdict}",
        f"{time.process_time() - start:.1f} CPU s, sensitivity {result.sensitivity} {[*causes, *result.notes]}",
    )
    if causes or not planted:
        return
    feed = make_feed(graph, feed)[0]
    healthy = backend.run(graph, feed).outputs[0]
    rng = np.random.default_rng([seed, zlib.crc32(changed.name.encode())])
    for _ in range(_ATTEMPTS * planted):
        faulty, label, words = plant(graph, rng)
        try:
            outputs = backend.run(faulty, feed).outputs[0]
        except BackendError:
            continue
        if max(relative_error(outputs[name], healthy[name]) for name in healthy) < 1e-3:
            continue
        with tempfile.TemporaryDirectory() as folder:
            save(faulty, Path(folder, "planted.onnx"))
            start = time.process_time()
            report = ulpine.compare(original, Path(folder, "planted.onnx"), backend, inputs=feed)
        first = next((finding for finding in report.findings if finding.verdict in ("wrong", "model-fault")), None)
        labels = [place.label for place in first.places] if first else []
        outcome = "traced" if label in labels else "misplaced" if first else "missed"
        rank = f"place {labels.index(label) + 1} of {len(labels)}" if label in labels else f"{label}, not {labels[:3]}"
        yield (
            f"planted, {outcome}",
            f"{time.process_time() - start:.1f} CPU s, {words}; {rank}; {first and first.cause[:100]}",
        )
        if not (planted := planted - 1):
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tools", nargs="+", default=list(TOOLS), choices=TOOLS | FURTHER)
    parser.add_argument("--planted", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments, counts = parser.parse_args(), Counter()
    logging.disable()
    warnings.simplefilter("ignore")
    with closing(open_backend("onnxruntime")) as backend:
        for name, tool in ((name, tool) for name in arguments.models for tool in arguments.tools):
            try:
                changed = changed_file(name, tool)
            except Exception as error:  # a tool's refusal should not cost the other trials
                print(f"{name} {tool}: the tool failed ({type(error).__name__}: {str(error)[:100]})", flush=True)
                continue
            for outcome, words in trials(model_file(name), changed, backend, arguments.planted, arguments.seed):
                counts[outcome] += 1
                print(f"{name} {tool}: {outcome}; {words}", flush=True)
    print(dict(sorted(counts.items())))


if __name__ == "__main__":
    main()
