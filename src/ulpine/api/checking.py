"""`ulpine.check`. NumPy and onnx are imported only once the workers are starting, so that the two waits overlap."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ulpine.api import llamas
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
from ulpine.api.targets import require_folder
from ulpine.backends import Backend, default_specs
from ulpine.errors import UsageError
from ulpine.judge.options import Options, Progress
from ulpine.judge.results import Floor, Result
from ulpine.paths import user_path
from ulpine.report.summary import Report

if TYPE_CHECKING:
    from torch.nn import Module

    from ulpine.graph.given import Given
    from ulpine.graph.load import ModelSource
    from ulpine.graph.sizes import Shapes
    from ulpine.targets.onnx.course import Course

_ONLY_NUMPY = (
    "No runtime and no GPU were found, so only Ulpine's own reference ran. "
    "Run `pip install onnxruntime`, or see `ulpine doctor --only devices`."
)


def check(
    model: ModelSource | Module | Sequence[ModelSource | Module],
    on: str | Backend | Sequence[str | Backend] | None = None,
    *,
    inputs: Given | None = None,
    samples: Iterable[Given] | str | os.PathLike[str] | None = None,
    prompt: str | Iterable[str] | None = None,
    tokens: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    preprocess: str | os.PathLike[str] | None = None,
    require: Requirements | None = None,
    expected: Given | Sequence[Given] | None = None,
    shapes: Shapes | None = None,
    dynamic_shapes: Any = None,
    dynamo: bool | None = None,
    seed: int = 0,
    repeat: int = Options.repeat,
    thorough: bool = False,
    gradients: bool = False,
    allow: str | Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    show: str | Iterable[str] = (),
    timeout: float | None = None,
    progress: Progress | None = None,
) -> Report:
    """Judges each model on each backend. Raises `UsageError` for bad arguments; a backend's failure is a finding.

    Args:
        model: a path, an `hf://` address, an `onnx.ModelProto` or its bytes; or a list of these. A
            `torch.nn.Module` is exported, with `inputs` as its example, and held to its own outputs. A
            .gguf file runs on llama.cpp.
        on: a backend as `--on` takes it, a `Backend` (which stays open), or a list. By default, all that are installed.
        inputs: arrays by name or by position, or a tensor file. Inputs that are left out are made from `seed`.
        samples: in place of `inputs`, a list of such sets, pictures or text files. A folder stands for its files.
        prompt: text, or several, each of which is a sample.
        tokens: how many to generate from each text, beside float64.
        tokenizer: a tokenizer.json, its folder or its repository. By default, the one that lies with the model.
        preprocess: likewise for pictures; or settings, such as "resize=256,crop=224,mean=0.5,std=0.5".
        require: floors over all samples, such as {"top1": 0.99}, "cosine=0.999" or "snr=40". One that is not met
            makes the exit code 1, and if all are met then `imprecise` does not.
        expected: outputs from elsewhere to compare with, in the same forms. With `samples`, a list or a folder: files
            pair with files by name, and anything else by position.
        shapes: shapes by input name, or sizes by axis name, for the inputs that are made. With no `inputs`, the axes
            that stay open are also tried at their smallest sizes and at awkward ones.
        dynamic_shapes: a module's open axes, as `torch.export` takes them. Each is also tried at other sizes.
        dynamo: False exports a module with PyTorch's older exporter. By default that only stands in for the newer.
        repeat: how often the untouched model runs, to see whether its results change.
        thorough: also try dense and edge values, and force the branches that no input takes.
        gradients: also judge the backward pass, to every float input and parameter.
        allow: kinds of `imprecise` finding that leave the exit code alone, such as "bf16".
        out: a folder for repros. Without it none are written.
        show: nodes whose values the report should hold.
        timeout: the seconds that a backend may take to build and run a model once.
        progress: told the stage in words, the steps done, and the steps in all (0 if unknown).
    """
    models = listed(model)
    if not models:
        raise UsageError("There is no model to check; name at least one.")
    require_usable(seed, timeout, repeat)
    options = Options(
        seed=seed,
        repeat=repeat,
        thorough=thorough,
        allow=allowed_kinds(allow),
        out=None if out is None else require_folder(user_path(out)),
        show=tuple(listed(show)),
        progress=progress_for(progress),
    )
    named = listed(on)
    if llamas.is_asked(models, named):
        only_onnx: dict[str, object] = {"inputs": inputs, "samples": samples, "expected": expected, "shapes": shapes}
        only_onnx |= {"gradients": gradients, "tokenizer": tokenizer, "preprocess": preprocess, "require": require}
        return llamas.check(models, named, listed(prompt), tokens, options, timeout, only_onnx)
    given, answers = sample_entries(inputs, samples, expected)
    request = _Request(
        given,
        answers,
        listed(prompt),
        token_count(tokens),
        tokenizer,
        preprocess,
        shapes,
        dynamic_shapes,
        dynamo,
        gradients,
        floors_of(require),
        options,
    )
    entries = named or default_specs()
    with ExitStack() as opened:
        backends = [opened.enter_context(backend_for(entry, timeout, or_dump=True)) for entry in entries]
        # A bad file late in the list must not cost the work on those before it.
        for later in models[1:]:
            _prepare(later, request, backends)
        results: list[Result] = []
        for one in models:
            course, told = _prepare(one, request, backends)
            results += map(told, course.judge(backends))
            del course, told  # and its weights, before the next model is loaded
    if not named and entries == ["numpy"]:
        results = [replace(result, notes=(_ONLY_NUMPY, *result.notes)) for result in results]
    return Report(tuple(results))


@dataclass(frozen=True)
class _Request:
    """What is asked for every model."""

    inputs: Sequence[Given]  # each a sample, or a folder of them
    expected: Sequence[Given]
    prompts: Sequence[str]
    tokens: int
    tokenizer: str | os.PathLike[str] | None
    preprocess: str | os.PathLike[str] | None
    shapes: Shapes | None
    dynamic_shapes: Any
    dynamo: bool | None
    gradients: bool
    floors: tuple[Floor, ...]
    options: Options


def _prepare(
    model: ModelSource | Module, request: _Request, backends: Sequence[Backend]
) -> tuple[Course, Callable[[Result], Result]]:
    """The model with its samples, and what puts a result on it into its final form."""
    from ulpine.graph.data.reader import Reader
    from ulpine.graph.load import load_model
    from ulpine.graph.samples import samples_of
    from ulpine.targets.dump import Dump
    from ulpine.targets.onnx.course import Course, Extras

    request.options.progress("loading the model", 0, 0)
    told: Callable[[Result], Result] = replace
    options = request.options
    if _is_module(model):
        from ulpine.api.modules import Export

        if request.expected or request.shapes or request.prompts or len(request.inputs) > 1:
            raise UsageError("A module gives its own outputs, and its inputs their shapes; pass `inputs` alone.")
        export = Export(model, next(iter(request.inputs), None), request.dynamic_shapes, request.dynamo)
        graph, samples, told = export.graph, export.samples, export.told
        options = replace(options, expected_as_declared=True)
    elif request.dynamic_shapes is not None or request.dynamo is not None:
        raise UsageError("`dynamic_shapes` and `dynamo` are for a PyTorch module; a file declares its own open axes.")
    else:
        graph = load_model(model)
        samples = samples_of(request.inputs, request.expected, request.prompts)
    reader = Reader(graph, model, request.preprocess, request.tokenizer)
    for dump in (backend for backend in backends if isinstance(backend, Dump)):
        samples[0] = replace(samples[0], inputs=dump.inputs_for(graph, reader.given(samples[0])), prompt=None)
    extras = Extras(request.gradients, request.tokens, request.floors)
    return Course(graph, samples, request.shapes, options, extras, reader), told


def _is_module(model: object) -> bool:
    """Whoever has a `torch.nn.Module` has imported PyTorch, so no one else pays for it."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
