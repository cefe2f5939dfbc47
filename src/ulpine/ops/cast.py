"""Conversions between types. A cast rounds by itself, so its result must be matched exactly."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np
from onnx import helper

from ulpine.numerics.formats import FLOAT32, Array, DType, converted, format_of, is_float, widen
from ulpine.ops.arguments import declared, error_of, nearest, observed, type_attr
from ulpine.ops.record import Call, Case, Errors, Result, Value, operator
from ulpine.ops.specimens import Rng, filled, some_shape


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and highest finite values of a numeric type."""
    if is_float(dtype):
        return -format_of(dtype).largest, format_of(dtype).largest
    info = ml_dtypes.iinfo(dtype)
    return float(info.min), float(info.max)


def to_float(x: Array, dtype: DType, saturate: bool = True) -> Array:
    """`x` rounded to a float type. Only types of one byte saturate, and those with no NaN always do."""
    if dtype.itemsize > 1:
        return converted(x if x.dtype.kind in "biuf" else x.astype(np.float32), dtype)
    wide = x.astype(np.float64)
    return np.asarray(np.clip(wide, *limits(dtype)) if saturate else wide).astype(dtype)


def _to_power_of_two(x: Array, dtype: DType, saturate: bool, mode: str) -> Array:
    """Rounds to float8e8m0, which holds the powers of two from 2⁻¹²⁷ to 2¹²⁷ and NaN."""
    lowest, highest = 2.0**-127, 2.0**127
    size = np.abs(x.astype(np.float64))
    fraction, exponent = np.frexp(np.clip(size, lowest, highest))
    upward = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[mode]
    lost = np.isnan(size) if saturate else ~((size >= lowest) & (size <= highest))
    return np.where(lost, 255, exponent + 126 + upward).astype(np.uint8).view(dtype)


def _parsed(texts: Array, dtype: DType) -> Array:
    def number(text: str) -> float:
        return int(text) if not is_float(dtype) and text.strip().lstrip("+-").isdigit() else float(text)

    return np.array([number(text) for text in texts.flat]).reshape(texts.shape)


def _reads_as(text: str, number: float) -> bool:
    try:
        read = float(text)
    except ValueError:
        return False
    return math.isclose(read, number, rel_tol=1e-5) or (math.isnan(read) and math.isnan(number))


def _as_text(x: Array) -> Result:
    plain = x.astype(np.float32 if is_float(x.dtype) else np.int64) if x.dtype.kind in "Vb" else x
    texts = plain.astype(str).astype(object)
    if not is_float(x.dtype):
        return Result(texts)

    def choose(outputs: Sequence[Value]) -> Array:
        """The number of digits is open: any text that reads back to six of them, as C prints by default, will do."""
        got = observed(outputs, 0, x.shape)
        if got is None or got.dtype.kind not in "OU":
            return texts
        return np.where(np.vectorize(_reads_as, [bool])(got, widen(x)), got, texts)

    return Result(texts, choose=choose)


def _as_float(x: Array, dtype: DType, call: Call) -> Result:
    saturate = bool(call.attr("saturate", 1))
    if dtype.name == "float8_e8m0fnu":
        value = _to_power_of_two(x, dtype, saturate, call.attr("round_mode", "up"))
        return _except(np.signbit(x.astype(np.float64)), value)
    value = to_float(x, dtype, saturate)
    if saturate and call.opset < 24 and dtype.name.endswith("fnuz") and np.isinf(widen(x)).any():
        # These opsets make an infinity NaN, and runtimes apply the later rule, which saturates it, to all of them.
        return _except(np.isinf(widen(x)), value)
    if format_of(dtype).bits >= FLOAT32.bits or x.itemsize < 4 or x.dtype == np.float32:
        return Result(value, dtype=dtype)

    def choose(outputs: Sequence[Value]) -> Array:
        """Processors reach the narrow types by way of float32, which can tip a near tie the other way."""
        twice = to_float(x.astype(np.float32), dtype, saturate)
        return nearest(observed(outputs, 0, x.shape), (value, twice))

    return Result(value, dtype=dtype, choose=choose)


