"""Two sides that generate from one prompt, each with its own cache: where their texts part, and why."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulpine.errors import BackendError
from ulpine.explain.agreement import agreement, sample_result
from ulpine.graph.data.generating import Side, Step, generate
from ulpine.graph.data.text import Tokenizer
from ulpine.judge.comparison import Tensors, relative_error
from ulpine.judge.results import Generation, SampleResult, Verdict

# Logits. The reference then finds the other token at least nine tenths as likely as its own.
_NEAR_TIE = -math.log(0.9)
JUMP = 4  # times the largest error of all earlier steps


@dataclass(frozen=True)
class Duet:
    generation: Generation  # without its cause, which needs a verdict: see `with_cause`
    sample: SampleResult  # over the logits of all steps, with both sides given the reference's tokens
    # By the index of the token that they yield, the feeds worth judging, each of the reference and of the other side:
    # the prompt, the first step, the first that differs, the one at which the error jumps most, and one that failed.
    # If no step stands out, the last.
    feeds: dict[int, tuple[Tensors, Tensors]]
    failure: BackendError | None = None  # which ended the other side's text early


def generate_both(
    reference: Side,
    other: Side,
    tokenizer: Tokenizer,
    prompt: str,
    count: int,
    progress: Callable[[str, int, int], None] = lambda stage, done, total: None,
) -> Duet:
    """Once the texts have parted, the other side also goes on with the reference's, so that every step is compared."""
    ids = tokenizer.encode(prompt).ids
    watch = _Watch()
    right, mine, failure = reference.start(ids), None, None
    tokens: list[int] = []
    try:
        watch.feeds[0] = right.feed, other.model.feed(ids)
        mine = other.start(ids)
        while True:
            progress("generating", len(watch.tokens), count)
            watch.see(right, mine)
            if len(watch.tokens) == count or right.token in tokenizer.stops:
                break
            token, index = right.token, len(watch.tokens)
            right = right.then(token)
            watch.pending = {index: (right.feed, mine.feed_after(token))}
            mine = mine.then(token)
        if watch.parting is not None or watch.jump:  # or else the last step stands in: it has the longest cache
            watch.pending = {}
        if watch.parting is not None:
            index, _, own = watch.parting
            tokens = watch.tokens[:index]
            for token in generate(own, count - index, tokenizer.stops):
                tokens.append(token)
                progress("generating the other text", len(tokens), count)
    except BackendError as error:
        failure = error
    return Duet(
        _generation(watch, tokens, tokenizer, prompt, ids),
        _over_steps(prompt, watch.steps),
        dict(sorted((watch.feeds | watch.jump | watch.pending).items())),
        failure,
    )


class _Watch:
    """Keeps figures of every step, and the tensors of a few."""

    def __init__(self) -> None:
        self.tokens: list[int] = []  # the reference's
        self.steps: list[SampleResult] = []
        self.feeds: dict[int, tuple[Tensors, Tensors]] = {}
        self.jump: dict[int, tuple[Tensors, Tensors]] = {}
        self.pending: dict[int, tuple[Tensors, Tensors]] = {}
        self.parting: tuple[int, Step, Step] | None = None
        self._largest: dict[str, float] = {}
        self._steepest: float = JUMP

    def see(self, right: Step, mine: Step) -> None:
        index, feeds = len(self.tokens), (right.feed, mine.feed)
        self.tokens.append(right.token)
        self.steps.append(sample_result("", [agreement("logits", mine.logits, right.logits)]))
        if index == 1:
            self.feeds[index] = feeds
        if self.parting is None and self.steps[-1].changed:
            self.parting, self.feeds[index] = (index, right, mine), feeds
        # A fault that writes into the cache shows there at once, and in the logits perhaps much later.
        shared = right.side.model.carried.keys() & mine.outputs.keys()
        errors = {name: relative_error(mine.outputs[name], right.outputs[name]) for name in shared}
        errors[""] = self.steps[-1].error or 0.0
        rise = max(error / max(self._largest.get(name, 0.0), 2.0**-20) for name, error in errors.items())
        if index > 1 and rise > self._steepest:
            self._steepest, self.jump = rise, {index: feeds}
        self._largest = {name: max(error, self._largest.get(name, 0.0)) for name, error in errors.items()}


def _generation(watch: _Watch, own: Sequence[int], tokenizer: Tokenizer, prompt: str, ids: Sequence[int]) -> Generation:
    tokens = tuple(own or watch.tokens)
    sides = ([token for token in side if token not in tokenizer.stops] for side in (tokens, watch.tokens))
    texts = (tokenizer.continuation(ids, side, special=True) for side in sides)
    errors = tuple(step.error or 0.0 for step in watch.steps)
    generation = Generation(prompt, next(texts), next(texts), tokens, tuple(watch.tokens), errors=errors)
    if watch.parting is None:
        return generation
    index, right, mine = watch.parting
    choices = tuple(tokenizer.continuation(right.ids, [step.token], special=True) for step in (mine, right))
    is_finite = not np.isnan(mine.logits).any()
    margin = float(right.logits[right.token] - right.logits[mine.token]) if is_finite else math.inf
    return replace(generation, first_difference=index, choices=choices, margin=margin)


def _over_steps(name: str, steps: Sequence[SampleResult]) -> SampleResult:
    def worst(choose: Callable[..., float | None], figures: Sequence[float | None]) -> float | None:
        return choose((figure for figure in figures if figure is not None), default=None)

    return SampleResult(
        name,
        worst(max, [step.error for step in steps]),
        worst(min, [step.cosine for step in steps]),
        worst(min, [step.snr for step in steps]),
        len(steps),
        sum(step.changed for step in steps),
        has_scores=True,
    )


def with_cause(generation: Generation, verdict: Verdict) -> Generation:
    """`verdict` is the gravest on the steps up to the first that differs."""
    if generation.margin is None:
        return generation
    if verdict in ("wrong", "model-fault", "undecided"):
        return replace(generation, cause="undecided" if verdict == "undecided" else "fault")
    return replace(generation, cause="near tie" if generation.margin <= _NEAR_TIE else "drift")
