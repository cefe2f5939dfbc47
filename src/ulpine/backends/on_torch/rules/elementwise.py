"""Arithmetic, comparisons and casts."""

from __future__ import annotations

from functools import reduce

import torch

from ulpine.backends.on_torch.reader import Node, Tensor, torch_type
from ulpine.backends.on_torch.rule import in_float64, plain, rule

plain("Abs", torch.abs)
plain("Neg", torch.neg)
plain("Sign", lambda x: torch.where(x != x, x, torch.sign(x)))  # PyTorch's sign of NaN is 0
plain("Floor", torch.floor)
plain("Ceil", torch.ceil)
plain("Round", torch.round)
plain("Reciprocal", torch.reciprocal)
plain("Sqrt", torch.sqrt)
plain("Exp", torch.exp)
plain("Expm1", torch.expm1)
plain("Log", torch.log)
plain("Log1p", torch.log1p)
plain("Erf", torch.erf)
plain("Sin", torch.sin)
plain("Cos", torch.cos)
plain("Tan", torch.tan)
plain("Asin", torch.asin)
plain("Acos", torch.acos)
plain("Atan", torch.atan)
plain("Sinh", torch.sinh)
plain("Cosh", torch.cosh)
plain("Tanh", torch.tanh)
plain("Asinh", torch.asinh)
plain("Acosh", torch.acosh)
plain("Atanh", torch.atanh)

plain("Add", torch.add)
plain("Sub", torch.sub)
plain("Mul", torch.mul)
plain("Div", lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"))
plain("Min", lambda *terms: reduce(torch.minimum, terms))
plain("Max", lambda *terms: reduce(torch.maximum, terms))
plain("Sum", lambda *terms: reduce(torch.add, terms), wide=True)
plain("Mean", lambda *terms: reduce(torch.add, terms) / len(terms), wide=True)

plain("Equal", torch.eq)
plain("Less", torch.lt)
plain("LessOrEqual", torch.le)
plain("Greater", torch.gt)
plain("GreaterOrEqual", torch.ge)
plain("Not", torch.logical_not)
plain("And", torch.logical_and)
plain("Or", torch.logical_or)
plain("Xor", torch.logical_xor)
plain("BitwiseNot", torch.bitwise_not)
plain("BitwiseAnd", torch.bitwise_and)
plain("BitwiseOr", torch.bitwise_or)
plain("BitwiseXor", torch.bitwise_xor)
plain("IsNaN", torch.isnan)
plain("Where", torch.where)
plain("CastLike", lambda x, like: x.to(like.dtype))


@rule("Pow")
def power(node: Node, x: Tensor, exponent: Tensor) -> Tensor:
    if x.dtype == exponent.dtype or not (x.is_floating_point() or exponent.is_floating_point()):
        return torch.pow(x, exponent).to(x.dtype)
    # PyTorch would round one operand to the other's type, so both go into one that holds them exactly.
    fits = exponent.element_size() <= 4 if exponent.is_floating_point() else (exponent.float().abs() < 2**24).all()
    if x.is_floating_point() and x.element_size() <= 4 and fits:
        return torch.pow(x.float(), exponent.float()).to(x.dtype)
    return _wide_power(x, exponent)


@in_float64
def _wide_power(x: Tensor, exponent: Tensor) -> Tensor:
    return torch.pow(x.double(), exponent.double()).to(x.dtype)


@rule("Mod")
def modulo(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return torch.fmod(a, b) if node.attr("fmod") else torch.remainder(a, b)


@rule("Clip")
def clip(node: Node, x: Tensor, low: Tensor = None, high: Tensor = None) -> Tensor:
    low, high = node.attr("min", low), node.attr("max", high)
    return x if low is None and high is None else torch.clamp(x, low, high).reshape(x.shape)


@rule("BitShift")
def bit_shift(node: Node, x: Tensor, bits: Tensor) -> Tensor:
    return x << bits if node.attr("direction") == "LEFT" else x >> bits


@rule("IsInf")
def is_infinite(node: Node, x: Tensor) -> Tensor:
    above = torch.isposinf(x) & bool(node.attr("detect_positive", 1))
    return above | (torch.isneginf(x) & bool(node.attr("detect_negative", 1)))


@rule("Cast")
def cast(node: Node, x: Tensor) -> Tensor:
    return x.to(torch_type(node.attr("to")))


@rule("BitCast")
def bit_cast(node: Node, x: Tensor) -> Tensor:
    return x.view(torch_type(node.attr("to")))
