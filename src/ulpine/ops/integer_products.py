"""Matrix products and convolutions of quantised operands.

The integers are multiplied in float64, by BLAS. That is exact: a sum would need 2³⁷ products of 8-bit operands to
leave the 53 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import declared, is_power_of_two
from ulpine.ops.conv import conv_cases, convolve
from ulpine.ops.quantize import dynamically_quantized, quantized, real, scales
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import pick
from ulpine.ops.samples import size as between
from ulpine.ops.specimens import Rng, filled
from ulpine.ops.summation import matmul, products
from ulpine.ops.term import Term, both, optional_operand

_MICROSOFT = "com.microsoft"
_Layout = Callable[[Array], Array]


def _as_given(x: Array) -> Array:
    return x


def _by_row(x: Array) -> Array:
    return x[:, None] if x.ndim == 1 else x


def _by_channel(rank: int) -> _Layout:
    """For a parameter of each filter or output channel, which is followed by `rank` more axes."""
    return lambda x: x.reshape(-1, *(1,) * rank)


def number(call: Call, index: int, layout: _Layout = _as_given) -> Term:
    """A scale, zero point or bias. `layout` makes one of several values broadcast."""
    term = Term(real(call, index), operand=index if call.has(index) else None)
    return term.moved(layout) if term.value.size > 1 else term.reshape()


def centred(call: Call, index: int, zero: int, layout: _Layout = _as_given) -> Term:
    """Codes less their zero point, which is exact."""
    return replace(Term(real(call, index), operand=index) - number(call, zero, layout), slack=None)


def _convolution(call: Call, x: Term, w: Term, bias: Term | None = None) -> Term:
    return products(partial(convolve, attrs=call.node.attrs), x, w, math.prod(w.value.shape[1:]), bias)


def _int32(total: Term) -> Result:
    """An accumulator of 32 bits, which wraps around."""
    return Result(total.value.astype(np.int64).astype(np.int32), spread=total.result().spread)


def _requantized(call: Call, y: Term, scale: int, exact: Callable[[Rounding], Array] | None = None) -> Result:
    """The allowance of `y` is that of float arithmetic, since a backend may dequantise first."""
    steps = y / number(call, scale)
    return quantized(
        steps.value,
        number(call, scale + 1).value,
        declared(call, scale + 1),
        lambda rounding: steps.bound(rounding, ()),
        lambda errors: np.asarray(steps.bound(None, errors)),
        exact=exact,
    )


def _rounds_nothing(total: Term, terms: int, factors: Sequence[Term], rounding: Rounding) -> Array:
    """Where even float arithmetic is exact: every scale is a power of two, and every partial sum a small integer."""
    by_shifting = np.asarray(reduce(np.logical_and, (is_power_of_two(factor.value) for factor in factors)))
    if not by_shifting.any():
        return by_shifting
    largest_partial = total.bound(rounding, ()) / rounding.sum_of(terms)  # or a little more
    return np.asarray(by_shifting & (largest_partial < 2.0**rounding.step.bits))


def some_codes(rng: Rng, *shape: int, signed: bool = False) -> Array:
    # Signed weights keep to 7 bits, as quantisers do for processors whose pairwise 8-bit products saturate at 16.
    return filled(rng, shape, np.int8) // 2 if signed else filled(rng, shape, np.uint8)


def _factors(rng: Rng, *batch: int) -> Iterator[tuple[list[Array], list[Array]]]:
    """Two matrices, each with its scale and zero point: of the whole second matrix, then of each column."""
    for by_column in (False, True):
        rows, inner, columns = between(rng, 1, 9), between(rng, 1, 70), between(rng, 2, 20)
        each = [columns] * by_column
        yield (
            [some_codes(rng, *batch, rows, inner), scales(rng), some_codes(rng)],
            [
                some_codes(rng, inner, columns, signed=by_column),
                scales(rng, *each),
                some_codes(rng, *each, signed=by_column),
            ],
        )


def _output_parameters(rng: Rng) -> list[Array]:
    return [np.asarray(20 * scales(rng)), some_codes(rng)]


def _matmul_integer_cases(rng: Rng) -> Iterator[Case]:
    for (a, _, a_zero), (b, _, b_zero) in _factors(rng, *pick(rng, ([], [2]))):
        yield Case([a, b, a_zero, b_zero], constant=(1, 3))
    yield Case([a, b])


@operator("MatMulInteger", cases=_matmul_integer_cases)
def matmul_integer(call: Call) -> Result:
    return _int32(matmul(centred(call, 0, 2, _by_row), centred(call, 1, 3)))


def _qlinear_matmul_cases(rng: Rng) -> Iterator[Case]:
    for a, b in _factors(rng, *pick(rng, ([], [2]))):
        yield Case([*a, *b, *_output_parameters(rng)], constant=tuple(range(1, 8)))


@operator("QLinearMatMul", cases=_qlinear_matmul_cases)
def qlinear_matmul(call: Call) -> Result:
    total = matmul(centred(call, 0, 2, _by_row), centred(call, 3, 5))
    of_a, of_b = number(call, 1, _by_row), number(call, 4)
    exact = partial(_rounds_nothing, total, call.tensor(0).shape[-1], (of_a, of_b, number(call, 6)))
    return _requantized(call, total * (of_a * of_b), 6, exact)


def _conv_integer_cases(rng: Rng) -> Iterator[Case]:
    for case in conv_cases(rng):
        x, w = (some_codes(rng, *np.shape(operand)) for operand in case.inputs[:2] if operand is not None)
        yield Case([x, w, some_codes(rng), some_codes(rng)], case.attrs, (1, 2, 3))


@operator("ConvInteger", cases=_conv_integer_cases)
def conv_integer(call: Call) -> Result:
    w = centred(call, 1, 3, _by_channel(call.tensor(1).ndim - 1))
    return _int32(_convolution(call, centred(call, 0, 2), w))


def _qlinear_conv_cases(rng: Rng) -> Iterator[Case]:
    for case in _conv_integer_cases(rng):
        x, w, x_zero, w_zero = case.inputs
        assert w is not None
        weights = [w, scales(rng, *pick(rng, ([], [len(w)]))), w_zero]
        operands = [x, scales(rng), x_zero, *weights, *_output_parameters(rng), filled(rng, [len(w)], np.int32)]
        yield Case(operands, case.attrs, tuple(range(1, 9)))


@operator("QLinearConv", cases=_qlinear_conv_cases)
def qlinear_conv(call: Call) -> Result:
    rank = call.tensor(0).ndim - 2
    w, bias = centred(call, 3, 5, _by_channel(rank + 1)), number(call, 8, _by_channel(rank))
    total = _convolution(call, centred(call, 0, 2), w, bias)
    of_x, of_w = number(call, 1), number(call, 4, _by_channel(rank))
    exact = partial(_rounds_nothing, total, math.prod(w.value.shape[1:]), (of_x, of_w, number(call, 6)))
    # onnx.reference adds the zero point before it rounds, so only an even one leaves a single reading of a tie.
    return _requantized(call, total * (of_x * of_w), 6, None if (real(call, 7) % 2).any() else exact)


def _qgemm_cases(rng: Rng) -> Iterator[Case]:
    for (a, *of_a), (b, *of_b) in _factors(rng):
        attrs = {"transA": between(rng, 0, 1), "transB": between(rng, 0, 1), "alpha": pick(rng, (1.0, 0.7))}
        bias = filled(rng, b.shape[1:], np.int32)
        a, b = (x.T.copy() if attrs[name] else x for x, name in ((a, "transA"), (b, "transB")))
        operands = [a, *of_a, b, *of_b, bias, *pick(rng, ([], _output_parameters(rng)))]
        yield Case(operands, attrs, tuple(range(1, len(operands))))


@operator("QGemm", domain=_MICROSOFT, cases=_qgemm_cases)
def qgemm(call: Call) -> Result:
    a = centred(call, 0, 2).transpose(*((1, 0) if call.attr("transA") else (0, 1)))
    b = centred(call, 3, 5, _by_row).transpose(1, 0) if call.attr("transB") else centred(call, 3, 5)
    y = matmul(a, b, number(call, 6)) * (number(call, 1) * number(call, 4)).scaled(call.attr("alpha", 1.0))
    return _requantized(call, y, 7) if call.has(7) else y.result()


def _with_bias(call: Call, y: Term, index: int) -> Result:
    bias = optional_operand(call, index)
    return (y if bias is None else y + bias).result()


def _to_float_cases(rng: Rng) -> Iterator[Case]:
    for (a, a_scale, a_zero), (b, b_scale, b_zero) in _factors(rng, 2):
        yield Case([a, b, a_scale, b_scale, a_zero, b_zero, filled(rng, b.shape[1:])], constant=(1, 3, 5, 6))


@operator("MatMulIntegerToFloat", domain=_MICROSOFT, cases=_to_float_cases)
def matmul_integer_to_float(call: Call) -> Result:
    # The optimiser that makes this node may put the scale of each column first, so either scale is one of columns.
    total = matmul(centred(call, 0, 4, _by_row), centred(call, 1, 5))
    return _with_bias(call, total * (number(call, 2) * number(call, 3)), 6)


def dynamic_factors(source: Term) -> tuple[Term, Term]:
    """What a kernel that quantises its operand out of sight makes of it: codes less their zero point, and a scale."""
    codes, scale, zero = dynamically_quantized(source.value, specified=False)

    def hidden(value: Array, result: Result, slack: Callable[[Rounding], Array | float]) -> Term:
        return Term(value, (source,), lambda error: result.spread([error]) if result.spread else np.inf, slack)

    def flips(rounding: Rounding) -> Array | float:
        # A zero point that tips the other way cancels out, except in codes that saturate.
        return both(codes.allowance(rounding), np.where(codes.value % 255 == 0, zero.allowance(rounding), 0))

    steps = hidden(codes.value.astype(np.float64) - zero.value, codes, flips)
    return steps, hidden(scale.value, scale, scale.allowance)


def _dynamic_cases(rng: Rng) -> Iterator[Case]:
    for (a, _, _), b in _factors(rng, 2):
        yield Case([filled(rng, a.shape), *b, filled(rng, b[0].shape[1:])], constant=(1, 2, 3, 4))


@operator("DynamicQuantizeMatMul", domain=_MICROSOFT, cases=_dynamic_cases)
def dynamic_quantize_matmul(call: Call) -> Result:
    source = Term(call[0], operand=0)
    a, scale = dynamic_factors(source)
    b = centred(call, 1, 3)

    def unquantized(_: object) -> Array:
        return np.asarray(_with_bias(call, matmul(source, b) * number(call, 2), 4).value)

    doubt = "the operator is not specified, and the backend leaves A unquantised where ONNX Runtime quantises it"
    return replace(_with_bias(call, matmul(a, b) * (scale * number(call, 2)), 4), doubt=doubt, other=unquantized)
