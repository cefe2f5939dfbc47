"""`ulpine check`."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import click

import ulpine
from ulpine.cli import console, options
from ulpine.cli.outputs import Outputs, default_out
from ulpine.errors import UsageError
from ulpine.paths import user_path


@click.command(short_help="Judge whether backends compute a model right.")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@options.on("Such as onnxruntime, onnxruntime:webgpu, openvino:cpu,precision=f32, ggml:vulkan, wgpu or numpy. ")
@options.samples
@options.prompt
@options.tokens
@options.require
@options.preprocess
@options.tokenizer
@click.option(
    "--expected",
    metavar="PATH",
    type=options.PATH,
    multiple=True,
    help="Outputs from elsewhere to compare with, in the same formats. Several pair with the samples by file name.",
)
@options.shapes
@options.seed
@click.option("--repeat", metavar="N", default=3, help="Runs of the model, to see whether results change.")
@click.option("--thorough", is_flag=True, help="Also try dense and edge values, and force untaken branches.")
@click.option("--gradients", is_flag=True, help="Also judge the backward pass, to every float input and parameter.")
@options.allow
@options.out
@options.json
@options.html
@options.markdown
@click.option("--nodes", is_flag=True, help="List every node with its score and errors.")
@click.option("--show", metavar="NODE", multiple=True, help="Print this node's inputs and outputs. Repeatable.")
@click.option("--verbose", is_flag=True, help="Log each of the judge's decisions.")
@options.timeout
@click.option("--jobs", metavar="N", type=int, help="Sweep in this many processes.  [default: half the cores, up to 4]")
@click.option("--scheduler", metavar="ADDRESS", help="Sweep on the workers of this Dask scheduler.")
@click.option("--fresh", is_flag=True, help="In a sweep, reuse no result of an earlier run.")
def check(
    models: tuple[str, ...],
    on: tuple[str, ...],
    inputs: tuple[Path, ...],
    expected: tuple[Path, ...],
    out: Path | None,
    json: Path | None,
    html: Path | None,
    markdown: Path | None,
    nodes: bool,
    verbose: bool,
    jobs: int | None,
    scheduler: str | None,
    fresh: bool,
    **settings: Any,
) -> None:
    """Judge whether backends compute a model right.

    MODEL is an ONNX or GGUF file, hf://OWNER/REPO/PATH, or a folder of models to sweep.

    Exits 0 if sound, 1 if wrong, imprecise, the model's fault or below --require, 2 on bad usage, and 3 if undecided.
    """
    if verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("ulpine").setLevel(logging.DEBUG)
    with console.failures_as_exits():
        outputs = Outputs([*models, *inputs, *expected], json=json, html=html, markdown=markdown)
        if len(expected) > 1 and not inputs:
            raise UsageError("Several --expected need their samples; give those with --inputs.")
        tensors = {"samples": inputs, "expected": expected} if inputs else {"expected": next(iter(expected), None)}
        has_folder = any(os.path.isdir(user_path(model)) for model in models if model)  # noqa: PTH112 (never raises)
        judge: Callable[..., ulpine.Report] = ulpine.check
        if has_folder or jobs is not None or scheduler is not None:
            judge = partial(ulpine.sweep, jobs=jobs, scheduler=scheduler, fresh=fresh)
        with closing(console.ProgressBar()) as progress:
            report = judge(models, on, out=out or default_out(), progress=progress, **tensors, **settings)
        outputs.deliver(report, report.text(nodes=nodes, width=console.width(), colour=console.has_colour()))
    sys.exit(report.exit_code)
