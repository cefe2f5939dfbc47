"""Times the generation of tokens on Ulpine's engine and on ONNX Runtime WebGPU.

    python benchmarks/engine_tokens.py                  every Llama in every form
    python benchmarks/engine_tokens.py 135M-int4        just those

Each contestant reads a prompt, and then chooses the likeliest token again and again, with a cache that grows. The
cache stays on the GPU, or passes through NumPy. The first tokens are compared with ONNX Runtime's on the CPU.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import engine_runners as runners
import numpy as np
import onnx
from engine_llamas import FORMS, LLAMAS, caches, empty_cache, llama

from ulpine import Session

ROWS = [f"{size}-{form}" for size in LLAMAS for form in FORMS]
_COMPARED = 16
Step = Callable[[dict[str, object]], dict[str, object]]


def engine(path: Path, kept: list[str]) -> Step:
    session = Session(path)

    def step(feed: dict[str, object]) -> dict[str, object]:
        outputs = session.run(feed, keep=kept)
        if session.on_cpu:
            raise RuntimeError(f"{session.on_cpu} ran on the host")
        return outputs

    return step


def with_numpy(session: object) -> Step:
    names = [port.name for port in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def peer(path: Path, kept: list[str]) -> Step:
    session = runners.peer_session(path, {"validationMode": "disabled"})

    def step(feed: dict[str, object]) -> dict[str, object]:
        binding = session.io_binding()
        for name, value in feed.items():
            (binding.bind_cpu_input if isinstance(value, np.ndarray) else binding.bind_ortvalue_input)(name, value)
        binding.bind_output("logits", "cpu")
        for name in kept:
            binding.bind_output(name, "webgpu")
        session.run_with_iobinding(binding)
        logits, *cache = binding.get_outputs()
        return {"logits": logits.numpy(), **dict(zip(kept, cache, strict=True))}

    return step if kept else with_numpy(session)


def generated(step: Step, row: str, context: int) -> Iterator[tuple[int, float]]:
    """Each token, and the milliseconds that it took."""
    size, form = row.split("-")
    cache, fed_back = empty_cache(LLAMAS[size], form), caches(LLAMAS[size])
    ids, length = np.random.default_rng(0).integers(0, LLAMAS[size].vocabulary, (1, context)), context
    while True:
        started = time.perf_counter()
        outputs = step({"input_ids": ids, "attention_mask": np.ones((1, length), np.int64), **cache})
        token = int(outputs["logits"][0, -1].astype(np.float32).argmax())
        cache = {input_: outputs[output] for output, input_ in fed_back.items()}
        ids, length = np.array([[token]]), length + 1
        yield token, 1000 * (time.perf_counter() - started)


def timed(step: Step, row: str, context: int, count: int, expected: list[int] | None) -> str:
    tokens, times = zip(*islice(generated(step, row, context), count + 1), strict=True)
    differs = expected is not None and list(tokens[:_COMPARED]) != expected[: len(tokens)]
    return f"{statistics.median(times[1:]):.2f} ({max(times[1:]):.0f}){' other tokens' * differs}"


def main() -> None:
    import onnxruntime

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate after each prompt")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such rows: {', '.join(sorted(unknown))}")
    print("Milliseconds for a token: the median, and the slowest.\n")
    print("| Llama | Who | Context of 100 | Of 2,000 | Of 100, through NumPy |\n|---|---|---|---|---|")
    for row in options.rows or ROWS:
        size, form = row.split("-")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "llama.onnx"
            onnx.save(llama(LLAMAS[size], form), path, save_as_external_data=True)
            on_cpu = with_numpy(onnxruntime.InferenceSession(path))
            expected = [token for token, _ in islice(generated(on_cpu, row, 100), _COMPARED)]
            for who, open_ in (("Engine", engine), ("Peer", peer)):
                step = open_(path, list(caches(LLAMAS[size])))
                figures = [
                    timed(step, row, 100, options.tokens, expected),
                    timed(step, row, 2000, options.tokens, None),
                ]
                figures.append(timed(open_(path, []), row, 100, options.tokens, expected))
                print(f"| {row} | {who} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
