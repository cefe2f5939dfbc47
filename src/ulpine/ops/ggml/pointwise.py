"""Operators that take each element by itself: arithmetic, activations and gated units."""

from __future__ import annotations

import operator as python
from collections.abc import Callable, Sequence

import numpy as np

from ulpine.numerics.formats import FLOAT16, Array
from ulpine.ops import activations, curves
from ulpine.ops.arguments import in_range
from ulpine.ops.curves import Curve
from ulpine.ops.ggml.table import kernel_of, operator
from ulpine.ops.record import Call, Result
from ulpine.ops.term import Term, constant, operand
from ulpine.ops.traits import Trait
from ulpine.ops.transcendental import COS, SIN
from ulpine.ops.undefined import has_nan, open_where


def _exact(function: Callable[[Array], Array]) -> Curve:
    return Curve(function, lambda x, y, r: 0.0)


_BINARY = {"ADD": python.add, "ADD1": python.add, "SUB": python.sub, "MUL": python.mul, "DIV": python.truediv}
_PLAIN = {"SQR": _exact(np.square), "SQRT": curves.SQRT, "LOG": curves.LOG, "SIN": SIN, "COS": COS}
_UNARY = {
    "ABS": _exact(np.abs),
    "SGN": _exact(np.sign),
    "NEG": _exact(np.negative),
    "STEP": _exact(lambda x: np.asarray(x > 0, np.float64)),
    "FLOOR": _exact(np.floor),
    "CEIL": _exact(np.ceil),
    "TRUNC": _exact(np.trunc),
    "ROUND": _exact(lambda x: np.asarray(np.trunc(x + np.copysign(0.5, x)))),
    "TANH": curves.TANH,
    "ELU": activations.exponential_linear(1),
    "RELU": activations.clipped(0, np.inf),
    "SIGMOID": curves.SIGMOID,
    "GELU": activations.GELU_TANH,
    "GELU_ERF": activations.GELU,
    "GELU_QUICK": activations.swish(float(np.float32(1.702))),
    "SILU": activations.swish(1),
    "HARDSWISH": activations.HARD_SWISH,
    "HARDSIGMOID": activations.hard_sigmoid(1 / 6, 0.5),
    "EXP": curves.EXP,
    "EXPM1": Curve(np.expm1, lambda x, y, r: curves.EXP.slack(x, y + 1, r)),  # as exp(x) − 1
    "SOFTPLUS": activations.SOFTPLUS,
}
_GATES = {"REGLU": "RELU", "GEGLU": "GELU", "SWIGLU": "SILU", "GEGLU_ERF": "GELU_ERF", "GEGLU_QUICK": "GELU_QUICK"}
# The processor looks these up in a table, by the argument in float16.
TABLED = ("GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK")


def family_of(op: str) -> str:
    """The one operator that several are to ggml, which tells them apart by a parameter."""
    return "UNARY" if op in (*_UNARY, "XIELU") else "GLU" if op in (*_GATES, "SWIGLU_OAI") else ""


def repeated(x: Array, shape: Sequence[int]) -> Array:
    """ggml broadcasts by repeating a tensor from end to end."""
    if any(whole % max(own, 1) for own, whole in zip(x.shape, shape, strict=True)):
        raise ValueError(f"{x.shape} cannot be repeated to {tuple(shape)}")
    times = [1 if own <= 1 else whole // own for own, whole in zip(x.shape, shape, strict=True)]
    return np.broadcast_to(np.tile(x, times) if max(times) > 1 else x, shape)


def with_float16_error(x: Term, roundings: int = 1) -> Term:
    error = roundings * FLOAT16.u * np.maximum(np.abs(x.value), FLOAT16.tiny)
    return Term(x.value, (x,), lambda own: own, lambda _: error)


def _curve(call: Call, curve: Curve, x: Term) -> Term:
    return with_float16_error(curve(with_float16_error(x))) if kernel_of(call).arithmetic.steps == "table" else curve(x)


def _open_at_nan(y: Term, *operands: Term) -> Result:
    """ggml does not say that a NaN survives an activation."""
    spoilt = [np.isnan(x.value) for x in operands if has_nan(x.value)]
    return open_where(y.result(), np.logical_or.reduce(spoilt)) if spoilt else y.result()


@operator("ADD", "ADD1", "SUB", sources=2, traits=Trait.ADDS)
@operator("MUL", "DIV", sources=2, traits=Trait.SCALES)
def binary(call: Call) -> Result:
    a = operand(call, 0)
    y: Term = _BINARY[call.node.op](a, operand(call, 1).moved(lambda x: repeated(x, a.value.shape)))
    return y.result()


@operator("ADD_ID", sources=3)
def add_rows(call: Call) -> Result:
    a, table = operand(call, 0), operand(call, 1)[0, 0]
    return (a + table[in_range(call.tensor(2)[0], len(table.value))].reshape(*a.value.shape)).result()


@operator("SCALE", parameters="scale:f bias:f", traits=Trait.SCALES)
def scale(call: Call) -> Result:
    y = operand(call, 0) * constant(call.attr("scale", 1.0))
    return (y + constant(bias) if (bias := call.attr("bias", 0)) else y).result()


@operator(*_PLAIN)
@operator(*_UNARY, parameters="_:i")
def unary(call: Call) -> Result:
    x = operand(call, 0)
    return _open_at_nan(_curve(call, (_PLAIN | _UNARY)[call.node.op], x), x)


@operator("XIELU", parameters="_:i alpha_n:f alpha_p:f beta:f eps:f")
def expanded_elu(call: Call) -> Result:
    x = operand(call, 0)
    above = x * x * constant(call.attr("alpha_p"))
    below = (_UNARY["EXPM1"](activations.clipped(-np.inf, call.attr("eps"))(x)) - x) * constant(call.attr("alpha_n"))
    either = above.where(x.value > 0, 0) + below.where(x.value <= 0, 0)
    return _open_at_nan(either + x * constant(call.attr("beta")), x)


@operator("LEAKY_RELU", parameters="slope:f")
def leaky_relu(call: Call) -> Result:
    return activations.leaky_relu(call.attr("slope", 0.0)).result(call[0])


@operator("CLAMP", parameters="min:f max:f")
def clamp(call: Call) -> Result:
    return activations.clipped(call.attr("min", -np.inf), call.attr("max", np.inf)).result(call[0])


def _halves(call: Call) -> tuple[Term, Term]:
    """What passes through the activation, and what multiplies that."""
    x = operand(call, 0)
    if call.has(1):
        return x, operand(call, 1).reshape(*x.value.shape)
    half = x.value.shape[3] // 2
    return (x[..., half:], x[..., :half]) if call.attr("swapped", 0) else (x[..., :half], x[..., half:])


@operator(*_GATES, sources=2, parameters="_:i swapped:i")
def gated(call: Call) -> Result:
    x, other = _halves(call)
    return _open_at_nan(_curve(call, _UNARY[_GATES[call.node.op]], x) * other, x)


@operator("SWIGLU_OAI", sources=2, parameters="_:i swapped:i alpha:f limit:f")
def clamped_swiglu(call: Call) -> Result:
    (x, other), limit = _halves(call), call.attr("limit", np.inf)
    gate = activations.swish(call.attr("alpha", 1.0))(activations.clipped(-np.inf, limit)(x))
    return _open_at_nan(gate * (activations.clipped(-limit, limit)(other) + constant(1)), x, other)
