"""`ulpine doctor`."""

import sys
from contextlib import closing
from pathlib import Path

import click

from ulpine.checkup.suites import SUITES
from ulpine.cli import console, options
from ulpine.cli.outputs import Outputs, default_out


@click.command(short_help="Test a GPU or runtime without a model.")
@options.on("Such as onnxruntime, wgpu or ggml:vulkan. ")
@click.option(
    "--only",
    metavar="NAME",
    multiple=True,
    help=f"Run and show in full only this suite ({', '.join(SUITES)}), or only the cases that hold this operator. "
    "Repeatable.",
)
@click.option("--seed", metavar="N", default=0, help="The seed of the values in the cases.")
@options.allow
@options.out
@options.file("--json", "Write a result for each case as JSON; - prints it instead.")
@options.html
@options.markdown
@click.option("--timeout", metavar="SECONDS", type=float, help="How long one case may take.  [default: 60]")
def doctor(
    on: tuple[str, ...],
    only: tuple[str, ...],
    seed: int,
    allow: tuple[str, ...],
    out: Path | None,
    json: Path | None,
    html: Path | None,
    markdown: Path | None,
    timeout: float | None,
) -> None:
    """Test a GPU or runtime without a model.

    Exits 0 if sound, 1 if wrong or imprecise, 2 on bad usage, and 3 if a case crashed, hung, failed or was not judged.
    """
    with console.failures_as_exits():
        from ulpine.api import doctoring

        outputs = Outputs([], json=json, html=html, markdown=markdown)
        with closing(console.ProgressBar()) as progress:
            checkup = doctoring.doctor(
                on,
                only=only,
                seed=seed,
                allow=allow,
                out=out or default_out(),
                timeout=timeout,
                progress=progress,
            )
        outputs.deliver(checkup, checkup.text(details=bool(only), width=console.width(), colour=console.has_colour()))
    sys.exit(checkup.exit_code)
