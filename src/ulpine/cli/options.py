"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import click

from ulpine.cli.outputs import DEFAULT_OUT
from ulpine.paths import user_path

Option: TypeAlias = Callable[[Callable[..., None]], Callable[..., None]]


class _UserPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        if value == "":  # as from a shell variable that was never set; it would mean the current folder
            self.fail("the path is empty.", param, ctx)
        return user_path(value)  # whoever opens it says best what is wrong with it


PATH = _UserPath()


def file(name: str, help: str) -> Option:
    return click.option(name, metavar="FILE", type=PATH, help=help)


def on(examples: str = "") -> Option:
    help = f"{examples}Repeatable. By default, every installed runtime and every hardware GPU."
    return click.option("--on", metavar="BACKEND", multiple=True, help=help)


def _by_name(context: click.Context, option: click.Parameter, requests: Sequence[str]) -> dict[str, str]:
    """`NAME:SHAPE` is how trtexec and Polygraphy take it."""
    parts = (request.rpartition("=" if "=" in request else ":") for request in requests)
    return {name.strip(): shape for name, _, shape in parts}


def _only_one(context: click.Context, option: click.Parameter, paths: Sequence[Path]) -> Path | None:
    if len(paths) > 1:
        raise click.BadParameter("this command takes one sample; give it once.")
    return paths[0] if paths else None


_FORMATS = ".npz, .npy, .safetensors, .pt, .pb or a test_data_set folder. Inputs that are left out are made."
inputs = click.option("--inputs", metavar="FILE", type=PATH, multiple=True, callback=_only_one, help=_FORMATS)
samples = click.option(
    "--inputs",
    metavar="PATH",
    type=PATH,
    multiple=True,
    help=f"JPEG, PNG, .txt, {_FORMATS} Repeatable: each file, and each file of a folder, is one sample.",
)
prompt = click.option(
    "--prompt", metavar="TEXT", multiple=True, help="Text as a sample, in the model's chat template. Repeatable."
)
tokens = click.option("--tokens", metavar="N", type=int, help="Generate up to this many tokens from each prompt.")
tokenizer = click.option(
    "--tokenizer",
    metavar="PLACE",
    help="A tokenizer.json, its folder, or hf://OWNER/REPO.  [default: the model's own]",
)
preprocess = click.option(
    "--preprocess",
    metavar="HOW",
    help="For pictures: a preprocessor_config.json, its folder, hf://OWNER/REPO, or settings such as "
    "resize=256,crop=224,mean=0.5,std=0.5.  [default: the model's own]",
)
require = click.option(
    "--require",
    metavar="METRIC=VALUE",
    multiple=True,
    help="A floor over all samples: top1 (the share that agree), cosine, or snr (dB). Repeatable.",
)
json = file("--json", "Write the whole result as JSON; - prints it instead.")
html = file("--html", "Write the report as one page, with charts, that works offline.")
markdown = file("--markdown", "Write a summary for a CI job or a pull request.")
shapes = click.option(
    "--shape",
    "shapes",
    metavar="NAME=1x3x224x224",
    multiple=True,
    callback=_by_name,
    help="The shape of an input to make, or the size of a named axis (batch_size=4). Repeatable.",
)
seed = click.option("--seed", metavar="N", default=0, help="The seed of the inputs that are made.")
allow = click.option(
    "--allow",
    metavar="WHAT",
    multiple=True,
    help="A loss of precision to accept, such as bf16, tf32 or float16. Repeatable.",
)
out = click.option("--out", metavar="DIR", type=PATH, help=f"Where repros go, if any.  [default: {DEFAULT_OUT}]")
timeout = click.option(
    "--timeout",
    metavar="SECONDS",
    type=float,
    help="How long a backend may take to build and run a model.  [default: 600]",
)
