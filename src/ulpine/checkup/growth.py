"""How the difference from float64 grows through a deep stack, and whether the model or a fault makes it grow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise

from ulpine.checkup.case import Review
from ulpine.checkup.outcomes import Growth, Layer, Outcome
from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import evaluate
from ulpine.graph.model import Port
from ulpine.judge.results import NodeResult, Result
from ulpine.numerics.compare import magnitude

_GRAVITY = ("wrong", "imprecise", "unjudged", "sound")
_NOTABLE = 10  # times; values that grow less than this through a whole stack explain nothing


def growth_review(piece: Subgraph, names: Sequence[str]) -> Review:
    """`names` are those of the last node of each layer, and of that node's output."""

    @cache
    def magnitudes() -> dict[str, float]:
        exact = evaluate(replace(piece.graph, outputs=tuple(map(Port, names))), piece.feed)
        return {name: magnitude(value) for name, value in exact.items()}

    def review(outcome: Outcome, _: object) -> Outcome:
        layers = tuple(_layers(outcome.result.nodes, magnitudes()))
        return replace(outcome, growth=growth_of(layers, outcome.result)) if layers else outcome

    return review


def _layers(nodes: Sequence[NodeResult], magnitudes: Mapping[str, float]) -> Iterator[Layer]:
    members = []
    for node in nodes:
        members.append(node)
        if node.place.label in magnitudes and node.accumulated_error is not None:
            size, relative = magnitudes[node.place.label], node.accumulated_error
            own = max(member.own_error or 0.0 for member in members)
            status = min((member.status for member in members), key=_GRAVITY.index)
            yield Layer(node.place.label, size, relative * size, relative, own, status)
            members = []


def growth_of(layers: Sequence[Layer], result: Result) -> Growth:
    first, last = layers[0].absolute, layers[-1].absolute
    steps = [(after.absolute / before.absolute, after.name) for before, after in pairwise(layers) if before.absolute]
    largest, where = max(steps, default=(None, ""))
    total = last / first if first and steps else None
    average = None if total is None else total ** (1 / (len(layers) - 1))
    return Growth(tuple(layers), first, last, total, largest, where, average, _statement(layers, result))


def _statement(layers: Sequence[Layer], result: Result) -> str:
    """The judge has ruled on each node's own operands, so the cause is known: it is not guessed from the growth."""
    first, last = layers[0], layers[-1]
    ending = f"The difference ends at {last.absolute:.2g}, or {last.relative:.2g} of the values."
    if result.verdict == "undecided":
        return f"{ending} Not every node could be judged, so its source is not known."
    if result.verdict != "sound":
        finding = result.findings[0]
        origin = "a fault" if finding.verdict == "wrong" else "reduced precision"
        layer = next((f" in {layer.name}" for layer in layers if layer.status == finding.verdict), "")
        node = f" at {finding.places[0].label} ({finding.places[0].op})" if finding.places else ""
        return f"{ending} It comes from {origin}{node}{layer}, not from the model."
    swell = last.magnitude / first.magnitude
    if swell < _NOTABLE:
        return f"{ending} Every node is within rounding: the model carries that rounding on, and there is no fault."
    return (
        f"{ending} It grows because the model's own values grow {swell:.2g} times, to {last.magnitude:.2g}. "
        "Every node is within rounding, and there is no fault."
    )
