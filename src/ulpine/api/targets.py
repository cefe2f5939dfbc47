"""The files that Ulpine writes: tried before the work, written whole or not at all, and never over an input."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ulpine.drafts import drafts_in, hidden_in
from ulpine.errors import UsageError
from ulpine.paths import user_path


def require_folder(folder: Path) -> Path:
    """Makes sure that the folder could be made and written to, without making it."""
    with writing(folder):
        _try_writing(next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place)))
    return folder


def require_target(target: Path, sources: Iterable[str | Path | None]) -> None:
    """Makes sure that the file could be written, and that it is none of the files that the work reads."""
    with writing(target):
        if target.is_dir():
            raise UsageError(f"{target} is a folder; name a file to write.")
        if _is_stream(target):
            return
        if target.exists():
            if any(_is_same(target, user_path(source)) for source in sources if source):
                raise UsageError(f"{target} is one of the files to read; write to another.")
            if not os.access(target, os.W_OK):  # its folder might let it be replaced all the same
                raise UsageError(f"{target} is read-only; write to another file.")
        if not (folder := real_path(target).parent).is_dir():
            raise UsageError(f"{target} cannot be written, as there is no folder {folder}; make that first.")
        _try_writing(folder)


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A file that takes the target's place, and its permissions, only once it is whole."""
    with writing(target):
        if _is_stream(target):
            with target.open("wb") as file:
                yield file
            return
        final = real_path(target)
        with drafts_in(final.parent) as drafts:
            with (drafts / final.name).open("wb") as file:
                yield file
            with suppress(OSError):  # there is no earlier file, or the file system has no permissions
                shutil.copymode(final, drafts / final.name)
            (drafts / final.name).replace(final)


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises for a link to itself


def _is_same(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return False


def _is_stream(target: Path) -> bool:
    """A pipe or a device must be written to, not replaced."""
    return target.exists() and not target.is_file()


def _try_writing(folder: Path) -> None:
    probe = hidden_in(folder)
    probe.touch(exist_ok=False)
    probe.unlink()


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{target} cannot be written ({error.strerror}); choose another place.") from error
