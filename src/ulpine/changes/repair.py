"""The search for the fewest layers to restore, and the test of what it found on samples that it did not see."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ulpine.backends.protocol import Backend
from ulpine.backends.runner import BackendRunner, Runner
from ulpine.changes.hybrid import Splicer
from ulpine.changes.layers import Layer
from ulpine.changes.models import Feeds
from ulpine.explain.agreement import measure
from ulpine.explain.effect import settled
from ulpine.judge.comparison import Tensors
from ulpine.judge.options import Progress
from ulpine.judge.results import Floor, SampleResult

_MOST_SEARCHED = 256  # samples that are kept in memory


@dataclass(frozen=True)
class Outcome:
    restored: Sequence[Layer]
    is_met: bool
    floors: tuple[Floor, ...]
    searched: int
    held_out: int


def _scored(run: Runner, feeds: Feeds, right: Tensors) -> SampleResult:
    return feeds.score(run) if feeds.score else measure("", run(feeds.changed), right)


class Search:
    """`samples` read one each; the one with the worst outputs comes first. Every other one is held out."""

    def __init__(
        self,
        splicer: Splicer,
        backend: Backend,
        original: Runner,
        samples: Sequence[Callable[[], Feeds]],
        floors: Sequence[Floor],
        progress: Progress,
    ) -> None:
        self._splicer, self._backend, self._original = splicer, backend, original
        self._floors, self._progress = floors, progress
        seen = range(0, min(len(samples), 2 * _MOST_SEARCHED), 2)
        self._searched = [self._with_answer(samples[index]) for index in seen]
        self._held_out = [sample for index, sample in enumerate(samples) if index not in seen]
        self._tried: dict[frozenset[Layer], bool] = {}
        self._rows = 0  # with a top-1, in all searched samples; known after the first whole pass

    @property
    def feeds(self) -> list[Tensors]:
        return [feeds.changed for feeds, _ in self._searched]

    def run(self, forced: Sequence[Layer], ranked: Sequence[Layer]) -> Outcome:
        """Restoring every layer would give the original back, and is no repair."""
        most = len(ranked) - (not forced)
        while most >= 0 and (restored := self._fewest(forced, ranked[:most])) is not None:
            run = self._runner(restored)
            self._progress("verifying the repair", 0, 0)
            results = [_scored(run, f, right) for f, right in map(self._with_answer, self._held_out)]
            floors = settled(self._floors, results)
            if (is_met := all(floor.met for floor in floors)) or len(results) == 1:
                return Outcome(restored, is_met, floors, len(self._searched), len(results))
            # The worst of them guides the search from now on, and so no longer counts as a test of it.
            by_top1 = any(floor.metric == "top1" and not floor.met for floor in floors)
            worst = min(range(len(results)), key=lambda i: (-results[i].changed * by_top1, results[i].snr or 0))
            self._searched.insert(0, self._with_answer(self._held_out.pop(worst)))
            self._tried, self._rows = {layers: False for layers, met in self._tried.items() if not met}, 0
        nearest = [*forced, *ranked[: max(most, 0)]]
        run = self._runner(nearest)
        results = [_scored(run, feeds, right) for feeds, right in self._searched]
        return Outcome(nearest, False, settled(self._floors, results), len(self._searched), 0)

    def _with_answer(self, sample: Callable[[], Feeds]) -> tuple[Feeds, Tensors]:
        feeds = sample()
        return feeds, self._original(feeds.original)

    def _runner(self, layers: Collection[Layer]) -> Runner:
        return BackendRunner(self._backend, self._splicer.restored({layer.end for layer in layers}))

    def _fewest(self, forced: Sequence[Layer], ranked: Sequence[Layer]) -> list[Layer] | None:
        """The shortest start of the ranking that is enough, less each layer that the others make needless."""
        low, high = 0, 0
        while not self._meets([*forced, *ranked[:high]]):
            if high == len(ranked):
                return None
            low, high = high + 1, min(2 * high or 1, len(ranked))
        length = bisect.bisect_left(range(high), True, low, key=lambda n: self._meets([*forced, *ranked[:n]]))
        kept = list(ranked[:length])
        for layer in reversed(kept[:-1]):
            if self._meets([*forced, *(other for other in kept if other is not layer)]):
                kept.remove(layer)
        return [*forced, *kept]

    def _meets(self, layers: Sequence[Layer]) -> bool:
        if (key := frozenset(layers)) not in self._tried:
            self._progress(f"restoring {len(layers):,} of the layers", 0, 0)
            self._tried[key] = self._try(self._runner(layers))
        return self._tried[key]

    def _try(self, run: Runner) -> bool:
        """A sample that fails goes to the front, so that most failures cost one run."""
        results: list[SampleResult] = []
        for index, (feeds, right) in enumerate(self._searched):
            results.append(result := _scored(run, feeds, right))
            self._rows = self._rows or sum(_scored(run, *sample).rows for sample in self._searched)
            rest = SampleResult("", rows=self._rows - sum(one.rows for one in results))  # were they all to agree
            if result.changed or any(f.reached is not None and not f.met for f in settled(self._floors, [result])):
                self._searched.insert(0, self._searched.pop(index))
            if any(f.reached is not None and not f.met for f in settled(self._floors, [*results, rest])):
                return False
        return all(floor.met for floor in settled(self._floors, results))
