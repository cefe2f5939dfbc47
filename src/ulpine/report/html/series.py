"""Charts of one figure for each sample, or for each generated token, as SVG paths."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ulpine.judge.results import Generation, SampleResult
from ulpine.report.html.depth import HEIGHT, WIDTH

_LOWEST, _HIGHEST = -9, 1  # decades; figures beyond them are drawn at the edge, as are exact and broken ones
_MOST_TICKS = 6


@dataclass(frozen=True)
class SeriesChart:
    levels: Sequence[tuple[int, float]]  # a decade, and its distance from the top in per cent
    dots: Mapping[str, str]  # by status
    marks: str  # a line through each place where the top-1 changed
    count: int
    width: int = WIDTH
    height: int = HEIGHT


def samples_chart(samples: Sequence[SampleResult]) -> SeriesChart | None:
    changed = [index for index, sample in enumerate(samples) if sample.has_scores and sample.changed]
    return _chart([sample.error for sample in samples], [sample.verdict or "screened" for sample in samples], changed)


def tokens_chart(generation: Generation) -> SeriesChart | None:
    parting = [] if generation.first_difference is None else [generation.first_difference]
    return _chart(generation.errors, ["screened"] * len(generation.errors), parting)


def _chart(errors: Sequence[float | None], statuses: Sequence[str], marked: Sequence[int]) -> SeriesChart | None:
    """None if there is nothing to set side by side."""
    known = {index: error for index, error in enumerate(errors) if error is not None and error >= 0}
    decades = [min(max(math.log10(error), _LOWEST), _HIGHEST) for error in known.values() if error]
    if len(known) < 2 or not decades:
        return None
    bottom, top = math.floor(min(decades) - 0.2), math.ceil(max(decades) + 0.2)

    def x(index: int) -> int:
        return round((index + 0.5) / len(errors) * WIDTH)

    def y(decade: float) -> int:
        return round((top - min(max(decade, bottom), top)) / (top - bottom) * HEIGHT)

    dots: dict[str, dict[str, None]] = {"screened": {}}  # which lie beneath the others
    for index, error in known.items():
        dots.setdefault(statuses[index], {})[f"M{x(index)} {y(math.log10(error) if error else bottom)}h0"] = None
    step = math.ceil((top - bottom + 1) / _MOST_TICKS)
    return SeriesChart(
        [(decade, round(y(decade) / HEIGHT * 100, 1)) for decade in range(top, bottom - 1, -step)],
        {status: "".join(steps) for status, steps in dots.items() if steps},
        "".join(dict.fromkeys(f"M{x(index)} 0V{HEIGHT}" for index in marked)),
        len(errors),
    )
