"""Running the probes, each of which may take the worker down with it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from ulpine.backends.process import THIS_PYTHON, Scratch, Worker
from ulpine.backends.protocol import Identity
from ulpine.backends.spec import Spec, parse
from ulpine.backends.wire import decode, encode
from ulpine.checkup.driver.probes import Probe, probes
from ulpine.checkup.outcomes import Outcome, Status
from ulpine.checkup.trial import status_of
from ulpine.errors import BackendError
from ulpine.explain.repro import Repro, with_repro, write_repro_folder
from ulpine.graph.tensors import write_npz
from ulpine.judge.results import Finding, Result

_JOBS = "ulpine.checkup.driver.worker"

_SCRIPT = '''"""Runs kernel.wgsl on inputs.npz and compares the result with expected.npz. Exits 1 if the fault shows."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import wgpu


{run_kernel}

HERE = Path(__file__).resolve().parent
named = [adapter for adapter in wgpu.gpu.enumerate_adapters_sync() if adapter.info["device"] == {device!r}]
adapter = named[0] if named else wgpu.gpu.request_adapter_sync()
device = adapter.request_device_sync(required_features={features!r})
got = run_kernel(device, (HERE / "kernel.wgsl").read_text(), np.load(HERE / "inputs.npz")["data"], {workgroups})
right = np.load(HERE / "expected.npz")
misses = int(np.sum(~(np.abs(got - right["data"]) <= right["allowance"]))) if len(right) else 0
print(f"{{adapter.info['device']}}: {{misses}} of {{got.size}} elements are wrong")
sys.exit(1 if misses else 0)
'''


def list_adapters(timeout: float) -> list[dict[str, Any]]:
    """The fields of each `AdapterInfo`, the best first. Raises `BackendError` if a driver crashes when asked."""
    with closing(Scratch()) as scratch:
        return list(decode(Worker(THIS_PYTHON, f"{_JOBS}:list_adapters", Spec("wgpu"), scratch).receive(timeout)))


def probe_driver(spec: str, identity: Identity, timeout: float, out: Path | None) -> Iterator[Outcome]:
    with closing(Scratch()) as scratch:
        worker = None
        for probe in probes():
            if worker is None or worker.stopped:
                worker = Worker(THIS_PYTHON, f"{_JOBS}:serve", parse(spec), scratch)
            status, words = _ask(worker, scratch, probe, timeout)
            findings = [] if status == "sound" else [_finding(status, words)]
            if out is not None and status not in ("sound", "unsupported"):
                findings = [_with_repro(findings[0], probe, spec, identity, out)]
            result = Result(f"driver/{probe.name}", spec, identity, tuple(findings), (), notes=(words,))
            yield Outcome("driver", probe.name, probe.name, status, result)


def _ask(worker: Worker, scratch: Scratch, probe: Probe, timeout: float) -> tuple[Status, str]:
    worker.send(encode((list(probe.features), probe.source, probe.data, probe.workgroups), scratch.folder))
    try:
        reply = decode(worker.receive(timeout))
    except BackendError as error:
        reply = error
    if not isinstance(reply, np.ndarray):
        return status_of(reply), str(reply)
    return "wrong" if probe.misses(reply) else "sound", probe.describe(reply)


def _finding(status: Status, words: str) -> Finding:
    if status == "wrong":
        return Finding("wrong", "driver", (), f"the driver is outside what WGSL allows: {words}")
    return Finding("undecided", "backend", (), words)


def _with_repro(finding: Finding, probe: Probe, spec: str, identity: Identity, out: Path) -> Finding:
    from ulpine.checkup.driver.worker import run_kernel

    def write_files(folder: Path) -> None:
        right = {} if probe.expected is None else {"data": probe.expected, "allowance": np.asarray(probe.allowance)}
        write_npz(folder / "inputs.npz", {"data": probe.data})
        write_npz(folder / "expected.npz", right)
        (folder / "kernel.wgsl").write_text(probe.source, encoding="utf-8")

    script = _SCRIPT.format(
        run_kernel=inspect.getsource(run_kernel),
        device=identity.device,
        features=list(probe.features),
        workgroups=probe.workgroups,
    )
    repro = Repro(f"driver-{probe.name}", probe.name, script, write_files, finding.evidence)
    return with_repro(finding, lambda: write_repro_folder(out, repro, finding, spec, identity))
