"""The judge on PyTorch with an NVIDIA GPU: TF32 must be named, cuDNN cleared, and a small fault still caught.

    python -m benchmarks.torch_cuda

The model is the zoo's ResNet-50 with seeded weights, so no network is needed. The scenarios run side by side, and each
prints its findings, its nodes' notes and its worst scores. Exits 1 unless all come out as they should.
`--cpu` runs them on the CPU, where there is no TF32 and so the first ones fail.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from queue import Empty, Queue

import numpy as np

from benchmarks import zoo
from tests.support.backends import Sabotaged, scaled
from tests.support.graphs import graph, normal
from ulpine.backends import Backend, open_backend
from ulpine.errors import BackendError, UnsupportedError
from ulpine.graph.cases import case_graphs
from ulpine.graph.load import load_model
from ulpine.graph.model import Graph, Port
from ulpine.judge.options import Options
from ulpine.judge.results import Result
from ulpine.ops import records
from ulpine.targets.onnx.examine import examine

TUNED = "torch:cuda,tf32=off,benchmark=on"
VICTIM = "/layer2/layer2.1/conv2/Conv"  # 3×3 with a stride of 1, as Winograd's kernels need
# Channels, side and kernel of the lone convolutions: ResNet's 3×3 ones, and larger kernels, which suit an FFT.
LAYERS = ((64, 56, 3), (128, 28, 3), (256, 14, 3), (512, 7, 3), (32, 32, 5), (32, 32, 11))
SHARES = 2  # of the operators' cases

Played = tuple[bool, list[str]]  # whether a job came out as it should, and its account


def is_sound(result: Result) -> bool:
    return result.verdict == "sound" and result.judged == len(result.nodes)


def names_tf32(result: Result) -> bool:
    kinds = [finding.kind for finding in result.findings]
    return kinds == ["tf32"] and all(node.status in ("sound", "imprecise") for node in result.nodes)


def catches_the_victim(result: Result) -> bool:
    return [finding.nodes for finding in result.findings if finding.verdict == "wrong"] == [[VICTIM]]


@dataclass(frozen=True)
class Scenario:
    spec: str
    should: Callable[[Result], bool]
    batch: int = 1
    wide: bool = False
    is_lone: bool = False  # convolutions side by side, instead of ResNet-50

    def __str__(self) -> str:
        model = "lone convolutions" if self.is_lone else "ResNet-50"
        inputs = "wide" if self.wide else "normal"
        return f"{model}, batch {self.batch}, {inputs} inputs, {self.spec}: {self.should.__name__}"


SCENARIOS = (
    Scenario("torch:cuda,tf32=on", names_tf32),
    Scenario("torch:cuda", names_tf32),
    Scenario(TUNED, is_sound),
    Scenario(TUNED, is_sound, batch=8),
    Scenario(TUNED, is_sound, wide=True),
    Scenario(TUNED, is_sound, batch=8, wide=True),
    Scenario(TUNED, is_sound, batch=8, wide=True, is_lone=True),
    Scenario(TUNED, catches_the_victim),
    Scenario(TUNED, catches_the_victim, wide=True),
    Scenario("torch:cuda,tf32=on", catches_the_victim),
)


def lone_convolutions(batch: int) -> Graph:
    inputs, outputs, nodes, weights = [], [], [], {}
    for n, (channels, side, kernel) in enumerate(LAYERS):
        inputs.append(f"float[{batch},{channels},{side},{side}] x{n}")
        outputs.append(f"float[{batch},{channels},{side},{side}] c{channels}k{kernel}")
        nodes.append(f"c{channels}k{kernel} = Conv<pads={[kernel // 2] * 4}>(x{n}, w{n})")
        weights[f"w{n}"] = normal(channels, channels, kernel, kernel, seed=n) / np.float32(kernel * channels**0.5)
    return graph(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}", **weights)


def resnet(file: Path, batch: int) -> Graph:
    model = load_model(file)
    ports = [(replace(port, shape=(batch, *port.shape[1:])),) for port in (*model.inputs, *model.outputs)]
    return replace(model, inputs=ports[0], outputs=ports[1], source=None)


def image(port: Port, wide: bool) -> np.ndarray:
    """A wide one has patches whose sizes span six powers of ten, large enough to outlast a network's first layers."""
    x = normal(*port.shape)
    if not wide:
        return x
    batch, _, side, _ = port.shape
    sizes = 10 ** np.random.default_rng(1).uniform(-2, 4, (batch, 1, 7, 7)).astype(np.float32)
    patch = np.arange(side) * 7 // side
    return x * sizes[:, :, patch[:, None], patch]


