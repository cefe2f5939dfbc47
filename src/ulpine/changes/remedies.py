"""What to do about a change: the ranking of its layers, and its repair, as a report holds them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ulpine.backends.protocol import Backend
from ulpine.backends.runner import Runner
from ulpine.changes.examination import Examination
from ulpine.changes.findings import Teller
from ulpine.changes.hybrid import Splicer
from ulpine.changes.layers import Layer
from ulpine.changes.models import Feeds
from ulpine.changes.ranking import ranked
from ulpine.changes.repair import Search
from ulpine.errors import BackendError, UsageError
from ulpine.explain.words import count
from ulpine.graph.files import first_line
from ulpine.graph.model import Graph
from ulpine.judge.comparison import Tensors
from ulpine.judge.options import Progress
from ulpine.judge.precision.arithmetic import is_float_tensor
from ulpine.judge.results import Finding, Floor, LayerResult, Repair
from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import FLOAT16

# Writes the repaired model, and gives its path.
Writer: TypeAlias = Callable[[Graph], str]
# Tells whether a repaired model is free of the faults that were found, on the samples that showed them.
Cure: TypeAlias = Callable[[Graph], bool]
_MOST_ROUNDS = 5  # in which the neighbours of a faulty layer are restored too
_MASK = 1e30  # the original's masks are beyond float16 too, and do no harm
_RANKED_ON = 2  # samples, for a repair


class Remedies:
    def __init__(self, examination: Examination, teller: Teller, backend: Backend, progress: Progress) -> None:
        self._examination, self._teller, self._backend, self._progress = examination, teller, backend, progress
        self._splicer = Splicer(examination.pairing)
        self._noises: dict[Layer, float | None] = {}
        self.notes: list[str] = []
        self.done: Repair | None = None

    @property
    def layers(self) -> tuple[LayerResult, ...]:
        return tuple(self._result(layer) for layer, noise in self._noises.items() if noise is not None)

    def order(self, examination: Examination) -> list[Layer]:
        """Its lossy layers, the worst first."""
        places = {layer.end: index for index, layer in enumerate(self._noises)}
        return sorted(examination.lossy, key=lambda layer: places.get(layer.end, len(places)))

    def rank(self, feeds: Sequence[Tensors]) -> None:
        if not (layers := self._examination.lossy):
            return
        try:
            self._noises = ranked(self._splicer, layers, self._backend, feeds, self._progress)
        except (BackendError, UsageError) as error:
            self.notes.append(f"The layers could not be ranked: {first_line(error)}")
        if rest := sum(noise is None for noise in self._noises.values()):
            self.notes.append(f"{count(rest, 'layer')} that matter less were ranked only in groups.")

    def repair(
        self,
        original: Runner,
        samples: Sequence[Callable[[], Feeds]],
        floors: Sequence[Floor],
        write: Writer,
        faults: Sequence[Examination],
        findings: Sequence[Finding],
        is_cured: Cure,
    ) -> None:
        """Layers that are wrong or overflow in any of the `faults` are restored whatever the floor."""
        try:
            forced = self._faulty(faults, findings, is_cured)
        except UsageError as error:
            self.done = Repair("", f"Nothing was written: {error}")
            return
        if forced is None:
            self.done = Repair("", "Nothing was written: restoring the layers around the fault does not cure it.")
            return
        lossy = [layer for layer in self._examination.lossy if layer not in forced]
        total = len(forced) + len(lossy)
        if len(samples) < 2 or not total:
            why = "a repair needs two samples on which both models run" if total else "no layer is lossy or wrong"
            self.done = Repair("", f"Nothing was written: {why}.", total)
            return
        try:
            search = Search(self._splicer, self._backend, original, samples, floors, self._progress)
            feeds, kept = search.feeds[:_RANKED_ON], [layer.end for layer in forced]
            self._noises = ranked(
                self._splicer, lossy, self._backend, feeds, self._progress, kept_right=kept, in_full=True
            )
            outcome = search.run(forced, list(self._noises))
        except (BackendError, UsageError) as error:
            self.done = Repair(
                "", f"Nothing was written, as the two models cannot be joined: {first_line(error)}", total
            )
            return
        share = f"{len(outcome.restored):,} of {count(total, 'layer')} restored"
        path, words = "", f"Nothing was written: the floor is out of reach. It came nearest with {share}."
        if outcome.is_met:
            path = write(self._splicer.restored({layer.end for layer in outcome.restored}))
            unseen = count(outcome.held_out, "sample")
            words = f"Wrote {path}, with {share}. It was verified on {unseen} that the search did not use."
        restored = tuple(map(self._result, outcome.restored))
        self.done = Repair(path, words, total, restored, outcome.floors, outcome.searched, outcome.held_out)

    def _faulty(self, faults: Sequence[Examination], findings: Sequence[Finding], is_cured: Cure) -> list[Layer] | None:
        """The layers that are wrong or overflow, with as many of their neighbours as it takes. None if none do."""
        layers, changed = self._examination.layers, self._examination.pairing.changed
        labels = {label for fault in faults for label in _guilty(fault)}
        labels |= {one.places[0].label for one in findings if one.verdict == "wrong" and one.places}
        chosen = [x for x in layers if any(changed.lowered.origin(node).label in labels for node in x.nodes[:1])]
        chosen = chosen or [x for x in layers if any(changed.lowered.origin(node).label in labels for node in x.nodes)]

        def cures(some: Sequence[Layer]) -> bool:
            return is_cured(self._splicer.restored({layer.end for layer in some}))

        added: list[Layer] = []
        for _ in range(_MOST_ROUNDS):
            if not faults or cures([*chosen, *added]):
                for layer in added[::-1]:
                    added = rest if cures([*chosen, *(rest := [x for x in added if x is not layer])]) else added
                return [layer for layer in layers if layer in (*chosen, *added)]
            touched = {name for x in (*chosen, *added) for node in x.nodes for name in (*node.reads, x.end)}
            touched -= changed.static
            near = (x for x in layers if x.end in touched or any(touched.intersection(n.reads) for n in x.nodes))
            added += [layer for layer in near if layer not in (*chosen, *added)]
        return None

    def _result(self, layer: Layer) -> LayerResult:
        noise, total = self._noises.get(layer), sum(filter(None, self._noises.values()))
        return LayerResult(
            self._teller.places(layer.nodes)[0],
            self._teller.original_names(layer.original_nodes),
            tuple(layer.kinds),
            None if noise is None else -10 * math.log10(noise) if noise else math.inf,
            noise / total if noise else 0.0,
        )


def _guilty(examination: Examination) -> set[str]:
    """The labels of the nodes that end a change, overflow, or are handed a value beyond float16."""
    changed = examination.pairing.changed
    nodes = {changed.graph.producers.get(change.name) for change in examination.changes}
    if overflow := examination.overflow:
        halves = (
            (name, x) for name, (x, dtype) in changed.values.items() if dtype == np.float16 and is_float_tensor(x)
        )
        large = {name for name, x in halves if FLOAT16.largest < magnitude(x) < _MASK}
        nodes |= {overflow.node, *(n for n in changed.live if not large.isdisjoint((*n.reads, *n.writes)))}
    ends = {layer.nodes[0] for layer in examination.layers if layer.end in {c.name for c in examination.changes}}
    return {changed.lowered.origin(node).label for node in nodes | ends if node}
