"""A folder of generated files, which can be written again without touching anything of the user's."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ulpine.api.targets import replacing, require_folder, writing
from ulpine.drafts import drafts_in
from ulpine.errors import UsageError

_RECORD = ".ulpine-files.json"  # for each file that Ulpine wrote here, its SHA-256


def require_room(folder: Path, names: Iterable[str], data: Collection[str] = ()) -> None:
    """Makes sure that each name is free, or is a file that Ulpine wrote and that no one has changed.

    `data` holds the patterns of files that no one edits. If Ulpine wrote one, a change is damage, and it is replaced.
    """
    require_folder(folder)
    ours = _ours(folder, data)
    for name in names:
        if os.path.lexists(folder / name) and name not in ours:
            raise UsageError(
                f"{folder / name} is not as Ulpine wrote it, so it stays; move or delete it, or name another folder."
            )


def write_files(folder: Path, files: Mapping[str, bytes], data: Collection[str] = ()) -> None:
    """Writes all the files or, if the disk fills up, none. Then removes those of Ulpine's that are no longer needed."""
    require_room(folder, files, data)
    earlier = _ours(folder, data)
    digests = {name: hashlib.sha256(contents).hexdigest() for name, contents in files.items()}
    with writing(folder), _made(folder), drafts_in(folder) as drafts:
        for name, contents in files.items():
            (drafts / name).write_bytes(contents)
        # Both sets are on record while the files move, so that an export that is killed can be made again.
        _record(folder, [*earlier.items(), *digests.items()])
        for name in files:
            (drafts / name).replace(folder / name)
        for name in earlier.keys() - files.keys():
            (folder / name).unlink()
    _record(folder, list(digests.items()))


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """A folder that is made here is removed again if it stays empty."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _record(folder: Path, entries: list[tuple[str, str]]) -> None:
    with replacing(folder / _RECORD) as file:
        file.write(json.dumps(entries, indent=1).encode())


def _ours(folder: Path, data: Collection[str]) -> dict[str, str]:
    """The digest of each file that is still as the record has it, or is data that the record names."""
    ours = {}
    with suppress(OSError, ValueError, TypeError, RecursionError):  # without a record, nothing is Ulpine's
        recorded = set(map(tuple, json.loads((folder / _RECORD).read_bytes())))
        names = {name for name, _ in recorded}
        for path in folder.iterdir():
            if path.name in names and path.is_file() and not path.is_symlink():
                digest = hashlib.sha256(path.read_bytes()).hexdigest()
                if (path.name, digest) in recorded or any(map(path.match, data)):
                    ours[path.name] = digest
    return ours
