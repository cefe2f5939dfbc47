"""A result's nodes as the chart and the table show them, so that both agree with the findings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ulpine.judge.results import Finding, NodeResult, Result
from ulpine.report.document import plain
from ulpine.report.page import printable, tensor_text

_BLAMING = ("wrong", "model-fault", "imprecise")
_NO_FORMAT = ("weak-formula", "skipped-rounding")
_UNSCORED = "n/a"  # report.js sorts it above every score
_NARROW_ERROR = 2.0**-17  # between the rounding of float32 and that of every narrower format


@dataclass(frozen=True)
class ShownNode:
    node: NodeResult
    finding: Finding | None  # the gravest that blames it

    @property
    def status(self) -> str:
        return self.finding.verdict if self.finding else self.node.status

    @property
    def format(self) -> str:
        """The narrower format whose allowance it was scored against, if any."""
        node, finding = self.node, self.finding
        if finding is None or finding.verdict != "imprecise" or finding.kind in _NO_FORMAT:
            return ""
        # A backend may use the format only in the whole model. The node alone is then scored in its declared type.
        shows_alone = (node.own_error or 0) > _NARROW_ERROR or node.dtype == "float64"
        return finding.kind if shows_alone and node.score and node.score <= 1 else ""

    @property
    def is_unscored(self) -> bool:
        """Whether it is blamed for something that its own score does not measure, such as a fusion or an overflow."""
        if self.finding is None or self.format or (self.node.score or 0) > 1:
            return False
        return not (self.finding.kind in _NO_FORMAT and self.node.score)

    @property
    def note(self) -> str:
        if self.format:
            return f"scored against the allowance of {self.node.note or self.format}"
        if self.finding is None or not self.is_unscored:
            return self.node.note
        if self.finding.kind == "group":
            return "right alone, wrong as one of a group"
        if self.finding.verdict == "imprecise":
            return f"{self.finding.kind}, which does not show in this node alone"
        return self.finding.cause

    @property
    def remark(self) -> str:
        """What follows its name above the chart."""
        score = self.node.score
        figure = "" if self.is_unscored or score is None else f", score {score:.3g}"
        return f"{self.status}{figure}{f' in {self.format}' if self.format else ''}"

    @property
    def row(self) -> list[Any]:
        """In the order of the table's columns."""
        node = self.node
        figures = (node.score, node.own_error, node.allowance, node.accumulated_error)
        score, *errors = plain([None if figure is None else float(f"{figure:.4g}") for figure in figures])
        return [
            node.place.index + 1,
            printable(node.place.label),
            _UNSCORED if self.is_unscored else score,
            self.status,
            printable(node.place.op),
            *errors,
            tensor_text(node.dtype, node.shape),
            printable(self.note),
        ]


def shown_nodes(result: Result) -> list[ShownNode]:
    blames = {
        place.index: finding
        for finding in reversed(result.findings)
        if finding.verdict in _BLAMING
        for place in finding.places
    }
    return [ShownNode(node, blames.get(node.place.index)) for node in result.nodes]


def worst_of(nodes: Sequence[ShownNode]) -> int:
    """The position of the first node that is at fault, or else of the one with the highest score."""

    def rank(at: int) -> tuple[float, ...]:
        shown = nodes[at]
        gravity = _BLAMING.index(shown.status) if shown.status in _BLAMING else len(_BLAMING)
        if shown.status in ("wrong", "model-fault"):
            return (gravity,)
        return gravity, -(shown.node.score or 0), -(shown.node.own_error or 0)

    return min(range(len(nodes)), key=rank)
