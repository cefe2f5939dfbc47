"""The search. It walks from the good release towards the bad one, which is backwards in time when a fix is sought."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from packaging.version import Version

from ulpine.bisection.trial import Evidence, Trial, rule_on, symptom_of
from ulpine.errors import UsageError
from ulpine.judge.options import Progress
from ulpine.judge.results import Finding


@dataclass(frozen=True)
class Change:
    change: Literal["broke", "fixed"]
    last_good: str  # the good release nearest to the bad ones; after a fix, the first release that has it
    first_bad: str  # the bad release nearest to the good ones; after a fix, the last release without it
    between: tuple[str, ...]  # skipped releases between the two, any of which may hold the change; the oldest first
    findings: tuple[Finding, ...]  # the fault that was traced, as the bad end shows it
    trials: tuple[Trial, ...]  # the oldest first


def search(
    good: str, bad: str, check: Callable[[str], Evidence], listing: Callable[[], Sequence[str]], progress: Progress
) -> Change:
    """`listing` gives the releases between the two ends, the oldest first. Only one change between them is found."""
    progress(f"checking {good}, the good end", 0, 0)
    at_good = _at_end(good, "good", check)
    progress(f"checking {bad}, the bad end", 1, 0)
    symptom = _symptom(good, at_good, bad, _at_end(bad, "bad", check))
    trials = [rule_on(good, at_good, symptom, at_good), rule_on(bad, Evidence(tuple(symptom)), symptom, at_good)]
    if trials[0].standing != "good":
        raise UsageError(f"{good} cannot be shown to be good ({trials[0].reason}); choose another release for --good.")

    progress("listing the releases between them", 2, 0)
    is_fix = Version(good) > Version(bad)
    line = [good, *listing()[:: -1 if is_fix else 1], bad]
    low, high = 0, len(line) - 1
    skipped: set[int] = set()
    while untried := [index for index in range(low + 1, high) if index not in skipped]:
        index, total = untried[len(untried) // 2], len(trials) + len(untried).bit_length()
        progress(f"checking {line[index]}, one of {len(untried)} left", len(trials), total)
        trials.append(trial := rule_on(line[index], check(line[index]), symptom, at_good))
        progress(f"{trial.version} is {trial.standing}", len(trials), total)
        if trial.standing == "good":
            low = index
        elif trial.standing == "bad":
            high = index
        else:
            skipped.add(index)
    between = tuple(sorted(line[low + 1 : high], key=Version))
    ordered = tuple(sorted(trials, key=lambda trial: Version(trial.version)))
    return Change("fixed" if is_fix else "broke", line[low], line[high], between, tuple(symptom), ordered)


def _at_end(version: str, role: str, check: Callable[[str], Evidence]) -> Evidence:
    evidence = check(version)
    if evidence.obstacle:
        raise UsageError(f"{version} cannot be checked: {evidence.obstacle}; choose another release for --{role}.")
    return evidence


def _symptom(good: str, at_good: Evidence, bad: str, at_bad: Evidence) -> list[Finding]:
    if symptom := symptom_of(at_good, at_bad):
        return symptom
    if symptom_of(at_bad, at_good):
        raise UsageError(f"It is {good} that has a fault ({at_good.words}), and not {bad}; swap --good and --bad.")
    if any(finding.verdict != "undecided" for finding in at_good.findings):
        raise UsageError(f"{good} has the same fault as {bad} ({at_good.words}); choose another release for --good.")
    raise UsageError(
        f"{bad} shows no fault that {good} lacks ({at_bad.words}); "
        "give the inputs that show it with --inputs, or choose another release for --bad."
    )
