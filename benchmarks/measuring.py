"""What a command costs as a whole process, with all the processes that it starts."""

from __future__ import annotations

import compileall
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import ulpine

ULPINE = (sys.executable, "-m", "ulpine")

Command = Sequence[object]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float  # of the processes that were waited for; Windows does not tell, so there it is 0
    mebibytes: float  # the peak of all processes' resident memory together
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} s of CPU), {self.mebibytes:.0f} MiB"


def measure(commands: Sequence[Command], runs: int, exits: Collection[int] = (0,)) -> Cost:
    """The median of running the commands one after another, each time in an empty folder."""
    # As pip does on installing. A checkout has no bytecode where PYTHONDONTWRITEBYTECODE is set.
    compileall.compile_dir(Path(ulpine.__file__).parent, quiet=1)
    costs = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            steps = [run(command, Path(folder), exits) for command in commands]
        seconds = sum(step.seconds for step in steps)
        cpu_seconds = sum(step.cpu_seconds for step in steps)
        costs.append(Cost(seconds, cpu_seconds, max(step.mebibytes for step in steps), steps[-1].output))
    return sorted(costs, key=lambda cost: cost.seconds)[(runs - 1) // 2]


def run(command: Command, folder: Path, exits: Collection[int] = (0,)) -> Cost:
    """Runs the command in the folder, and raises if it ends with a code that is not among `exits`."""
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryFile("w+", encoding="utf-8") as log:
        start, cpu_start, ended = time.perf_counter(), _cpu_of_children(), threading.Event()
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log)
        with ThreadPoolExecutor(1) as watcher:
            peak = watcher.submit(_peak_memory, psutil.Process(process.pid), ended)
            try:
                process.wait()
                seconds = time.perf_counter() - start
            finally:
                ended.set()
        log.seek(0)
        output = log.read()
    if process.returncode not in exits:
        raise RuntimeError(f"{process.args} exited with {process.returncode}:\n{output[-2000:]}")
    return Cost(seconds, _cpu_of_children() - cpu_start, peak.result() / 2**20, output)


def _peak_memory(head: psutil.Process, ended: threading.Event) -> int:
    peak = 0
    while not ended.wait(0.05):
        with suppress(psutil.Error):
            peak = max(peak, sum(process.memory_info().rss for process in (head, *head.children(recursive=True))))
    return peak


def _cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system
