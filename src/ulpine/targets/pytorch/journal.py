"""What an audit has found so far. Calls of one operator from one line of one module count as one node."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ulpine.backends.protocol import Identity
from ulpine.explain.words import count, words
from ulpine.judge.options import Options
from ulpine.judge.record import NodeCheck
from ulpine.judge.results import PRECEDENCE, Finding, NodeResult, Place, Result, Status
from ulpine.numerics.formats import FLOAT32, Array
from ulpine.targets.pytorch.sites import Site

BACKEND = "pytorch"
_GRAVITY: tuple[Status, ...] = ("sound", "imprecise", "unjudged", "wrong")


class Journal:
    def __init__(self, program: str, options: Options, on_finding: Callable[[], None] = lambda: None) -> None:
        self.program, self.options, self._on_finding = program, options, on_finding
        self.devices: set[Any] = set()
        self.notes: dict[str, None] = {}
        self.tally: Counter[str] = Counter()  # by noun
        self._places: dict[tuple[str, Site], Place] = {}
        self._labels: Counter[str] = Counter()
        self._nodes: dict[Place, NodeResult] = {}
        self._findings: dict[Hashable, Finding] = {}
        self._sensitivity, self._coarsest = 2 * FLOAT32.u, ""
        self._ill_conditioned = 0
        self._start = time.monotonic()

    def place(self, op: str, site: Site) -> Place:
        if (op, site) not in self._places:
            name = (site.module or Path(site.source).name or op) + " (backward)" * site.is_gradient
            self._labels[name] += 1
            label = name if self._labels[name] == 1 else f"{name} #{self._labels[name]}"
            self._places[op, site] = Place(label, label, op, len(self._places), site.source, site.module)
        return self._places[op, site]

    def enter(
        self, place: Place, status: Status, note: str = "", check: NodeCheck | None = None, first: Array | None = None
    ) -> None:
        """A node keeps its worst call."""
        shape, dtype = (None, "") if first is None else (first.shape, first.dtype.name)
        score, error = (check.score, check.error) if check else (None, None)
        new = NodeResult(place, status, shape, dtype, score, error, None, note)
        self._nodes[place] = max(
            self._nodes.get(place, new), new, key=lambda n: (_GRAVITY.index(n.status), n.score or 0)
        )
        if check and check.outcome == "passed":
            self._ill_conditioned += check.ill_conditioned
            if check.sensitivity > self._sensitivity:
                self._sensitivity, self._coarsest = check.sensitivity, f"{place.label} ({place.op})"

    def passed(self, place: Place, check: NodeCheck, kinds: Sequence[str] = (), first: Array | None = None) -> None:
        note = ", ".join(kinds) or (words(check.note) if check.note else "")
        self.enter(place, "imprecise" if kinds else "sound", note, check, first)

    def unjudged(self, places: Sequence[Place], why: str, subject: str = "") -> None:
        """Unknown is never a pass."""
        subject = subject or places[0].op
        for place in places:
            self.enter(place, "unjudged", why)
        self.add(
            ("unjudged", subject, why),
            Finding("undecided", "unjudged", tuple(places), f"{subject} could not be judged: {why}"),
        )

    def has(self, key: Hashable) -> bool:
        return key in self._findings

    def status(self, place: Place) -> Status | None:
        return self._nodes[place].status if place in self._nodes else None

    def add(self, key: Hashable, finding: Finding) -> None:
        """Findings with one key are one, which lists all their places."""
        if (first := self._findings.get(key)) is None:
            self._findings[key] = finding
            self._on_finding()
        else:
            self.extend(key, [place for place in finding.places if place not in first.places])

    def extend(self, key: Hashable, places: Sequence[Place]) -> None:
        first = self._findings[key]
        self._findings[key] = replace(first, places=tuple(dict.fromkeys((*first.places, *places))))

    def withdraw(self, key: Hashable) -> None:
        del self._findings[key]

    def identity(self) -> Identity:
        names = (torch.cuda.get_device_name(d) if d.type == "cuda" else d.type.upper() for d in self.devices)
        driver = f"CUDA {torch.version.cuda}" if any(device.type == "cuda" for device in self.devices) else ""
        return Identity("PyTorch", torch.__version__, ", ".join(sorted(set(names))) or "CPU", driver)

    def result(self, findings: Sequence[Finding] = (), tried: Sequence[str] = ()) -> Result:
        """With what else is known of the run."""
        # A place that only holds a value, such as the one where a NaN came in, is no node.
        indices = {place: index for index, place in enumerate(sorted(self._nodes, key=lambda place: place.index))}

        def numbered(place: Place) -> Place:
            return replace(place, index=indices.get(place, 0))

        nodes = tuple(replace(self._nodes[place], place=numbered(place)) for place in indices)
        found = sorted((*self._findings.values(), *findings), key=lambda finding: PRECEDENCE.index(finding.verdict))
        notes = list(self.notes)
        if self._ill_conditioned:
            notes.append(f"Rounding alone decides {count(self._ill_conditioned, 'element')}, as in a sum that cancels.")
        if self._sensitivity > _COARSE:
            notes.append(f"The least sensitive test is that of {self._coarsest}.")
        is_judged = any(node.status != "unjudged" for node in nodes)
        return Result(
            self.program,
            BACKEND,
            self.identity(),
            tuple(replace(finding, places=tuple(map(numbered, finding.places))) for finding in found),
            nodes,
            notes=tuple(notes),
            seconds=time.monotonic() - self._start,
            sensitivity=float(f"{min(self._sensitivity, 1):.1e}") if is_judged else None,
            tried=(*tried, *(count(number, noun) for noun, number in self.tally.items())),
        )


_COARSE = 2.0**-4  # a sensitivity that not even bf16 accounts for
