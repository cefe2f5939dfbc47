"""The command line: argument parsing only. Each command imports its work when it runs, so that --help is quick."""

from __future__ import annotations

import atexit
import gc
import os

import click

from ulpine.backends.thrift import THRIFT
from ulpine.cli.audit import audit
from ulpine.cli.bisect import bisect
from ulpine.cli.check import check
from ulpine.cli.compare import compare
from ulpine.cli.console import prepare_streams, unwind_on_signals
from ulpine.cli.doctor import doctor
from ulpine.cli.export_web import export_web
from ulpine.cli.expose import expose
from ulpine.cli.inspect import inspect
from ulpine.cli.run import run
from ulpine.version import __version__


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrder,
    commands=[check, compare, audit, run, doctor, bisect, inspect, expose, export_web],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100, "show_default": True},
)
@click.version_option(__version__, message="ulpine %(version)s")
def app() -> None:
    """Did this backend compute my neural network right, and if not, where and why?

    Start with: ulpine check model.onnx
    """


def main() -> None:
    prepare_streams()
    unwind_on_signals()
    os.environ.update({**THRIFT, **os.environ})
    atexit.register(gc.freeze)  # collecting all that is about to vanish would take 0.04 s
    app(prog_name="ulpine")
