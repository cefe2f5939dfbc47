"""`ulpine compare`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

import ulpine
from ulpine.cli import console, options
from ulpine.cli.outputs import Outputs, default_out
from ulpine.errors import UsageError


@click.command(short_help="Tell what a quantiser, converter or optimiser did to a model.")
@click.argument("original")
@click.argument("changed")
@click.option("--on", metavar="BACKEND", multiple=True, help="Repeatable.  [default: onnxruntime, or else numpy]")
@options.samples
@options.prompt
@options.tokens
@options.tokenizer
@options.preprocess
@options.shapes
@options.seed
@options.require
@options.file("--repair", "Write CHANGED with the fewest layers restored that meet --require.")
@options.allow
@options.out
@options.json
@options.html
@options.markdown
@click.option("--nodes", is_flag=True, help="List every node of CHANGED with its error.")
@options.timeout
def compare(
    original: str,
    changed: str,
    on: tuple[str, ...],
    inputs: tuple[Path, ...],
    repair: Path | None,
    out: Path | None,
    json: Path | None,
    html: Path | None,
    markdown: Path | None,
    nodes: bool,
    **settings: Any,
) -> None:
    """Tell whether CHANGED computes what ORIGINAL does, and if not, where and why.

    Each is an ONNX file or hf://OWNER/REPO/PATH.

    Exits 0 if sound, 1 if wrong, imprecise, overflowing or below --require, 2 on bad usage, and 3 if undecided.
    """
    with console.failures_as_exits():
        outputs = Outputs([original, changed, *inputs], json=json, html=html, markdown=markdown)
        if repair and repair.resolve() in {path.resolve() for path in (json, html, markdown) if path}:
            raise UsageError("--repair names the same file as a report; give each its own.")
        with closing(console.ProgressBar()) as progress:
            settings |= {"samples": inputs or None, "repair": repair, "out": out or default_out(), "progress": progress}
            report = ulpine.compare(original, changed, on, **settings)
        outputs.deliver(report, report.text(nodes=nodes, width=console.width(), colour=console.has_colour()))
    sys.exit(report.exit_code)
