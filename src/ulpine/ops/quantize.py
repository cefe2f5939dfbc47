"""Between real numbers and their quantised codes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ulpine.numerics.formats import BFLOAT16, FLOAT32, Array, DType, Format, converted, format_of, is_float, widen
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import axis_of, declared, error_of, is_power_of_two, nearest, observed, type_attr
from ulpine.ops.cast import limits, to_float
from ulpine.ops.record import Call, Case, Errors, Result, Value, operator
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, filled, some_axis, some_shape

_UINT8 = np.dtype(np.uint8)


def real(call: Call, index: int) -> Array:
    """An operand of any numeric type in float64. An omitted zero point is 0."""
    return converted(np.asarray(call.tensor(index)), np.float64) if call.has(index) else np.zeros(())


def scales(rng: Rng, *shape: int) -> Array:
    """Scales for cases, which put standard normal values across most of eight bits."""
    return np.asarray(rng.uniform(0.01, 0.04, shape), np.float32)


def _codes(steps: Array, zero: Array, dtype: DType) -> Array:
    return np.asarray(np.clip(np.rint(steps) + zero, *limits(dtype)))


def _flips(steps: Array, error: Array | float, zero: Array, dtype: DType) -> Array:
    """By how many codes the result can move when `steps` is off by `error`: mostly none. NaN has no code at all."""
    code = _codes(steps, zero, dtype)
    error = np.where(np.isinf(steps), 0, error)
    reach = np.maximum(_codes(steps + error, zero, dtype) - code, code - _codes(steps - error, zero, dtype))
    return np.where(np.isnan(reach), np.inf, reach)


def _halves_end(format: Format) -> float:
    """From this size on, a format holds no halves."""
    return 2.0 ** (format.bits - 1)


def _is_tie(steps: Array, format: Format) -> Array:
    """Where `steps` lies halfway between two integers, and still does in this format."""
    return np.asarray((steps - np.floor(steps) == 0.5) & (np.abs(steps) < _halves_end(format)))


def quantized(
    steps: Array,
    zero: Array,
    dtype: DType,
    slack: Callable[[Rounding], Array | float],
    spread: Callable[[Errors], Array],
    saturate: bool = True,
    exact: Callable[[Rounding], Array] | None = None,
) -> Result:
    """The codes of real values that are given in `steps` of their scale, as are their `slack` and `spread`.

    `exact` says where a backend reaches `steps` without rounding. A tie there is no choice: it goes to the even code.
    """
    if is_float(dtype):
        return _float_codes(np.asarray(steps + zero) if zero.any() else steps, dtype, slack, saturate, exact)

    def own(rounding: Rounding) -> Array:
        # The zero point may be added before the rounding to an integer, at the price of one more rounding.
        error = slack(rounding) + rounding.u * np.abs(steps + zero)
        if rounding.lenient:
            # OpenVINO maps the ends of the real range onto those of the codes: each end is rounded, as are their
            # difference and the offset, all at the size of the whole range.
            lowest, highest = limits(dtype)
            error = error + 4 * rounding.accumulator.u * (highest - lowest + np.abs(zero))
        flips = _flips(steps, error, zero, dtype)
        if exact and (is_exact := exact(rounding)).any():
            flips[is_exact & _is_tie(steps, rounding.step) & (np.abs(steps + zero) < _halves_end(rounding.step))] = 0
        return flips

    value = np.nan_to_num(_codes(steps, zero, dtype)).astype(np.int32).astype(dtype)
    return Result(value, own, lambda errors: _flips(steps, spread(errors), zero, dtype))


def laid_out(call: Call, parameter: Array) -> Array:
    """A scale or zero point for a whole tensor, an axis or blocks, made to broadcast against the first operand."""
    shape = call.tensor(0).shape
    if parameter.size == 1:
        return parameter.reshape(())
    axis = axis_of(call.attr("axis", 1 if len(shape) > 1 else 0), len(shape))
    if block := call.attr("block_size"):
        return np.asarray(parameter.take(np.arange(shape[axis]) // block, axis))
    return parameter.reshape(shape[axis], *(1,) * (len(shape) - axis - 1))


def _parameter_cases(rng: Rng) -> Iterator[tuple[list[int], Array, Array, dict[str, int]]]:
    for dtype in (np.uint8, np.int8):
        shape = [size + 1 for size in some_shape(rng, 2)]
        axis = some_axis(rng, len(shape))
        yield shape, scales(rng), filled(rng, [], dtype), {}
        yield shape, scales(rng, shape[axis]), filled(rng, [shape[axis]], dtype), {"axis": axis}
    block, columns = between(rng, 2, 4), between(rng, 2, 5)
    yield (
        [3 * block, columns],
        scales(rng, 3, columns),
        filled(rng, [3, columns], np.int8),
        {"axis": 0, "block_size": block},
    )


def _quantize_cases(rng: Rng) -> Iterator[Case]:
    for shape, scale, zero, attrs in _parameter_cases(rng):
        yield Case([filled(rng, shape), scale, zero], attrs, (1, 2))


@operator("QuantizeLinear", cases=_quantize_cases)
@operator("QuantizeLinear", domain="com.microsoft", cases=lambda rng: [next(_quantize_cases(rng))])
def quantize_linear(call: Call) -> Result:
    scale, zero = (laid_out(call, real(call, index)) for index in (1, 2))
    steps = np.asarray(real(call, 0) / scale)
    dtype = type_attr(call, "output_dtype", declared(call, 2) if call.has(2) else _UINT8)
    precision = type_attr(call, "precision", declared(call, 1))
    division = format_of(precision if is_float(precision) and precision.itemsize > 1 else np.dtype(np.float32))

    def slack(rounding: Rounding) -> Array:
        # A product with the rounded reciprocal has two roundings, and the dividend may be converted first.
        return np.asarray(3 * max(rounding.u, division.u) * np.abs(steps))

    def spread(errors: Errors) -> Array:
        of_scale, of_zero = (laid_out(call, error_of(errors, index)) for index in (1, 2))
        return np.asarray((error_of(errors, 0) + np.abs(steps) * of_scale) / np.abs(scale) + of_zero)

    def exact(_: Rounding) -> Array:
        # Any other scale has a rounded reciprocal, which may tip even a tie that a true division would hit.
        by_shifting = is_power_of_two(scale)
        return by_shifting & (division.round(steps) == steps) if by_shifting.any() else by_shifting

    return quantized(steps, zero, dtype, slack, spread, bool(call.attr("saturate", 1)), exact)


def _float_codes(
    steps: Array,
    dtype: DType,
    slack: Callable[[Rounding], Array | float],
    saturate: bool,
    exact: Callable[[Rounding], Array] | None,
) -> Result:
    """Quantising to a narrow float is a cast of a quotient that was itself rounded."""
    value = to_float(steps, dtype, saturate)

    def choose(outputs: Sequence[Value]) -> Array:
        rounding = Rounding.declared(FLOAT32)
        error = slack(rounding)
        below, above = (to_float(np.asarray(side), dtype, saturate) for side in (steps - error, steps + error))
        settled = (exact(rounding) if exact else False) & (widen(below) + widen(above) == 2 * steps)
        return np.where(settled, value, nearest(observed(outputs, 0, steps.shape), (value, below, above)))

    return Result(value, dtype=dtype, choose=choose)


def _dequantize_cases(rng: Rng) -> Iterator[Case]:
    for shape, scale, zero, attrs in _parameter_cases(rng):
        yield Case([filled(rng, shape, zero.dtype), scale, zero], attrs, (1, 2))
    yield Case([rng.integers(-(2**30), 2**30, some_shape(rng), np.int32), scales(rng)], constant=(1,))


@operator("DequantizeLinear", cases=_dequantize_cases)
@operator("DequantizeLinear", domain="com.microsoft", cases=lambda rng: [next(_dequantize_cases(rng))])
def dequantize_linear(call: Call) -> Result:
    scale, zero = (laid_out(call, real(call, index)) for index in (1, 2))
    value = np.asarray((real(call, 0) - zero) * scale)

    def spread(errors: Errors) -> Array:
        of_scale, of_zero = (laid_out(call, error_of(errors, index)) for index in (1, 2))
        of_code = error_of(errors, 0) + of_zero
        return np.asarray(of_code * (np.abs(scale) + of_scale) + np.abs(real(call, 0) - zero) * of_scale)

    def slack(rounding: Rounding) -> Array:
        # The code and the scale are each converted to the type of the product. OpenVINO then computes
        # x·scale − zero·scale, whose two products are rounded at their own size.
        apart = np.abs(real(call, 0) * scale) + np.abs(zero * scale) if rounding.lenient and zero.any() else 0
        return np.asarray(rounding.u * (2 * np.abs(value) + apart))

    return Result(value, slack, spread, type_attr(call, "output_dtype", declared(call, 1)))


def _dynamic_range(x: Array) -> tuple[Array, Array]:
    """The scale that spreads `x` and zero over 255 steps, and how many of those lie below zero."""
    lowest, highest = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((highest - lowest) / 255 if highest != lowest else 1.0)
    return scale, np.asarray(-lowest / scale)


# A dynamic scale takes a subtraction and a division, perhaps by way of a reciprocal; using it takes two more roundings.
_SCALE_ROUNDINGS, _CODE_ROUNDINGS = 3, 5


def _without_range(x: Array, scale: Array) -> list[Result]:
    """With a NaN or an infinity in the input, nothing says what the codes or the scale are."""

    def choose(outputs: Sequence[Value]) -> Array:
        got = observed(outputs, 1, ())
        return scale if got is None else got

    codes, zero = (Result(np.zeros(shape, _UINT8), lambda _: np.inf) for shape in (x.shape, ()))
    return [codes, Result(scale, choose=choose), zero]


def _own_or_right(outputs: Sequence[Value], index: int, result: Result) -> Array:
    """The backend's scale or zero point if some arithmetic explains it, and else the right one."""
    right, got = result.value.astype(np.float64), observed(outputs, index, ())
    reach = result.allowance(Rounding.declared(BFLOAT16))
    return got if got is not None and abs(got - right) <= reach else np.asarray(right)


