"""Findings on a graph that was derived from the user's model, retold in that model's terms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ulpine.backends.protocol import Backend
from ulpine.graph.cut import Subgraph
from ulpine.graph.model import Graph
from ulpine.graph.origins import origin_of
from ulpine.judge.options import Options
from ulpine.judge.results import Finding, Result
from ulpine.ops.gradients.builder import Origin
from ulpine.ops.record import Value
from ulpine.targets.onnx.examine import examine
from ulpine.targets.onnx.merging import merged


def examine_both_ways(
    model: Subgraph,
    backward: Subgraph,
    backends: Sequence[Backend],
    options: Options,
    expected: Mapping[str, Value] | None,
) -> list[Result]:
    """The model is examined too: its backward pass reads its inner tensors, which forbids fusions and hides faults."""
    added = {node.label for node in backward.graph.nodes} - {node.label for node in model.graph.nodes}
    shown = tuple(name for name in options.show if name in added)
    others = tuple(name for name in options.show if name not in added)
    forwards = examine(model.graph, model.feed, backends, replace(options, show=others), expected)
    backwards = examine(backward.graph, backward.feed, backends, replace(options, show=shown))
    return [_joined(first, retold(second, backward.graph)) for first, second in zip(forwards, backwards, strict=True)]


def _joined(forward: Result, backward: Result) -> Result:
    return replace(
        merged(forward, backward), outputs=forward.outputs + backward.outputs, views=forward.views + backward.views
    )


def retold(result: Result, graph: Graph) -> Result:
    origins = {node.label: origin_of(node) for node in graph.nodes}
    return replace(result, findings=tuple(_retold(finding, origins) for finding in result.findings))


def _words_for(origin: Origin) -> str:
    """Such as "the offset gradient of node X"."""
    if not origin.op:  # a part that the model lacks, such as the loss
        return f"the gradient of the {origin.name}" if origin.operands else f"the {origin.name}"
    if not origin.operands:
        return f"node {origin.name}"
    *first, last = origin.operands
    listed = f"{', '.join(first)} and {last} gradients" if first else f"{last} gradient"
    return f"the {listed} of node {origin.name}"


def _retold(finding: Finding, origins: Mapping[str, Origin]) -> Finding:
    """Many nodes stand for one of the user's, and the first of them is kept."""
    if not finding.places or any(place.label not in origins for place in finding.places):  # inside a branch
        return finding
    kept = {origins[place.label].label: place for place in reversed(finding.places)}
    places = tuple(place for place in finding.places if place in kept.values())
    culprit = origins[places[0].label]
    is_the_users = culprit.label == places[0].label
    cause = finding.cause if is_the_users else f"{_words_for(culprit)}: {finding.cause}"
    return replace(finding, places=places, cause=cause)
