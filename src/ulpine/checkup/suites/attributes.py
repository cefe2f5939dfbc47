"""Attributes that the records' cases leave at their defaults, each set so far from it that ignoring it must show."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from ulpine.checkup.case import Case, sketched
from ulpine.checkup.sketch import OPSET, Operand, fed, node
from ulpine.checkup.suites.blocks import affine, noise, weights
from ulpine.ops.samples import normal


def _case(op: str, *operands: Operand, opset: int = OPSET, **attrs: Any) -> Case:
    detail = ", ".join(f"{name}={value}" for name, value in attrs.items())
    return sketched("attributes", f"{op} with {detail}", node(op, *operands, **attrs), opset=opset)


def of_norms(rng: Generator) -> Iterator[Case]:
    x, planes = noise(rng, 2, 4, 5, 6), 1 + normal(rng, [5, 6], scale=0.2)
    yield _case("InstanceNormalization", x, *affine(rng, 4), epsilon=0.25)
    yield _case("GroupNormalization", x, *affine(rng, 4), opset=21, num_groups=2, epsilon=0.25)
    yield _case("LayerNormalization", x, planes, axis=2, epsilon=0.25)
    yield _case("RMSNormalization", x, planes, opset=23, axis=2, epsilon=0.25)
    yield _case("LpNormalization", x, axis=1, p=1)


def of_images(rng: Generator) -> Iterator[Case]:
    x = noise(rng, 1, 2, 9, 11)
    yield _case("AveragePool", x, opset=19, kernel_shape=[2, 3], dilations=[3, 2])
    yield _case("ConvTranspose", x, weights(rng, [2, 3, 3, 3], 18), strides=[2, 2], output_shape=[18, 22])
    yield _case("Resize", x, None, None, [1, 2, 17, 19], mode="cubic", cubic_coeff_a=-0.5)
    yield _case("Resize", x, None, None, [1, 2, 4, 5], opset=18, mode="linear", antialias=1)
    yield _case("Resize", x, None, None, [5, 17], opset=18, mode="linear", axes=[3, 2])
    theta = noise(rng, 2, 2, 3)
    yield _case("AffineGrid", theta, [2, 1, 5, 6], opset=20, align_corners=1)


def of_sequences(rng: Generator) -> Iterator[Case]:
    x = noise(rng, 3, 4, 5)
    yield _case("CumSum", x, 1, exclusive=1, reverse=1)
    yield _case("ReduceSum", x, noop_with_empty_axes=1)
    yield _case("Reshape", noise(rng, 0, 3), [3, 0], allowzero=1)
    yield _case("ReverseSequence", x, fed(np.array([4, 1, 3])), batch_axis=0, time_axis=1)
    gates = weights(rng, [1, 18, 5], 5), weights(rng, [1, 18, 6], 6), normal(rng, [1, 36])
    yield _case("GRU", x, *gates, hidden_size=6, linear_before_reset=1)
    yield _case("Attention", *(noise(rng, 1, 2, 7, 8) for _ in range(3)), opset=23, is_causal=1, scale=0.5)
    yield _case("Attention", *(noise(rng, 1, 2, 7, 8) for _ in range(3)), opset=23, softcap=1.0)


FAMILIES = (of_norms, of_images, of_sequences)
