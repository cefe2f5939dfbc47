"""Arithmetic, element by element."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from ulpine.engine.ir import build, elementary
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.build import FAN_IN, pointwise
from ulpine.engine.ir.scalar import Literal, Scalar, apply, checked, where
from ulpine.engine.ir.tensor import FLOAT, Constant, Tensor
from ulpine.engine.ir.types import UnsupportedError
from ulpine.engine.lowering.rule import Op, rule
from ulpine.numerics.formats import format_of

DIVIDED_BY_ZERO = "an integer is divided by zero"
_LARGEST_DIVISOR = 2.0**126  # a GPU multiplies by the reciprocal, which beyond this is subnormal and becomes zero


def _divide(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(b, Literal) and 0 < abs(b.value) <= _LARGEST_DIVISOR:
        return a / b
    if a.kind == "f32":
        scale = where(fn.absolute(b) > _LARGEST_DIVISOR, Literal("f32", 0.25), 1)
        return (a * scale) / (b * scale)
    return checked(a / where(b.equals(0), 1, b), ~b.equals(0), DIVIDED_BY_ZERO)  # a literal zero would not compile


def _whole_power(x: Scalar, y: Scalar) -> Scalar:
    return checked(elementary.whole_power(x, y), ~x.equals(0) | (y >= 0), DIVIDED_BY_ZERO)


def _sign(x: Scalar) -> Scalar:
    return where(x > 0, Literal(x.kind, 1), x if x.kind[0] == "u" else where(x < 0, -1, x))


_PLAIN: dict[str, Callable[..., Scalar]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Neg": operator.neg,
    "Abs": fn.absolute,
    "Sign": _sign,
    "Erf": lambda x: fn.erf(x.to("f32")).to(x.kind),
}
_OF_FLOATS: dict[str, Callable[..., Scalar]] = {
    "Floor": fn.floor,
    "Ceil": lambda x: apply("ceil({})", x),
    "Round": fn.nearest,
    "Sqrt": fn.sqrt,
    "Reciprocal": lambda x: 1 / x,
    "Exp": elementary.exp,
    "Expm1": elementary.expm1,
    "Log": elementary.log,
    "Log1p": elementary.log1p,
    "Sin": elementary.sin,
    "Cos": elementary.cos,
    "Tan": elementary.tan,
    "Asin": elementary.asin,
    "Acos": elementary.acos,
    "Atan": elementary.atan,
    "Sinh": elementary.sinh,
    "Cosh": elementary.cosh,
    "Asinh": elementary.asinh,
    "Acosh": elementary.acosh,
    "Atanh": elementary.atanh,
}


def aligned(op: Op) -> list[Tensor]:
    """The operands, ready to broadcast. Up to opset 6, `axis` says where the second one's axes start."""
    if not op.attr("broadcast") or op.attr("axis") is None:
        return op.tensors
    trailing = op[0].rank - op.attr("axis") - op[1].rank
    return [op[0], build.reshape(op[1], op[1].shape + (1,) * trailing)]


@rule(*_PLAIN)
def plain(op: Op) -> Tensor:
    if len({tensor.kind for tensor in op.tensors}) > 1:
        raise ValueError(f"its types differ: {' and '.join(str(tensor.dtype) for tensor in op.tensors)}")
    return pointwise(_PLAIN[op.node.op], *aligned(op))


def real(x: Tensor) -> Tensor:
    """An operand that must be of floats."""
    if x.kind != "f32":
        raise ValueError(f"it takes floats, not {x.dtype}")
    return x


@rule(*_OF_FLOATS)
def real_function(op: Op) -> Tensor:
    return pointwise(_OF_FLOATS[op.node.op], real(op[0]))


def combined(combine: Callable[[Scalar, Scalar], Scalar], operands: Sequence[Tensor]) -> Tensor:
    """Any number of operands folded into one. Floats give float32."""
    if len(operands) > FAN_IN:
        return combined(
            combine, [combined(combine, operands[at : at + FAN_IN]) for at in range(0, len(operands), FAN_IN)]
        )
    return pointwise(lambda *xs: reduce(combine, xs), *operands, dtype=FLOAT if operands[0].kind == "f32" else None)


@rule("Sum", "Min", "Max")
def variadic(op: Op) -> Tensor:
    combine = {"Sum": operator.add, "Min": fn.minimum, "Max": fn.maximum}[op.node.op]
    return as_type(combined(combine, op.tensors), op[0])


@rule("Mean")
def mean(op: Op) -> Tensor:
    return pointwise(lambda total: total / len(op.tensors), combined(operator.add, op.tensors), dtype=op[0].dtype)


def as_type(x: Tensor, like: Tensor) -> Tensor:
    """A result that was computed in a wider type, in the declared one."""
    return x if x.dtype == like.dtype else pointwise(lambda value: value.to(like.kind), x, dtype=like.dtype)


@rule("Clip")
def clip(op: Op) -> Tensor:
    def bound(index: int, name: str, sign: int) -> Tensor:
        end = format_of(op[0].dtype).largest if op[0].kind == "f32" else np.inf
        given = op.optional(index)
        return build.full((), op[0].dtype, op.attr(name, sign * end)) if given is None else build.reshape(given, ())

    return pointwise(fn.clamp, op[0], bound(1, "min", -1), bound(2, "max", 1))


@rule("Mod")
def modulo(op: Op) -> Tensor:
    def formula(a: Scalar, b: Scalar) -> Scalar:
        # Vulkan leaves the remainder of negative integers undefined.
        rest = elementary.remainder(a, b) if a.kind == "f32" else a - _divide(a, b) * b
        if op.attr("fmod") or a.kind[0] == "u":
            return rest
        floored = where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
        return fn.with_sign(floored, b) if a.kind == "f32" else floored

    return pointwise(formula, op[0], op[1])


@rule("Pow")
def power(op: Op) -> Tensor:
    base, exponent = aligned(op)
    if isinstance(exponent, Constant) and exponent.size == 1 and exponent.value.item() in (1, 2, 3, 4):
        times = int(exponent.value.item())
        return pointwise(lambda x, _: reduce(operator.mul, [x] * times), base, exponent)
    if base.kind == "f32":
        return pointwise(lambda x, y: elementary.power(x, y.to("f32")), base, exponent)
    if exponent.kind == "f32":
        raise UnsupportedError("an integer to a fractional power, whose truncation float32 could tip")
    return pointwise(_whole_power, base, exponent)
