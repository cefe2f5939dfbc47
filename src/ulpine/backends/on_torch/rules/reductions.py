"""Reductions, scans, rankings and losses."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

import torch
import torch.nn.functional as F

from ulpine.backends.on_torch.reader import Node, Tensor
from ulpine.backends.on_torch.rule import in_float64, listed, require, rule


def _extreme(x: Tensor, axes: list[int], largest: bool) -> Tensor:
    if x.numel():
        return (torch.amax if largest else torch.amin)(x, axes, keepdim=True)
    require(x.is_floating_point(), "an empty tensor of integers")
    return torch.full_like(x.sum(axes, keepdim=True), -math.inf if largest else math.inf)


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keepdim=True)
    return torch.div(x.sum(axes, keepdim=True), math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _on_reals(function: Callable[[Tensor, list[int]], Tensor]) -> Callable[[Tensor, list[int]], Tensor]:
    on_integers = in_float64(lambda x, axes: function(x.double(), axes).to(x.dtype))
    return lambda x, axes: (function if x.is_floating_point() else on_integers)(x, axes)


_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceSum": lambda x, axes: x.sum(axes, keepdim=True),
    "ReduceMean": _mean,
    "ReduceMax": partial(_extreme, largest=True),
    "ReduceMin": partial(_extreme, largest=False),
    "ReduceProd": lambda x, axes: reduce(lambda y, axis: y.prod(axis, keepdim=True), axes, x),
    "ReduceL1": lambda x, axes: x.abs().sum(axes, keepdim=True),
    "ReduceL2": _on_reals(lambda x, axes: torch.linalg.vector_norm(x, 2, axes, keepdim=True)),
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes, keepdim=True),
    "ReduceLogSum": _on_reals(lambda x, axes: x.sum(axes, keepdim=True).log()),
    "ReduceLogSumExp": _on_reals(lambda x, axes: x.logsumexp(axes, keepdim=True)),
}


@rule("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp")
@rule("ReduceProd", "ReduceL1", "ReduceSumSquare", "ReduceLogSum", wide=True)
def reduction(node: Node, x: Tensor, operand: Tensor = None) -> Tensor:
    given = listed(node, "axes", operand) or (() if node.attr("noop_with_empty_axes") else range(x.ndim))
    axes = sorted({axis % x.ndim for axis in given})
    if not axes:  # to PyTorch, no axes would mean all
        return _REDUCTIONS[node.op](x[None], [0])[0].to(x.dtype)
    y = _REDUCTIONS[node.op](x, axes).to(x.dtype)
    return y if node.attr("keepdims", 1) else y.reshape([size for axis, size in enumerate(y.shape) if axis not in axes])


@rule("CumSum", "CumProd")
def scan_along(node: Node, x: Tensor, operand: Tensor) -> Tensor:
    axis, is_sum = int(operand), node.op == "CumSum"
    x = x.flip(axis) if node.attr("reverse") else x
    if node.attr("exclusive") and x.shape[axis]:
        first = torch.full_like(x.narrow(axis, 0, 1), 0 if is_sum else 1)
        x = torch.cat([first, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    y = (torch.cumsum if is_sum else torch.cumprod)(x, axis).to(x.dtype)
    return y.flip(axis) if node.attr("reverse") else y


@rule("LogCumSumExp")
def log_cumulative_sum_exp(node: Node, x: Tensor) -> Tensor:
    return torch.logcumsumexp(x, node.attr("axis", 0))


@rule("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Tensor) -> Tensor:
    find = torch.argmax if node.op == "ArgMax" else torch.argmin
    axis, keep = node.attr("axis", 0), bool(node.attr("keepdims", 1))
    return x.shape[axis] - 1 - find(x.flip(axis), axis, keep) if node.attr("select_last_index") else find(x, axis, keep)


@rule("TopK")
def top_k(node: Node, x: Tensor, k: Tensor = None) -> tuple[Tensor, ...]:
    """ONNX breaks ties by index, which only PyTorch's stable sort promises."""
    axis = node.attr("axis", -1)
    ranked = torch.sort(x, dim=axis, descending=bool(node.attr("largest", 1)), stable=True)
    return tuple(part.narrow(axis, 0, int(node.attr("k", k))) for part in ranked)


@rule("Unique")
def unique(node: Node, x: Tensor) -> tuple[Tensor, ...]:
    x, axis = (x.flatten(), 0) if node.attr("axis") is None else (x, node.attr("axis"))
    values, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True, dim=axis)
    places = torch.arange(len(inverse), device=x.device)
    first = torch.zeros_like(counts).scatter_reduce(0, inverse, places, "amin", include_self=False)
    if node.attr("sorted", 1):
        return values, first, inverse, counts
    order = first.argsort()
    return values.index_select(axis, order), first[order], order.argsort()[inverse], counts[order]


@rule("NegativeLogLikelihoodLoss")
def likelihood_loss(node: Node, scores: Tensor, target: Tensor, weight: Tensor = None) -> Tensor:
    ignored = node.attr("ignore_index", -(2**63))
    return F.nll_loss(scores, target.long(), weight, ignore_index=ignored, reduction=node.attr("reduction", "mean"))


@rule("SoftmaxCrossEntropyLoss", wide=True)
def cross_entropy(node: Node, scores: Tensor, target: Tensor, weight: Tensor = None) -> tuple[Tensor, Tensor]:
    logs = F.log_softmax(scores, 1)
    return likelihood_loss(node, logs, target, weight), logs
