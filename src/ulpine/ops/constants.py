"""Operators that make a tensor from attributes, shapes or a few scalars."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from ulpine.numerics.formats import Array, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import axis_of, bounded, declared, delivered, required, type_attr
from ulpine.ops.record import Call, Case, Result, Value, operator
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, filled, int64s, some_axis, some_shape, tensors

_LITERAL_TYPES = {"float": np.float32, "int": np.int64, "string": object}


def _constant_cases(rng: Rng) -> Iterator[Case]:
    yield Case([], {"value": filled(rng, some_shape(rng))})
    yield Case([], {"value_ints": some_shape(rng)})
    yield Case([], {"value_float": float(rng.random())})


@operator("Constant", cases=_constant_cases)
def constant(call: Call) -> Result:
    ((name, value),) = call.node.attrs.items()
    if name in ("value", "sparse_value"):  # a sparse attribute is made dense as it is read
        return Result(value)
    return Result(np.array(value, _LITERAL_TYPES[name.removeprefix("value_").removesuffix("s")]))


def _constant_of_shape_cases(rng: Rng) -> Iterator[Case]:
    yield Case([int64s(some_shape(rng))])
    for dtype in (np.float32, np.int32):
        yield Case([int64s(some_shape(rng))], {"value": filled(rng, [1], dtype)})


@operator("ConstantOfShape", cases=_constant_of_shape_cases)
def constant_of_shape(call: Call) -> Result:
    fill = np.asarray(call.attr("value", np.zeros(1, np.float32)))
    return Result(np.full(bounded(required(call, 0, "shape")), fill.reshape(()), fill.dtype))


def _shape_cases(rng: Rng) -> Iterator[Case]:
    yield Case([filled(rng, some_shape(rng))])
    for x in tensors(rng):
        yield Case([x], {"start": between(rng, -5, 2), "end": between(rng, -2, 5)})


@operator("Shape", cases=_shape_cases)
def shape(call: Call) -> Result:
    return Result(int64s(call.values[0].shape[call.attr("start") : call.attr("end")]), spread=lambda _: np.zeros(()))


@operator("Size", cases=lambda rng: (Case([x]) for x in tensors(rng, 0)))
def size(call: Call) -> Result:
    return Result(int64s(call.values[0].size), spread=lambda _: np.zeros(()))


def _range_cases(rng: Rng) -> Iterator[Case]:
    for sign in (1, -1):
        start, count, delta = between(rng, -9, 9), between(rng, 1, 40), sign * between(rng, 1, 4)
        yield Case([int64s(value) for value in (start, start + count * delta, delta)])
        step = sign * rng.uniform(0.1, 2)
        yield Case([np.array(value, np.float32) for value in (start, start + (count - 0.5) * step, step)])


@operator("Range", cases=_range_cases)
def arange(call: Call) -> Result:
    start, limit, delta = (call[index].item() for index in range(3))
    dtype = declared(call, 0)
    if not is_float(dtype):
        (count,) = bounded([max(-((start - limit) // delta), 0)])
        return Result((start + delta * np.arange(count, dtype=np.int64)).astype(dtype))
    return _float_range(start, limit, delta, np.float64 if dtype == np.float64 else np.float32)


def _float_range(start: float, limit: float, delta: float, rounded: Callable[[float], Any]) -> Result:
    # The count is a ceiling, so it can depend on whether the difference and the quotient under it are rounded.
    span = float(rounded(limit - start))
    counts = [max(math.ceil(steps), 0) for steps in (rounded(span / delta), span / delta, (limit - start) / delta)]
    fewest, count, most = min(counts), counts[0], max(counts)
    index = np.arange(*bounded([most]), dtype=np.float64)
    values = start + delta * index

    def slack(rounding: Rounding) -> Array:
        taken = index if fewest == most else np.array(most)  # one bound for all, where the length is open
        # The operator's own function body adds `delta` over and over, and those roundings can all fall one way.
        drifts = rounding.lenient and not rounding.accumulator.holds(values)
        additions = taken * rounding.accumulator.u if drifts else 0
        return np.asarray((2 * rounding.u + additions) * (abs(start) + abs(delta) * taken))

    def choose(outputs: Sequence[Value]) -> Array:
        got = delivered(outputs, 0)
        return values[: count if got is None else min(max(got.size, fewest), most)]

    return Result(values[:count], slack, choose=None if fewest == most else choose)


def _eye_cases(rng: Rng) -> Iterator[Case]:
    for x in tensors(rng, 2, 2):
        yield Case([x], {"k": between(rng, -3, 3)})
    yield Case([filled(rng, some_shape(rng, 2, 2))], {"dtype": TensorProto.INT64})


@operator("EyeLike", cases=_eye_cases)
def eye_like(call: Call) -> Result:
    rows, columns = call.values[0].shape
    dtype = type_attr(call, "dtype", declared(call, 0))
    return Result(np.eye(rows, columns, call.attr("k", 0)).astype(dtype), dtype=dtype)


def _one_hot_cases(rng: Rng) -> Iterator[Case]:
    for negative in (False, True):
        depth = between(rng, 2, 7)
        indices = rng.integers(-depth if negative else 0, depth + 2, some_shape(rng, 1, 3))
        yield Case([indices, int64s(depth), filled(rng, [2])], {"axis": some_axis(rng, indices.ndim + 1)}, (1, 2))


@operator("OneHot", cases=_one_hot_cases)
def one_hot(call: Call) -> Result:
    indices, depth, off_on = call[0].astype(np.int64), int(call[1].item()), call.values[2]
    bounded([*indices.shape, depth])
    if call.opset >= 11:  # before that a negative index is out of range
        indices = np.where(indices < 0, indices + depth, indices)
    hot = indices[..., None] == np.arange(depth)
    hot = np.moveaxis(hot, -1, axis_of(call.attr("axis", -1), hot.ndim))
    return Result(np.where(hot, off_on[1:], off_on[:1]), dtype=declared(call, 2))
