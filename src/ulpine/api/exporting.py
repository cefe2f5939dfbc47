"""`ulpine.export_web`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ulpine.api.arguments import progress_for, require_usable
from ulpine.api.folders import require_room, write_files
from ulpine.engine.ir.types import UnsupportedError
from ulpine.errors import BackendError, NoReferenceError, UsageError
from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import declared_step, evaluate, stored
from ulpine.graph.given import Given, overridden
from ulpine.graph.inputs import make_feed
from ulpine.graph.load import ModelSource, load_model
from ulpine.graph.sizes import Shapes
from ulpine.judge.bounds.montecarlo import MonteCarlo
from ulpine.judge.comparison import Comparison
from ulpine.judge.options import Progress
from ulpine.judge.precision.arithmetic import Precision, PrecisionMap, store_error
from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import FLOAT32, Array, is_float
from ulpine.paths import user_path
from ulpine.web.bundle import held_as
from ulpine.web.page import DATA_FILES, FIXED_NAMES, Reference, files_of
from ulpine.web.plans import compile_whole

# An output that is all zeros, or unrelated to the right one, is off by about its own root mean square. Bounds that are
# typically within a factor of ten of that tell rubbish from a right result, and little else.
_TOO_WIDE = 0.1


@dataclass(frozen=True)
class Export:
    folder: Path
    sizes: Mapping[str, int]  # the bytes of each file
    inputs: tuple[str, ...]  # for each, its type and shape, and where its stored values came from
    notes: tuple[str, ...]  # what limits the export or its page's verdict


def export_web(
    model: ModelSource,
    folder: str | os.PathLike[str],
    *,
    inputs: Given | None = None,
    shapes: Shapes | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Export:
    """Compiles a model for WebGPU in a browser, into static files. Raises `UsageError` if it cannot be.

    Args:
        model: as for `check`.
        folder: gets the player, the model and a page that checks it. Only an earlier export's files are replaced.
        inputs: the values that the page checks the model on. They are stored with it. The rest are made from `seed`.
        shapes: as for `check`. The export takes inputs of these shapes only.
        progress: as for `check`.
    """
    require_usable(seed, None)
    folder, progress = user_path(folder), progress_for(progress)
    require_room(folder, FIXED_NAMES, DATA_FILES)
    progress("loading the model", 0, 0)
    graph = overridden(load_model(model), inputs)
    feed, phrases = make_feed(graph, inputs, shapes, seed)
    try:
        progress("compiling", 0, 0)
        compiled = compile_whole(graph, feed)
        progress("bounding the outputs", 0, 0)
        reference = _reference(Subgraph(graph, feed), seed)
        files = files_of(Path(graph.name).name, compiled, reference)  # the page does not tell where the model lay
    except UnsupportedError as error:
        raise UsageError(f"{graph.name} cannot be exported, since a browser's GPU does not take {error}.") from None
    except (BackendError, NoReferenceError) as error:
        raise UsageError(f"{graph.name} cannot be exported with these inputs: {error}.") from None
    write_files(folder, files, DATA_FILES)
    notes = [
        f"The input {name!r} steers the graph, so it is fixed at {value.tolist()} and the player does not take it."
        for name, value in compiled.fixed.items()
    ]
    if reference.if_within:
        notes.append(f"The page cannot call a device sound. {reference.if_within}")
    if reference.if_beyond:
        notes.append(f"The page cannot call a device wrong. {reference.if_beyond}")
    return Export(folder, {name: len(data) for name, data in files.items()}, phrases, tuple(notes))


def _reference(piece: Subgraph, seed: int) -> Reference:
    monte_carlo = MonteCarlo(piece, PrecisionMap(Precision(shader=True)), seed)
    bounds = monte_carlo.bounds()
    expected = {out.name: stored(out.exact, held_as(out.dtype) if is_float(out.dtype) else out.dtype) for out in bounds}
    allowances = {out.name: _allowance(out) for out in bounds}
    if_within = if_beyond = ""
    for name in (name for name, allowance in allowances.items() if _is_too_wide(expected[name], allowance)):
        if_within = f"Rounding alone can change the output {name!r} so much that a fault could hide in it."
    if monte_carlo.has_steps:
        if_beyond = "The model rounds or chooses, so a right device can take another path than the stored one."
    if not all(np.isfinite(value).all() for value in evaluate(piece.graph, piece.feed, declared_step).values()):
        if_within = if_beyond = "The model itself overflows or makes NaN on the stored inputs."
    return Reference(expected, allowances, if_within, if_beyond)


def _allowance(output: Comparison) -> Array:
    allowance = np.broadcast_to(output.allowance, output.exact.shape)
    if is_float(output.dtype):  # the expected values are rounded to be stored
        allowance = allowance + store_error(output.exact, FLOAT32)
    rounded: Array = stored(np.asarray(allowance), np.dtype(np.float32))  # a sum without axes is no array
    return rounded


def _is_too_wide(expected: Array, allowance: Array) -> bool:
    size = np.sqrt(np.mean(np.square(finite_part(expected.astype(np.float64)))))
    return bool(np.median(allowance) > _TOO_WIDE * size + 2 * FLOAT32.tiny)
