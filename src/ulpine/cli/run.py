"""`ulpine run`."""

from pathlib import Path

import click

from ulpine.cli import console, options
from ulpine.errors import UsageError


@click.command(short_help="Run a model once, without judging it.")
@click.argument("model")
@click.option("--on", metavar="BACKEND", default="wgpu", help="As for check.")
@options.inputs
@options.file("--outputs", "Save the outputs, by name, to this .npz file.")
@click.option("--profile", is_flag=True, help="Time each kernel of the wgpu engine.")
@options.shapes
@options.timeout
def run(
    model: str,
    on: str,
    inputs: Path | None,
    outputs: Path | None,
    profile: bool,
    shapes: dict[str, str],
    timeout: float | None,
) -> None:
    """Run a model once, without judging it.

    MODEL is an ONNX file, or hf://OWNER/REPO/PATH.

    Exits 0 if it ran, 2 on bad usage, and 3 if the backend failed.
    """
    with console.failures_as_exits():
        from ulpine.api import running, targets

        if outputs is not None:
            targets.require_target(outputs, [model, inputs])
            if outputs.suffix.lower() != ".npz":
                raise UsageError(f"Outputs are saved in NumPy's .npz format; give {outputs} that ending.")
        if profile:
            execution = running.profile_once(model, on, inputs, shapes)
        else:
            execution = running.run_once(model, on, inputs, shapes, timeout)
        console.show(execution.text(width=console.width(), colour=console.has_colour()))
        if outputs is not None:
            from ulpine.graph.tensors import write_npz

            with targets.replacing(outputs) as file:
                write_npz(file, execution.arrays())
