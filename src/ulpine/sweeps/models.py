"""Which models a sweep takes, and the inputs that lie beside them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from ulpine.errors import UsageError
from ulpine.paths import user_path

_OWN_INPUTS = ("inputs.npz", "test_data_set_0")


def find_models(places: Iterable[str]) -> dict[str, Path | None]:
    """Each model's name, with its own inputs if it has any. Whatever is not a folder is taken for a model."""
    models: dict[str, Path | None] = {}
    for place in places:
        folder = user_path(place)
        if not place or not os.path.isdir(folder):  # noqa: PTH112 (never raises)
            models.setdefault(place, None)
            continue
        found = dict(_walk(folder))
        if not found:
            raise UsageError(f"{place} holds no .onnx file; name a folder that does.")
        # The repros of one sweep must not be the models of the next, unless they are all that there is.
        originals = {path: inputs for path, inputs in found.items() if not path.with_name("repro.json").exists()}
        models |= {str(path): inputs for path, inputs in (originals or found).items()}
    return models


def _walk(top: Path) -> Iterator[tuple[Path, Path | None]]:
    """Hidden names are skipped: virtual environments hold models, and macOS leaves a `._` twin of each file."""
    seen = set()
    for name, folders, files in os.walk(top, onerror=_refuse, followlinks=True):
        folder = Path(name)
        seen.add(folder.resolve())
        folders[:] = sorted(one for one in folders if not one.startswith(".") and (folder / one).resolve() not in seen)
        models = sorted(file for file in files if file.lower().endswith(".onnx") and not file.startswith("."))
        beside = [folder / one for one in _OWN_INPUTS if one in files or one in folders]
        for model in models:
            yield folder / model, beside[0] if beside and len(models) == 1 else None


def _refuse(error: OSError) -> NoReturn:
    """A folder passed over in silence could make a sweep seem sound."""
    raise UsageError(f"{error.filename} cannot be read ({error.strerror}); check its permissions.") from error
