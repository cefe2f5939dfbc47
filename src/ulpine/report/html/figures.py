"""The figures of a finding: heat maps of where it is wrong, and the nodes around it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from ulpine.judge.results import ErrorMap, Finding, NodeResult, Result

# The shade of each character of an `ErrorMap`. Cells within the allowance have none.
_SHADES = {**{str(decade): str(min(decade, 7)) for decade in range(10)}, "!": "beyond"}
_BOX_WIDTH, _BOX_HEIGHT = 164, 38
_ACROSS, _DOWN = 176, 60  # from one box to the next
_MARGIN = 28  # for the links that pass around a box
_LABEL_LENGTH = 24


@dataclass(frozen=True)
class HeatMap:
    columns: int
    rows: int
    paths: Mapping[str, str]  # by shade
    caption: str


@dataclass(frozen=True)
class Box:
    node: NodeResult
    x: int
    y: int
    is_culprit: bool
    width: int = _BOX_WIDTH
    height: int = _BOX_HEIGHT

    @property
    def label(self) -> str:
        """Names of nodes differ most at their end."""
        label = self.node.place.label
        return label if len(label) <= _LABEL_LENGTH else f"…{label[1 - _LABEL_LENGTH :]}"


@dataclass(frozen=True)
class Neighbourhood:
    width: int
    height: int
    boxes: Sequence[Box]
    links: str


def heat_map(errors: ErrorMap) -> HeatMap:
    paths: dict[str, str] = defaultdict(str)
    for y, row in enumerate(errors.rows):
        x = 0
        for shade, cells in groupby(row, _SHADES.get):
            length = len(list(cells))
            if shade:
                paths[shade] += f"M{x} {y}h{length}v1h-{length}z"
            x += length
    directions = ("down", "across")[2 - len(errors.axes) :]
    spans = [
        f"axis {axis} {direction}, 0 to {errors.shape[axis] - 1:,}"
        for axis, direction in zip(errors.axes, directions, strict=True)
    ]
    return HeatMap(len(errors.rows[0]), len(errors.rows), paths, "; ".join(spans) or "its only element")


def neighbourhood(finding: Finding, result: Result) -> Neighbourhood | None:
    """Data flows downward: each node stands one row below the lowest that it reads from."""
    if not finding.links:
        return None
    depths: dict[int, int] = {}
    for source, reader in sorted(finding.links):
        depths[reader] = max(depths.get(reader, 0), depths.setdefault(source, 0) + 1)
    rows = [sorted(index for index in depths if depths[index] == row) for row in range(max(depths.values()) + 1)]
    widest = max(map(len, rows))
    nodes = {node.place.index: node for node in result.nodes}
    culprits = {place.index for place in finding.places}
    boxes = {}
    for depth, row in enumerate(rows):
        left = _MARGIN + (widest - len(row)) * _ACROSS // 2
        for column, index in enumerate(row):
            boxes[index] = Box(nodes[index], left + column * _ACROSS, 1 + depth * _DOWN, index in culprits)
    width = 2 * _MARGIN + (widest - 1) * _ACROSS + _BOX_WIDTH
    links = "".join(_link(boxes[source], boxes[reader], width) for source, reader in finding.links)
    return Neighbourhood(width, 2 + (len(rows) - 1) * _DOWN + _BOX_HEIGHT, list(boxes.values()), links)


def _link(source: Box, reader: Box, width: int) -> str:
    """A link that skips a row goes by the margin, or it would seem to pass through a node."""
    start, end = source.x + _BOX_WIDTH // 2, reader.x + _BOX_WIDTH // 2
    half_gap = (_DOWN - _BOX_HEIGHT) // 2
    path = f"M{start} {source.y + _BOX_HEIGHT}v{half_gap - 3}"
    if reader.y - source.y > _DOWN:
        margin = _MARGIN // 2 if 2 * start < width else width - _MARGIN // 2
        path += f"H{margin}V{reader.y - half_gap + 1}"
    return f"{path}H{end}V{reader.y}m-3 -5l3 5l3 -5"
