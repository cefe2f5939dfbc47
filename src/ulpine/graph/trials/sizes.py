"""Sizes at which kernels go wrong: the smallest, and awkward ones that leave partial tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from ulpine.errors import UsageError
from ulpine.graph.acceptance import Candidate
from ulpine.graph.inputs import Made, alike
from ulpine.graph.recipe import Recipe, Sizes
from ulpine.graph.sizes import Axis, Role
from ulpine.graph.trials.trial import Gap, Trial
from ulpine.ops.record import Value

_Ladders: TypeAlias = Mapping[Axis, Sequence[int]]  # for each axis, the sizes to try in turn

# Primes just past a tile of 32 or 16. Axes of one role get different ones, which shows any that a kernel mixes up.
_AWKWARD: dict[Role, tuple[int, ...]] = {
    "batch": (3,),
    "channels": (5,),
    "side": (37, 43),
    "audio": (1009,),
    "past": (11,),
    "length": (37, 19, 23),
}
_STRIDES = (1, 2, 4, 8, 16, 32, 64)  # of which a model may need its sizes to be multiples
_SHORT = 19  # for a model whose position table ends early
_HEAVY = 2**15  # elements of one item of a batch, beyond which a batch of 2 has to do
# Within these a trial takes a fraction of a second. Beyond them it costs about as much as the main check.
_FEW_NODES = 200
_FEW_WEIGHTS = 2**22
_MOST_SINGLES = 6


def size_trials(main: Made, thorough: bool) -> Iterator[Iterable[Trial | Gap]]:
    """For each purpose, the trials to try until one is accepted."""
    if not main.sizes:
        return
    search = _Search(main, main, by_values=False)
    smallest = search.smallest()
    awkward = search.awkward(smallest)
    yield _awkward_trials(search, smallest, awkward)
    if smallest != main.sizes:
        yield _smallest_trials(search, smallest)
    # An axis that is smallest in the main feed has been tried so. Only a single token is worth trying again.
    singles = [a for a in main.sizes if smallest[a] < main.sizes[a] or (a.role == "length" and smallest[a] == 1)]
    is_cheap = len(main.graph.nodes) <= _FEW_NODES and sum(w.size for w in main.graph.weights.values()) <= _FEW_WEIGHTS
    lengths = [axis for axis in main.sizes if axis.role in ("length", "past") or axis.usual < main.sizes[axis]]
    for count, axis in enumerate(singles):
        sizes = {**awkward, axis: smallest[axis]}
        if sizes in (smallest, awkward, main.sizes) or search.rejection(sizes):
            continue
        # One new token beside many earlier ones is how a decoder spends its time.
        is_decoding = axis.role == "length" and len(lengths) > 1
        if thorough or ((is_cheap or is_decoding) and count < _MOST_SINGLES):
            yield [search.trial(sizes, "one axis at its smallest")]
        else:
            yield [Gap("each axis at its smallest alone", "left to --thorough")]
    empty = {axis: 0 for axis in main.sizes if axis.role == "past"}
    if thorough and empty and not search.rejection({**awkward, **empty}):
        yield [search.trial({**awkward, **empty}, "no past")]


def other_size(main: Candidate, seed: int) -> Mapping[str, Value] | None:
    """A small feed of other shapes, whatever the user fixed, if one is quickly found."""
    recipe = Recipe(main.graph, seed=seed)
    try:
        ladders = _awkward_ladders(dict.fromkeys(recipe.usual, 0))
    except UsageError:
        return None
    batch = {axis: 2 for axis in ladders if axis.role == "batch"}
    # Sizes are odd, or else a multiple of the largest stride that is common.
    tries = [{axis: ladder[min(rung, len(ladder) - 1)] for axis, ladder in ladders.items()} for rung in (0, 5)]
    for sizes in [*({**sizes, **batch} for sizes in tries), {**recipe.usual, **batch}] if ladders else ():
        try:
            made = Made.at(recipe, sizes)
        except UsageError:
            return None
        differs = any(getattr(x, "shape", 0) != getattr(main.feed[n], "shape", 0) for n, x in made.feed.items())
        if differs and not made.rejection(main, by_values=False):
            return made.feed
    return None


def _awkward_trials(search: _Search, smallest: Sizes, awkward: Sizes) -> Iterator[Trial | Gap]:
    main = search.main
    if awkward == main.sizes:
        wanted = {axis: ladder[0] for axis, ladder in _awkward_ladders(smallest).items()}
        yield Gap("awkward sizes", f"the model rejects them: {search.rejection(wanted)}")
        return
    yield search.trial(awkward, "awkward sizes")
    careful = search.carefully().awkward(smallest)
    batch = {axis: size for axis, size in careful.items() if axis.role == "batch"}
    rest = {**careful, **{axis: main.sizes[axis] for axis in batch}}
    for sizes in _distinct([careful, rest, {**main.sizes, **batch}], [awkward, main.sizes]):
        yield search.trial(sizes, "awkward sizes")


def _smallest_trials(search: _Search, smallest: Sizes) -> Iterator[Trial]:
    yield search.trial(smallest, "smallest sizes")
    careful = search.carefully()
    for sizes in _distinct(map(careful.smallest, (1, 2, 8)), [smallest, search.main.sizes]):
        yield search.trial(sizes, "smallest sizes")


def _distinct(candidates: Iterable[Sizes], seen: list[Sizes]) -> Iterator[Sizes]:
    for sizes in candidates:
        if sizes not in seen:
            seen.append(sizes)
            yield sizes


def _awkward_ladders(smallest: Sizes) -> dict[Axis, list[int]]:
    ladders: dict[Axis, list[int]] = {}
    for axis, least in smallest.items():
        place = sum(other.role == axis.role for other in ladders)
        target = _AWKWARD[axis.role][place % len(_AWKWARD[axis.role])]
        target = target if target > least else (least + target) | 1
        if axis.role == "batch":
            ladders[axis] = [target, 2 * max(least, 1)]
            continue
        strides = [*_STRIDES, least] if least > 1 else _STRIDES
        # Rounding up would make two axes equal, so the second takes one stride more.
        ladder = [stride * (math.ceil(target / stride) + (place % 2 and stride > 4)) for stride in strides]
        ladders[axis] = [*ladder, _SHORT if least < _SHORT else (least + 2 + 2 * place) | 1]
    return ladders


class _Search:
    """Moves the axes one size at a time, from sizes that the model accepts to others that it accepts."""

    def __init__(self, main: Made, accepted: Candidate, by_values: bool) -> None:
        self.main = main
        self._accepted = accepted
        self._by_values = by_values
        self._rejections: dict[tuple[int, ...], str] = {}

    def carefully(self) -> _Search:
        """For a model whose shapes cannot all be foreseen."""
        return _Search(self.main, self._accepted, by_values=True)

    def trial(self, sizes: Sizes, purpose: str) -> Trial:
        return Trial(self.main.recipe.words(sizes), self._made(sizes), purpose)

    def rejection(self, sizes: Sizes) -> str:
        key = tuple(sizes[axis] for axis in self.main.sizes)
        if key not in self._rejections:
            try:
                self._rejections[key] = self._made(sizes).rejection(self._accepted, by_values=self._by_values)
            except UsageError as error:
                self._rejections[key] = str(error)
        return self._rejections[key]

    def smallest(self, least: int = 1) -> Sizes:
        sizes = dict(self.main.sizes)
        if not self.rejection(ones := {axis: min(size, least) for axis, size in sizes.items()}):
            return ones
        for group in alike(sizes):
            for axes in [group, *([axis] for axis in group if len(group) > 1)]:
                sizes |= dict.fromkeys(axes, self._least(sizes, axes, least))
        return sizes

    def awkward(self, smallest: Sizes) -> Sizes:
        ladders, sizes = _awkward_ladders(smallest), dict(self.main.sizes)
        for group in reversed(alike(self.main.sizes)):  # the batch last, when the size of an item is known
            if any(math.prod(shape) > _HEAVY for shape in self.main.recipe.shapes(sizes).values()):
                ladders |= {axis: ladders[axis][::-1] for axis in group if axis.role == "batch"}
            tied = dict.fromkeys(group, ladders[group[0]])
            step = self._climb(sizes, {axis: ladders[axis] for axis in group}) or self._climb(sizes, tied)
            sizes |= step
            for axis in group if not step else ():
                sizes |= self._climb(sizes, {axis: ladders[axis]})
        return sizes

    def _made(self, sizes: Sizes) -> Made:
        """With other values than the main feed, so that a result left over from that cannot pass."""
        return Made.at(replace(self.main.recipe, seed=self.main.recipe.seed + 1), sizes)

    def _climb(self, sizes: Sizes, ladders: _Ladders) -> dict[Axis, int]:
        """The first rung, of all the ladders at once, that changes something and is accepted."""
        for rung in range(max(map(len, ladders.values()))):
            step = {axis: ladder[min(rung, len(ladder) - 1)] for axis, ladder in ladders.items()}
            if {**sizes, **step} != sizes and not self.rejection({**sizes, **step}):
                return step
        return {}

    def _least(self, sizes: Sizes, axes: Sequence[Axis], least: int) -> int:
        """Sizes are often accepted only in multiples, so it tries round ones first, and then closes in from below."""

        def is_accepted(size: int) -> bool:
            return not self.rejection({**sizes, **dict.fromkeys(axes, size)})

        start = sizes[axes[0]]
        shifts = range(start.bit_length())
        rungs = sorted(size for size in {n for k in shifts for n in (1 << k, start >> k)} if least <= size < start)
        high = next(filter(is_accepted, rungs), start)
        low = max((size for size in rungs if size < high), default=high - 1)
        if high - low > 1 and is_accepted(high - 1):
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if is_accepted(middle) else (middle, high)
        return high
