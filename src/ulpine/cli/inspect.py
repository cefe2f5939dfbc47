"""`ulpine inspect`."""

import sys
from pathlib import Path

import click

from ulpine.cli import console, options
from ulpine.cli.outputs import Outputs


@click.command(short_help="Show what a model holds, and its weights' health.")
@click.argument("file")
@options.json
def inspect(file: str, json: Path | None) -> None:
    """Show a model's inputs, outputs and operators, and the health of its weights, without running it.

    FILE is an ONNX, GGUF or safetensors file, or hf://OWNER/REPO/PATH.

    Exits 0 if the weights look healthy, 1 if they do not, and 2 on bad usage.
    """
    with console.failures_as_exits():
        from ulpine.api import inspecting

        outputs = Outputs([file], json=json)
        inspection = inspecting.inspect(file)
        outputs.deliver(inspection, inspection.text(width=console.width(), colour=console.has_colour()))
    sys.exit(inspection.exit_code)
