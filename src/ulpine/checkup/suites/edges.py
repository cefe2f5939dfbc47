"""Shapes and attributes at which kernels lose their way. Only the values depend on the seed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from ulpine.checkup.case import Case, sketched
from ulpine.checkup.sketch import fed, node
from ulpine.checkup.suites.blocks import affine, attend, conv, noise, weights
from ulpine.ops.samples import uniform

_INT64 = np.iinfo(np.int64)
_PAST_DISPATCH = 66_013  # WebGPU starts at most 65,535 workgroups along one dimension


def tiles(rng: Generator) -> Iterator[Case]:
    """Sizes just off the powers of two, where the last tile or vector is only partly filled."""
    group = "tile edges"
    for rows, depth, columns in ((1, 257, 129), (17, 31, 1), (33, 65, 63), (127, 131, 129), (260, 36, 132)):
        product = noise(rng, rows, depth) @ weights(rng, [depth, columns], depth)
        yield sketched(group, f"MatMul {rows}×{depth}×{columns}", product)
    yield sketched(group, "MatMul of batches", noise(rng, 3, 1, 37, 19) @ noise(rng, 5, 19, 67))
    for inputs, outputs, size in ((3, 17, 7), (17, 33, 3), (67, 65, 1), (36, 68, 3)):
        layer = conv(rng, noise(rng, 2, inputs, 13, 17), inputs, outputs, size)
        yield sketched(group, f"Conv {inputs} to {outputs}, {size}×{size}", layer)
    yield sketched(group, "depthwise Conv", conv(rng, noise(rng, 1, 19, 17, 31), 19, 19, 5, group=19, strides=[2, 1]))
    yield sketched(group, "grouped Conv", conv(rng, noise(rng, 1, 15, 11, 13), 15, 21, group=3, dilations=[2, 1]))
    for length in (1, 257, 1028):
        yield sketched(group, f"Add of {length}", noise(rng, length) + noise(rng, length))
    for length in (33, 260, 1031):
        x = noise(rng, 5, length)
        yield sketched(group, f"Softmax of {length}", node("Softmax", x))
        yield sketched(group, f"LayerNormalization of {length}", node("LayerNormalization", x, *affine(rng, length)))
    query, key, value = (noise(rng, 2, 3, length, 32) for length in (67, 131, 131))
    yield sketched(group, "attention of 67 to 131", attend(query, key, value, 32))


def long_sums(rng: Generator) -> Iterator[Case]:
    """Reductions that many invocations or workgroups must share, where a lost update or a missing barrier shows."""
    group = "long sums"
    for shape, axes in (([100_003], [0]), ([7, 4099], [1]), ([4099, 7], [0]), ([3, 131, 5, 67], [1, 3])):
        x = fed(uniform(rng, shape, 0.5, 1.5))
        yield sketched(group, f"ReduceSum of {shape} over {axes}", node("ReduceSum", x, axes))
    x = noise(rng, 3, 8209)
    for op in ("ReduceMax", "ReduceMean", "ReduceL2", "ReduceLogSumExp"):
        yield sketched(group, op, node(op, x, axes=[1]))
    yield sketched(group, "ArgMax", node("ArgMax", x, axis=1))
    yield sketched(group, "TopK", node("TopK", x, [7]).with_outputs(2))
    yield sketched(group, "Softmax", node("Softmax", x))
    yield sketched(group, "CumSum", node("CumSum", noise(rng, 2, 2053), 1))
    yield sketched(group, "integer ReduceSum", node("ReduceSum", fed(rng.integers(0, 99, 100_003, np.int32))))
    yield sketched(group, "MatMul", noise(rng, 3, 8209) @ weights(rng, [8209, 5], 8209))
    image = noise(rng, 2, 3, 67, 71)
    yield sketched(group, "GlobalAveragePool", node("GlobalAveragePool", image))
    yield sketched(group, "InstanceNormalization", node("InstanceNormalization", image, *affine(rng, 3)))
    bins, terms = noise(rng, 3), fed(uniform(rng, [8209], 0.5, 1.5))
    places = rng.integers(0, 3, 8209)
    yield sketched(group, "ScatterElements", node("ScatterElements", bins, fed(places), terms, reduction="add"))
    yield sketched(group, "ScatterND", node("ScatterND", bins, fed(places[:, None]), terms, reduction="add"))


def large_counts(rng: Generator) -> Iterator[Case]:
    """More workgroups than one dimension holds, and positions that float32 or a product in 32 bits cannot."""
    group = "large counts"
    yield sketched(group, "Softmax of many rows", node("Softmax", noise(rng, _PAST_DISPATCH, 3)))
    yield sketched(group, "MatMul of many batches", noise(rng, _PAST_DISPATCH, 1, 9) @ noise(rng, _PAST_DISPATCH, 9, 2))
    square = fed(rng.integers(0, 256, (4099, 4099), np.uint8))
    yield sketched(group, "Transpose of over 2^24 elements", node("Transpose", square))
    line = noise(rng, 1, 1, 1, 2**16)  # scaled by a power of two, so that no position is near a tie
    yield sketched(group, "Resize of a long row", node("Resize", line, None, None, [1, 1, 1, 2**17], mode="nearest"))
    places = fed(np.array([0, 32_768, 65_536, _PAST_DISPATCH - 1, -1]))
    yield sketched(group, "Gather from many rows", node("Gather", noise(rng, _PAST_DISPATCH, 3), places))


def broadcasts(rng: Generator) -> Iterator[Case]:
    group = "broadcasts"
    for op in ("Add", "Sub", "Mul", "Div"):
        for left, right in (([2, 3, 4, 4], [4]), ([3, 1, 1], [2, 3, 5, 7]), ([5, 1], [2, 1, 1, 8])):
            divisor = fed(uniform(rng, right, 0.5, 2))
            yield sketched(group, f"{op} of {left} and {right}", node(op, noise(rng, *left), divisor))
    yield sketched(group, "Sub from a scalar", noise(rng) - noise(rng, 3, 5))
    mask = fed(rng.random((4, 1, 1)) < 0.5)
    yield sketched(group, "Where of three ranks", node("Where", mask, noise(rng, 5), noise(rng, 2, 1, 3, 1)))
    yield sketched(group, "Expand to a lower rank", node("Expand", noise(rng, 2, 3, 1), [1, 5]))
    yield sketched(group, "MatMul of a vector and a batch", noise(rng, 7) @ noise(rng, 2, 3, 7, 5))


def indices(rng: Generator) -> Iterator[Case]:
    group, x = "slices and indices", noise(rng, 5, 6, 7)
    slices = {
        "to INT64_MAX": ([1], [_INT64.max], [1], [1]),
        "to INT64_MAX in steps": ([1], [_INT64.max], [-1], [3]),
        "with axes out of order": ([2, 1], [_INT64.max, 4], [2, 0], [1, 1]),
        "backward to INT64_MIN": ([-1], [_INT64.min], [2], [-1]),
        "backward from the middle": ([3], [0], [0], [-2]),
        "from far before the start": ([-1000], [3], [1], [1]),
    }
    for detail, bounds in slices.items():
        yield sketched(group, f"Slice {detail}", node("Slice", x, *bounds))
    yield sketched(group, "Gather from the end", node("Gather", x, fed(rng.integers(-6, 0, (2, 3))), axis=1))
    places = fed(rng.integers(-7, 0, (5, 6, 3)))
    yield sketched(group, "GatherElements from the end", node("GatherElements", x, places, axis=2))
    yield sketched(group, "Pad that crops", node("Pad", x, [0, -1, 2, 0, 1, -3]))
    yield sketched(group, "Concat of many", node("Concat", *(noise(rng, 3, n) for n in range(1, 20)), axis=-1))
    yield sketched(group, "Softmax of opset 11 on a middle axis", node("Softmax", x, axis=1), opset=11)
    yield sketched(group, "ReduceL1 over no axes", node("ReduceL1", x, noop_with_empty_axes=1), opset=18)


def layouts(rng: Generator) -> Iterator[Case]:
    """Operands that a runtime may leave transposed or strided. Equal sizes let a confusion of axes run unnoticed."""
    group = "transposed inputs"
    turned = node("Transpose", noise(rng, 2, 8, 8, 8), perm=[0, 3, 1, 2])
    strided = node("Slice", noise(rng, 2, 8, 17, 24), [1, 0], [17, 24], [2, 3], [2, 3])
    for source, x in (("Transpose", turned), ("Slice", strided)):
        readers = {
            "Add": x + noise(rng, 2, 8, 8, 8),
            "MatMul": x @ noise(rng, 8, 8),
            "Conv": conv(rng, x, 8, 8),
            "MaxPool": node("MaxPool", x, kernel_shape=[2, 3]),
            "ReduceSum": node("ReduceSum", x, [2]),
            "Softmax": node("Softmax", x, axis=1),
            "Reshape": node("Reshape", x, [16, 64]),
        }
        for op, output in readers.items():
            yield sketched(group, f"{op} after {source}", output)
    both = node("Gemm", noise(rng, 9, 9), noise(rng, 9, 9), noise(rng, 9, 1), transA=1, transB=1, alpha=0.5, beta=2.0)
    yield sketched(group, "Gemm of two transposed operands", both)


def paddings(rng: Generator) -> Iterator[Case]:
    group, x = "padding", noise(rng, 1, 4, 10, 11)
    convolutions: dict[str, dict[str, Any]] = {
        "padded unevenly": {"pads": [0, 2, 1, 0]},
        "1×1, padded at the end": {"size": 1, "pads": [0, 0, 1, 1]},
        "SAME_UPPER": {"size": 4, "auto_pad": "SAME_UPPER", "strides": [1, 2]},
        "SAME_LOWER": {"size": 4, "auto_pad": "SAME_LOWER", "strides": [1, 2]},
        "SAME_UPPER with a stride above its size": {"size": 1, "auto_pad": "SAME_UPPER", "strides": [5, 4]},
    }
    for detail, attrs in convolutions.items():
        yield sketched(group, f"Conv {detail}", conv(rng, x, 4, 6, **attrs))
    window: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}
    for counted in (0, 1):
        for ceil in (0, 1):
            pool = node("AveragePool", x, count_include_pad=counted, ceil_mode=ceil, **window)
            yield sketched(group, f"AveragePool, count_include_pad={counted}, ceil_mode={ceil}", pool)
    negative = fed(uniform(rng, [1, 4, 10, 11], -9, -1))
    yield sketched(group, "MaxPool of negative values", node("MaxPool", negative, ceil_mode=1, **window))
    spread = node(
        "ConvTranspose", x, weights(rng, [4, 3, 3, 3], 36), strides=[2, 3], pads=[1, 0, 0, 2], output_padding=[1, 2]
    )
    yield sketched(group, "ConvTranspose with output_padding", spread)


def empties(rng: Generator) -> Iterator[Case]:
    group, nothing = "empty tensors", noise(rng, 3, 0)
    outputs = {
        "Add": nothing + noise(rng, 3, 1),
        "Concat": node("Concat", noise(rng, 3, 2), nothing, noise(rng, 3, 5), axis=1),
        "ReduceSum": node("ReduceSum", nothing, [1]),
        "MatMul over no terms": nothing @ noise(rng, 0, 4),
        "MatMul of no rows": noise(rng, 0, 3) @ noise(rng, 3, 4),
        "Softmax": node("Softmax", noise(rng, 0, 5)),
        "Gather": node("Gather", noise(rng, 4, 3), fed(np.zeros(0, np.int64))),
        "Slice": node("Slice", noise(rng, 4, 3), [3], [1]),
        "NonZero": node("NonZero", fed(np.zeros((2, 3), np.float32))),
    }
    for detail, output in outputs.items():
        yield sketched(group, detail, output)


FAMILIES = (tiles, long_sums, large_counts, broadcasts, indices, layouts, paddings, empties)
