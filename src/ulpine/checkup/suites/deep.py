"""Four deep stacks, in which the difference from float64 is followed from layer to layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from ulpine.checkup.case import Case
from ulpine.checkup.growth import growth_review
from ulpine.checkup.sketch import Tensor, fed, node, piece_of
from ulpine.checkup.suites.blocks import affine, attend, conv, gelu, linear, noise
from ulpine.ops.samples import uniform

Step: TypeAlias = Callable[[Tensor, int], Tensor]


def cases(seed: int) -> list[Case]:
    rng = np.random.default_rng(seed)
    return [_cnn(rng), _residual(rng), _mlp(rng), _attention(rng)]


def _stack(name: str, x: Tensor, step: Step, depth: int) -> Case:
    layers = [f"layer_{index + 1}" for index in range(depth)]
    for index, layer in enumerate(layers):
        x = step(x, index).named(layer)
    piece = piece_of(x)
    return Case(name, name, piece, growth_review(piece, layers))


def _cnn(rng: Generator) -> Case:
    widths = [3, *np.repeat([24, 48, 96, 192, 384, 768], [3, 4, 4, 4, 3, 2]).tolist()]

    def step(x: Tensor, index: int) -> Tensor:
        before, after = widths[index : index + 2]
        if after == 2 * before:
            x = node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        x = conv(rng, x, before, after, size=1 if index % 2 else 3)
        return node("Relu", node("InstanceNormalization", x, *affine(rng, after)))

    return _stack("20-layer CNN", fed(uniform(rng, [1, 3, 128, 128], 0, 1)), step, 20)


def _residual(rng: Generator) -> Case:
    """Each convolution adds up 576 positive terms, so that a block makes its input about 30 times larger."""
    filters = np.full((64, 64, 3, 3), 0.01, np.float32)

    def step(x: Tensor, index: int) -> Tensor:
        inner = node("Relu", node("Conv", x, filters, pads=[1] * 4))
        return node("Relu", node("Conv", inner, filters, pads=[1] * 4) + x)

    return _stack("10 residual blocks", fed(uniform(rng, [1, 64, 16, 16], 0, 1)), step, 10)


def _mlp(rng: Generator) -> Case:
    def step(x: Tensor, index: int) -> Tensor:
        x = linear(rng, x, 256, 256)
        return gelu(x) if index % 2 else node("Relu", x)

    return _stack("30-layer MLP", noise(rng, 8, 256), step, 30)


def _attention(rng: Generator) -> Case:
    length, heads, depth = 49, 4, 32
    width = heads * depth

    def by_head(x: Tensor) -> Tensor:
        split = node("Reshape", linear(rng, x, width, width), [1, length, heads, depth])
        return node("Transpose", split, perm=[0, 2, 1, 3])

    def step(x: Tensor, index: int) -> Tensor:
        normed = node("LayerNormalization", x, *affine(rng, width))
        mixed = attend(by_head(normed), by_head(normed), by_head(normed), depth)
        joined = node("Reshape", node("Transpose", mixed, perm=[0, 2, 1, 3]), [1, length, width])
        return x + linear(rng, joined, width, width)

    return _stack("12 attention layers", noise(rng, 1, length, width), step, 12)
