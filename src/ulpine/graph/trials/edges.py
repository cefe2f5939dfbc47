"""Edge values of the inputs that hold lengths, indices and trip counts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ulpine.graph.acceptance import Candidate
from ulpine.graph.model import Graph, Port
from ulpine.graph.recipe import STRUCTURAL
from ulpine.graph.sizes import is_past
from ulpine.graph.trials.trial import Gap, Trial
from ulpine.graph.uses import Use, is_length, steering, table_rows, uses_of
from ulpine.numerics.formats import Array

_MOST_TRIALS = 24
_FEW = 16  # elements; a longer tensor is data
# Operands that may be negative. A negative trip count may not: some runtimes take it for an endless loop.
_SIGNED = {("Gather", 1), ("GatherElements", 1), ("ScatterElements", 1), ("Slice", 1), ("Slice", 2), ("Trilu", 1)}
# Lengths for which the specification does not say what 0 means.
_POSITIVE = {("RNN", 4), ("GRU", 4), ("LSTM", 4), ("ReverseSequence", 1), ("Div", 1), ("Mod", 1), ("Range", 2)}


def edge_trials(main: Candidate) -> Iterator[Trial | Gap]:
    """Each changes one input of the main feed. Values that the model rejects are left out."""
    ports = main.survey.ports
    inputs = tuple(ports.get(port.name, port) for port in main.graph.inputs)
    sized = replace(main.graph, inputs=inputs, annotated={**main.graph.annotated, **_whole(ports)})
    steers, count = steering(main.graph), 0
    for name, value in main.feed.items():
        if not isinstance(value, np.ndarray) or not value.size:
            continue
        for words, edge in _edges(sized, name, value, name in steers and value.size <= _FEW):
            candidate = Candidate(main.graph, {**main.feed, name: edge})
            if np.array_equal(edge, value):
                continue
            if count == _MOST_TRIALS:
                yield Gap("further edge values", f"{_MOST_TRIALS} were tried")
                return
            if reason := candidate.rejection(main, by_values=True):
                yield Gap(f"{name}={words}", f"the model rejects it: {reason}")
            else:
                count += 1
                yield Trial(f"{name}={words}", candidate, "edge value")


def _whole(ports: dict[str, Port]) -> dict[str, Port]:
    return {name: port for name, port in ports.items() if port.shape is not None}


def _edges(graph: Graph, name: str, value: Array, steers: bool) -> Iterator[tuple[str, Array]]:
    uses = uses_of(graph, name, reshaped=True)
    operands = {(use.node.op, use.position) for use in uses}
    rows = table_rows(uses)
    if "mask" in name.lower() and value.ndim == 2 and rows is None and np.isin(value, (0, 1)).all():
        yield "ones", np.ones_like(value)
        if not any(is_past(port.name) for port in graph.inputs):  # a decoder's mask must cover its past
            yield (
                "one token",
                np.broadcast_to(np.arange(value.shape[1]) < 1, value.shape).astype(value.dtype, order="C"),
            )
    elif value.dtype.kind == "b" and ("Loop", 1) in operands:
        yield "False", np.zeros_like(value)
    elif value.dtype.kind not in "iu" or operands & STRUCTURAL:
        return
    elif rows is not None:
        last = min(rows - 1, np.iinfo(value.dtype).max)
        yield from _filled(value, [0, last, min(1, last)])
        if _may_be_negative(value, uses):
            yield from _filled(value, [-1, -last - 1])
    elif steers or is_length(name):
        is_positive = operands & _POSITIVE or any(use.node.domain for use in uses)
        numbers = [1, *([] if is_positive else [0]), *([-1] if _may_be_negative(value, uses) else [])]
        if is_length(name) and value.max() > 2:
            numbers.append(int(value.max()) - 1)
        for number in sorted(numbers):
            yield str(number), np.full_like(value, number)
        if is_length(name) and value.size > 1:
            yield from _filled(value, [int(value.max()), 1])


def _may_be_negative(value: Array, uses: Sequence[Use]) -> bool:
    """Nodes that only hand the values on have no say."""
    readers = {(use.node.op, use.position) for use in uses if not use.hands_on}
    return value.dtype.kind == "i" and bool(readers) and readers <= _SIGNED


def _filled(value: Array, numbers: Sequence[int]) -> Iterator[tuple[str, Array]]:
    """As few tensors as hold all these numbers, each repeated to fill it."""
    numbers = list(dict.fromkeys(numbers))
    for start in range(0, len(numbers), value.size):
        part = numbers[start : start + value.size]
        yield ",".join(map(str, part)), np.resize(np.array(part, value.dtype), value.shape)
