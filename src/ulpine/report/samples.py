"""The words on samples, floors and generated text, which all forms of the report share."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ulpine.explain.effect import cosine_text, short_name
from ulpine.judge.results import PRECEDENCE, Floor, Generation, Result, SampleResult
from ulpine.report.page import Page, counted, figure

SAMPLE_HEADER = ("", "verdict", "top-1", "cosine", "SNR (dB)", "max rel")
_MOST_SAMPLES = 5
_MOST_GENERATIONS = 3
_CAUSES = {
    "near tie": "A near tie: {reference} prefers its token by only {margin:.2g} in the logits, so either is right.",
    "drift": "Drift, not a fault: {reference} prefers its token by {margin:.2g} in the logits, and lost precision "
    "adds up to more than that.",
    "fault": "A fault: see the finding below.",
    "undecided": "The cause is undecided, since a step could not be judged.",
    "": "",
}


def floor_text(floor: Floor) -> str:
    unit = " dB" if floor.metric == "snr" else ""
    wanted = f"{floor.metric} of at least {floor.least:.10g}{unit}"
    if floor.reached is None:
        return f"{wanted}: not measured, as no output has such a figure; that is no pass"
    # With enough digits to show on which side of the floor it lies.
    texts = (f"{floor.reached:.{digits}g}" for digits in range(4, 18))
    reached = next(text for text in texts if (float(text) >= floor.least) == floor.met)
    return f"{wanted}: {'met' if floor.met else 'NOT met'}, at {reached}{unit}"


def worst_first(samples: Sequence[SampleResult]) -> list[SampleResult]:
    def rank(sample: SampleResult) -> tuple[int, int, float]:
        changed = sample.changed if sample.has_scores else 0
        return PRECEDENCE.index(sample.verdict or "sound"), -changed, math.inf if sample.snr is None else sample.snr

    return sorted(samples, key=rank)


def top1_text(rows: int, changed: int) -> str:
    return "same" if not changed else "changed" if rows == 1 else f"{changed:,} of {rows:,} changed"


def sample_figures(sample: SampleResult) -> tuple[str, ...]:
    return (
        sample.verdict or "cheap pass",
        top1_text(sample.rows, sample.changed) if sample.has_scores else "-",
        "-" if sample.cosine is None else cosine_text(sample.cosine),
        figure(sample.snr, ".1f"),
        figure(sample.error),
    )


def is_troubled(result: Result) -> bool:
    """Whether the answers themselves deserve a look."""
    is_changed = any(sample.has_scores and sample.changed for sample in result.samples)
    return is_changed or bool(result.findings) or not all(floor.met for floor in result.floors)


def put_samples(page: Page, result: Result) -> None:
    if len(result.samples) < 2 or not is_troubled(result):
        return
    shown = worst_first(result.samples)[:_MOST_SAMPLES]
    selection = f"the worst {len(shown)} of " if len(shown) < len(result.samples) else ""
    page.gap()
    page.say(
        f"Against {result.reference}: {selection}{len(result.samples):,} samples on {result.backend}", style="bold"
    )
    page.table(SAMPLE_HEADER, [(short_name(sample.name), *sample_figures(sample)) for sample in shown])


def shown_generations(result: Result) -> list[Generation]:
    """Those whose texts differ come first."""
    return sorted(result.generations, key=lambda one: one.first_difference is None)[:_MOST_GENERATIONS]


def generation_fields(generation: Generation) -> dict[str, list[str]]:
    fields = {"Prompt": [generation.prompt], "Text": [generation.text or "(none)"]}
    if not generation.reference:
        return fields
    if (index := generation.first_difference) is None:
        count = counted(len(generation.tokens), "token")
        return fields | {"Tokens": [f"{generation.reference} gives the same {count}."]}
    choices = f", where {generation.reference} has ".join(map(repr, generation.choices))
    cause = _CAUSES[generation.cause].format(reference=generation.reference, margin=generation.margin or 0)
    return fields | {
        "Reference": [generation.reference_text or "(none)"],
        "Differs at": [f"token {index + 1}{f': {choices}' if choices else ''}.", cause],
    }


def put_generations(page: Page, result: Result) -> None:
    shown = shown_generations(result)
    for generation in shown:
        page.gap()
        page.say(f"Generated on {result.backend}", style="bold")
        for label, texts in generation_fields(generation).items():
            page.field(label, texts)
    if rest := len(result.generations) - len(shown):
        page.say(f"--html and --json have the texts of {counted(rest, 'more prompt')}.")
