"""`ulpine export-web`."""

from contextlib import closing
from pathlib import Path

import click

from ulpine.cli import console, options
from ulpine.report.page import printable


@click.command("export-web", short_help="Compile a model for WebGPU in a browser.")
@click.argument("model")
@click.argument("folder", metavar="DIR", type=options.PATH)
@options.inputs
@options.shapes
@options.seed
def export_web(model: str, folder: Path, inputs: Path | None, shapes: dict[str, str], seed: int) -> None:
    """Compile a model for WebGPU in a browser.

    MODEL is an ONNX file, or hf://OWNER/REPO/PATH. In DIR, only an earlier export's files are replaced.

    Writes static files: the model, a small JavaScript player, and an index.html that checks the visitor's GPU against
    stored outputs. The inputs are stored with them, so give none that are private.
    """
    with console.failures_as_exits():
        from rich.filesize import decimal

        from ulpine.api import exporting

        with closing(console.ProgressBar()) as bar:
            export = exporting.export_web(model, folder, inputs=inputs, shapes=shapes, seed=seed, progress=bar)
        lines = [
            f"Wrote {len(export.sizes)} files, {decimal(sum(export.sizes.values()))}, to {export.folder}",
            *(f"Input {phrase}" for phrase in export.inputs),
            *export.notes,
            "Put the folder on any https host. To try it here, run this in it and open http://127.0.0.1:8000/",
            "  python -m http.server --bind 127.0.0.1",
        ]
        console.show("\n".join(map(printable, lines)))