def _dynamic_cases(rng: Rng) -> Iterator[Case]:
    for offset in (0, 5, -5):
        yield Case([filled(rng, some_shape(rng, 2)) + offset], outputs=3)


@operator("DynamicQuantizeLinear", cases=_dynamic_cases)
def dynamic_quantize_linear(call: Call) -> list[Result]:
    return dynamically_quantized(call[0])


def dynamically_quantized(x: Array, *, specified: bool = True) -> list[Result]:
    """The codes of `x`, their scale and their zero point. Where no text has `specified` ties, they are all open."""
    scale, below = _dynamic_range(x)
    if not np.isfinite(scale):
        return _without_range(x, scale)

    def scale_spread(errors: Errors) -> Array:
        return np.asarray(2 * error_of(errors, 0).max(initial=0) / 255)

    def coded(steps: Array, zero: Array, error: Callable[[Errors], Array]) -> Result:
        def spread(errors: Errors) -> Array:
            return np.asarray((error(errors) + np.abs(steps) * scale_spread(errors)) / scale)

        def slack(rounding: Rounding) -> Array:
            return np.asarray(_CODE_ROUNDINGS * rounding.u * np.abs(steps))

        return quantized(steps, zero, _UINT8, slack, spread, exact=exact if specified else None)

    def exact(rounding: Rounding) -> Array:
        """Whether the range is 255 times a power of two. A narrow format would round a product with that 255."""
        return is_power_of_two(scale) & (rounding.step.bits >= FLOAT32.bits) & rounding.step.holds(below)

    zero = coded(below, np.zeros(()), lambda errors: np.asarray(error_of(errors, 0).max(initial=0)))

    def codes_at(shift: int) -> Result:
        return coded(x / scale, zero.value.astype(np.float64) + shift, lambda errors: error_of(errors, 0))

    def slack(rounding: Rounding) -> Array:
        """Which codes saturate depends on the zero point, and a symmetric range puts that exactly on a tie."""
        shifts = (-1, 0, 1) if zero.allowance(rounding) else (0,)
        return np.asarray(np.max([np.asarray(codes_at(shift).allowance(rounding)) for shift in shifts], 0))

    codes = codes_at(0)

    def choose(outputs: Sequence[Value]) -> Array:
        """The codes under the backend's own scale and zero point, which are judged as outputs in their own right."""
        their_scale, their_zero = _own_or_right(outputs, 1, step), _own_or_right(outputs, 2, zero)
        return _codes(x / their_scale, their_zero, _UINT8).astype(_UINT8)

    def spread(errors: Errors) -> Array:
        assert codes.spread is not None and zero.spread is not None
        return np.asarray(codes.spread(errors) + zero.spread(errors))

    step = Result(scale, lambda rounding: _SCALE_ROUNDINGS * rounding.u * scale, scale_spread)
    if not x.any():
        doubt = "for an input of zeros the scale is 1, but earlier texts of the specification made it 0"
        step = Result(scale, step.slack, scale_spread, doubt=doubt, other=lambda _: np.zeros(()))
    return [Result(codes.value, slack, spread, choose=choose), step, zero]
