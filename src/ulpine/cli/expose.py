"""`ulpine expose`."""

import shlex
from pathlib import Path

import click

from ulpine.cli import console, options
from ulpine.report.page import abridged, counted, joined, printable


@click.command(short_help="Make every tensor an output, to run the model elsewhere.")
@click.argument("model")
@click.argument("target", metavar="OUT.onnx", type=options.PATH)
def expose(model: str, target: Path) -> None:
    """Write a model with every tensor as an output, to run on a device that is elsewhere.

    MODEL is an ONNX file, or hf://OWNER/REPO/PATH. What the device returns is judged by check --on dump:FILE.
    """
    with console.failures_as_exits():
        from ulpine.api import exposing

        exposure = exposing.expose(model, target)
        hidden = exposure.hidden
        lines = [
            f"Wrote {joined([str(file) for file in exposure.files])}, with {counted(len(exposure.outputs), 'output')}.",
            f"Left inside loops or branches: {abridged(hidden)}." if hidden else "",
            "Run it on the device, and save its inputs in one file and its outputs, by name, in another. Then:",
            f"  ulpine check {shlex.quote(model)} --inputs FILE --on dump:TENSORS.npz",
        ]
        console.show("\n".join(printable(line) for line in lines if line))
