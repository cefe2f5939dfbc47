"""A whole feed for a graph, at sizes that the model accepts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

from ulpine.errors import UsageError
from ulpine.graph.acceptance import Candidate
from ulpine.graph.forecast import Misfit
from ulpine.graph.given import Given, fit_inputs
from ulpine.graph.meaning import require_meaning
from ulpine.graph.model import Graph
from ulpine.graph.recipe import Recipe, Sizes
from ulpine.graph.sizes import Axis, Role, Shapes
from ulpine.ops.record import Value

# What published models take where the usual size fails: text lines, crops, spectrograms, chunks of audio.
_COMMON: dict[Role, tuple[int, ...]] = {
    "batch": (2, 4, 8),
    "channels": (1, 4, 2),
    "side": (256, 48, 32, 64, 28, 96, 112, 128, 192, 224, 320, 384, 448, 512, 640),
    "audio": (512, 1024, 16_384, 32_000, 48_000),
    "past": (0, 1),
    "length": (512, 256, 128, 64, 16, 77, 80, 1024, 3000, 16_000, 8, 4, 3, 2, 1),  # 1 may fit only by broadcasting
}
_MOST_FORECASTS = 200
_MOST_REHEARSALS = 12


@dataclass(frozen=True, eq=False)
class Made(Candidate):
    """A feed with what it was made from."""

    recipe: Recipe
    sizes: Sizes
    phrases: tuple[str, ...]  # on where each input came from

    @classmethod
    def at(cls, recipe: Recipe, sizes: Sizes) -> Made:
        feed, phrases = recipe.make(sizes)
        return cls(recipe.graph, feed, recipe, sizes, phrases)

    @property
    def misfit(self) -> Misfit | None:
        """The first node that is sure to reject the feed, by its shapes or else in a run of the reference."""
        return self.survey.misfits[0] if self.survey.misfits else self.rehearsal.failure


def make_feed(
    graph: Graph, given: Given | None = None, shapes: Shapes | None = None, seed: int = 0
) -> tuple[dict[str, Value], tuple[str, ...]]:
    """A value for every input, and for each a phrase that says where it came from. Raises as `make` does."""
    made = make(graph, given, shapes, seed)
    return dict(made.feed), made.phrases


def make(graph: Graph, given: Given | None = None, shapes: Shapes | None = None, seed: int = 0) -> Made:
    """Raises `UsageError` if the feed, or what the graph would make of it, is past a limit or has no meaning."""
    recipe = Recipe(graph, {} if given is None else fit_inputs(graph, given), shapes or {}, seed)
    made = Made.at(recipe, recipe.usual)
    require_meaning(graph, made.survey.ports)
    return (made.survey.misfits and resized(made)) or made


def resized(start: Made, is_wanted: Callable[[Made], bool] = lambda made: True) -> Made | None:
    """The feed at sizes that the model accepts, if they can be found.

    Several axes may be wrong, so a change is kept if the model gets further with it.
    """
    best, forecasts, rehearsals = start, 0, 0
    while True:
        last = best
        for sizes in _changes(last.sizes):
            if forecasts >= _MOST_FORECASTS or rehearsals >= _MOST_REHEARSALS:
                return None
            forecasts += 1
            try:
                made = Made.at(start.recipe, sizes)
                if not is_wanted(made):
                    continue
                rehearsals += not made.survey.misfits
            except UsageError:
                continue
            if made.misfit is None:
                return made
            best = max(best, made, key=_progress)
        if best is last:
            return None


def alike(sizes: Sizes) -> list[list[Axis]]:
    """The axes by their size. A model may need those of one size to stay equal, though no symbol says so."""
    return [list(axes) for _, axes in groupby(sorted(sizes, key=sizes.__getitem__), sizes.__getitem__)]


def _progress(made: Made) -> tuple[bool, int]:
    return not made.survey.misfits, made.misfit.reach if made.misfit else 0


def _changes(sizes: Sizes) -> Iterator[Sizes]:
    """The likeliest size for every axis, then the next likeliest."""
    moves = [*(axes for axes in alike(sizes) if len(axes) > 1), *([axis] for axis in sizes)]
    for rank in range(max(map(len, _COMMON.values()))):
        for axes in moves:
            for size in _COMMON[axes[0].role][rank : rank + 1]:
                if size != sizes[axes[0]]:
                    yield {**sizes, **dict.fromkeys(axes, size)}
