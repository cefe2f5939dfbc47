"""Quantisation. Integer products are taken in float64, which is exact for them: CUDA has no integer kernels."""

from __future__ import annotations

from typing import Any

import torch

from ulpine.backends.on_torch.reader import Node, Tensor, torch_type
from ulpine.backends.on_torch.rule import along, in_float64, require, rule
from ulpine.backends.on_torch.rules.windows import conv


def _spread(node: Node, factor: Tensor, x: Tensor) -> Tensor:
    """A scale or a zero point, shaped to broadcast over the tensor."""
    axis = node.attr("axis", 1)
    if block := node.attr("block_size"):
        return factor.repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])
    return along(factor, axis, max(x.ndim, 1))


def _codes(real: Tensor, zero: Tensor, dtype: Any) -> Tensor:
    require(not dtype.is_floating_point, f"codes of {dtype}")
    limits = torch.iinfo(dtype)
    wide = real.to(torch.promote_types(real.dtype, torch.float32))
    return (wide.round() + zero.to(wide.dtype)).clamp(limits.min, limits.max).to(dtype)


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor = None) -> Tensor:
    require(not node.attr("precision"), "the attribute precision")
    zero = torch.zeros_like(scale, dtype=torch_type(node.attr("output_dtype") or 2)) if zero is None else zero
    return _codes(x.float() / _spread(node, scale, x).float(), _spread(node, zero, x), zero.dtype)


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor = None) -> Tensor:
    steps = x.long() if zero is None else x.long() - _spread(node, zero, x).long()
    dtype = torch_type(node.attr("output_dtype")) if node.attr("output_dtype") else scale.dtype
    return (steps.float() * _spread(node, scale, x).float()).to(dtype)


@rule("DynamicQuantizeLinear")
def quantize_dynamically(node: Node, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = _codes(-low / scale, torch.zeros_like(low), torch.uint8)
    return _codes(x / scale, zero, torch.uint8), scale, zero


def _by_row(factor: Tensor) -> Tensor:
    return along(factor, 0, 2) if factor.ndim == 1 else factor


@rule("MatMulInteger")
@in_float64
def integer_matmul(node: Node, a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None) -> Tensor:
    left = a.double() if a_zero is None else a.double() - _by_row(a_zero)
    return torch.matmul(left, b.double() if b_zero is None else b.double() - b_zero).long().int()


@rule("ConvInteger")
@in_float64
def integer_conv(node: Node, x: Tensor, w: Tensor, x_zero: Tensor = None, w_zero: Tensor = None) -> Tensor:
    filters = w.double() if w_zero is None else w.double() - along(w_zero, 0, w.ndim)
    return conv(node, x.double() if x_zero is None else x.double() - x_zero, filters).round().long().int()


@rule("QLinearMatMul")
@in_float64
def quantized_matmul(node: Node, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    factor = _by_row(a_scale).double() * b_scale.double() / _by_row(scale).double()
    return _codes(integer_matmul(node, a, b, a_zero, b_zero).double() * factor, _by_row(zero), zero.dtype)


@rule("QLinearConv")
@in_float64
def quantized_conv(node: Node, *operands: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero = operands[:8]
    bias = operands[8] if operands[8:] else None
    sums = integer_conv(node, x, w, x_zero, w_zero).double()
    sums = sums if bias is None else sums + along(bias, 1, x.ndim)
    return _codes(sums * along(x_scale.double() * w_scale.double() / scale.double(), 1, x.ndim), zero, zero.dtype)
