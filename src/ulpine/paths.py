"""Paths as users write them."""

import os
from pathlib import Path

from ulpine.errors import UsageError


def user_path(given: str | os.PathLike[str]) -> Path:
    """With `~` expanded, as a shell does not after `=`. A name such as `~model.onnx` stays as it is."""
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise UsageError(f"{given!r:.80} is not a path; name a file or a folder.")
    return Path(os.path.expanduser(given))  # noqa: PTH111 (`Path.expanduser` raises for such a name)
