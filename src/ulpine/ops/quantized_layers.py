"""ONNX Runtime's QLinear operators: a float operator's own record, between a dequantisation and a quantisation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops import compute
from ulpine.ops.arguments import declared, error_of
from ulpine.ops.node import Node
from ulpine.ops.quantize import quantized, real, scales
from ulpine.ops.record import Call, Case, Errors, Result, operator
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, broadcastable, filled, some_axis, some_shape

_MICROSOFT = "com.microsoft"
# Kernels fold the scales into one ratio and multiply codes and zero points by it apart, so three roundings fall on the
# size of each and not of their difference.
_ROUNDINGS = 3


def float_node(node: Node) -> Node:
    """The standard operator that a QLinear one applies."""
    attrs = {"axis": -1, **node.attrs} if node.op == "QLinearSoftmax" else node.attrs  # whichever opset it follows
    return replace(node, op=node.op.removeprefix("QLinear"), domain="", opset=attrs.get("opset", 19), attrs=attrs)


def _layer(call: Call, inputs: Sequence[int], output: int) -> Result:
    """`inputs` are where the codes stand, each before its scale and zero point. `output` is where their scale does."""
    node, channels_last = float_node(call.node), bool(call.attr("channels_last"))

    def apply(operands: Sequence[Array]) -> Result:
        return compute(Call(node, list(map(to_front, operands)), [np.dtype(np.float32)] * len(operands)))[0]

    def to_front(x: Array) -> Array:
        return np.moveaxis(x, -1, 1) if channels_last else x

    def in_steps(y: Array | float) -> Array:
        steps = np.broadcast_to(y, inner.value.shape) / real(call, output).reshape(())
        return np.asarray(np.moveaxis(steps, 1, -1) if channels_last else steps)

    def carried(errors: Sequence[Array]) -> Array:
        if inner.spread:
            return inner.spread(list(map(to_front, errors)))
        ends = (apply([x + sign * error for x, error in zip(reals, errors, strict=True)]) for sign in (1, -1))
        return np.asarray(np.maximum(*(np.abs(end.value - inner.value) for end in ends)))

    def slack(rounding: Rounding) -> Array:
        sizes = [(np.abs(real(call, i)) + np.abs(real(call, i + 2))) * np.abs(real(call, i + 1)) for i in inputs]
        inherited = carried([_ROUNDINGS * rounding.u * size for size in sizes])
        return np.abs(in_steps(inner.allowance(rounding) + inherited + _ROUNDINGS * rounding.u * np.abs(inner.value)))

    def spread(errors: Errors) -> Array:
        moved = [np.broadcast_to(error_of(errors, i), real(call, i).shape) * real(call, i + 1) for i in inputs]
        return np.abs(in_steps(carried(moved)))

    reals = [np.asarray((real(call, i) - real(call, i + 2)) * real(call, i + 1)) for i in inputs]
    inner = apply(reals)
    return quantized(
        in_steps(inner.value), real(call, output + 1).reshape(()), declared(call, inputs[0]), slack, spread
    )


def _parameters(rng: Rng, dtype: type) -> list[Array]:
    return [scales(rng), filled(rng, [], dtype)]


def _cases(operands: int, rng: Rng) -> Iterator[Case]:
    for dtype in (np.uint8, np.int8):
        shape = some_shape(rng, 4, 4)
        inputs: list[Array] = []
        for size in (shape, broadcastable(rng, shape))[:operands]:
            inputs += [filled(rng, size, dtype), *_parameters(rng, dtype)]
        inputs += _parameters(rng, dtype)
        yield Case(inputs, constant=tuple(index for index in range(len(inputs)) if index not in (0, 3)[:operands]))


def _pool_cases(windowed: bool, rng: Rng) -> Iterator[Case]:
    for case in _cases(1, rng):
        window = {"kernel_shape": [2, 3], "strides": [between(rng, 1, 2)] * 2, "pads": [1] * 4} if windowed else {}
        yield replace(case, attrs={"channels_last": between(rng, 0, 1), **window})


def _softmax_cases(rng: Rng) -> Iterator[Case]:
    for opset, case in zip((11, 13), _cases(1, rng), strict=True):
        x = np.asarray(case.inputs[0])
        output = [np.array(1 / 256, np.float32), np.array(np.iinfo(x.dtype).min, x.dtype)]
        for axis in ({"axis": some_axis(rng, 4)}, {}):
            yield replace(case, inputs=[*case.inputs[:3], *output], attrs={**axis, "opset": opset})


@operator("QLinearSoftmax", domain=_MICROSOFT, cases=_softmax_cases)
@operator("QLinearSigmoid", "QLinearLeakyRelu", domain=_MICROSOFT, cases=partial(_cases, 1))
@operator("QLinearGlobalAveragePool", domain=_MICROSOFT, cases=partial(_pool_cases, False))
@operator("QLinearAveragePool", domain=_MICROSOFT, cases=partial(_pool_cases, True))
def unary(call: Call) -> Result:
    return _layer(call, [0], 3)


@operator("QLinearAdd", "QLinearMul", domain=_MICROSOFT, cases=partial(_cases, 2))
def binary(call: Call) -> Result:
    return _layer(call, [0, 3], 6)


def _concat_cases(rng: Rng) -> Iterator[Case]:
    shape, inputs = some_shape(rng), _parameters(rng, np.uint8)
    for _ in range(between(rng, 2, 3)):
        inputs += [filled(rng, shape, np.uint8), *_parameters(rng, np.uint8)]
    constant = tuple(index for index in range(len(inputs)) if index % 3 != 2)
    yield Case(inputs, {"axis": some_axis(rng, len(shape))}, constant)


@operator("QLinearConcat", domain=_MICROSOFT, cases=_concat_cases)
def concat(call: Call) -> Result:
    return _layer(call, range(2, len(call.values), 3), 0)
