"""Times Ulpine's engine beside ONNX Runtime WebGPU and PyTorch CUDA, from NumPy in to NumPy out.

    python benchmarks/engine.py                      all rows
    python benchmarks/engine.py resnet50 vit-b-16    just those

It needs the zoo's packages, onnxruntime and onnxruntime-ep-webgpu. Models are exported side by side; after that only
one process works at a time. The peer runs with its defaults and with graph capture, and the faster one counts.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import engine_runners as runners
import numpy as np
from engine_models import ROWS, TUNED, prepare

Figures = dict[str, float | str | None]
# A job does its slow preparations, yields, and when its turn comes yields its figures.
Job = Callable[..., Iterator[Figures]]
_PATIENCE = 180  # seconds, for any one step
_RIGHT = {"": 1e-3, "-f16": 0.1}  # a result further than this from PyTorch's, as a share of its range, is not timed


def _data(folder: Path, name: str) -> tuple[runners.Feed, np.ndarray]:
    return dict(np.load(folder / f"{name}.npz")), np.load(folder / f"{name}.npy")


def _timed(run: runners.Run, feed: runners.Feed, expected: np.ndarray, suffix: str = "") -> Figures:
    taken, error = runners.milliseconds(run, feed), runners.error(run(feed), expected)
    return {"error": error, "ms": taken if error < _RIGHT[suffix] else None}


def pytorch(folder: Path, name: str) -> Iterator[Figures]:
    import torch

    torch.set_num_threads(2)
    module = prepare(ROWS[name], folder).module
    feed, _ = _data(folder, name)
    run = runners.torch_runner(module) if torch.cuda.is_available() else None
    yield {}
    yield {"ms": runners.milliseconds(run, feed)} if run else {}


def contestant(folder: Path, name: str, who: str, cold: bool, tune: bool) -> Iterator[Figures]:
    """A row's cold process fills the driver's shader cache, which its warm process then finds."""
    cache = folder / f"cache-{name}-{who}"
    cache.mkdir(exist_ok=True)
    os.environ.update(dict.fromkeys(("__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR"), str(cache)))
    open_ = runners.engine_opener() if who == "engine" else runners.peer_opener()
    feed, expected = _data(folder, name)
    yield {}
    before, started = runners.gpu_mebibytes(), time.perf_counter()
    run = open_(folder / f"{name}.onnx")
    run(feed)
    yield {"cold" if cold else "warm": time.perf_counter() - started}
    if cold:
        return
    figures = _timed(run, feed, expected)
    figures["MiB"] = None if before is None else runners.gpu_mebibytes() - before
    yield figures
    variants = [("f16", "-f16", {})]
    if who == "peer":
        variants += [("captured", "", {"captured": expected}), ("f16 captured", "-f16", {"captured": expected})]
    elif tune:
        variants.append(("tuned", "", {"tune": True}))
    for label, suffix, options in variants:
        try:
            found = _timed(open_(folder / f"{name}{suffix}.onnx", **options), feed, expected, suffix)
            yield {f"{label} {key}": value for key, value in found.items()}
        except Exception as failure:  # the peer cannot capture every graph
            yield {f"{label} failure": str(failure)[:200]}


def _serve(pipe: Connection, job: Job, arguments: tuple[object, ...]) -> None:
    steps = job(*arguments)
    pipe.send(next(steps))
    pipe.recv()
    for figures in steps:
        pipe.send(figures)


def in_turn(job: Job, tasks: list[tuple[object, ...]]) -> Iterator[Figures]:
    """Runs each task in a process of its own. All prepare at once, and then they measure one after another."""
    context = multiprocessing.get_context("spawn")
    started = []
    for arguments in tasks:
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, job, arguments), daemon=True)
        process.start()
        theirs.close()
        started.append((process, ours))
    ready = [_receive(pipe) is not None for _, pipe in started]
    for (process, pipe), is_ready in zip(started, ready, strict=True):
        figures: Figures = {}
        if is_ready:
            pipe.send(None)
            while (more := _receive(pipe)) is not None:
                figures.update(more)
        process.kill()
        process.join()
        yield figures


def _receive(pipe: Connection) -> Figures | None:
    try:
        return pipe.recv() if pipe.poll(_PATIENCE) else None
    except EOFError:
        return None


def report(results: dict[str, dict[str, Figures]]) -> None:
    def best(figures: Figures, *keys: str) -> float:
        return min((figures[key] for key in keys if figures.get(key) is not None), default=math.nan)

    print("| Row | Engine | Tuned | Peer | Speed-up | PyTorch | Engine f16 | Peer f16 | Cold s | Warm s | MiB |")
    print("|---" * 11 + "|")
    ratios = []
    for name, row in results.items():
        engine, peer = row["engine"], row["peer"]
        own, rival = best(engine, "ms"), best(peer, "ms", "captured ms")
        times = [own, best(engine, "tuned ms"), rival, rival / own, best(row["pytorch"], "ms")]
        times += [best(engine, "f16 ms"), best(peer, "f16 ms", "f16 captured ms")]
        pairs = [
            f"{best(engine, key):.{n}f} / {best(peer, key):.{n}f}" for key, n in (("cold", 2), ("warm", 2), ("MiB", 0))
        ]
        print(f"| {name} | {' | '.join([*(f'{figure:.2f}' for figure in times), *pairs])} |")
        ratios += [rival / own] * (ROWS[name] in TUNED)
    if ratios:
        print(f"\nGeometric mean of the speed-up, of the first ten rows: {statistics.geometric_mean(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--tune", action="store_true", help="also time the engine with its autotuner")
    parser.add_argument("--folder", type=Path, help="keep the models and their inputs here")
    parser.add_argument("--json", type=Path, help="write every figure here")
    options = parser.parse_args()
    names = options.rows or list(ROWS)
    if unknown := set(names) - set(ROWS):
        parser.error(f"no such rows: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        exported = in_turn(pytorch, [(folder, name) for name in names])
        results = {
            name: {"pytorch": found, "engine": {}, "peer": {}} for name, found in zip(names, exported, strict=True)
        }
        tasks = [(name, who, cold) for name in names for who in ("engine", "peer") for cold in (True, False)]
        measured = in_turn(contestant, [(folder, *task, options.tune) for task in tasks])
        for (name, who, _), figures in zip(tasks, measured, strict=True):
            results[name][who].update(figures)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    report(results)


if __name__ == "__main__":
    main()
