"""`--tokens`: a backend and float64 generate from a prompt, and the steps that matter get the full judge."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ulpine.backends.runner import BackendRunner
from ulpine.errors import NoReferenceError, UsageError
from ulpine.explain.generation import JUMP, generate_both, with_cause
from ulpine.graph.data.generating import Side
from ulpine.graph.exact import ExactRunner
from ulpine.graph.given import Fitted
from ulpine.graph.samples import Sample
from ulpine.judge.options import Progress
from ulpine.judge.results import Finding, Result, gravest
from ulpine.targets.onnx.loading import Loaded, Loader
from ulpine.targets.onnx.tally import Tally


def judge_generation(
    tally: Tally,
    sample: Sample,
    count: int,
    load: Loader,
    judge: Callable[[Tally, Loaded, str], Result],
    progress: Progress,
) -> None:
    """The prompt itself has been judged. `judge` is told the step in words."""
    reader, on_prompt = load.reader, tally.samples[sample.name]
    if on_prompt.error is None or (prompt := reader.prompt_of(sample)) is None:
        if on_prompt.verdict not in ("wrong", "undecided"):
            _give_up(tally, sample, "its logits are random, so no text is the right one")
        return
    reference = Side(reader.text_model, ExactRunner(load.graph))
    backend = Side(reader.text_model, BackendRunner(tally.backend, load.graph))
    try:
        with np.errstate(all="ignore"):
            duet = generate_both(reference, backend, reader.tokenizer, prompt, count, progress)
    except (NoReferenceError, UsageError) as error:
        if isinstance(error, UsageError) and on_prompt.verdict != "wrong":  # or else the backend's logits may be unfit
            raise
        return _give_up(tally, sample, f"no text could be generated: {error}")
    del reference, backend  # and the weights that they hold
    verdicts, is_refused = {0: on_prompt.verdict or "sound"}, False
    for index, (_, feed) in duet.feeds.items():
        if index:
            given = {name: Fitted(value, (f"for token {index + 1}",)) for name, value in feed.items()}
            try:
                result = judge(tally, load(Sample(sample.name, given)), f"the step to token {index + 1}")
            except UsageError as error:  # the cache that the backend gave does not suit the model
                _give_up(tally, sample, str(error))
                verdicts[index] = "undecided"
                continue
            verdicts[index] = result.verdict
            is_refused |= any(finding.kind == "backend" for finding in result.findings)
    if duet.failure and not is_refused:
        why = f"it failed after {len(duet.generation.tokens)} tokens: {duet.failure}"
        tally.add_finding(Finding("undecided", "backend", (), why, sample=sample.name))
    parting = duet.generation.first_difference or 0
    generation = with_cause(duet.generation, gravest(verdicts[index] for index in verdicts if index <= parting))
    tally.samples[sample.name] = replace(duet.sample, name=sample.name, verdict=gravest(verdicts.values()))
    tally.result = replace(tally.result, generations=(*tally.result.generations, generation))
    if spared := len(generation.errors) - len(verdicts):
        tally.tried(f"the logits and caches of {spared:,} more, beside float64")
        tally.coarsen(2 * JUMP * max(generation.errors))


def _give_up(tally: Tally, sample: Sample, why: str) -> None:
    tally.add_finding(Finding("undecided", "unchecked", (), why, sample=sample.name))
