"""The Markdown summary, for a CI job's page or a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ulpine.judge.results import Finding, Result
from ulpine.report import wording
from ulpine.report.checkup_text import count_rows, summary
from ulpine.report.comparison import LAYER_HEADER, layer_rows, layers_title, repair_fields
from ulpine.report.page import counted, printable
from ulpine.report.samples import generation_fields, shown_generations
from ulpine.report.setting import identity_text, input_lines

if TYPE_CHECKING:
    from ulpine.report.checkup import Checkup

_MOST_FINDINGS = 20  # in all, since comments and job summaries are limited in size
_MOST_COURSES = 10


def render(results: Sequence[Result]) -> str:
    verdict, subject = wording.headline(results)
    backends = list(dict.fromkeys(result.backend for result in results))
    rows = []
    for group in wording.by_model(results):
        cells = {result.backend: _cell(result) for result in group}
        rows.append([_code(group[0].model), *(cells.get(backend, "-") for backend in backends)])
    blocks = [
        f"## Ulpine: {verdict}, {_code(subject) if len(results) == 1 else subject}",
        *map(_code, [*wording.effects(results), *wording.floors(results)]),
        _table(["model", *map(_code, backends)], rows),
        "\n".join(dict.fromkeys(_ran_on(result) for result in results if result.identity)),
    ]
    for result in results[:_MOST_COURSES]:
        for generation in shown_generations(result):
            blocks.append(f"Generated on {_code(result.backend)}:\n\n{_block([], generation_fields(generation))}")
        if result.repair:
            blocks.append(_block([], repair_fields(result)))
        if rows := [[_code(name), _code(op), *figures] for name, op, *figures in layer_rows(result)]:
            blocks.append(f"{layers_title(result)}\n\n{_table(['layer', *LAYER_HEADER[1:]], rows)}")
    findings = wording.gravest_first(results)
    blocks += [_finding(*pair) for pair in findings[:_MOST_FINDINGS]]
    if rest := findings[_MOST_FINDINGS:]:
        blocks.append(f"`--html` and `--json` have {counted(len(rest), 'more finding')}.")
    blocks += [_course(result) for result in results[:_MOST_COURSES]]
    if unsaid := len(results[_MOST_COURSES:]):
        blocks.append(f"`--html` and `--json` say what was tried in {counted(unsaid, 'more check')}.")
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_checkup(checkup: Checkup) -> str:
    if not checkup.outcomes:
        return f"## Ulpine doctor: no case was run\n\n{checkup.paste()}\n"
    table = _table(["suite", *map(_code, checkup.backends)], count_rows(checkup))
    return f"## Ulpine doctor: {checkup.verdict}, {summary(checkup)}\n\n{table}\n\n{checkup.paste()}\n"


def _cell(result: Result) -> str:
    verdict = wording.verdict_text(result)
    return verdict if result.exit_code == 0 else f"**{verdict}**"


def _ran_on(result: Result) -> str:
    assert result.identity is not None
    warning = ", **a software renderer**" if result.identity.software else ""
    return f"- {_code(result.backend)} ran on {_code(identity_text(result.identity))}{warning}"


def _finding(finding: Finding, result: Result) -> str:
    fields = wording.finding_fields(finding) | ({"Repro": [finding.repro]} if finding.repro else {})
    block = _block([wording.finding_title(finding, result)], fields)
    return f"### {finding.verdict}: {_code(result.model)} on {_code(result.backend)}\n\n{block}"


def _course(result: Result) -> str:
    block = _block([], {"Inputs": input_lines(result.inputs), **wording.course_fields(result, result.seconds)})
    return f"What was checked of {_code(result.model)} on {_code(result.backend)}:\n\n{block}"


def _block(lines: list[str], fields: Mapping[str, Sequence[str]]) -> str:
    """Fields quote names from the model, so the whole is an indented block, which no text can leave."""
    for label, texts in fields.items():
        lines += [f"{'' if index else label:12}{text}" for index, text in enumerate(filter(None, texts))]
    return "\n".join(f"    {printable(line)}" for line in lines)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _code(text: str) -> str:
    """A code span, in which markup, mentions and addresses mean nothing."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    gap = " " if "`" in text else ""
    return f"{fence}{gap}{printable(text)}{gap}{fence}"
