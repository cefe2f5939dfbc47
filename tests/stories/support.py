"""The command line as a story's person types it, and a GPU to plant that story's faults in."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from click.testing import CliRunner

from benchmarks.planting import InProcess
from ulpine.cli import app

OPENVINO = "openvino:cpu,precision=f32"


@dataclass(frozen=True)
class Answer:
    code: int
    text: str  # what the terminal shows, in one line
    json: dict


def ask(line):
    """Runs `ulpine LINE`, which also writes its report as JSON."""
    done = CliRunner().invoke(app, [*shlex.split(line), "--json", "answer.json"], catch_exceptions=False)
    assert Path("answer.json").exists(), done.output
    return Answer(done.exit_code, unwrapped(done.stdout), json.loads(Path("answer.json").read_bytes()))


def unwrapped(text):
    return " ".join(text.split())


def blamed(report):
    return [(finding.verdict, finding.nodes) for finding in report.findings]


def alarms(checkup):
    return {outcome.case: outcome.status for outcome in checkup.outcomes if outcome.status != "sound"}


class Gpu(InProcess):
    """The real engine on the real driver, in this process, where `benchmarks.planting` reaches its kernels."""

    def remedies(self):
        return ()

    def script(self, graph=None):
        return ""

    def close(self):
        pass
