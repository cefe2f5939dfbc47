"""All that one run of the doctor found."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ulpine.backends.protocol import Identity
from ulpine.checkup.outcomes import Device, Outcome
from ulpine.judge.results import Finding, Result, Verdict
from ulpine.report import markdown
from ulpine.report.checkup_text import paste, render
from ulpine.report.document import FORMAT, plain, result_entry
from ulpine.report.summary import Report
from ulpine.version import __version__


@dataclass(frozen=True, repr=False)
class Checkup:
    outcomes: tuple[Outcome, ...]  # for each backend, one for each case
    devices: tuple[Device, ...]
    identities: Mapping[str, Identity | None]  # by backend; None for one that did not start
    suites: tuple[str, ...]
    seed: int
    seconds: float
    operators: tuple[str, ...] = ()  # to which the suites were narrowed

    @property
    def backends(self) -> tuple[str, ...]:
        return tuple(self.identities)

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(outcome.result for outcome in self.outcomes)

    @property
    def findings(self) -> list[Finding]:
        return self._counted.findings

    @property
    def verdict(self) -> Verdict:
        return self._counted.verdict

    @property
    def exit_code(self) -> int:
        return self._counted.exit_code

    @property
    def _counted(self) -> Report:
        """Unsupported cases do not count, except against a backend that supports none: that is no pass."""
        able = {outcome.backend for outcome in self.outcomes if outcome.status != "unsupported"}
        return Report(tuple(o.result for o in self.outcomes if o.status != "unsupported" or o.backend not in able))

    def to_json(self) -> str:
        """The text that `--json` writes."""
        document = {
            "format": FORMAT,
            "ulpine": __version__,
            "command": "doctor",
            "verdict": self.verdict,
            "exit_code": self.exit_code,
            "seed": self.seed,
            "seconds": self.seconds,
            "suites": self.suites,
            "operators": self.operators,
            "devices": plain(self.devices),
            "paste": self.paste(),
            "results": [_entry(outcome) for outcome in self.outcomes],
        }
        return json.dumps(document, indent=1, allow_nan=False) + "\n"

    def to_html(self) -> str:
        """The page that `--html` writes."""
        from ulpine.report.html import pages

        return pages.doctor_page(self)

    def to_markdown(self) -> str:
        """The summary that `--markdown` writes."""
        return markdown.render_checkup(self)

    def text(self, *, details: bool = False, width: int = 100, colour: bool = False) -> str:
        """The terminal report. `details` adds each suite's own table, and lists every fault."""
        return render(self, details=details, width=width, colour=colour)

    def paste(self) -> str:
        """The text for a bug report."""
        return paste(self)

    def _repr_html_(self) -> str:
        from ulpine.report.html import pages

        return pages.for_notebook(self.to_html())

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Checkup {self.verdict}: cases={len(self.outcomes)}, findings={len(self.findings)}>"


def _entry(outcome: Outcome) -> dict[str, Any]:
    entry = {"suite": outcome.suite, "group": outcome.group, "case": outcome.case, "status": outcome.status}
    figures: dict[str, Any] = {"exit_code": 0} if outcome.status == "unsupported" else {}
    if outcome.growth:
        figures["growth"] = plain(outcome.growth)
    if outcome.statistics:
        figures["statistics"] = [dict(zip(test._fields, plain(test), strict=True)) for test in outcome.statistics]
    return entry | result_entry(outcome.result) | figures
