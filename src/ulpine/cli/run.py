"""`ulpine run`."""

from pathlib import Path

import click

from ulpine.cli import console, options
from ulpine.errors import UsageError
from ulpine.report.page import printable


@click.command(short_help="Run a model once, without judging it.")
@click.argument("model")
@click.option("--on", metavar="BACKEND", default="wgpu", help="As for check.")
@options.inputs
@click.option("--prompt", metavar="TEXT", help="Text as the input, in the model's chat template.")
@click.option("--tokens", metavar="N", type=int, help="Generate up to this many tokens, and print them as they come.")
@options.preprocess
@options.tokenizer
@options.file("--outputs", "Save the outputs, by name, to this .npz file.")
@click.option("--profile", is_flag=True, help="Time each kernel of the wgpu engine.")
@options.shapes
@options.timeout
def run(
    model: str,
    on: str,
    inputs: Path | None,
    prompt: str | None,
    tokens: int | None,
    preprocess: str | None,
    tokenizer: str | None,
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

        if prompt is not None and inputs is not None:
            raise UsageError("This command takes one sample; give --prompt or --inputs.")
        if tokens is not None:
            if not prompt or outputs or profile or shapes or timeout:
                raise UsageError("--tokens needs --prompt, and takes no --outputs, --profile, --shape or --timeout.")
            return _stream(model, on, prompt, tokens, tokenizer)
        if outputs is not None:
            targets.require_target(outputs, [model, inputs])
            if outputs.suffix.lower() != ".npz":
                raise UsageError(f"Outputs are saved in NumPy's .npz format; give {outputs} that ending.")
        source = running.Source(inputs, prompt, shapes, preprocess, tokenizer)
        execution = running.profile_once(model, on, source) if profile else running.run_once(model, on, source, timeout)
        console.show(execution.text(width=console.width(), colour=console.has_colour()))
        if outputs is not None:
            from ulpine.graph.tensors import write_npz

            with targets.replacing(outputs) as file:
                write_npz(file, execution.arrays())


def _stream(model: str, on: str, prompt: str, tokens: int, tokenizer: str | None) -> None:
    from ulpine.api.arguments import token_count
    from ulpine.api.streaming import stream_text

    for piece in stream_text(model, on, prompt, token_count(tokens), tokenizer):
        # A model must not steer the terminal.
        console.show("".join(char if char in "\n\t" else printable(char) for char in piece), end_line=False)
    console.show("")
