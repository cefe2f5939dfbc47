"""Operators that keep every element and change the shape or the order. Their results are views where NumPy has one."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ulpine.ops.arguments import axis_of, bounded, integers, required
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import pick
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, broadcastable, filled, int64s, some_axes, some_shape, tensors


@operator("Identity", cases=lambda rng: (Case([x]) for x in tensors(rng, 0)))
def identity(call: Call) -> Result:
    return Result(call.values[0])


def _reshape_cases(rng: Rng) -> Iterator[Case]:
    for x in tensors(rng, 2):
        yield Case([x, int64s(pick(rng, ([0, -1], [-1, x.shape[0]], x.shape[::-1])))], constant=(1,))


@operator("Reshape", cases=_reshape_cases)
def reshape(call: Call) -> Result:
    x, shape = call.values[0], required(call, 1, "shape")
    if not call.attr("allowzero"):
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    if min(shape, default=0) < -1:
        raise ValueError(f"the shape {shape} has a size below -1")
    return Result(x.reshape(shape))


@operator("Flatten", cases=lambda rng: (Case([x], {"axis": between(rng, -x.ndim, x.ndim)}) for x in tensors(rng)))
def flatten(call: Call) -> Result:
    x, axis = call.values[0], call.attr("axis", 1)
    cut = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return Result(x.reshape(math.prod(x.shape[:cut]), math.prod(x.shape[cut:])))


def _squeeze_cases(rng: Rng) -> Iterator[Case]:
    x = filled(rng, some_shape(rng, 1, 3))
    axes = some_axes(rng, x.ndim + 1)[:1]
    padded = np.expand_dims(x, axes)
    yield Case([padded])
    yield Case([padded, int64s(axes)], constant=(1,))
    yield Case([padded], {"axes": axes}, opset=11)


@operator("Squeeze", cases=_squeeze_cases)
def squeeze(call: Call) -> Result:
    x, axes = call.values[0], integers(call, 1, "axes")
    if axes == []:
        # Runtimes read an empty list both as "no axis" and as "not given".
        doubt = "the specification does not say whether an empty list of axes squeezes all axes or none"
        return Result(x.squeeze(), doubt=doubt if 1 in x.shape else "", other=lambda _: x)
    return Result(x.squeeze(None if axes is None else tuple({axis_of(axis, x.ndim) for axis in axes})))


def _unsqueeze_cases(rng: Rng) -> Iterator[Case]:
    x = filled(rng, some_shape(rng, 0, 3))
    axes = [int(axis) for axis in rng.permutation(x.ndim + 2)[:2]]
    yield Case([x, int64s(axes)], constant=(1,))
    yield Case([x], {"axes": [axis - x.ndim - 2 for axis in axes]}, opset=11)


@operator("Unsqueeze", cases=_unsqueeze_cases)
def unsqueeze(call: Call) -> Result:
    return Result(np.expand_dims(call.values[0], required(call, 1, "axes")))


def _transpose_cases(rng: Rng) -> Iterator[Case]:
    yield Case([filled(rng, some_shape(rng))])
    for x in tensors(rng, 2, 5):
        yield Case([x], {"perm": rng.permutation(x.ndim).tolist()})


@operator("Transpose", cases=_transpose_cases)
def transpose(call: Call) -> Result:
    return Result(call.values[0].transpose(call.attr("perm")))


def _expand_cases(rng: Rng) -> Iterator[Case]:
    for dtype in (np.float32, np.int32):
        shape = some_shape(rng)
        target = [pick(rng, (size, size, 1)) for size in shape]
        yield Case([filled(rng, broadcastable(rng, shape), dtype), int64s(target)], constant=(1,))


@operator("Expand", cases=_expand_cases)
def expand(call: Call) -> Result:
    x = call.values[0]
    return Result(np.broadcast_to(x, bounded(np.broadcast_shapes(x.shape, tuple(required(call, 1, "shape"))))))


@operator("Tile", cases=lambda rng: (Case([x, rng.integers(1, 4, x.ndim)], constant=(1,)) for x in tensors(rng)))
def tile(call: Call) -> Result:
    x, repeats = call.values[0], required(call, 1, "repeats")
    bounded([size * count for size, count in zip(x.shape, repeats, strict=True)])
    return Result(np.tile(x, repeats))


def _depth_to_space_cases(rng: Rng) -> Iterator[Case]:
    for mode in ("DCR", "CRD"):
        block = between(rng, 2, 3)
        batch, channels, height, width = some_shape(rng, 4, 4)
        yield Case([filled(rng, [batch, channels * block**2, height, width])], {"blocksize": block, "mode": mode})


@operator("DepthToSpace", cases=_depth_to_space_cases)
def depth_to_space(call: Call) -> Result:
    x, block = call.values[0], call.attr("blocksize")
    batch, depth, height, width = x.shape
    channels = depth // block**2
    if call.attr("mode", "DCR") == "DCR":
        blocks = x.reshape(batch, block, block, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, channels, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return Result(blocks.reshape(batch, channels, height * block, width * block))


def _space_to_depth_cases(rng: Rng) -> Iterator[Case]:
    for block in (2, 3):
        batch, channels, height, width = some_shape(rng, 4, 4)
        yield Case([filled(rng, [batch, channels, height * block, width * block])], {"blocksize": block})


@operator("SpaceToDepth", cases=_space_to_depth_cases)
def space_to_depth(call: Call) -> Result:
    x, block = call.values[0], call.attr("blocksize")
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // block, block, width // block, block)
    order = (0, 3, 5, 1, 2, 4) if call.attr("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return Result(blocks.transpose(order).reshape(batch, channels * block**2, height // block, width // block))


def _reverse_cases(rng: Rng) -> Iterator[Case]:
    for x in tensors(rng, 2):
        time = between(rng, 0, 1)
        lengths = rng.integers(1, x.shape[time] + 1, x.shape[1 - time])
        yield Case([x, lengths], {"time_axis": time, "batch_axis": 1 - time})


@operator("ReverseSequence", cases=_reverse_cases)
def reverse_sequence(call: Call) -> Result:
    time = call.attr("time_axis", 0)
    x, lengths = call.values[0].swapaxes(0, time), call.values[1]
    if ((lengths < 0) | (lengths > len(x))).any():
        raise ValueError(f"a sequence length is outside 0 to {len(x)}")
    steps = np.arange(len(x))[:, None]
    source = np.where(steps < lengths, lengths - 1 - steps, steps)
    return Result(x[source, np.arange(x.shape[1])].swapaxes(0, time))
