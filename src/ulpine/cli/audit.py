"""`ulpine audit`."""

import sys
from pathlib import Path
from typing import Any

import click

from ulpine.cli import console, options
from ulpine.cli.outputs import Outputs, default_out


@click.command(short_help="Judge a PyTorch program as it runs, eager or compiled.")
@click.argument("program", metavar="SCRIPT")
@click.argument("arguments", metavar="[-- ARGUMENTS]", nargs=-1)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as in python -m.")
@click.option(
    "--steps",
    metavar="A:B",
    help="The optimiser steps to judge, from 0 and without B.  [default: the first, or all of a script that has none]",
)
@click.option("--keep-running", is_flag=True, help="Let the program go on after the last audited step.")
@options.allow
@options.out
@options.json
@options.html
@options.markdown
@click.option("--nodes", is_flag=True, help="List every node with its score and error.")
def audit(
    program: str,
    arguments: tuple[str, ...],
    out: Path | None,
    json: Path | None,
    html: Path | None,
    markdown: Path | None,
    nodes: bool,
    **settings: Any,
) -> None:
    """Judge every operator of a PyTorch program as it runs: forward, backward and optimiser, eager or compiled.

    ARGUMENTS go to the program.

    Exits 0 if sound, 1 if wrong, imprecise or the model's fault, 2 on bad usage, and 3 if undecided.
    A program that fails is undecided.
    """
    from ulpine.api.scripts import audit_script

    with console.failures_as_exits():
        outputs = Outputs([program], json=json, html=html, markdown=markdown)
        # A report on the standard output has it to itself.
        stdout = sys.stderr.fileno() if Path("-") in (json, html, markdown) else None
        report = audit_script(program, arguments, out=out or default_out(), stdout=stdout, **settings)
        outputs.deliver(report, report.text(nodes=nodes, width=console.width(), colour=console.has_colour()))
    sys.exit(report.exit_code)
