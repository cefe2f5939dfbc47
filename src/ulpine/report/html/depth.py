"""The chart of error against depth, as SVG paths. One path holds a whole series, so that large models stay light."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ulpine.report.html.nodes import ShownNode, worst_of

WIDTH, HEIGHT = 1000, 240
_LOWEST, _HIGHEST = -18, 3  # decades; figures beyond them are drawn at the edge
_MOST_TICKS = 7
_WIDEST_BAR = 24


@dataclass(frozen=True)
class DepthChart:
    levels: Sequence[tuple[int, float]]  # a decade, and its distance from the top in per cent
    bar_width: float
    allowances: str
    wider_allowances: str  # those of a narrower format than the declared type
    formats: Sequence[str]
    accumulated: str
    own: Mapping[str, str]  # by status
    marks: Mapping[str, str]  # by status, a line through each faulty or unjudged node, whatever its error
    worst: ShownNode
    worst_at: tuple[float, float]  # from the left and from the top, in per cent
    width: int = WIDTH
    height: int = HEIGHT


def depth_chart(shown: Sequence[ShownNode]) -> DepthChart | None:
    """None if there is no error to draw. A log scale has no place for zero, so exact results are left out."""
    nodes = [each.node for each in shown]
    own = _decades(node.own_error for node in nodes)
    allowances = _decades(node.allowance for node in nodes)
    accumulated = _decades(node.accumulated_error for node in nodes)
    drawn = [*own.values(), *allowances.values(), *accumulated.values()]
    if not drawn:
        return None
    bottom, top = math.floor(min(drawn) - 0.2), math.ceil(max(drawn) + 0.2)

    def x(index: int) -> int:
        return round((index + 0.5) / len(nodes) * WIDTH)

    def y(decade: float) -> int:
        return round((top - decade) / (top - bottom) * HEIGHT)

    def dots(status: str) -> str:
        return _path(f"M{x(at)} {y(decade)}h0" for at, decade in own.items() if shown[at].status == status)

    def marks(status: str) -> str:
        return _path(f"M{x(at)} 0V{HEIGHT}" for at, each in enumerate(shown) if each.status == status)

    def bars(wider: bool) -> str:
        chosen = (at for at in allowances if bool(shown[at].format) == wider)
        return _path(f"M{x(at)} {HEIGHT}V{y(allowances[at])}" for at in chosen)

    worst = worst_of(shown)
    step = math.ceil((top - bottom + 1) / _MOST_TICKS)
    return DepthChart(
        levels=[(decade, round(y(decade) / HEIGHT * 100, 1)) for decade in range(top, bottom - 1, -step)],
        bar_width=round(min(max(0.8 * WIDTH / len(nodes), 1), _WIDEST_BAR), 2),
        allowances=bars(wider=False),
        wider_allowances=bars(wider=True),
        formats=sorted({each.format for each in shown} - {""}),
        accumulated=_path(f"{x(at)},{y(decade)} " for at, decade in accumulated.items()),
        own={status: dots(status) for status in ("sound", "unjudged", "imprecise", "model-fault", "wrong")},
        marks={status: marks(status) for status in ("unjudged", "model-fault", "wrong")},
        worst=shown[worst],
        worst_at=(round(x(worst) / WIDTH * 100, 1), round(y(own.get(worst, bottom)) / HEIGHT * 100, 1)),
    )


def _decades(figures: Iterable[float | None]) -> dict[int, float]:
    """By position, the logarithm of each figure that has one."""
    return {
        index: min(max(math.log10(figure), _LOWEST), _HIGHEST)
        for index, figure in enumerate(figures)
        if figure is not None and figure > 0
    }


def _path(steps: Iterable[str]) -> str:
    return "".join(dict.fromkeys(steps))
