"""The doctor's terminal report: the verdict, a count for each suite, and then the text to paste."""

from __future__ import annotations

import platform
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ulpine.checkup.faults import Sighting, distinct_faults
from ulpine.checkup.outcomes import STATUSES, Outcome
from ulpine.report.checkup_tables import put_details
from ulpine.report.page import Page, abridged, counted, printable
from ulpine.report.setting import identity_text
from ulpine.report.terminal import STYLES
from ulpine.version import __version__

if TYPE_CHECKING:
    from ulpine.report.checkup import Checkup

_MOST_FAULTS = 12  # in all, so that the report fits a screen
_LEAST_FAULTS = 3  # for each backend
_CAUSE_LENGTH = 110
_NEXT = "Many cases are rare forms. `ulpine check MODEL` tells whether your own model is hit."


def render(checkup: Checkup, *, details: bool, width: int, colour: bool) -> str:
    page = Page(width, colour)
    if checkup.outcomes:
        page.say(f"{checkup.verdict}: {summary(checkup)}", style=STYLES[checkup.verdict])
        page.table(["", *checkup.backends], count_rows(checkup))
    else:
        page.say("no verdict: the devices were listed, and no case was run", style="bold")
    page.field("Warning", dict.fromkeys(device.warning for device in checkup.devices), style="yellow")
    _put_notes(page, checkup, details)
    if details:
        put_details(page, checkup)
    page.gap()
    page.say(f"{'The findings' if checkup.findings else 'The outcome'}, to paste into a bug report:", style="bold")
    return f"{page}\n{paste(checkup, complete=details)}"


def summary(checkup: Checkup) -> str:
    faults = distinct_faults(checkup.outcomes)
    cases = f"{counted(len(checkup.outcomes), 'case')} on {counted(len(checkup.backends), 'backend')}"
    found = counted(len(faults), "distinct finding") if faults else "no fault"
    return f"{found} in {cases}, in {checkup.seconds:.0f} s"


def count_rows(checkup: Checkup) -> list[list[str]]:
    """For each suite, its name and a count for each backend."""
    rows = []
    for suite in dict.fromkeys(outcome.suite for outcome in checkup.outcomes):
        members = [outcome for outcome in checkup.outcomes if outcome.suite == suite]
        rows.append([suite, *(_cell([o for o in members if o.backend == backend]) for backend in checkup.backends)])
    return rows


def _cell(outcomes: Sequence[Outcome]) -> str:
    supported = [outcome for outcome in outcomes if outcome.status != "unsupported"]
    if not supported:
        return "unsupported" if outcomes else "-"
    return f"{sum(outcome.status == 'sound' for outcome in supported)} of {len(supported)} sound"


def _put_notes(page: Page, checkup: Checkup, details: bool) -> None:
    unused = [device.backend for device in checkup.devices if not device.used and device.description]
    if not details:
        page.field("Not tested", [abridged(list(dict.fromkeys(unused)), most=6)])
        grown = [(o.growth.last, o) for o in checkup.outcomes if o.growth and o.status == "sound"]
        if grown and (most := max(grown, key=lambda pair: pair[0])[1]).growth:
            page.field("Growth", [f"{most.case} on {most.backend}: {most.growth.statement}"])
    most_names = len(checkup.outcomes) if details else 4
    lacking = [outcome for outcome in checkup.outcomes if outcome.status == "unsupported"]
    page.field("Unsupported", _by_backend(lacking, most_names))
    page.field("On the CPU", _by_backend([o for o in checkup.outcomes if o.result.on_cpu], most_names))
    if folders := {str(Path(finding.repro).parent) for finding in checkup.findings if finding.repro}:
        page.field("Repros", sorted(folders), wrap=False)
    if not details:
        page.field("Next", [_NEXT] if checkup.findings else [])
        page.field("More", ["--only SUITE prints its tables and all its findings; --json FILE has everything."])


def _by_backend(outcomes: Sequence[Outcome], most: int) -> list[str]:
    lines = []
    for backend in dict.fromkeys(outcome.backend for outcome in outcomes):
        own = [outcome for outcome in outcomes if outcome.backend == backend]
        groups = list(dict.fromkeys(outcome.group for outcome in own))
        lines.append(f"{backend}, {counted(len(own), 'case')}: {abridged(groups, most)}")
    return lines


def paste(checkup: Checkup, complete: bool = True) -> str:
    """Fenced, so that an issue tracker shows it as it is."""
    system = f"{platform.system()} {platform.release()} {platform.machine()}, Python {platform.python_version()}"
    scope = ", ".join(checkup.suites) + (f"; only {', '.join(checkup.operators)}" if checkup.operators else "")
    lines = [f"ulpine {__version__} doctor, seed {checkup.seed}, {system}; {scope}"]
    faults = distinct_faults(checkup.outcomes)
    most = len(faults) if complete else max(_MOST_FAULTS // len(checkup.backends), _LEAST_FAULTS)
    for backend, identity in checkup.identities.items():
        software = " (a software renderer)" if identity and identity.software else ""
        lines.append(f"{backend}: {identity_text(identity) if identity else 'did not start'}{software}")
        counts = Counter(outcome.status for outcome in checkup.outcomes if outcome.backend == backend)
        if counts:
            lines.append("  " + ", ".join(f"{counts[status]} {status}" for status in STATUSES[::-1] if counts[status]))
        own = [same for same in faults if same[0].outcome.backend == backend]
        for same in own[:most]:
            lines += _fault_lines(same, complete)
        if rest := own[most:]:
            lines.append(f"  and {len(rest)} more: {abridged(list(dict.fromkeys(fault_subject(s[0]) for s in rest)))}")
    # Only a line that holds nothing but backticks could end the fence, and each of these begins with words.
    return "\n".join(["```text", *map(printable, lines), "```"])


def fault_subject(seen: Sighting) -> str:
    if seen.is_general:
        return seen.finding.kind
    return "+".join(seen.operators) if 0 < len(seen.operators) <= 3 else seen.outcome.case


def _fault_lines(same: Sequence[Sighting], complete: bool) -> list[str]:
    seen, finding = same[0], same[0].finding
    status = f"{seen.status} (allowed)" if finding.allowed else seen.status
    cause = " ".join(finding.cause.split())
    if finding.kind == "backend":  # a runtime's message begins with where it was raised, and ends with why
        cause = cause if complete or len(cause) <= _CAUSE_LENGTH else f"...{cause[-_CAUSE_LENGTH:]}"
    elif not complete:
        cause = re.sub(r", (as by a faulty fusion|and they follow no pattern)[^:;]*", "", cause)
    subject = fault_subject(seen)
    if not complete and len(same) == 1 and subject != seen.outcome.case:  # or it would seem to be wrong in any use
        subject += f' in "{seen.outcome.case}"'
    lines = [f"  {status} {subject}: {cause}"]
    if complete:
        others = f" and {counted(len(same) - 1, 'other')}" if len(same) > 1 else ""
        repro = f"; repro {Path(finding.repro).name}" if finding.repro else ""
        lines.append(f"    in the case {seen.outcome.result.model}{others}{repro}")
        lines += [f"    workaround: {finding.workaround}"] if finding.workaround else []
    elif finding.workaround:
        lines[0] += f" [right on {finding.workaround.rpartition('(--on ')[2].removesuffix(')')}]"
    return lines
