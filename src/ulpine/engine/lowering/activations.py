"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from ulpine.engine.ir import elementary
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.build import pointwise
from ulpine.engine.ir.scalar import Scalar, where
from ulpine.engine.ir.tensor import Tensor
from ulpine.engine.ir.types import UnsupportedError
from ulpine.engine.lowering.elementwise import real
from ulpine.engine.lowering.rule import Op, rule


def _ramp(x: Scalar, slope: float, offset: float) -> Scalar:
    return fn.clamp(x * slope + offset, 0, 1)


def gelu(x: Scalar, approximate: str) -> Scalar:
    if approximate == "tanh":  # (1 + tanh z)/2 is sigmoid(2z), which keeps its lower tail
        return x * fn.sigmoid((x + 0.044715 * x * x * x) * math.sqrt(8 / math.pi))
    return x * fn.normal_distribution(x)


def _shrink(x: Scalar, limit: float, bias: float) -> Scalar:
    real = x.to("f32")
    return where(real < -limit, real + bias, where(real > limit, real - bias, 0)).to(x.kind)


# Each formula, with its parameters' names and defaults.
_ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], dict[str, float | str]]] = {
    "Relu": (lambda x: fn.maximum(x, 0), {}),
    "Tanh": (fn.tanh, {}),
    "Sigmoid": (fn.sigmoid, {}),
    "Softplus": (elementary.softplus, {}),
    "Softsign": (lambda x: x / (1 + fn.absolute(x)), {}),
    "Mish": (lambda x: x * fn.tanh(elementary.softplus(x)), {}),
    "HardSwish": (lambda x: x * _ramp(x, 1 / 6, 0.5), {}),
    "HardSigmoid": (_ramp, {"alpha": 0.2, "beta": 0.5}),
    "Gelu": (gelu, {"approximate": "none"}),
    "Swish": (lambda x, alpha: x * fn.sigmoid(x * alpha), {"alpha": 1}),
    "LeakyRelu": (lambda x, alpha: where(x < 0, x * alpha, x), {"alpha": 0.01}),
    "ThresholdedRelu": (lambda x, alpha: where(x > alpha, x, 0), {"alpha": 1}),
    "Elu": (lambda x, alpha: where(x < 0, alpha * elementary.expm1(x), x), {"alpha": 1}),
    "Celu": (lambda x, alpha: where(x < 0, alpha * elementary.expm1(x / alpha), x), {"alpha": 1}),
    "Selu": (
        lambda x, alpha, gamma: gamma * where(x < 0, alpha * elementary.expm1(x), x),
        {"alpha": 1.6732632, "gamma": 1.050701},
    ),
    "Shrink": (_shrink, {"lambd": 0.5, "bias": 0}),
}


def named(name: str, parameters: Iterable[float] = ()) -> Callable[[Scalar], Scalar]:
    """An activation inside another operator. Parameters that are not given keep their defaults."""
    known = {op.lower(): entry for op, entry in _ACTIVATIONS.items()}
    known["clip"] = fn.clamp, {"min": -math.inf, "max": math.inf}
    if name.lower() not in known:
        raise UnsupportedError(f"the activation {name}")
    formula, defaults = known[name.lower()]
    given = iter(parameters)
    values = [next(given, default) for default in defaults.values()]
    return lambda x: formula(x, *values)


def _formula(op: Op, name: str) -> Callable[[Scalar], Scalar]:
    return named(name, [op.attr(*item) for item in _ACTIVATIONS[name][1].items()])


@rule(*_ACTIVATIONS)
def activation(op: Op) -> Tensor:
    if op.node.op == "Shrink" and op[0].kind != "f32" and op[0].dtype.itemsize > 2:
        raise UnsupportedError("integers that float32 cannot hold")
    return pointwise(_formula(op, op.node.op), op[0] if op.node.op in ("Relu", "Shrink") else real(op[0]))


@rule("SwiGLU", "GeGLU")
def gated_linear(op: Op) -> Tensor:
    gate = _formula(op, "Swish" if op.node.op == "SwiGLU" else "Gelu")
    return pointwise(lambda a, b: gate(a) * b, op[0], op[1])


@rule("PRelu")
def parametric_relu(op: Op) -> Tensor:
    return pointwise(lambda x, slope: where(x < 0, x * slope, x), op[0], op[1])
