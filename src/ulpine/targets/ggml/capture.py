"""What passes between Ulpine and the worker. The tensors' bytes lie in one file, each content once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

BATCH = 512  # tokens, as llama.cpp splits a prompt


class Snapshot(NamedTuple):
    """A tensor at one moment. `ne` and `nb` are ggml's lengths and strides in bytes, the innermost first."""

    name: str
    type: str
    block: tuple[int, int]  # values, and bytes
    ne: tuple[int, ...]
    nb: tuple[int, ...]
    root: tuple[int, int, str]  # tells apart the tensors that own memory; views share theirs
    start: int  # in bytes, within that one
    size: int
    lasts: bool  # beyond the step: it is part of a weight, an input or a cache
    buffer: str
    weight: str = ""  # the tensor of the model's file that holds its bytes
    at: int = -1  # or else their place in the trace's file; −1 until they are read


class Operation(NamedTuple):
    op: str  # as `ggml_op_desc` gives it
    family: str  # UNARY or GLU, for those that are one operator to ggml
    params: bytes
    sources: tuple[Snapshot | None, ...]  # as they were just before it ran
    result: Snapshot
    step: int  # 0 is the first batch of the prompt
    turn: int  # how many nodes of the run, views included, came before it


class Written(NamedTuple):
    """The node of this turn has run, and its result lies there in the trace's file."""

    turn: int
    at: int


@dataclass(frozen=True)
class Script:
    """One run of the model from an empty cache."""

    prompt: Sequence[int]
    steps: int
    tokens: Sequence[int] | None = None  # to feed, in place of those that the run itself chooses
    traced: bool = False  # stop at every node, and record it
    # Or stop only after these turns. There, the results of the turns given are recorded and put back as they were in
    # the trace, whose places come with them.
    stops: Mapping[int, Sequence[Written]] | None = None


@dataclass(frozen=True)
class Answer:
    outputs: Sequence[np.ndarray[Any, Any]]  # the last token's logits after the prompt and each step; or an embedding
    tokens: Sequence[int]  # the likeliest after the prompt and each step but the last
    has_logits: bool
    prompt_batches: int
