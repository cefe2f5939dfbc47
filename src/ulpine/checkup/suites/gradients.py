"""Backward passes of common layers, and of deformable convolution in the variants that have gone wrong in the field."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ulpine.checkup.case import Case
from ulpine.checkup.outcomes import Outcome
from ulpine.checkup.sketch import Tensor, fed, node, piece_of
from ulpine.graph.backward import backward_pass
from ulpine.graph.cut import Subgraph, expose
from ulpine.ops.record import Value
from ulpine.ops.samples import normal, uniform
from ulpine.ops.sliding import sliding_axes
from ulpine.targets.onnx.derived import retold

_OPSET = 19  # the first with DeformConv
# The batch, the kernel, and the other attributes.
_DEFORMED: dict[str, tuple[int, list[int], dict[str, Any]]] = {
    "basic": (1, [3, 3], {}),
    "batched": (2, [3, 3], {}),
    "other kernel size": (1, [3, 4], {"pads": [1, 1, 1, 1]}),
    "other padding": (1, [3, 3], {"pads": [2, 3, 2, 3]}),
    "groups, stride and dilation": (1, [2, 2], {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2]}),
}


def cases(seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    for group, output in _layers(rng).items():
        yield _case(group, group, _backward(output, seed))
    for variant, form in _DEFORMED.items():
        piece = _backward(_deformed(rng, *form), seed)
        yield _case("DeformConv", f"DeformConv: {variant}, fusion on", piece)
        # No runtime can fuse away a tensor that is an output.
        yield _case("DeformConv", f"DeformConv: {variant}, fusion off", Subgraph(expose(piece.graph), piece.feed))


def _backward(output: Tensor, seed: int) -> Subgraph:
    return backward_pass(piece_of(output, opset=_OPSET), seed)


def _case(group: str, name: str, piece: Subgraph) -> Case:
    def review(outcome: Outcome, _: Mapping[str, Value]) -> Outcome:
        return replace(outcome, result=retold(outcome.result, piece.graph))

    return Case(group, name, piece, review)


def _layers(rng: np.random.Generator) -> dict[str, Tensor]:
    image, rows = fed(normal(rng, [2, 4, 9, 7])), fed(normal(rng, [5, 12]))
    filters, channel, labels = normal(rng, [4, 4, 3, 3]), normal(rng, [4]), fed(rng.integers(0, 12, 5))
    sliding = {"strides": [2, 2], "pads": [1, 1, 1, 1]}
    return {
        "Linear": node("Gemm", rows, normal(rng, [7, 12]), normal(rng, [7]), transB=1),
        "Conv": node("Conv", image, filters, channel, **sliding),
        "ConvTranspose": node("ConvTranspose", image, filters, **sliding),
        "MaxPool": node("MaxPool", image, kernel_shape=[3, 3], **sliding),
        "BatchNormalization": node(
            "BatchNormalization", image, channel, -channel, channel * 0, channel**2, training_mode=1
        ).with_outputs(3),
        "LayerNormalization": node("LayerNormalization", rows, normal(rng, [12])),
        "Embedding": node("Gather", normal(rng, [12, 6]), labels),
        "Resize": node("Resize", image, None, [1.0, 1.0, 2.0, 1.5], mode="linear"),
        "Cross-entropy": node("SoftmaxCrossEntropyLoss", rows, labels),
    }


def _deformed(rng: np.random.Generator, batch: int, kernel: list[int], attrs: Mapping[str, Any]) -> Tensor:
    places = [axis.places for axis in sliding_axes(attrs, (6, 5), kernel)]
    taps = attrs.get("offset_group", 1) * kernel[0] * kernel[1]
    x, weights = normal(rng, [batch, 4, 6, 5]), normal(rng, [2, 4 // attrs.get("group", 1), *kernel])
    offsets, mask = normal(rng, [batch, 2 * taps, *places]), uniform(rng, [batch, taps, *places], 0, 1)
    return node("DeformConv", fed(x), weights, fed(offsets), normal(rng, [2]), fed(mask), **attrs).named("deform")
