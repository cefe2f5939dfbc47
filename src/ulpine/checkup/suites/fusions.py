"""Patterns that runtimes like to fuse, and near misses that they must not take for them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator
from onnx import TensorProto

from ulpine.checkup.case import Case, sketched
from ulpine.checkup.sketch import Operand, Tensor, fed, node
from ulpine.checkup.suites.blocks import affine, attend, conv, linear, noise, silu, weights
from ulpine.ops.samples import normal, uniform

_SIDE = 8  # of every axis, so that a parameter folded along the wrong one still fits


def _batch_norm(rng: Generator, x: Tensor) -> Tensor:
    moments = normal(rng, [_SIDE]), uniform(rng, [_SIDE], 0.5, 2)
    return node("BatchNormalization", x, *affine(rng, _SIDE), *moments, epsilon=0.01)


def convolutions(rng: Generator) -> Iterator[Case]:
    x = noise(rng, 1, _SIDE, _SIDE, _SIDE)
    y = conv(rng, x, _SIDE, _SIDE)
    gate = node("HardSigmoid", conv(rng, node("GlobalAveragePool", y), _SIDE, _SIDE, 1))
    patterns = {
        "BatchNormalization and Relu": node("Relu", _batch_norm(rng, y)),
        "Clip": node("Clip", y, -0.5, 1.0),
        "SiLU": silu(y),
        "a residual and LeakyRelu": node("LeakyRelu", y + x, alpha=0.3),
        "Relu before the residual": node("Relu", y) + x,
        "a scale for each channel": y * normal(rng, [_SIDE, 1, 1]),
        "a bias for each column": y + normal(rng, [_SIDE]),
        "subtraction from a constant": node("Sub", normal(rng, [_SIDE, 1, 1]), y),
        "squeeze and excitation": y * gate,
        "BatchNormalization before it": conv(rng, _batch_norm(rng, x), _SIDE, _SIDE),
    }
    for detail, output in patterns.items():
        yield sketched("fused Conv", detail, output)


def pads(rng: Generator) -> Iterator[Case]:
    x, margins = fed(uniform(rng, [1, 4, 8, 8], -3, 0.5)), [0, 0, 1, 1, 0, 0, 1, 1]
    padded = node("Pad", x, margins)
    patterns = {
        "Conv": conv(rng, padded, 4, 4, pads=[0, 1, 0, 0]),
        "Conv, padded with ones": conv(rng, node("Pad", x, margins, 1.0), 4, 4, pads=[0] * 4),
        "Conv, reflected": conv(rng, node("Pad", x, margins, mode="reflect"), 4, 4, pads=[0] * 4),
        "MaxPool": node("MaxPool", padded, kernel_shape=[3, 3]),
        "AveragePool": node("AveragePool", padded, kernel_shape=[3, 3]),
        "padded AveragePool": node("AveragePool", padded, kernel_shape=[3, 3], pads=[1] * 4),
        "AveragePool with ceil_mode": node("AveragePool", padded, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    }
    for detail, output in patterns.items():
        yield sketched("fused Pad", detail, output)


def products(rng: Generator) -> Iterator[Case]:
    x, matrix = noise(rng, _SIDE, _SIDE), weights(rng, [_SIDE, _SIDE], _SIDE)
    query, key, value = (noise(rng, 1, 2, 32, 32) for _ in range(3))
    causal = fed(np.where(np.tri(32, dtype=bool), 0, np.finfo(np.float32).min).astype(np.float32))
    scores = query @ node("Transpose", key, perm=[0, 1, 3, 2])
    patterns = {
        "a bias and Relu": node("Relu", linear(rng, x, _SIDE, _SIDE)),
        "a bias for each row": x @ matrix + normal(rng, [_SIDE, 1]),
        "scales on both sides": (x * 3.0) @ matrix / 7.0,
        "division of a constant": node("Div", 2.0, fed(uniform(rng, [_SIDE, _SIDE], 1, 2))) @ matrix,
        "Transpose and a vector": node("Transpose", x) @ noise(rng, _SIDE),
        "Transpose and BatchNormalization": _batch_norm(rng, node("Transpose", x @ matrix)),
        "masked attention": attend(query, key, value, 32, causal),
        "attention over the queries": node("Softmax", scores, axis=2) @ value,
    }
    for detail, output in patterns.items():
        yield sketched("fused MatMul", detail, output)


def norms(rng: Generator) -> Iterator[Case]:
    x = noise(rng, _SIDE, _SIDE, _SIDE)
    scale, bias = affine(rng, _SIDE)

    def spelled(axis: int = -1, power: float = 2.0) -> Tensor:
        centred = x - node("ReduceMean", x, axes=[axis])
        moment = node("ReduceMean", node("Pow", centred, power), axes=[axis])
        return centred / node("Sqrt", moment + 0.01) * scale + bias

    squares = node("Pow", x, 2.0)
    patterns = {
        "spelled out": spelled(),
        "over a middle axis": spelled(axis=1),
        "by the fourth moment": spelled(power=4.0),
        "by the root mean square": x / node("Sqrt", node("ReduceMean", squares, axes=[-1]) + 0.01) * scale,
        "by a length without its axis": x / node("Sqrt", node("ReduceSum", squares, [1], keepdims=0) + 0.01),
        "after a residual": node("LayerNormalization", x + noise(rng, _SIDE, _SIDE, _SIDE), scale, bias),
    }
    for detail, output in patterns.items():
        yield sketched("fused norms", detail, output)


def activations(rng: Generator) -> Iterator[Case]:
    x = fed(normal(rng, [2, _SIDE, _SIDE], scale=2))
    cubic = (x + node("Pow", x, 3.0) * 0.044715) * math.sqrt(2 / math.pi)
    below = node("Neg", node("Relu", node("Neg", x)))
    powers = node("Exp", x - node("ReduceMax", x, axes=[2]))
    patterns = {
        "GELU by Tanh": x * 0.5 * (node("Tanh", cubic) + 1.0),
        "almost GELU": x * (node("Erf", x / 1.5) + 1.0) * 0.5,
        "SiLU with a slope": x * node("Sigmoid", x * 1.702),
        "almost HardSwish": x * node("Clip", x + 3.0, 0.0, 5.0) / 6.0,
        "PRelu spelled out": node("Relu", x) + below * uniform(rng, [_SIDE], 0.1, 0.9),
        "Relu and Clip": node("Clip", node("Relu", x), -1.0, 1.0),
        "almost Softmax": powers / node("ReduceSum", powers, [1]),
    }
    for detail, output in patterns.items():
        yield sketched("fused activations", detail, output)


def simplifications(rng: Generator) -> Iterator[Case]:
    """Steps that look as if they cancel, and do not."""
    x = fed(normal(rng, [_SIDE, _SIDE, _SIDE], scale=2))
    whole = node("Cast", x, to=TensorProto.INT32)
    divisor, factor = (fed(rng.integers(2, 20, 37)) for _ in range(2))
    patterns = {
        "Cast to an integer and back": node("Cast", whole, to=TensorProto.FLOAT),
        "Cast to an integer and to bool": node("Cast", whole, to=TensorProto.BOOL),
        "integer (1 / a) · b": node("Div", 1, divisor) * factor,
        "two Transposes": node("Transpose", node("Transpose", x, perm=[1, 2, 0]), perm=[1, 2, 0]),
        "Add of zeros that broadcast": node("Relu", noise(rng, _SIDE) + np.zeros((3, 1), np.float32)),
        "like nodes with unlike attributes": node("Elu", x, alpha=0.5) - node("Elu", x, alpha=2.0),
    }
    for detail, output in patterns.items():
        yield sketched("rewrites", detail, output)


def lifetimes(rng: Generator) -> Iterator[Case]:
    """Tensors of one size that are read again long after they are made, so that their buffers must not be reused."""
    levels = [noise(rng, 1, _SIDE, _SIDE, _SIDE)]
    for _ in range(4):
        levels.append(node("Relu", conv(rng, levels[-1], _SIDE, _SIDE)))
    x = levels.pop()
    for level in reversed(levels):
        x = conv(rng, x, _SIDE, _SIDE) + level
    yield sketched("buffer reuse", "nested skip connections", x)
    shared = linear(rng, noise(rng, 33, 33), 33, 33)
    yield sketched("buffer reuse", "an output that is read again", shared, node("Softmax", shared) @ shared)


def twins(rng: Generator) -> Iterator[Case]:
    """Two nodes that differ in one attribute, which the key of a kernel cache must not leave out."""
    x, other = (noise(rng, 1, _SIDE, _SIDE, _SIDE) for _ in range(2))
    filters, (scale, bias) = weights(rng, [_SIDE, _SIDE, 3, 3], 9 * _SIDE), affine(rng, _SIDE)
    window: dict[str, Any] = {"kernel_shape": [3, 3], "pads": [1] * 4}
    differences: dict[str, tuple[list[Operand], dict[str, Any], dict[str, Any]]] = {
        "LeakyRelu": ([], {"alpha": 0.1}, {"alpha": 0.3}),
        "Conv": ([filters], {"pads": [2, 2, 0, 0]}, {"pads": [1, 1, 1, 1]}),
        "AveragePool": ([], window, window | {"count_include_pad": 1}),
        "Transpose": ([], {"perm": [0, 2, 1, 3]}, {"perm": [0, 2, 3, 1]}),
        "Softmax": ([], {"axis": 1}, {"axis": 2}),
        "LayerNormalization": ([scale, bias], {"epsilon": 1e-5}, {"epsilon": 0.1}),
    }
    for op, (operands, first, second) in differences.items():
        yield sketched("kernel caches", op, node(op, x, *operands, **first), node(op, other, *operands, **second))


FAMILIES = (convolutions, pads, products, norms, activations, simplifications, lifetimes, twins)
