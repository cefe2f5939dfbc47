"""Sequences, held as lists of tensors, and optionals, held as their content or None."""

from __future__ import annotations

import numpy as np

from ulpine.ops.arguments import alike, axis_of, in_range, type_attr
from ulpine.ops.record import Call, Result, operator
from ulpine.ops.slicing import pieces
from ulpine.ops.specimens import int64s


def _position(call: Call, index: int) -> int:
    """The position that an operand names in the first operand; its last by default."""
    return int(in_range(call.values[index] if call.has(index) else int64s(-1), len(call.values[0])).item())


@operator("SequenceEmpty")
def sequence_empty(call: Call) -> Result:
    return Result([], dtype=type_attr(call, "dtype", np.float32))


@operator("SequenceConstruct")
def sequence_construct(call: Call) -> Result:
    return Result(list(call.values))


@operator("SequenceLength")
def sequence_length(call: Call) -> Result:
    return Result(int64s(len(call.values[0])))


@operator("SequenceAt")
def sequence_at(call: Call) -> Result:
    return Result(call.values[0][_position(call, 1)])


@operator("SequenceInsert")
def sequence_insert(call: Call) -> Result:
    sequence, tensor = call.values[:2]
    at_end = not call.has(2) or call.values[2].item() == len(sequence)
    position = len(sequence) if at_end else _position(call, 2)
    return Result([*sequence[:position], tensor, *sequence[position:]], dtype=call.dtypes[1])


@operator("SequenceErase")
def sequence_erase(call: Call) -> Result:
    sequence, position = call.values[0], _position(call, 1)
    return Result([*sequence[:position], *sequence[position + 1 :]])


@operator("ConcatFromSequence")
def concat_from_sequence(call: Call) -> Result:
    join = np.stack if call.attr("new_axis") else np.concatenate
    return Result(join(alike(*map(np.asarray, call.values[0])), call.attr("axis")))


@operator("SplitToSequence")
def split_to_sequence(call: Call) -> Result:
    x = call.values[0]
    axis, split = axis_of(call.attr("axis", 0), x.ndim), call.values[1] if call.has(1) else int64s(1)
    sizes = split.tolist()
    if split.ndim == 0:
        whole, rest = divmod(x.shape[axis], sizes)
        sizes = [sizes] * whole + [rest] * (rest > 0)
    parts = pieces(x, axis, sizes)
    return Result(parts if call.has(1) or call.attr("keepdims", 1) else [part.squeeze(axis) for part in parts])


@operator("Optional")
def optional(call: Call) -> Result:
    return Result(call.values[0] if call.values else None)


@operator("OptionalHasElement")
def optional_has_element(call: Call) -> Result:
    return Result(np.array(call.has(0)))


@operator("OptionalGetElement")
def optional_get_element(call: Call) -> Result:
    if not call.has(0):
        raise ValueError("the optional is empty")
    return Result(call.values[0])
