"""Parts of networks that several suites use, spelled as exporters spell them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from ulpine.checkup.sketch import Tensor, fed, node
from ulpine.numerics.formats import Array
from ulpine.ops.samples import normal


def noise(rng: Generator, *shape: int) -> Tensor:
    return fed(normal(rng, shape))


def weights(rng: Generator, shape: Sequence[int], fan_in: int) -> Array:
    """He's initialisation, which keeps the size of activations from layer to layer."""
    return rng.standard_normal(shape, np.float32) * np.float32(math.sqrt(2 / fan_in))


def affine(rng: Generator, size: int) -> tuple[Array, Array]:
    """The scale and the bias of a normalisation."""
    return 1 + normal(rng, [size], scale=0.2), normal(rng, [size], scale=0.2)


def linear(rng: Generator, x: Tensor, inputs: int, outputs: int) -> Tensor:
    return x @ weights(rng, [inputs, outputs], inputs) + normal(rng, [outputs], scale=0.1)


def conv(rng: Generator, x: Tensor, inputs: int, outputs: int, size: int = 3, group: int = 1, **attrs: Any) -> Tensor:
    """A square convolution with a bias. Unless told otherwise, it is padded to keep the image's size."""
    filters = weights(rng, [outputs, inputs // group, size, size], inputs // group * size**2)
    padding = {} if "auto_pad" in attrs else {"pads": [size // 2] * 4}
    return node("Conv", x, filters, normal(rng, [outputs], scale=0.1), group=group, **padding | attrs)


def gelu(x: Tensor) -> Tensor:
    return x * (node("Erf", x / math.sqrt(2)) + 1.0) * 0.5


def silu(x: Tensor) -> Tensor:
    return x * node("Sigmoid", x)


def attend(query: Tensor, key: Tensor, value: Tensor, depth: int, mask: Tensor | None = None) -> Tensor:
    """Scaled dot-product attention over operands of the shape [batch, heads, length, depth]."""
    scores = query @ node("Transpose", key, perm=[0, 1, 3, 2]) * depth**-0.5
    return node("Softmax", scores if mask is None else scores + mask, axis=-1) @ value
