"""`ulpine.check`. NumPy and onnx are imported only once the workers are starting, so that the two waits overlap."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ulpine.api.arguments import allowed_kinds, backend_for, listed, progress_for, require_usable
from ulpine.api.targets import require_folder
from ulpine.backends import Backend, Feed, default_specs
from ulpine.errors import UsageError
from ulpine.judge.options import Options, Progress
from ulpine.judge.results import Result
from ulpine.paths import user_path
from ulpine.report.summary import Report

if TYPE_CHECKING:
    from torch.nn import Module

    from ulpine.graph.cut import Piece
    from ulpine.graph.given import Given
    from ulpine.graph.load import ModelSource
    from ulpine.graph.sizes import Shapes
    from ulpine.ops.record import Value

_ONLY_NUMPY = (
    "No runtime and no GPU were found, so only Ulpine's own reference ran. "
    "Run `pip install onnxruntime`, or see `ulpine doctor --only devices`."
)
_MADE_INPUTS = "The inputs were made here. If the expected outputs come from others, give those with --inputs."


def check(
    model: ModelSource | Module | Sequence[ModelSource | Module],
    on: str | Backend | Sequence[str | Backend] | None = None,
    *,
    inputs: Given | None = None,
    expected: Given | None = None,
    shapes: Shapes | None = None,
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
            `torch.nn.Module` is exported, with `inputs` as its example, and held to its own outputs.
        on: a backend as `--on` takes it, a `Backend` (which stays open), or a list. By default, all that are installed.
        inputs: arrays by name or by position, or a tensor file. Inputs that are left out are made from `seed`.
        expected: outputs from elsewhere to compare with, in the same forms.
        shapes: shapes by input name, or sizes by axis name, for the inputs that are made.
        repeat: how often the untouched model runs, to see whether its results change.
        thorough: also try the nodes on dense and edge-valued inputs.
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
    entries = named or default_specs()
    with ExitStack() as opened:
        backends = [opened.enter_context(backend_for(entry, timeout)) for entry in entries]
        request = _Request(inputs, expected, shapes, gradients, options)
        # A bad file late in the list must not cost the work on those before it.
        for later in models[1:]:
            _prepare(later, request)
        results = [result for one in models for result in _examine(_prepare(one, request), backends, options)]
    if not named and entries == ["numpy"]:
        results = [replace(result, notes=(_ONLY_NUMPY, *result.notes)) for result in results]
    return Report(tuple(results))


@dataclass(frozen=True)
class _Request:
    """What is asked for every model."""

    inputs: Given | None
    expected: Given | None
    shapes: Shapes | None
    gradients: bool
    options: Options


@dataclass(frozen=True)
class _Subject:
    """One model, ready to be examined."""

    forward: Piece
    backward: Piece | None
    expected: Mapping[str, Value]
    phrases: tuple[str, ...]  # on where each input came from
    notes: tuple[str, ...]


def _prepare(model: ModelSource | Module, request: _Request) -> _Subject:
    from ulpine.graph.cut import Piece
    from ulpine.graph.given import fit_expected
    from ulpine.graph.inputs import make_feed
    from ulpine.graph.load import load_model
    from ulpine.graph.variants import other_values

    request.options.progress("loading the model", 0, 0)
    seed = request.options.seed
    notes: tuple[str, ...] = ()
    if _is_module(model):
        from ulpine.api.modules import export

        if request.expected is not None or request.shapes:
            raise UsageError("A module gives its own outputs, and its inputs their shapes; pass `inputs` alone.")
        graph, example, expected, notes = export(model, request.inputs)
        feed, phrases = make_feed(graph, example, None, seed)
    else:
        graph = load_model(model)
        feed, phrases = make_feed(graph, request.inputs, request.shapes, seed)
        expected = {} if request.expected is None else fit_expected(graph, request.expected)
        if expected and graph.inputs and request.inputs is None:
            notes = (_MADE_INPUTS,)
    other = other_values(graph, feed, seed)
    forward, backward = Piece(graph, Feed(feed, [other] if other else ())), None
    if request.gradients:
        from ulpine.graph.backward import backward_pass

        backward = backward_pass(forward, seed)
    return _Subject(forward, backward, expected, phrases, notes)


def _is_module(model: object) -> bool:
    """Whoever has a `torch.nn.Module` has imported PyTorch, so no one else pays for it."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def _examine(subject: _Subject, backends: Sequence[Backend], options: Options) -> list[Result]:
    from ulpine.targets.onnx.examine import examine

    if subject.backward is None:
        results = examine(subject.forward.graph, subject.forward.feed, backends, options, subject.expected)
    else:
        from ulpine.targets.onnx.derived import examine_both_ways

        results = examine_both_ways(subject.forward, subject.backward, backends, options, subject.expected)
    return [replace(result, inputs=subject.phrases, notes=(*result.notes, *subject.notes)) for result in results]
