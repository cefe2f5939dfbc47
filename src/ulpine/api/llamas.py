"""`ulpine.check` for GGUF models, which llama.cpp runs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ulpine.api.arguments import floors_of
from ulpine.errors import BackendError, UsageError
from ulpine.judge.options import Options
from ulpine.report.summary import Report

if TYPE_CHECKING:
    from ulpine.targets.ggml.file import File

DEFAULT_STEPS = 2


def is_ggml(entry: object) -> bool:
    return isinstance(entry, str) and re.match(r"\s*ggml\s*($|[@:,])", entry, re.IGNORECASE) is not None


def is_asked(models: Sequence[Any], on: Sequence[Any]) -> bool:
    names = (os.fspath(model) for model in models if isinstance(model, str | os.PathLike))
    return any(map(is_ggml, on)) or any(str(name).lower().endswith(".gguf") for name in names)


def check(
    models: Sequence[Any],
    on: Sequence[Any],
    prompts: Sequence[str],
    tokens: int | None,
    options: Options,
    timeout: float | None,
    unusable: Mapping[str, Any],
) -> Report:
    """`unusable` holds, by name, the arguments that only an ONNX model takes, and `require`."""
    from ulpine.explain.effect import settled
    from ulpine.targets.ggml.examine import Task, examine
    from ulpine.targets.ggml.runtime import Runtime

    for name in (name for name, value in unusable.items() if not _is_unset(value) and name != "require"):
        raise UsageError(
            f"A GGUF model takes a prompt, and no {'inputs' if name == 'samples' else name}; leave that out."
        )
    for entry in (entry for entry in on if not is_ggml(entry)):
        raise UsageError(f"{entry} cannot run a GGUF model; name ggml, as in --on ggml:cpu or --on ggml:vulkan.")
    if tokens is not None and (not isinstance(tokens, int) or tokens < 0):
        raise UsageError(f"{tokens!r} tokens cannot be generated; give a whole number that is not negative.")
    floors = floors_of(unusable.get("require"))
    files = [(os.fspath(model), open_gguf(model)) for model in models]
    steps = DEFAULT_STEPS if tokens is None else tokens
    results = []
    with ExitStack() as opened:
        runtimes = [opened.enter_context(closing(Runtime(spec, timeout))) for spec in on or device_specs(timeout)]
        for name, file in files:
            for runtime in runtimes:
                texts: Sequence[str | None] = prompts or [None]
                own = [examine(Task(name, file, prompt, steps), runtime, options) for prompt in texts]
                reached = settled(floors, [sample for result in own for sample in result.samples])
                for result, prompt in zip(own, texts, strict=True):
                    findings = tuple(replace(one, sample=(prompt or "") * (len(own) > 1)) for one in result.findings)
                    results.append(replace(result, findings=findings, floors=reached))
                runtime.rest()
    return Report(tuple(results))


def _is_unset(value: object) -> bool:
    return value is None or value is False or (isinstance(value, list | tuple | dict) and not value)


def open_gguf(model: object) -> File:
    from ulpine.graph import hub
    from ulpine.graph.load import model_path
    from ulpine.targets.ggml.file import part_names, read

    if not isinstance(model, str | os.PathLike):
        raise UsageError("ggml runs GGUF files; name one.")
    name = os.fspath(model)
    for part in part_names(name) if name.startswith(hub.SCHEME) else ():
        hub.download(part)
    return read(model_path(name))


def device_specs(timeout: float | None) -> list[str]:
    """Each device of the llama.cpp that is installed."""
    from ulpine.targets.ggml.runtime import Runtime

    with closing(Runtime("ggml", timeout)) as runtime:
        try:
            return list(runtime.device_specs())
        except BackendError:  # which the check then reports
            return ["ggml"]
