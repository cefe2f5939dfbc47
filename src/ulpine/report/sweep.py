"""The results of a sweep, and their one table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ulpine.judge.results import PRECEDENCE, Finding, Result, Verdict, gravest
from ulpine.report import wording
from ulpine.report.page import Page, counted
from ulpine.report.setting import identity_text
from ulpine.report.summary import Report
from ulpine.report.terminal import STYLES

_MOST_MODELS = 15  # beyond this, only the gravest are listed
_MOST_FINDINGS = 6


@dataclass(frozen=True, repr=False)
class Sweep(Report):
    reused: int = 0  # results that come from an earlier run

    def text(self, *, nodes: bool = False, width: int = 100, colour: bool = False) -> str:
        """A table of models by backends. Where nodes or their values are asked for, the report of each check."""
        if nodes or any(result.views for result in self.results):
            return super().text(nodes=nodes, width=width, colour=colour)
        page = Page(width, colour)
        page.say(": ".join(wording.headline(self.results)), style=STYLES[wording.tone(self.results)])
        self._put_table(page)
        for line in wording.floors(self.results):
            page.say(line, lead="  ")
        self._put_findings(page)
        page.gap()
        page.field("Ran on", dict.fromkeys(map(_ran_on, self.results)))
        page.field("Repros", {str(Path(finding.repro).parent) for finding in self.findings if finding.repro})
        if self.reused:
            page.field("Resumed", [f"{counted(self.reused, 'result')} from an earlier run; --fresh checks all again"])
        return str(page)

    def _put_table(self, page: Page) -> None:
        groups = shown = wording.by_model(self.results)
        if len(groups) > _MOST_MODELS:
            troubled = [group for group in groups if wording.tone(group) != "sound"]
            shown = sorted(troubled, key=lambda group: PRECEDENCE.index(wording.tone(group)))[:_MOST_MODELS]
        if shown:
            rows = [[group[0].model, *map(wording.verdict_text, group)] for group in shown]
            page.table(["", *(result.backend for result in shown[0])], rows, [STYLES[wording.tone(g)] for g in shown])
        if len(shown) < len(groups):
            rest = Counter(map(_verdict_of, groups)) - Counter(map(_verdict_of, shown))
            counts = ", ".join(f"{rest[verdict]:,} {verdict}" for verdict in PRECEDENCE if rest[verdict])
            page.say(
                f"{counted(rest.total(), 'more model' if shown else 'model')}: {counts}; --html lists all", lead="  "
            )

    def _put_findings(self, page: Page) -> None:
        # A file that cannot be read is told of once, not once for each backend.
        lines = {_line(finding, result): finding for finding, result in wording.gravest_first(self.results)}
        for (title, cause), finding in list(lines.items())[:_MOST_FINDINGS]:
            page.gap()
            page.say(title, style=STYLES[finding.verdict], wrap=False)
            page.say(cause, lead="  ")
        if len(lines) > _MOST_FINDINGS:
            page.gap()
            page.say(f"--html and --json have {counted(len(lines) - _MOST_FINDINGS, 'more finding')}.")


def _verdict_of(group: Sequence[Result]) -> Verdict:
    return gravest(result.verdict for result in group)


def _line(finding: Finding, result: Result) -> tuple[str, str]:
    subject = result.model if finding.kind == "unchecked" else wording.subject(result)
    return f"{subject}: {wording.finding_title(finding, result)}", " ".join(wording.cause_lines(finding))


def _ran_on(result: Result) -> str:
    if result.identity is None:
        return ""
    return identity_text(result.identity) + (" (a software renderer)" if result.identity.software else "")
