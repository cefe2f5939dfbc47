"""Where each step's batch comes from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from ulpine.errors import UsageError
from ulpine.graph.given import fits, names_text, shape_text
from ulpine.graph.model import Port
from ulpine.numerics.formats import Array
from ulpine.training.losses import TARGET
from ulpine.training.step import Step

# Arrays by input name, or in the order of the inputs. The loss's "target" comes last.
Batch: TypeAlias = Mapping[str, Any] | Sequence[Any]
# A function of the step's number, which must give the same batch whenever it is asked; or batches one after another.
Data: TypeAlias = Callable[[int], Batch] | Iterable[Batch]


class Batches:
    """`size` rows of some arrays, for any step. Each epoch is shuffled anew, and leaves out its remainder."""

    def __init__(self, *arrays: Any, size: int, seed: int = 0) -> None:
        self._arrays = [np.asarray(array) for array in arrays]
        lengths = sorted({len(array) if array.ndim else 0 for array in self._arrays})
        if len(lengths) != 1:
            raise UsageError(f"The arrays have {lengths} rows; give one or more, with a row in each for every example.")
        if not 0 < size <= lengths[0]:
            raise UsageError(f"A batch of {size} cannot be taken from {lengths[0]} rows; choose a size between.")
        self._size, self.steps_per_epoch = size, lengths[0] // size
        self._order = lru_cache(2)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(lengths[0]))

    def __call__(self, step: int) -> list[Array]:
        epoch, turn = divmod(step - 1, self.steps_per_epoch)
        rows = self._order(epoch)[turn * self._size : (turn + 1) * self._size]
        return [array.take(rows, axis=0) for array in self._arrays]


class Feeds:
    """The feed of each step from `first` to `last`. What an iterable gave is kept until it is released, for replays."""

    def __init__(self, step: Step, data: Data, first: int, last: int | None) -> None:
        if callable(data) and last is None:
            raise UsageError("Batches made from the step's number never end; say how many `steps` to train for.")
        is_one_batch = isinstance(data, tuple) and any(isinstance(part, np.ndarray) for part in data)
        if isinstance(data, Mapping) or (is_one_batch and len(step.batch) > 1):
            raise UsageError("These are arrays, not batches of them; pass Batches(inputs, targets, size=...).")
        self._step, self.last, self._next = step, last, first
        self._function = data if callable(data) else None
        self._iterator = iter(()) if callable(data) else iter(data)
        self._kept: dict[int, dict[str, Array]] = {}
        self.kept_bytes = 0
        self.failure: Exception | None = None  # with which the iterable ended

    def has(self, number: int) -> bool:
        if self._function:
            return self.last is not None and number <= self.last
        while self._next <= number and (self.last is None or self._next <= self.last):
            try:
                batch = self._fitted(self._next, next(self._iterator))
            except Exception as error:
                # The steps before a bad batch are finished and saved, as if the data had ended there.
                self.last, self.failure = self._next - 1, None if isinstance(error, StopIteration) else error
                break
            self._kept[self._next] = {name: array.copy() for name, array in batch.items()}  # loaders reuse buffers
            self.kept_bytes += sum(array.nbytes for array in batch.values())
            self._next += 1
        return number in self._kept

    def __getitem__(self, number: int) -> dict[str, Array]:
        batch = self._fitted(number, self._function(number)) if self._function else self._kept[number]
        return self._step.feed(number, batch)

    def release(self, before: int) -> None:
        for number in range(next(iter(self._kept), before), before):
            self.kept_bytes -= sum(array.nbytes for array in self._kept.pop(number).values())

    def _fitted(self, number: int, batch: Batch) -> dict[str, Array]:
        ports, classes, subject = self._step.batch, self._step.classes, f"The batch of step {number}"
        arrays = fitted(ports, batch, subject)
        if classes is not None and not 0 <= arrays[TARGET].min() <= arrays[TARGET].max() < classes:
            raise UsageError(f"{subject} has a label outside 0 to {classes - 1}, which are the model's classes.")
        return arrays


def fitted(ports: Sequence[Port], batch: Batch, subject: str) -> dict[str, Array]:
    """An array of the right type for each port."""
    names = [port.name for port in ports]
    if not isinstance(batch, Mapping):
        listed = batch if isinstance(batch, list | tuple) else [batch]
        batch = dict(zip(names, listed, strict=True)) if len(listed) == len(names) else {}
    arrays = {}
    for port in ports:
        if port.name not in batch:
            raise UsageError(f"{subject} must hold an array for each of {names_text(names)}, by name or in that order.")
        array = np.asarray(batch[port.name])
        if not fits(array.shape, port) or not array.size:
            wanted = shape_text(port.shape or ())
            raise UsageError(
                f"{subject} has the shape {shape_text(array.shape)} for {port.name!r}, which takes {wanted}."
            )
        if port.dtype is not None and array.dtype != port.dtype:
            if not np.can_cast(array.dtype, port.dtype, "same_kind"):
                raise UsageError(f"{subject} has {array.dtype} for {port.name!r}, which takes {port.dtype}.")
            array = array.astype(port.dtype)
        arrays[port.name] = array
    return arrays
