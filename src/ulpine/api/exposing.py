"""`ulpine.expose`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ulpine.api.targets import real_path, require_target, writing
from ulpine.drafts import drafts_in
from ulpine.errors import UsageError
from ulpine.graph.exposure import exposed
from ulpine.graph.load import ModelSource, files_of, load_model
from ulpine.graph.save import save
from ulpine.paths import user_path


@dataclass(frozen=True)
class Exposure:
    files: tuple[Path, ...]  # the model, then its external data if it has any
    outputs: tuple[str, ...]
    hidden: tuple[str, ...]  # tensors inside loops, and those inside branches that have no known type or no unique name


def expose(model: ModelSource, target: str | os.PathLike[str]) -> Exposure:
    """Writes the model with every tensor as an output, to be run elsewhere and judged with `on="dump:FILE"`.

    Beyond 2 GB the weights go beside it, into `TARGET.data`. Raises `UsageError` for a bad model or target.
    """
    path = user_path(target)
    if path.suffix.lower() != ".onnx":
        raise UsageError(f"The model is written as an ONNX file; give {path} the ending .onnx.")
    sources: list[Path] = []
    if isinstance(model, str | os.PathLike):
        file, data = files_of(os.fspath(model))
        sources = [file, *(file.parent / name for name in data)]
    require_target(path, sources)
    graph, hidden = exposed(load_model(model))
    final = real_path(path)
    with writing(path), drafts_in(final.parent) as drafts:
        save(graph, drafts / final.name)
        beside = [final.with_name(draft.name) for draft in drafts.iterdir() if draft.name != final.name]
        for file in beside:
            require_target(file, sources)
        for file in (*beside, final):  # the model last, so that it never lacks its weights
            (drafts / file.name).replace(file)
    return Exposure((path, *beside), tuple(port.name for port in graph.outputs), tuple(hidden))
