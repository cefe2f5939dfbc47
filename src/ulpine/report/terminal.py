"""The terminal report: the verdict first, then where, why and what to do next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ulpine.judge.results import PRECEDENCE, Finding, Result
from ulpine.report import wording
from ulpine.report.comparison import put_comparison
from ulpine.report.page import Page, abridged, counted, joined
from ulpine.report.samples import is_troubled, put_generations, put_samples
from ulpine.report.setting import Fields, identity_fields, put_fields, put_inputs
from ulpine.report.tables import put_nodes, put_outputs, put_views

_MOST_FINDINGS = 4
_IN_A_REPRO = "There, repro.py shows the fault, and report.md is a bug report."
STYLES = {"sound": "green", "wrong": "red", "model-fault": "red", "imprecise": "yellow", "undecided": "yellow"}


def render(results: Sequence[Result], *, nodes: bool, width: int, colour: bool) -> str:
    page = Page(width, colour)
    groups = wording.by_model(results)
    if len(groups) > 1 or (len(results) > 1 and any(map(_needs_a_block, results))):
        _put_overview(page, results)
    for group in groups:
        for index, block in enumerate(_blocks(group)):
            _put_head(page, block, with_inputs=index == 0)
            for result in block:
                put_generations(page, result)
            _put_findings(page, block[0])
        for result in group:
            put_samples(page, result)
        for result in group:
            put_comparison(page, result)
        put_outputs(page, group)
        for result in group:
            put_views(page, result)
            if nodes:
                put_nodes(page, result)
    return str(page)


def _blocks(results: Sequence[Result]) -> list[list[Result]]:
    """Each result with findings, the gravest first; then the sound ones together, so that they take little room."""
    troubled = sorted(filter(_needs_a_block, results), key=lambda one: PRECEDENCE.index(one.verdict))
    sound = [result for result in results if not _needs_a_block(result)]
    return [[result] for result in troubled] + ([sound] if sound else [])


def _needs_a_block(result: Result) -> bool:
    return bool(result.findings) or wording.is_below_floor(result)


def _put_overview(page: Page, results: Sequence[Result]) -> None:
    page.say(": ".join(wording.headline(results)), style=STYLES[wording.tone(results)])
    one_model = len({result.model for result in results}) == 1
    rows = [
        (
            result.backend if one_model else wording.subject(result),
            wording.verdict_text(result),
            f"{result.judged:,} of {len(result.nodes):,}",
            str(len(result.findings)),
        )
        for result in results
    ]
    page.table(
        ("", "verdict", "nodes judged", "findings"), rows, [STYLES[wording.tone([result])] for result in results]
    )


def _put_head(page: Page, block: Sequence[Result], with_inputs: bool) -> None:
    first = block[0]
    title = f"{wording.verdict_text(first)}: {first.model} on {joined([result.backend for result in block])}"
    page.gap()
    page.say(title, style=STYLES[wording.tone(block)], wrap=False)
    is_calm = all(len(result.samples) > 1 or result.generations for result in block) and not any(
        map(is_troubled, block)
    )
    for effect in wording.effects(block):
        page.say(effect, lead="  ", style="" if is_calm else STYLES["imprecise"])
    for floor in wording.floors(block):
        page.say(floor, lead="  ", style=STYLES["wrong"] if wording.is_below_floor(first) else "")
    page.say(wording.meaning(block), lead="  ")
    identities = _merged({result.backend: identity_fields(result.identity, result.on_cpu) for result in block})
    put_fields(page, identities)
    if with_inputs:
        put_inputs(page, first.inputs)
    seconds = sum(result.seconds for result in block)
    put_fields(page, _merged({one.backend: wording.course_fields(one, seconds) for one in block}))


def _merged(fields: Mapping[str, Fields]) -> Fields:
    """The fields of several backends as one. A line that does not hold for all names those for which it does."""
    holders: dict[str, dict[str, list[str]]] = {}
    for backend, own in fields.items():
        for label, texts in own.items():
            for text in filter(None, texts):
                holders.setdefault(label, {}).setdefault(text, []).append(backend)

    def told(text: str, backends: Sequence[str]) -> str:
        is_plain = len(set(backends)) == len(fields) or (len(backends) == 1 and text.startswith(f"{backends[0]} "))
        return text if is_plain else f"{joined(backends)}: {text}"

    return {label: [told(*entry) for entry in texts.items()] for label, texts in holders.items()}


def _put_findings(page: Page, result: Result) -> None:
    for finding in result.findings[:_MOST_FINDINGS]:
        _put_finding(page, finding, result)
        if finding is next((one for one in result.findings if one.repro), None):
            page.field("", [_IN_A_REPRO])
    if rest := result.findings[_MOST_FINDINGS:]:
        page.gap()
        names = [f"{f.verdict} at {f.places[0].label}" if f.places else f.verdict for f in rest]
        page.say(f"{counted(len(rest), 'more finding')}, which --html and --json give in full: {abridged(names)}")


def _put_finding(page: Page, finding: Finding, result: Result) -> None:
    page.gap()
    page.say(wording.finding_title(finding, result), style=STYLES[finding.verdict])
    for label, texts in wording.finding_fields(finding).items():
        page.field(label, texts)
    page.field("Repro", [finding.repro or ""], wrap=False)
