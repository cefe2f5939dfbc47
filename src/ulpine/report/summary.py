"""All the results of one check."""

from __future__ import annotations

from dataclasses import dataclass

from ulpine.judge.results import Finding, Result, Verdict, gravest
from ulpine.report.document import to_json
from ulpine.report.reading import from_json
from ulpine.report.terminal import render


@dataclass(frozen=True, repr=False)
class Report:
    results: tuple[Result, ...]  # for each model, one for each backend

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """The report that `--json` wrote. Raises `UsageError` for anything else."""
        return cls(from_json(text))

    @property
    def verdict(self) -> Verdict:
        """The gravest of the results' verdicts."""
        return gravest(result.verdict for result in self.results)

    @property
    def findings(self) -> list[Finding]:
        return [finding for result in self.results for finding in result.findings]

    @property
    def exit_code(self) -> int:
        """Any 1 beats a 3, and a 3 beats 0."""
        codes = {result.exit_code for result in self.results}
        return 1 if 1 in codes else max(codes, default=0)

    def to_json(self) -> str:
        """The text that `--json` writes."""
        return to_json(self.results, self.verdict, self.exit_code)

    def to_html(self) -> str:
        """The page that `--html` writes."""
        from ulpine.report.html import pages

        return pages.check_page(self)

    def to_markdown(self) -> str:
        """The summary that `--markdown` writes."""
        from ulpine.report import markdown

        return markdown.render(self.results)

    def text(self, *, nodes: bool = False, width: int = 100, colour: bool = False) -> str:
        """The terminal report. `nodes` adds a row for each node."""
        return render(self.results, nodes=nodes, width=width, colour=colour)

    def _repr_html_(self) -> str:
        from ulpine.report.html import pages

        return pages.for_notebook(self.to_html())

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: results={len(self.results)}, findings={len(self.findings)}>"