def _as_integer(x: Array, dtype: DType) -> Result:
    if not is_float(x.dtype):
        return Result((x if x.dtype.kind in "biu" else x.astype(np.int8)).astype(dtype, copy=False))
    whole = np.trunc(widen(x))
    lowest, highest = limits(dtype)
    undefined = ~((whole >= lowest) & (whole < highest + 1))
    if dtype.kind in "iu":
        return _except(undefined, np.where(undefined, 0, whole).astype(dtype))
    # The specification names no rounding. For types under a byte, onnx truncates and ONNX Runtime takes the nearest.
    rounded = np.trunc(widen(x) + np.copysign(0.5, whole))
    slack = np.where(undefined | (rounded < lowest) | (rounded > highest), np.inf, np.abs(rounded - whole))
    # Out of range any value is right. That of ml_dtypes, which depends on its version, is what onnx's tests expect.
    return Result(np.asarray(whole).astype(dtype), lambda _: slack)


def _except(undefined: Array, value: Array) -> Result:
    """An exact result, but for the elements that the specification leaves undefined."""
    if not undefined.any():
        return Result(value, dtype=value.dtype)
    if not is_float(value.dtype):
        return Result(value, lambda _: np.where(undefined, np.inf, 0))

    def choose(outputs: Sequence[Value]) -> Array:
        got = observed(outputs, 0, value.shape)
        return value if got is None else np.where(undefined, got, widen(value))

    return Result(value, dtype=value.dtype, choose=choose)


def _as_bool(x: Array) -> Result:
    size = np.abs(x.astype(np.float64))

    def spread(errors: Errors) -> Array:
        error = error_of(errors, 0)
        return np.asarray((size <= error) & (error > 0), np.float64)

    return Result(size != 0, spread=spread)


def _as_declared(call: Call) -> Array:
    """The first operand as its declared type would hold it."""
    x: Array = call.values[0]
    return converted(x, declared(call, 0)) if is_float(x.dtype) else x


def _cast_to(call: Call, dtype: DType) -> Result:
    x = _as_declared(call)
    if x.dtype == dtype:
        return Result(x, dtype=dtype)
    if dtype.kind == "O":
        return _as_text(x)
    if x.dtype.kind in "OU":
        x = _parsed(x, dtype)
    if dtype.kind == "b":
        return _as_bool(x)
    return _as_float(x, dtype, call) if is_float(dtype) else _as_integer(x, dtype)


def _conversions(rng: Rng) -> Iterator[tuple[Array, DType]]:
    for target in (np.float16, np.int32, np.int64, np.bool_):
        yield 3 * filled(rng, some_shape(rng)), np.dtype(target)
    for source in (np.float16, np.int8, np.uint8, np.int64, np.bool_):
        yield filled(rng, some_shape(rng), source), np.dtype(np.float32)
    yield filled(rng, some_shape(rng), np.int32), np.dtype(np.int8)


def _cast_cases(rng: Rng) -> Iterator[Case]:
    for x, dtype in _conversions(rng):
        yield Case([x], {"to": helper.np_dtype_to_tensor_dtype(dtype)})


@operator("Cast", cases=_cast_cases)
def cast(call: Call) -> Result:
    return _cast_to(call, type_attr(call, "to"))


@operator("CastLike", cases=lambda rng: (Case([x, np.zeros(1, dtype)]) for x, dtype in _conversions(rng)))
def cast_like(call: Call) -> Result:
    return _cast_to(call, declared(call, 1))


def _bit_cast_cases(rng: Rng) -> Iterator[Case]:
    for source, target in ((np.float32, np.int32), (np.int8, np.uint8)):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(target))
        yield Case([filled(rng, some_shape(rng), source)], {"to": code}, opset=26)


@operator("BitCast", cases=_bit_cast_cases)
def bit_cast(call: Call) -> Result:
    x, dtype = _as_declared(call), type_attr(call, "to")
    if x.itemsize != dtype.itemsize:
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    return Result(x.view(dtype), dtype=dtype)
