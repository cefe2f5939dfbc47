"""Files and folders that appear whole or not at all."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path


def hidden_in(folder: Path) -> Path:
    """On Windows, `tempfile` retries a refusal for hours, and what moves out of its folders stays private."""
    return folder / f".ulpine-{os.urandom(8).hex()}"


@contextmanager
def drafts_in(folder: Path) -> Iterator[Path]:
    """A hidden folder for the time being, from which files can move into `folder` in one step."""
    drafts = hidden_in(folder)
    drafts.mkdir()
    try:
        yield drafts
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def write_folder(out: Path, stem: str, fill: Callable[[Path], object]) -> Path:
    """A new folder under `out`, named after `stem`, which never replaces an earlier one."""
    out.mkdir(parents=True, exist_ok=True)
    with drafts_in(out) as draft:
        fill(draft)
        return draft.rename(unused_path(out, re.sub(r"[^A-Za-z0-9_-]+", "_", stem)))


def unused_path(folder: Path, stem: str) -> Path:
    return next(path for n in count(1) if not (path := folder / (f"{stem}-{n}" if n > 1 else stem)).exists())
