"""`ulpine doctor`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from ulpine.checkup.suites import SUITES
from ulpine.cli import console
from ulpine.cli.options import Html, Markdown
from ulpine.cli.outputs import DEFAULT_OUT, Outputs, default_out


def doctor(
    on: Annotated[
        list[str] | None,
        typer.Option(metavar="BACKEND", help="Repeatable. By default, every installed runtime and every hardware GPU."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="SUITE", help=f"Run and show in full only this suite: {', '.join(SUITES)}. Repeatable."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed of the values in the cases.")] = 0,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="WHAT", help="A loss of precision to accept, such as bf16. Repeatable.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"Where repros go, if any.  [default: {DEFAULT_OUT}]")
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a result for each case as JSON; - prints it instead.")
    ] = None,
    html: Html = None,
    markdown: Markdown = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long one case may take.  [default: 60]")
    ] = None,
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
                only=only or (),
                seed=seed,
                allow=allow or (),
                out=out or default_out(),
                timeout=timeout,
                progress=progress,
            )
        outputs.deliver(checkup, checkup.text(details=bool(only), width=console.width(), colour=console.has_colour()))
    raise typer.Exit(checkup.exit_code)
