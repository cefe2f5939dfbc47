"""One result out of those on several feeds, or on a model and its backward pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ulpine.judge.results import PRECEDENCE, Finding, NodeResult, Result

_GRAVITY = ("empty", "sound", "unjudged", "imprecise", "wrong")


def merged(first: Result, second: Result) -> Result:
    """A node that both have stands once, with the worse of its results, and so does a finding.

    The outputs, the views and the lines on the inputs are those of the first.
    """
    nodes = {node.place.label: node for node in first.nodes}
    for node in second.nodes:
        known = nodes.get(node.place.label)
        if known is None or _gravity(node) > _gravity(known):
            place = known.place if known else replace(node.place, index=len(nodes))
            nodes[place.label] = replace(node, place=place)
    indices = {node.place.index: nodes[node.place.label].place.index for node in second.nodes}
    findings = list(first.findings)
    for finding in second.findings:
        moved = _renumbered(finding, indices)
        if (position := repeat_of(finding, first.findings)) is None:
            findings.append(moved)
        else:
            findings[position] = _widened(findings[position], moved)
    sensitivities = [result.sensitivity for result in (first, second) if result.sensitivity is not None]
    return replace(
        first,
        identity=first.identity or second.identity,
        findings=tuple(sorted(findings, key=lambda finding: PRECEDENCE.index(finding.verdict))),
        nodes=tuple(nodes.values()),
        on_cpu=tuple(dict.fromkeys(first.on_cpu + second.on_cpu)),
        by_fallback=tuple(sorted({*first.by_fallback, *second.by_fallback})),
        notes=tuple(dict.fromkeys(first.notes + second.notes)),
        backend_runs=first.backend_runs + second.backend_runs,
        seconds=first.seconds + second.seconds,
        sensitivity=max(sensitivities, default=None),
        tried=tuple(dict.fromkeys(first.tried + second.tried)),
        untried=tuple(dict.fromkeys(first.untried + second.untried)),
    )


def repeat_of(finding: Finding, earlier: Sequence[Finding]) -> int | None:
    """The position of the earlier finding that this one repeats."""
    return next((index for index, other in enumerate(earlier) if _repeats(finding, other)), None)


def _repeats(finding: Finding, earlier: Finding) -> bool:
    """Causes are not compared, since they quote figures and positions that change with the inputs."""
    if (finding.verdict, finding.kind) != (earlier.verdict, earlier.kind):
        return False
    if finding.kind == "unchecked" or (finding.kind == "backend" and not finding.places):
        return finding.cause == earlier.cause
    if finding.verdict == "imprecise" or not (finding.places or earlier.places):
        return True
    return not {place.label for place in finding.places}.isdisjoint(place.label for place in earlier.places)


def _widened(finding: Finding, repeat: Finding) -> Finding:
    """The places of a group are one fault, and cannot be added to."""
    labels = {place.label for place in finding.places}
    further = () if finding.kind == "group" else tuple(place for place in repeat.places if place.label not in labels)
    return replace(finding, places=finding.places + further)


def _gravity(node: NodeResult) -> int:
    """A node that computed nothing on one feed is judged by the others."""
    is_empty = node.status in ("sound", "unjudged") and 0 in (node.shape or ())
    return _GRAVITY.index("empty" if is_empty else node.status)


def _renumbered(finding: Finding, indices: Mapping[int, int]) -> Finding:
    places = tuple(replace(place, index=indices.get(place.index, place.index)) for place in finding.places)
    links = ((indices[source], indices[reader]) for source, reader in finding.links)
    # The nodes of another branch stand last, after some that read from them, and a link only leads forward.
    return replace(finding, places=places, links=tuple(link for link in links if link[0] < link[1]))
