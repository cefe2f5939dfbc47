"""The words for a result or a finding, which the terminal, the page and the Markdown summary share."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import ROUND_CEILING, Context

from ulpine.explain.effect import short_name
from ulpine.judge.results import PRECEDENCE, Finding, Place, Result, Verdict, gravest
from ulpine.report import comparison
from ulpine.report.page import abridged, counted, first_few
from ulpine.report.samples import floor_text

MEANINGS = {
    "sound": "The backend computes the model as written, to within rounding. Its quality was not tested.",
    "wrong": "The backend gave results that no rounding explains.",
    "imprecise": "The backend computed with less precision than the model declares.",
    "model-fault": "The model or its data is to blame, not the backend.",
    "undecided": "Not everything could be judged, so this is not a pass.",
}
_KINDS = {
    "backend": ", the backend failed",
    "expected": ", not what was expected",
    "unstable": ", unstable",
    "state": ", after other inputs",
    "unchecked": ", not checked",
}
_MOST_MESSAGE_LINES = 8
_MOST_TRIED = 8
_LONGEST_SAMPLE = 200
_MOST_LINES = 5
_LEAST_PERCENTAGE = 1e-4


def headline(results: Sequence[Result]) -> tuple[str, str]:
    """The verdict, and what it is a verdict on."""
    if len(results) == 1:
        return verdict_text(results[0]), subject(results[0])
    verdict = gravest(result.verdict for result in results)
    below = sum(map(is_below_floor, results))
    checks = f"{sum(result.verdict == verdict for result in results)} of {len(results)} checks"
    return verdict, f"{checks}; {below} below --require" if below else checks


def meaning(results: Sequence[Result]) -> str:
    verdict = gravest(result.verdict for result in results)
    if original := results[0].original:
        return comparison.MEANINGS[verdict].format(original)
    if verdict == "sound" and any(result.judged < len(result.nodes) for result in results):
        return "All that was judged is within the rounding of its declared type, but some nodes were not."
    return MEANINGS[verdict]


def effects(results: Sequence[Result]) -> list[str]:
    """What has become of the answers. It stands beside the verdict, which is on the kernels alone."""
    told = [result for result in results if result.effect][:_MOST_LINES]
    return [result.effect if len(results) == 1 else f"{subject(result)}: {result.effect}" for result in told]


def floors(results: Sequence[Result]) -> list[str]:
    """What came of each `--require`, the unmet first."""
    pairs = sorted(((floor, result) for result in results for floor in result.floors), key=lambda pair: pair[0].met)
    return [
        f"Required{'' if len(results) == 1 else f' of {subject(result)}'}: {floor_text(floor)}."
        for floor, result in pairs[:_MOST_LINES]
    ]


def is_below_floor(result: Result) -> bool:
    return not all(floor.met for floor in result.floors)


def tone(results: Sequence[Result]) -> Verdict:
    """The verdict whose colour they get. What is below a floor must not look like a pass."""
    return "wrong" if any(map(is_below_floor, results)) else gravest(result.verdict for result in results)


def subject(result: Result) -> str:
    return f"{result.model} on {result.backend}"


def verdict_text(result: Result) -> str:
    if is_below_floor(result) and result.verdict in ("sound", "imprecise"):
        return f"{result.verdict} (--require not met)"
    if result.floors and result.verdict == "imprecise" and not result.exit_code:
        return f"{result.verdict} (--require met)"
    is_allowed = result.findings and all(finding.allowed for finding in result.findings)
    return f"{result.verdict} (allowed)" if is_allowed else result.verdict


def by_model(results: Sequence[Result]) -> list[list[Result]]:
    groups: list[list[Result]] = []
    for result in results:
        # Models that were passed in memory share a name, but then a backend comes round again.
        if not groups or groups[-1][0].model != result.model or groups[-1][0].backend == result.backend:
            groups.append([])
        groups[-1].append(result)
    return groups


def coverage(result: Result, seconds: float) -> list[str]:
    lines = [f"{result.judged:,} of {counted(len(result.nodes), 'node')} judged, in {seconds:.1f} s"]
    unjudged = [node.place for node in result.nodes if node.status == "unjudged"]
    if unjudged and result.judged:
        lines.append(f"not judged: {_places(unjudged)}")
    if result.by_fallback:
        lines.append(f"judged by onnx.reference: {', '.join(result.by_fallback)}")
    return lines


def course_fields(result: Result, seconds: float) -> dict[str, list[str]]:
    """By label, the lines on what the check did and how much that shows."""
    return {
        "Coverage": coverage(result, seconds),
        "Sensitivity": [_sensitivity(result.sensitivity)],
        "Tried": [_tried(result.tried)],
        "Not tried": list(first_few(result.untried, _MOST_LINES)),
        "Repeats": [result.stability],
        "Notes": list(first_few(result.notes, _MOST_LINES)),
    }


def _tried(phrases: Sequence[str]) -> str:
    """The last may tell how many more had the cheap pass."""
    if len(phrases) <= _MOST_TRIED + 1:
        return "; ".join(phrases)
    return f"{abridged(phrases[:-1], _MOST_TRIED - 1, '; ')}; {phrases[-1]}"


def _sensitivity(share: float | None) -> str:
    """Rounded up, so that it never claims more than was shown."""
    if share is None:
        return ""
    if not share < 1:
        return "even a fault as large as the values could have stayed hidden"
    if share <= 0:
        return "any fault would have shown"
    figure = Context(2, ROUND_CEILING).create_decimal(f"{share:.6g}")
    size = f"{(100 * figure).normalize():f}%" if share >= _LEAST_PERCENTAGE else f"{figure.normalize():e} of a value"
    return f"a fault of {size} or more would have shown"


def gravest_first(results: Sequence[Result]) -> list[tuple[Finding, Result]]:
    """The findings of all the results, with the allowed ones last."""
    findings = [(finding, result) for result in results for finding in result.findings]
    return sorted(findings, key=lambda pair: (pair[0].allowed, PRECEDENCE.index(pair[0].verdict)))


def finding_kind(finding: Finding) -> str:
    kind = _KINDS.get(finding.kind, f", {finding.kind}" if finding.verdict == "imprecise" else "")
    return finding.verdict + kind + (" (allowed)" if finding.allowed else "")


def finding_title(finding: Finding, result: Result) -> str:
    if not finding.places:
        return finding_kind(finding)
    first = finding.places[0]
    return f"{finding_kind(finding)} at {first.label} ({first.op}, node {first.index + 1:,} of {len(result.nodes):,})"


def finding_fields(finding: Finding) -> dict[str, list[str]]:
    """By label, the paragraphs on a finding. Labels with nothing to say are left out."""
    can_allow = finding.verdict == "imprecise" and not finding.allowed
    fields = {
        "Source": [place.source for place in finding.places[:1]],
        "Module": [place.module for place in finding.places[:1]],
        "With" if finding.kind == "group" else "Also at": [_places(finding.places[1:])],
        "In original": [abridged(finding.original_nodes, most=3)],
        "Shows on": [finding.sample if len(finding.sample) <= _LONGEST_SAMPLE else short_name(finding.sample)],
        "Cause": cause_lines(finding),
        "Evidence": list(finding.evidence),
        "Workaround": [finding.workaround],
        "To accept": [f"--allow {finding.kind}"] if can_allow else [],
    }
    return {label: texts for label, texts in fields.items() if any(texts)}


def cause_lines(finding: Finding) -> list[str]:
    """A runtime's own words keep their line breaks. Its first and last lines tell the most."""
    if finding.kind not in ("backend", "unchecked"):
        return [finding.cause]
    lines = [line.strip() for line in finding.cause.splitlines() if line.strip()]
    if len(lines) <= _MOST_MESSAGE_LINES:
        return lines
    half = _MOST_MESSAGE_LINES // 2
    return [*lines[:half], "... (--json has the whole message)", *lines[-half:]]


def _places(places: Sequence[Place]) -> str:
    return abridged([f"{place.label} ({place.op})" for place in places], most=3)