def account(result: Result) -> Iterator[str]:
    statuses = dict(Counter(node.status for node in result.nodes))
    yield f"{result.verdict}, {statuses}, {result.backend_runs} builds, {result.seconds:.0f} s; {result.stability}"
    yield str(result.identity)
    for finding in result.findings[:6]:
        yield f"{finding.verdict} {finding.kind}, {len(finding.nodes)} nodes {finding.nodes[:3]}: {finding.cause}"
        yield from (f"    {line}" for line in (*finding.evidence, finding.workaround) if line)
    yield from result.notes
    noted = defaultdict(list)
    for node in result.nodes:
        noted[node.status, node.note].append(node)
    for (status, note), nodes in list(noted.items())[:12]:
        yield f"{len(nodes)} {status} {note!r}, the worst:"
        for node in sorted(nodes, key=lambda node: -(node.score or 0))[:3]:
            figures = f"score {node.score or 0:.3g}, own error {node.own_error or 0:.2g}"
            yield f"    {node.place.label} {node.shape}: {figures}"


def play(scenario: Scenario, file: Path, spec: str) -> Played:
    with closing(open_backend(spec)) as backend:
        model = lone_convolutions(scenario.batch) if scenario.is_lone else resnet(wait_for(file), scenario.batch)
        feed = {port.name: image(port, scenario.wide) for port in model.inputs}
        judged = Sabotaged(backend, VICTIM, scaled) if scenario.should is catches_the_victim else backend
        (result,) = examine(model, feed, [judged], Options())
    return scenario.should(result), list(account(result))


def operators(share: int, spec: str) -> Played:
    """The operator records' cases, which reach the rules and kernels that ResNet does not."""
    tally, lines = Counter(), []
    with closing(open_backend(spec)) as backend:
        for record in list(records().values())[share::SHARES]:
            for model, feed in case_graphs(record, 0):
                outcome, words = try_case(backend, model, feed)
                tally[outcome] += 1
                lines += [f"{record.op} {[x.dtype.name for x in feed.values()]} {outcome}: {words}"] if words else []
    return not tally["wrong"] and not tally["failed"], [str(dict(tally)), *lines]


def try_case(backend: Backend, model: Graph, feed: dict[str, np.ndarray]) -> tuple[str, str]:
    try:
        backend.run(model, feed)
    except UnsupportedError as error:
        return "unsupported", str(error)[:200] if "implemented" in str(error) else ""
    except BackendError as error:
        return "failed", str(error)[:300]
    (result,) = examine(model, feed, [Incurable(backend)], Options(repeat=1))
    return result.verdict, " ".join(line for f in result.findings[:1] for line in (f.cause, *f.evidence[:1]))


class Incurable:
    """A backend without remedies, each of which would start a worker."""

    def __init__(self, inner: Backend) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> object:
        return getattr(self.inner, name)

    def remedies(self) -> tuple[()]:
        return ()


def wait_for(file: Path) -> Path:
    """The model is exported while the workers start."""
    while not file.exists():
        time.sleep(0.1)
    return file


def guarded(title: str, job: Callable[[], Played]) -> tuple[str, Played]:
    try:
        return title, job()
    except Exception:
        return title, (False, traceback.format_exc().splitlines())


def jobs_for(file: Path, cpu: bool) -> dict[str, Callable[[], Played]]:
    """By their numbered titles."""
    jobs = {str(scenario): partial(play, scenario, file, "torch" if cpu else scenario.spec) for scenario in SCENARIOS}
    for share in range(SHARES):
        jobs[f"operators, part {share + 1}"] = partial(operators, share, "torch" if cpu else "torch:cuda,tf32=off")
    return {f"{number}. {title}": job for number, (title, job) in enumerate(jobs.items())}


def all_pass(titles: Iterable[str], done: Queue[tuple[str, Played]], start: float, limit: float) -> bool:
    """Prints each job as it ends."""
    waiting, passes = list(titles), []
    while waiting:
        try:
            title, (passed, lines) = done.get(timeout=max(start + limit - time.monotonic(), 0))
        except Empty:
            print("UNFINISHED", *waiting, sep="\n  ")
            return False
        waiting.remove(title)
        passes.append(passed)
        heading = f"{'PASS' if passed else 'FAIL'} {title} ({time.monotonic() - start:.0f} s)"
        print(heading, *lines, sep="\n  ", flush=True)
    return all(passes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the scenarios to run")
    parser.add_argument("--limit", type=float, default=600, help="seconds after which unfinished ones are given up")
    settings, start = parser.parse_args(), time.monotonic()
    os.environ.update(OPENBLAS_NUM_THREADS="2", OMP_NUM_THREADS="2", HF_HUB_OFFLINE="1")
    done: Queue[tuple[str, Played]] = Queue()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "resnet50.onnx")
        jobs = list(jobs_for(file, settings.cpu).items())
        chosen = dict(jobs[number] for number in settings.only or range(len(jobs)))
        with get_context("spawn").Pool(min(len(chosen), os.cpu_count())) as pool:
            for title, job in chosen.items():
                pool.apply_async(guarded, (title, job), callback=done.put)
            zoo.export(zoo.build("resnet50"), file.with_suffix(".part")).replace(file)
            return 0 if all_pass(chosen, done, start, settings.limit) else 1


if __name__ == "__main__":
    sys.exit(main())
