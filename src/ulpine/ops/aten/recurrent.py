"""The CPU's fused LSTM layer and its gradient, as formulas in PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ulpine.ops.aten.rule import formula
from ulpine.ops.aten.schema import Tensor


def _gates(sums: Tensor) -> list[Tensor]:
    """Input, forget, candidate and output."""
    return [part.tanh() if index == 2 else part.sigmoid() for index, part in enumerate(sums.chunk(4, -1))]


def _times(x: Tensor, reverse: bool) -> Iterator[int]:
    return reversed(range(len(x))) if reverse else iter(range(len(x)))


@formula("mkldnn_rnn_layer")
def lstm(input: Tensor, hx_: Tensor, cx_: Tensor, reverse: bool, **a: Any) -> list[Tensor]:
    sums = input @ a["weight0"].T + (a["weight2"] + a["weight3"] if a["has_biases"] else 0)
    hidden, cell, outputs = hx_, cx_, {}
    for time in _times(input, reverse):
        admit, keep, fresh, show = _gates(sums[time] + hidden @ a["weight1"].T)
        cell = keep * cell + admit * fresh
        hidden = outputs[time] = (show * cell.tanh()).to(input.dtype)
    return [torch.stack([outputs[time] for time in range(len(input))]), hidden, cell]


@formula("mkldnn_rnn_layer_backward")
def lstm_backward(input: Tensor, hx_: Tensor, cx_tmp: Tensor, output: Tensor, reverse: bool, **a: Any) -> list[Tensor]:
    """The gates are computed anew from the hidden states that the forward kernel gave."""
    before = torch.cat([output[1:], hx_[None]] if reverse else [hx_[None], output[:-1]])
    sums = input @ a["weight1"].T + before @ a["weight2"].T + (a["weight3"] + a["weight4"] if a["has_biases"] else 0)
    admit, keep, fresh, show = _gates(sums)
    cells, cell = {}, cx_tmp
    for time in _times(input, reverse):
        cells[time] = cell, (cell := keep[time] * cell + admit[time] * fresh[time])
    of_output, of_hidden, of_cell = (
        torch.zeros_like(like) if a[name] is None else a[name]
        for name, like in (("grad_output", output), ("grad_hy", hx_), ("grad_cy", cx_tmp))
    )
    steps = {}
    for time in _times(input, not reverse):
        i, f, g, o, old, squashed = (
            admit[time],
            keep[time],
            fresh[time],
            show[time],
            cells[time][0],
            cells[time][1].tanh(),
        )
        of_hidden = of_hidden + of_output[time]
        of_cell = of_cell + of_hidden * o * (1 - squashed * squashed)
        parts = (
            of_cell * g * i * (1 - i),
            of_cell * old * f * (1 - f),
            of_cell * i * (1 - g * g),
            of_hidden * squashed * o * (1 - o),
        )
        steps[time] = torch.cat(parts, -1)
        of_hidden, of_cell = steps[time].to(input.dtype) @ a["weight2"], of_cell * f
    of_sums = torch.stack([steps[time] for time in range(len(input))]).to(input.dtype)
    rows = of_sums.flatten(0, 1)
    of_bias = rows.sum(0) if a["has_biases"] else None
    return [
        of_sums @ a["weight1"],
        rows.T @ input.flatten(0, 1),
        rows.T @ before.flatten(0, 1),
        of_bias,
        of_bias,
        of_hidden,
        of_cell,
    ]
