"""All cases on one backend, and then for each distinct fault a repro and a workaround."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from ulpine.backends import Backend, open_backend
from ulpine.checkup.case import Case
from ulpine.checkup.faults import Sighting, distinct_faults
from ulpine.checkup.lanes import Lanes
from ulpine.checkup.outcomes import Outcome
from ulpine.checkup.repros import write_case
from ulpine.checkup.trial import not_run, try_case
from ulpine.errors import UlpineError
from ulpine.explain.repro import with_repro
from ulpine.judge.options import Options
from ulpine.judge.results import Finding

_MOST_HANGS = 5  # in a row. A device that is lost for good would otherwise cost the time limit for every case left.
_MOST_STUDIED = 40  # faults. On a backend with more, the rest get their whole case as a repro, and no workaround.


def run_cases(cases: Mapping[tuple[str, str], Case], lanes: Lanes, options: Options, timeout: float) -> list[Outcome]:
    """`cases` are keyed by suite and name."""
    identity = lanes.first.identity()
    quiet = Options(seed=options.seed, repeat=options.repeat, allow=options.allow)
    hangs = 0

    def attempt(key: tuple[str, str], backend: Backend) -> Outcome:
        nonlocal hangs
        if hangs >= _MOST_HANGS:
            return not_run(key[0], cases[key], backend.spec, f"the backend hung {_MOST_HANGS} times in a row before it")
        outcome = try_case(key[0], cases[key], backend, quiet)
        hangs = hangs + 1 if outcome.status == "hung" else 0
        return outcome

    def study(numbered: tuple[int, Sighting], backend: Backend) -> Finding:
        rank, seen = numbered
        out, case = options.out, cases[seen.outcome.suite, seen.outcome.case]
        if out is None:
            return seen.finding
        if rank < _MOST_STUDIED and seen.finding.kind not in ("backend", "distribution"):
            again = try_case(seen.outcome.suite, case, backend, replace(quiet, out=out))
            for finding in again.faults:
                if finding.repro and finding.verdict == seen.finding.verdict and finding.places == seen.finding.places:
                    return replace(seen.finding, repro=finding.repro)
        return with_repro(seen.finding, lambda: write_case(out, case, seen.finding, backend, identity))

    outcomes: list[Outcome] = []
    for outcome in lanes.map(attempt, list(cases)):
        outcomes.append(outcome)
        options.progress(f"testing {lanes.first.spec}", len(outcomes), len(cases))
    faults = [same[0] for same in distinct_faults(outcomes) if _needs_repro(same[0].finding)]
    options.progress("trying workarounds", 0, 0)
    cures = _workarounds(faults[:_MOST_STUDIED], cases, lanes.first, quiet, timeout)
    studied: dict[Hashable, Sighting] = {}
    for seen, finding in zip(faults, lanes.map(study, list(enumerate(faults))), strict=True):
        studied[seen.signature] = Sighting(seen.outcome, replace(finding, workaround=cures.get(seen.signature, "")))
        options.progress("making repros", len(studied), len(faults))
    return [_amended(outcome, studied) for outcome in outcomes]


def _needs_repro(finding: Finding) -> bool:
    return not finding.allowed and finding.kind != "unjudged"


def _workarounds(
    faults: Sequence[Sighting],
    cases: Mapping[tuple[str, str], Case],
    backend: Backend,
    options: Options,
    timeout: float,
) -> dict[Hashable, str]:
    """The first setting under which each fault's case is sound. One backend for each setting serves all the faults."""
    cures: dict[Hashable, str] = {}
    # A hang would cost the time limit for every setting, and an unstable fault could stay away by chance.
    curable = [seen for seen in faults if seen.status != "hung" and seen.finding.kind != "unstable"]
    for remedy in backend.remedies():
        if not (left := [seen for seen in curable if seen.signature not in cures]):
            break
        with suppress(UlpineError), closing(open_backend(remedy.spec, timeout=timeout)) as other:
            other.identity()
            for seen in left:
                suite, name = seen.outcome.suite, seen.outcome.case
                if try_case(suite, cases[suite, name], other, options).result.exit_code == 0:
                    cures[seen.signature] = f"{remedy.words} (--on {remedy.spec})"
    return cures


def _amended(outcome: Outcome, studied: Mapping[Hashable, Sighting]) -> Outcome:
    """Every sighting of a fault points to its one repro. A workaround stands only at the case where it was tried."""
    findings = []
    for finding in outcome.faults:
        first = studied.get(Sighting(outcome, finding).signature, Sighting(outcome, finding))
        is_first = first.outcome is outcome and first.finding.places == finding.places
        findings.append(first.finding if is_first else replace(finding, repro=first.finding.repro))
    return replace(outcome, result=replace(outcome.result, findings=tuple(findings))) if findings else outcome
