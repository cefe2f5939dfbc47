"""`ulpine.compare`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ulpine.api.arguments import (
    Requirements,
    allowed_kinds,
    backend_for,
    floors_of,
    listed,
    progress_for,
    require_usable,
    sample_entries,
    token_count,
)
from ulpine.api.targets import real_path, require_folder, require_target, writing
from ulpine.backends import Backend
from ulpine.backends.adapters import adapter_for, missing_packages
from ulpine.backends.spec import Spec
from ulpine.drafts import drafts_in
from ulpine.errors import UsageError
from ulpine.judge.options import Options, Progress
from ulpine.paths import user_path
from ulpine.report.summary import Report

if TYPE_CHECKING:
    from ulpine.graph.given import Given
    from ulpine.graph.load import ModelSource
    from ulpine.graph.model import Graph
    from ulpine.graph.samples import Sample
    from ulpine.graph.sizes import Shapes

_Path = str | os.PathLike[str]


def compare(
    original: ModelSource,
    changed: ModelSource,
    on: str | Backend | Sequence[str | Backend] | None = None,
    *,
    inputs: Given | None = None,
    samples: Iterable[Given] | _Path | None = None,
    prompt: str | Iterable[str] | None = None,
    tokens: int | None = None,
    tokenizer: _Path | None = None,
    preprocess: _Path | None = None,
    shapes: Shapes | None = None,
    seed: int = 0,
    require: Requirements | None = None,
    repair: _Path | None = None,
    allow: str | Iterable[str] = (),
    out: _Path | None = None,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> Report:
    """Tells whether `changed` computes what `original` does. Raises `UsageError` if their inputs or outputs differ.

    Args:
        original: a path, an `hf://` address, an `onnx.ModelProto` or its bytes.
        changed: the same model after a quantiser, a converter or an optimiser.
        on: the backends that measure the effect, with one result for each. By default onnxruntime, or else numpy.
        require: floors over all samples, such as "top1=0.99" or {"cosine": 0.999}.
        repair: where to write the changed model with the fewest layers restored that meet `require`.

    The other arguments are those of `check`.
    """
    require_usable(seed, timeout)
    folder = None if out is None else require_folder(user_path(out))
    options = Options(seed=seed, allow=allowed_kinds(allow), out=folder, progress=progress_for(progress))
    floors, count, entries = floors_of(require), token_count(tokens), listed(on) or [_default_backend()]
    if repair is not None and (not floors or len(entries) > 1):
        need = (
            "is tuned to one backend; name one" if floors else "needs a floor; add one, such as --require cosine=0.99"
        )
        raise UsageError(f"A repair {need}.")
    with ExitStack() as opened:
        backends = [opened.enter_context(backend_for(entry, timeout)) for entry in entries]
        from ulpine.changes.course import Course, Request
        from ulpine.changes.models import Models
        from ulpine.graph.data.reader import Reader
        from ulpine.graph.load import load_model
        from ulpine.graph.samples import samples_of

        given = samples_of(sample_entries(inputs, samples)[0], [], listed(prompt))
        target = None if repair is None else _repair_target(user_path(repair), (original, changed), given)
        options.progress("loading the models", 0, 0)
        before, after = load_model(original), load_model(changed)
        if before.name == after.name:
            before, after = (
                _told_apart(before, original, "the original"),
                _told_apart(after, changed, "the changed model"),
            )
        reader = Reader(before, original, preprocess, tokenizer)
        if count and all(reader.prompt_of(sample) is None for sample in given):
            raise UsageError("Tokens are generated from a prompt; give one with --prompt.")
        models = Models(before, after, (reader, Reader(after, original)), shapes, seed)
        request = Request(given, floors, count, options, partial(_write, target, changed) if target else None)
        return Report(tuple(Course(models, request, backend).result() for backend in backends))


def _default_backend() -> str:
    return "numpy" if missing_packages(adapter_for(Spec("onnxruntime"))) else "onnxruntime"


def _told_apart(graph: Graph, source: ModelSource, role: str) -> Graph:
    """Tools often write `model.onnx` into another folder."""
    return replace(graph, name=os.fspath(source) if isinstance(source, str | os.PathLike) else role)


def _repair_target(target: Path, models: Sequence[ModelSource], samples: Sequence[Sample]) -> Path:
    from ulpine.graph.load import files_of

    if len(samples) == 1 and not samples[0].is_made:
        raise UsageError("A repair is verified on samples that its search did not use; give at least two.")
    sources: list[Path] = [sample.inputs for sample in samples if isinstance(sample.inputs, Path)]
    for path, data in (files_of(os.fspath(model)) for model in models if isinstance(model, str | os.PathLike)):
        sources += [path, *(path.parent / name for name in data)]
    for file in (target, target.with_name(f"{target.name}.data")):
        require_target(file, sources)
    return target


def _write(target: Path, source: ModelSource, graph: Graph) -> str:
    """With the changed model's metadata, in which exporters keep labels and settings."""
    import onnx

    from ulpine.graph.load import model_path
    from ulpine.graph.save import save

    if isinstance(source, str | os.PathLike):
        source = model_path(os.fspath(source)).read_bytes()
    model = onnx.ModelProto.FromString(source) if isinstance(source, bytes) else source
    final = real_path(target)
    with writing(target), drafts_in(final.parent) as drafts:
        save(graph, drafts / final.name)
        with (drafts / final.name).open("ab") as file:  # two messages in a row are read as one
            file.write(onnx.ModelProto(metadata_props=model.metadata_props).SerializeToString())
        for written in sorted(drafts.iterdir(), reverse=True):  # the weights first
            written.replace(final.parent / written.name)
    return str(target)
