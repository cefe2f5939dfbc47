"""Auditing a script. It runs in a process of its own, so that even a crash leaves the findings so far."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ulpine.api.arguments import allowed_kinds
from ulpine.api.auditing import failure, steps_of
from ulpine.api.targets import require_folder
from ulpine.errors import UsageError
from ulpine.judge.results import PRECEDENCE, Finding, Result
from ulpine.report.summary import Report


def audit_script(
    program: str,
    arguments: Sequence[str] = (),
    *,
    is_module: bool = False,
    steps: str | None = None,
    keep_running: bool = False,
    allow: Iterable[str] = (),
    out: Path | None = None,
    stdout: int | None = None,
) -> Report:
    """`stdout` is the descriptor that takes the program's output, if not this process's own."""
    if not is_module and not Path(program).is_file():
        raise UsageError(f"There is no script {program}; to run a module, give -m MODULE.")
    if "torch" not in sys.modules and find_spec("torch") is None:
        raise UsageError("An audit needs PyTorch; install Ulpine in the environment that runs your program.")
    chosen = range(1) if steps is None else steps_of(steps)
    with tempfile.TemporaryDirectory(prefix="ulpine-") as folder:
        request = {
            "program": program,
            "is_module": is_module,
            "steps": [chosen.start, chosen.stop],
            "steps_are_owed": steps is not None,
            "keep_running": keep_running,
            "allow": sorted(allowed_kinds(allow)),
            "out": out and str(require_folder(out).absolute()),
            "folder": folder,
        }
        command = [sys.executable, "-P", "-m", "ulpine.api.script_runner", json.dumps(request), *arguments]
        status = _status_of(command, stdout)
        if (refusal := Path(folder, "refusal")).exists():
            raise UsageError(refusal.read_text(encoding="utf-8"))
        saved = Path(folder, "report.json")
        result = (
            Report.from_json(saved.read_bytes()).results[0]
            if saved.exists()
            else Result(program, "pytorch", None, (), ())
        )
        return Report((_with_ending(result, status, Path(folder)),))


def _status_of(command: Sequence[str], stdout: int | None) -> int:
    with subprocess.Popen(command, stdout=stdout) as process:
        try:
            with suppress(KeyboardInterrupt):  # the program has it too, and what it found so far is worth a report
                process.wait()
            return process.wait(timeout=30)
        except BaseException:
            process.kill()
            raise


def _with_ending(result: Result, status: int, folder: Path) -> Result:
    findings, notes = list(result.findings), list(result.notes)
    if (folder / "ended").exists() and not status:
        notes.insert(0, "The run was ended after the last audited step; --keep-running lets it go on.")
    elif status:
        findings.append(failure(_told(status)))
    elif result.identity is None:
        findings.append(Finding("undecided", "unchecked", (), "the program did not import PyTorch"))
    elif not (folder / "complete").exists():
        findings.append(failure("ended its process abruptly"))
    else:
        notes.insert(0, "The program ran to its end, with exit status 0.")
    findings.sort(key=lambda finding: PRECEDENCE.index(finding.verdict))
    return replace(result, findings=tuple(findings), notes=tuple(notes))


def _told(status: int) -> str:
    names = {-number: number.name for number in signal.Signals}
    return f"was killed by {names[status]}" if status in names else f"failed with exit status {status}"
