"""What became of the user's answer: the device's logits and text beside those of float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ulpine.explain.agreement import agreement, sample_result
from ulpine.explain.effect import effect_line
from ulpine.explain.generation import with_cause
from ulpine.explain.views import output_results
from ulpine.judge.comparison import relative_error
from ulpine.judge.results import Generation, Result
from ulpine.numerics.formats import Array
from ulpine.targets.ggml.capture import Answer
from ulpine.targets.ggml.float64 import Float64Run
from ulpine.targets.ggml.recording import Recording

Pieces = Callable[[Sequence[int]], Sequence[str]]


def output_nodes(recording: Recording, traced: Answer) -> list[int]:
    """For each of the answer's outputs, the node whose last row it is; none if that is not plain for all."""
    found: dict[int, int] = {}
    for index, operation in enumerate(recording.operations):
        step = operation.step - recording.prompt_batches + 1
        is_alike = step >= 0 and operation.result.ne[0] == traced.outputs[step].size
        if is_alike and np.array_equal(recording.array(operation.result)[-1, -1, -1], traced.outputs[step], True):
            found[step] = index
    return list(found.values()) if len(found) == len(traced.outputs) else []


def with_answer(
    result: Result, prompt: str, answer: Answer, exact: Float64Run | None, outputs: Sequence[int], pieces: Pieces
) -> Result:
    name, got = "logits" if answer.has_logits else "embedding", np.stack(answer.outputs)
    right = np.stack([exact.results[index][-1, -1, -1] for index in outputs]) if exact and outputs else None
    result = replace(result, outputs=tuple(output_results({name: got}, {} if right is None else {name: right}, {})))
    if answer.tokens:
        generation = _generation(prompt, answer, right, pieces)
        result = replace(result, generations=(with_cause(generation, result.verdict),))
    if exact is None or right is None:
        return result
    nodes = tuple(
        replace(node, accumulated_error=error) for node, error in zip(result.nodes, exact.errors, strict=True)
    )
    sample = replace(sample_result(prompt, [agreement(name, got, right)]), verdict=result.verdict)
    return replace(result, nodes=nodes, samples=(sample,), effect=effect_line([sample]))


def _generation(prompt: str, answer: Answer, right: Array | None, pieces: Pieces) -> Generation:
    """Float64 is given the device's tokens, so its own text is known only up to the first that differs."""
    tokens = tuple(answer.tokens)
    generation = Generation(prompt, "".join(pieces(tokens)), "", tokens, (), reference="")
    if right is None:
        return generation
    theirs = right.argmax(1).tolist()[: len(tokens)]
    first = next((index for index, token in enumerate(tokens) if token != theirs[index]), None)
    theirs = theirs if first is None else theirs[: first + 1]
    errors = tuple(map(relative_error, answer.outputs, right))
    generation = replace(
        generation,
        reference="float64",
        reference_text="".join(pieces(theirs)),
        reference_tokens=tuple(theirs),
        errors=errors,
    )
    if first is None:
        return generation
    margin = float(right[first, theirs[first]] - right[first, tokens[first]])
    margin = margin if np.isfinite(answer.outputs[first]).all() else math.inf
    choices = tuple("".join(pieces([side[first]])) for side in (tokens, theirs))
    return replace(generation, first_difference=first, choices=choices, margin=margin)
