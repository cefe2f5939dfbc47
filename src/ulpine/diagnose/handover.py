"""From a fault to a finding that the user can act on: a verified workaround, and a repro to send."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ulpine.backends import open_backend
from ulpine.backends.protocol import Backend, Identity
from ulpine.diagnose.audit import Audit, place_of
from ulpine.diagnose.bench import Bench, Failure
from ulpine.diagnose.faults import Fault, fold
from ulpine.diagnose.pictures import error_maps, links_around
from ulpine.diagnose.plain_ports import with_plain_ports
from ulpine.diagnose.repro import with_repro, write_repro
from ulpine.diagnose.shrink import shrink
from ulpine.errors import UlpineError
from ulpine.judge.options import Options
from ulpine.judge.results import PRECEDENCE, Finding, Place


def hand_over(
    bench: Bench, audit: Audit, identity: Identity, faults: Sequence[Fault], options: Options
) -> list[Finding]:
    position = audit.graph.position
    ordered = sorted(faults, key=lambda fault: min(map(position.__getitem__, fault.nodes), default=0))
    folded = sorted(fold(ordered), key=lambda fault: PRECEDENCE.index(fault.verdict))
    findings = []
    with ExitStack() as opened:
        remedies = _Remedies(bench, opened)
        for index, fault in enumerate(folded):
            options.progress("making repros", index, len(folded))
            places = tuple(place_of(audit.graph, node) for node in fault.nodes)
            places += tuple(Place(n.name or n.label, n.label, n.op, places[0].index) for n in fault.within)
            allowed = fault.verdict == "imprecise" and fault.kind in options.allow
            finding = Finding(fault.verdict, fault.kind, places, fault.cause, fault.evidence, allowed=allowed)
            maps = error_maps(fault) if audit.draws.isdisjoint(fault.nodes) else ()  # no element of a draw is wrong
            finding = replace(finding, maps=maps, links=links_around(audit, fault))
            if fault.failure and not allowed:
                if fault.verdict != "model-fault":
                    finding = replace(finding, workaround=remedies.cure(fault.failure))
                finding = _with_small_repro(bench, finding, fault.failure, identity, options)
            findings.append(finding)
    return findings


def _with_small_repro(
    bench: Bench, finding: Finding, failure: Failure, identity: Identity, options: Options
) -> Finding:
    if options.out is None:
        return finding
    small = shrink(bench, failure)
    confirmed = bench.trial(small.piece, small.test) or failure
    plain = with_plain_ports(bench, confirmed)
    return with_repro(finding, partial(write_repro, options.out, finding, plain, bench.backend, identity, bench.repeat))


class _Remedies:
    """The backend's other settings, each started when it is first needed."""

    def __init__(self, bench: Bench, opened: ExitStack) -> None:
        self._bench = bench
        self._opened = opened
        self._backends: dict[str, Backend] = {}

    def cure(self, failure: Failure) -> str:
        """The first setting under which the failing piece comes out right."""
        quantised = any(getattr(x, "dtype", None) in (np.int8, np.uint8) for x in failure.piece.operands.values())
        for remedy in self._bench.backend.remedies():
            if remedy.quantised_only and not quantised:
                continue
            with suppress(UlpineError):
                if remedy.spec not in self._backends:
                    self._backends[remedy.spec] = self._opened.enter_context(closing(open_backend(remedy.spec)))
                piece = failure.piece
                runs = self._backends[remedy.spec].run(piece.graph, piece.feed, self._bench.repeat).outputs
                if not any(failure.test(piece, got) or self._bench.is_wrong(piece, got) for got in runs):
                    return f"{remedy.words} (--on {remedy.spec})"
        return ""
