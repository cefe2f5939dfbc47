"""The files that are published with a model, such as its tokenizer and the settings of its preprocessing."""

from __future__ import annotations

import json
import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ulpine.errors import UsageError
from ulpine.graph import hub
from ulpine.graph.files import first_line, require_file
from ulpine.paths import user_path


@dataclass(frozen=True)
class Companions:
    folders: tuple[str, ...]  # paths or `hf://` addresses, the nearest first

    @classmethod
    def of_model(cls, model: object) -> Companions:
        """A model in memory has none. Repositories keep ONNX files in `onnx/`, and the other files above it."""
        if not isinstance(model, str | os.PathLike):
            return cls(())
        if (name := os.fspath(model)).startswith(hub.SCHEME):
            return cls(hub.folders_above(name))
        folder = user_path(name).absolute().parent
        return cls((str(folder), str(folder.parent)) if folder.name.lower() == "onnx" else (str(folder),))

    @classmethod
    def at(cls, place: str) -> Companions:
        """The files in a folder or a repository."""
        return cls((place.rstrip("/") if place.startswith(hub.SCHEME) else str(user_path(place)),))

    def find(self, name: str) -> Path | None:
        for folder in self.folders:
            if folder.startswith(hub.SCHEME):
                with suppress(UsageError):
                    return hub.download(posixpath.join(folder, name))
            elif os.path.lexists(path := Path(folder, name)):
                return path
        return None

    def settings(self, name: str) -> dict[str, Any]:
        """The content of a JSON file; nothing if there is no such file."""
        path = self.find(name)
        return {} if path is None else read_settings(path)


def read_text(path: Path) -> str:
    """Windows's editors and shells write UTF-8 with a mark at its start, or UTF-16."""
    require_file(path)
    content = path.read_bytes()
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError as error:
        raise UsageError(f"{path} is not text in UTF-8; save it in that encoding.") from error
    return text.replace("\r\n", "\n")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON ({first_line(error)}); save or download it again.") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{path} holds no settings by name; save or download it again.")
    return settings
