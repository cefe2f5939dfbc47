"""The everyday layers, one at a time and at everyday sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ulpine.checkup.case import Case, sketched
from ulpine.checkup.sketch import node
from ulpine.checkup.suites.blocks import gelu, noise, silu, weights
from ulpine.ops.samples import normal

_UNIFORM = 0.01  # with one value for all weights, rounding errors add up in step instead of cancelling

# The layer, its operator, the shapes of its input and its weights, its output channels, and its attributes.
_WEIGHTED = (
    ("Linear", "Gemm", (32, 512), (256, 512), 256, {"transB": 1}),
    ("Conv1d", "Conv", (2, 32, 200), (64, 32, 5), 64, {"pads": [2, 2]}),
    ("Conv2d", "Conv", (1, 96, 40, 40), (192, 96, 3, 3), 192, {"pads": [1] * 4, "strides": [2, 2]}),
    ("ConvTranspose2d", "ConvTranspose", (1, 32, 20, 20), (32, 16, 4, 4), 16, {"pads": [1] * 4, "strides": [2, 2]}),
)


def cases(seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    for layer, op, shape, filters, channels, attrs in _WEIGHTED:
        x = noise(rng, *shape)
        random = weights(rng, filters, math.prod(filters) // channels), normal(rng, [channels])
        uniform = (np.full_like(values, _UNIFORM) for values in random)
        yield sketched(layer, "random weights", node(op, x, *random, **attrs))
        yield sketched(layer, "uniform weights", node(op, x, *uniform, **attrs))
    image, doubled = noise(rng, 1, 32, 20, 20), [1.0, 1.0, 2.0, 2.0]
    floored = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    layers = {
        "MaxPool2d": node("MaxPool", image, kernel_shape=[5, 5], pads=[2] * 4),
        "AvgPool2d": node("AveragePool", image, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
        "bilinear interpolation": node("Resize", image, None, doubled, mode="linear"),
        "nearest interpolation": node("Resize", image, None, doubled, mode="nearest", **floored),
        "ReLU": node("Relu", image),
        "Sigmoid": node("Sigmoid", image),
        "Tanh": node("Tanh", image),
        "GELU": gelu(image),
        "SiLU": silu(image),
    }
    for layer, output in layers.items():
        yield sketched(layer, "", output)
