"""Feeds that take the branches which no other feed took."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from ulpine.errors import UsageError
from ulpine.graph.acceptance import Candidate
from ulpine.graph.branches import Turn, forced, ways_in
from ulpine.graph.given import Fitted
from ulpine.graph.inputs import Made, resized
from ulpine.graph.trials.trial import Gap, Trial
from ulpine.graph.uses import steering
from ulpine.numerics.formats import Array, is_float

_MOST_CHANGES = 48  # of one input or one size
_LARGEST_SIZE = 4097  # just past the context length at which decoders change their rotary scaling


def turns_of(candidate: Candidate) -> set[Turn]:
    """The branches that a feed takes."""
    foreseen = {(node, condition) for node, condition in candidate.survey.turns if condition is not None}
    return foreseen if len(foreseen) == len(candidate.survey.turns) else foreseen | candidate.rehearsal.turns


def words_for(turn: Turn) -> str:
    return f"the {'then' if turn[1] else 'else'} branch of {turn[0].label}"


def branch_trials(main: Made, way: tuple[Turn, ...], thorough: bool) -> Iterator[Trial | Gap]:
    """Trials that take the last of these turns, to try until one is accepted."""
    goal, why = way[-1], "no flag or size that Ulpine may change leads there"
    for name, made in islice(_changes(main, goal, thorough), _MOST_CHANGES):
        with suppress(UsageError):
            if not _leads_to(made, goal):
                continue
            if reason := made.rejection(main, by_values=False):
                why = f"the model rejects the inputs that lead there: {reason}"
                other = resized(made, lambda made: _leads_to(made, goal)) if made.sizes == main.sizes else None
                if other is None:
                    continue
                made, name = other, f"{name} {other.recipe.words(other.sizes)}"
            yield Trial(name, made, words_for(goal))
            break
    if not thorough:
        yield Gap(words_for(goal), f"{why}; --thorough forces it")
    elif (graph := forced(main.graph, way)) is None:
        yield Gap(words_for(goal), f"{why}, and it cannot be forced")
    elif reason := Candidate(graph, main.feed).rejection(main, by_values=True):
        yield Gap(words_for(goal), f"it rejects these inputs when forced: {reason}")
    else:
        yield Trial(f"{words_for(goal)}, forced", Candidate(graph, main.feed))


def untaken(main: Made, taken: Collection[Turn], given_up: Collection[Turn]) -> tuple[Turn, ...] | None:
    """The way into the first branch that is left, unless it lies in one that was not taken itself."""
    ways = (way for way in ways_in(main.graph) if way[-1] not in taken and way[-1] not in given_up)
    return next((way for way in ways if all(turn in taken for turn in way[:-1])), None)


def _leads_to(made: Made, goal: Turn) -> bool:
    return goal in made.survey.turns or (any(way is None for _, way in made.survey.turns) and goal in turns_of(made))


def _changes(main: Made, goal: Turn, thorough: bool) -> Iterator[tuple[str, Made]]:
    """The main feed with one flag or one size changed. The user's own inputs are changed only if `thorough`."""
    recipe, steers = main.recipe, steering(main.graph)
    numbers = sorted(number for number in main.survey.compared if math.isfinite(number))
    for name, value in main.feed.items():
        is_flag = name in steers and isinstance(value, np.ndarray) and value.size == 1
        if is_flag and (thorough or name not in recipe.given):
            for other in _other_flags(value, numbers):
                given = {**recipe.given, name: Fitted(other, ("changed",))}
                yield f"{name}={other.item()}", Made.at(replace(recipe, given=given), main.sizes)
    if (goal[0], None) in main.survey.turns:  # the data decides, and each try would cost a run of the reference
        return
    near = [int(number) + offset for number in numbers for offset in (0, 1, -1)]
    for size in dict.fromkeys(size for size in near if 0 < size <= _LARGEST_SIZE):
        for axis in main.sizes:
            sizes = {**main.sizes, axis: size}
            if sizes != main.sizes:
                with suppress(UsageError):
                    yield recipe.words(sizes), Made.at(recipe, sizes)


def _other_flags(value: Array, numbers: Collection[float]) -> Iterator[Array]:
    """Round values first, as a model that tests for 16 kHz is meant to get 8 kHz otherwise."""
    if value.dtype.kind == "b":
        yield np.asarray(~value)
    elif value.dtype.kind in "iu" or is_float(value.dtype):
        own = value.item()
        near = [number + offset for number in numbers for offset in (0, 1, -1)]
        tries = [own / 2, 0, 1, *near, -own] if is_float(value.dtype) else [own // 2, 0, 1, *map(int, near)]
        for number in dict.fromkeys(tries):
            with suppress(OverflowError), np.errstate(over="ignore"):
                if number != own:
                    yield np.array(number, value.dtype).reshape(value.shape)
