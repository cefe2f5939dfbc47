"""Greedy generation: one side of it, a token at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ulpine.errors import UsageError
from ulpine.graph.data.decoder import TextModel
from ulpine.numerics.formats import Array
from ulpine.ops.record import Value

Tensors = Mapping[str, Value]


@dataclass(frozen=True, eq=False)
class Step:
    """A run of the model. Nothing in it changes afterwards, so several texts can go on from it."""

    side: Side
    ids: tuple[int, ...]  # all so far
    feed: Tensors
    outputs: Tensors = field(repr=False)

    @property
    def logits(self) -> Array:
        """For the next token."""
        scores = np.asarray(self.outputs[self.side.model.logits])
        if scores.ndim == 0 or scores.shape[-1] <= max(self.ids):
            raise UsageError(f"The output {self.side.model.logits!r} has no score for each token; leave out --tokens.")
        return np.asarray(scores.reshape(-1, scores.shape[-1])[-1], np.float64)

    @property
    def token(self) -> int:
        return int(self.logits.argmax())

    def feed_after(self, token: int) -> Tensors:
        """A model with no cache is given the whole text again."""
        model = self.side.model
        if not model.carried:
            return model.feed([*self.ids, token])
        return model.feed([token], {past: self.outputs[name] for name, past in model.carried.items()}, len(self.ids))

    def then(self, token: int) -> Step:
        feed = self.feed_after(token)
        return Step(self.side, (*self.ids, token), feed, self.side.run(feed))


@dataclass(frozen=True, eq=False)
class Side:
    """A model with a way to run it."""

    model: TextModel
    run: Callable[[Tensors], Tensors]

    def start(self, prompt: Sequence[int]) -> Step:
        self.model.require_decoder()
        feed = self.model.feed(prompt)
        return Step(self, tuple(prompt), feed, self.run(feed))


def generate(step: Step, count: int, stops: Collection[int]) -> Iterator[int]:
    """Up to `count` tokens, of which the first is the choice of `step`. One that ends the text is the last."""
    for index in range(count):
        yield (token := step.token)
        if token in stops or index + 1 == count:
            return
        step = step.then(token)
