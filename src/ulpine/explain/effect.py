"""What has become of the answer over all samples: in one line, and against the user's floors."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from ulpine.judge.results import Floor, Generation, Metric, SampleResult

_MOST_NAMES = 4
_LONGEST_NAME, _LONGEST_PATH = 48, 200


def reached(metric: Metric, samples: Sequence[SampleResult]) -> float | None:
    """Over the samples that have such a figure; None if none has."""
    if metric == "top1":
        rows = sum(sample.rows for sample in samples)
        return (rows - sum(sample.changed for sample in samples)) / rows if rows else None
    figures = (sample.cosine if metric == "cosine" else sample.snr for sample in samples)
    return min((figure for figure in figures if figure is not None), default=None)


def settled(floors: Sequence[Floor], samples: Sequence[SampleResult]) -> tuple[Floor, ...]:
    return tuple(replace(floor, reached=reached(floor.metric, samples)) for floor in floors)


def effect_line(samples: Sequence[SampleResult], reference: str = "float64") -> str:
    """Such as "Against float64, top-1 changed on 1 of 50: 09.jpg; lowest cosine 0.9991 (31.jpg)." """
    compared = [sample for sample in samples if sample.error is not None]
    parts = [_top1(compared), _broken(compared), _lowest_cosine(compared)]
    return f"Against {reference}, {'; '.join(filter(None, parts))}." if any(parts) else ""


def text_line(generations: Sequence[Generation]) -> str:
    """Such as "Against float64, the text differs from token 7 on (near tie)." """
    differing = [one for one in generations if one.first_difference is not None]
    causes = ", ".join(dict.fromkeys(one.cause for one in differing if one.cause))
    if not generations:
        return ""
    if not differing:
        words = f"all {sum(len(one.tokens) for one in generations):,} generated tokens are the same"
    elif len(generations) == 1:
        words = f"the text differs from token {(differing[0].first_difference or 0) + 1} on"
    else:
        words = f"the text differs for {len(differing):,} of {len(generations):,} prompts"
    return f"Against {generations[0].reference}, {words}{f' ({causes})' if causes else ''}."


def _top1(samples: Sequence[SampleResult]) -> str:
    if not any(sample.has_scores for sample in samples):
        return ""
    changed = [sample for sample in samples if sample.changed]
    rows = sum(sample.rows for sample in samples)
    in_rows = f"in {sum(sample.changed for sample in changed):,} of {rows:,} rows" if rows > len(samples) else ""
    if len(samples) == 1:
        return f"top-1 changed {in_rows}".strip() if changed else "top-1 is unchanged"
    if not changed:
        return f"top-1 is unchanged on all {len(samples):,}"
    return f"top-1 changed on {len(changed):,} of {len(samples):,}: {_names(changed)}" + f" ({in_rows})" * bool(in_rows)


def _broken(samples: Sequence[SampleResult]) -> str:
    broken = [sample for sample in samples if sample.error == math.inf]
    where = f" on {len(broken):,} of {len(samples):,}: {_names(broken)}" if len(samples) > 1 else ""
    return f"an output has NaN, infinity or another shape{where}" if broken else ""


def _lowest_cosine(samples: Sequence[SampleResult]) -> str:
    finite = [sample for sample in samples if sample.cosine is not None and sample.error != math.inf]
    if not finite:
        return ""
    lowest = min(finite, key=lambda sample: (sample.cosine, sample.snr))
    snr = reached("snr", finite)
    if snr is None or snr == math.inf:
        is_identical = len(finite) == len(samples) and not any(sample.error for sample in samples)
        return "the outputs are identical" if is_identical else ""
    cosine = cosine_text(lowest.cosine or 0.0)
    if len(samples) == 1:
        return f"cosine {cosine}, SNR {snr:.1f} dB"
    return f"lowest cosine {cosine} ({short_name(lowest.name)}), lowest SNR {snr:.1f} dB"


def cosine_text(cosine: float) -> str:
    """With two digits past its nines, and rounded down."""
    if not -1 < cosine < 1:
        return f"{cosine:g}"
    digits = min(max(4, 1 - math.floor(math.log10(1 - cosine))), 7)
    return f"{math.floor(cosine * 10**digits) / 10**digits:.{digits}f}"


def short_name(name: str) -> str:
    """A prompt is quoted, and may be pages long."""
    if re.fullmatch(r"sample \d+|.*\.\w{1,11}|\S*", name) and len(name) <= _LONGEST_PATH:
        return name
    return f'"{name[:_LONGEST_NAME]}{"..." * (len(name) > _LONGEST_NAME)}"'


def _names(samples: Sequence[SampleResult]) -> str:
    shown = samples if len(samples) <= _MOST_NAMES + 1 else samples[:_MOST_NAMES]
    rest = f" and {len(samples) - len(shown):,} more" if len(shown) < len(samples) else ""
    return ", ".join(short_name(sample.name) for sample in shown) + rest
