"""`ulpine bisect`."""

from pathlib import Path

import click

from ulpine.cli import console, options
from ulpine.cli.outputs import Outputs


@click.command(short_help="Find the release that broke a model, or fixed it.")
@click.argument("model")
@click.option("--on", metavar="BACKEND", required=True, help="As for check, without @VERSION.")
@click.option("--good", metavar="VERSION", required=True, help="A release without the fault. It may be the newer.")
@click.option("--bad", metavar="VERSION", required=True, help="A release with the fault.")
@options.samples
@options.shapes
@options.seed
@options.json
@options.timeout
def bisect(
    model: str,
    on: str,
    good: str,
    bad: str,
    inputs: tuple[Path, ...],
    shapes: dict[str, str],
    seed: int,
    json: Path | None,
    timeout: float | None,
) -> None:
    """Find the release of a runtime that broke a model, or that fixed it.

    MODEL is an ONNX file, or hf://OWNER/REPO/PATH.

    Each release that is tried is installed into Ulpine's cache. Exits 0 if the change was found, and 2 on bad usage
    or if an end is not as named.
    """
    with console.failures_as_exits():
        from ulpine.api import bisecting

        outputs = Outputs([model, *inputs], json=json)
        bisection = bisecting.bisect(
            model,
            on,
            good=good,
            bad=bad,
            samples=inputs or None,
            shapes=shapes,
            seed=seed,
            timeout=timeout,
            progress=lambda stage, done, total: console.warn(stage),  # lines, so that a log shows how far it got
        )
        outputs.deliver(bisection, bisection.text(width=console.width(), colour=console.has_colour()))
