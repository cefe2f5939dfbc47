"""Mathematics that WGSL lacks, or that its drivers are free to get wrong.

Drivers assume that no value is NaN, so `x != x` and `max` may drop one. These functions test the bits instead.
"""

from __future__ import annotations

from functools import cache

import ml_dtypes
import numpy as np

from ulpine.engine.ir.scalar import Function, Operand, Scalar, apply, where
from ulpine.engine.ir.types import Kind, kind_of
from ulpine.numerics.formats import DType, format_of


def nan_test(name: str) -> str:
    return f"(bitcast<u32>({name}) & 0x7fffffffu) > 0x7f800000u"


def horner(x: str, *coefficients: float) -> str:
    """Statements that leave the polynomial in `p`. The constant term comes first."""
    *lower, highest = coefficients
    return "\n".join([f"var p = {highest}f;", *(f"p = fma(p, {x}, {c}f);" for c in reversed(lower))])


is_nan = Function("is_nan", "x", f"return {nan_test('x')};", "bool")
is_infinite = Function("is_infinite", "x", "return (bitcast<u32>(x) & 0x7fffffffu) == 0x7f800000u;", "bool")
with_sign = Function(
    "with_sign", "x y", "return bitcast<f32>((bitcast<u32>(x) & 0x7fffffffu) | (bitcast<u32>(y) & 0x80000000u));"
)
_is_nonzero = Function("is_nonzero", "x", "return (bitcast<u32>(x) << 1u) != 0u;", "bool")
_maximum = Function("maximum", "a b", f"return select(select(max(a, b), b, {nan_test('b')}), a, {nan_test('a')});")
_minimum = Function("minimum", "a b", f"return select(select(min(a, b), b, {nan_test('b')}), a, {nan_test('a')});")

# The coefficients below are minimax fits, each within 0.15 of a float32 rounding error.
_erf_near = Function(
    "erf_near",
    "x",
    "let s = x * x;\n"
    + horner("s", 1.1283791, -0.37612626, 0.112835854, -0.026853811, 0.0051883254, -0.00080101733, 7.853787e-05)
    + "\nreturn x * p;",
)
_erf_far = Function(  # fits log(erfc(x)) on [1, 4], past which erf rounds to 1
    "erf_far",
    "x",
    "let t = min(abs(x), 4.0f) - 1.0f;\n"
    + horner("t", -1.8496056, -2.6389627, -0.8431671, -0.041304145, 0.009567072, -0.0016028498, 0.00013316207)
    + "\nlet y = 1.0f - exp(p);\nreturn select(y, -y, x < 0.0f);",
)
_tanh_near = Function(
    "tanh_near",
    "x",
    "let s = x * x;\n"
    + horner("s", -0.333333, 0.13331959, -0.05378667, 0.020805327, -0.005905795)
    + "\nreturn fma(x * s, p, x);",
)
_tanh_far = Function(
    "tanh_far",
    "x",
    "let y = 1.0f - 2.0f / (exp(2.0f * min(abs(x), 20.0f)) + 1.0f);\nreturn select(y, -y, x < 0.0f);",
)
# Fits the logarithm of the lower tail, so that it stays accurate in relative terms where 1 + erf would cancel.
_TAIL = -0.6931471, -1.2567741, -0.3026415, 0.1526906, 0.2579728, -0.215415, 0.6115869, -1.0506324, 0.7050901, -0.167378
normal_distribution = Function(
    "normal_distribution",
    "x",
    "let a = min(abs(x), 20.0f);\nlet t = 1.0f / fma(a, 0.35355339f, 1.0f);\nlet s = 1.0f - t;\n"
    + horner("s", *_TAIL)
    + "\nlet tail = t * exp(fma(-0.5f * a, a, p));\nreturn select(1.0f - tail, tail, x < 0.0f);",
)
sigmoid = Function(
    "sigmoid",
    "x",
    """
    let e = exp(-abs(x));  // never overflows
    return select(1.0f, e, x < 0.0f) / (1.0f + e);
    """,
)

# Rounding is done on the bits, because a driver may drop a conversion to a narrow type and back.
_to_float16 = Function(
    "to_float16",
    "x",
    """
    let bits = bitcast<u32>(x);
    let size = bits & 0x7fffffffu;
    var rounded = (size + 0xfffu + ((size >> 13u) & 1u)) & 0xffffe000u;
    if (size < 0x38800000u) { rounded = bitcast<u32>(round(abs(x) * 0x1p24f) * 0x1p-24f); }  // subnormal
    if (rounded > 0x477fe000u) { rounded = max(size, 0x7f800000u); }  // overflow, infinity or NaN
    return bitcast<f32>(rounded | (bits & 0x80000000u));
    """,
)
_to_bfloat16 = Function(
    "to_bfloat16",
    "x",
    f"""
    let bits = bitcast<u32>(x);
    return select(bitcast<f32>((bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u), x, {nan_test("x")});
    """,
)
_from_float16 = Function("from_float16", "code", "return unpack2x16float(code).x;", "f32")
_wrap = Function("wrap", "x bits", "return extractBits(x, 0u, u32(bits));")


def opaque(x: Scalar) -> Scalar:
    """The same value, whose origin the driver cannot see, so that it cannot regroup or fold arithmetic across it.

    WGSL has no switch for that. This adds to a float's bits a zero that is known only once the kernel runs.
    """
    return apply("bitcast<$T>(bitcast<$U>({}) + hidden_zero)", x) if x.kind == "f32" else x


def unrelated(x: Scalar) -> Scalar:
    """The same float, which the driver cannot tell to be equal to any other, be that `x` or `opaque(x)`."""
    return apply("bitcast<$T>(bitcast<$U>({}) ^ $U(hidden_zero))", x)


def maximum(a: Scalar, b: Operand) -> Scalar:
    """The larger, or NaN if either is."""
    if a.kind == "bool":
        return a | b
    return _maximum(a, b) if a.kind == "f32" else apply("max({}, {})", a, b)


def minimum(a: Scalar, b: Operand) -> Scalar:
    if a.kind == "bool":
        return a & b
    return _minimum(a, b) if a.kind == "f32" else apply("min({}, {})", a, b)


def absolute(x: Scalar) -> Scalar:
    return apply("abs({})", x)


def exp(x: Scalar) -> Scalar:
    """The built-in, whose error grows with |x|: for terms that fade as it does, as in a softmax."""
    # SwiftShader's loses a NaN. Below −104 the result rounds to zero, which not every driver's reaches.
    return where(is_nan(x), x, where(x < -104, 0, apply("exp({})", x)))


def sqrt(x: Scalar) -> Scalar:
    return apply("sqrt({})", x)


def erf(x: Scalar) -> Scalar:
    return where((absolute(x) < 1) | is_nan(x), _erf_near(x), _erf_far(x))


def tanh(x: Scalar) -> Scalar:
    """The built-in is granted an absolute error of 10⁻⁵, and on some drivers overflows to NaN."""
    return where((absolute(x) < 0.6) | is_nan(x), _tanh_near(x), _tanh_far(x))


@cache
def _to_float8(dtype: DType) -> Function:
    """Also for float4. What overflows becomes what the type makes of an infinity: that, a NaN, or its largest value."""
    format = format_of(dtype)
    dropped, spacing = 24 - format.bits, 2 * format.u * format.tiny
    beyond = {"float8_e5m2": "max(size, 0x7f800000u)", "float4_e2m1fn": "bitcast<u32>(6.0f)"}.get(dtype.name)
    body = f"""
    let bits = bitcast<u32>(x);
    let size = bits & 0x7fffffffu;
    var rounded = (size + {(1 << (dropped - 1)) - 1}u + ((size >> {dropped}u) & 1u)) & {2**32 - 2**dropped}u;
    if (size < bitcast<u32>({format.tiny}f)) {{ rounded = bitcast<u32>(round(abs(x) / {spacing}f) * {spacing}f); }}
    if (rounded > bitcast<u32>({format.largest}f)) {{ rounded = {beyond or "0x7fc00000u"}; }}
    return bitcast<f32>(rounded | (bits & 0x80000000u));
    """
    return Function(f"to_{dtype.name}", "x", body)


def rounded(x: Scalar, dtype: DType) -> Scalar:
    """A float on the grid of `dtype`, ties to even."""
    if x.kind != "f32" or dtype.itemsize >= 4:
        return x
    if dtype.itemsize == 1:
        return _to_float8(dtype)(x)
    return _to_float16(x) if dtype.name == "float16" else _to_bfloat16(x)


def wrapped(x: Scalar, dtype: DType) -> Scalar:
    """An integer as `dtype` would hold it."""
    return _wrap(x, ml_dtypes.iinfo(dtype).bits) if x.kind in ("i32", "u32") and dtype.itemsize < 4 else x


@cache
def _from_float8(dtype: DType) -> Function:
    """Also for float4."""
    facts = ml_dtypes.finfo(dtype)
    sign, values = 1 << (facts.bits - 1), np.arange(1 << facts.bits, dtype=np.uint8).view(dtype).astype(np.float32)
    lines = [
        f"let size = code & {sign - 1}u;",
        f"var bits = (size << {23 - facts.nmant}u) + {(126 + facts.minexp) << 23}u;",
        f"bits = select(bits, bitcast<u32>(f32(size) * {float(values[1])}f), size < {1 << facts.nmant}u);",
        f"bits |= (code & {sign}u) << {32 - facts.bits}u;",
        *(
            f"bits = select(bits, {values[code].view(np.uint32):#x}u, code == {code}u);"
            for code in np.flatnonzero(~np.isfinite(values))
        ),
        "return bitcast<f32>(bits);",
    ]
    return Function(f"from_{dtype.name}", "code", "\n".join(lines), "f32")


def unpacked(code: Scalar, dtype: DType) -> Scalar:
    """The number of a type narrower than 32 bits whose bits are the lowest of a u32. The others are zero."""
    kind = kind_of(dtype)
    if kind != "f32":
        return wrapped(code.reinterpreted(kind), dtype) if kind == "i32" else converted(code, kind)
    if dtype.itemsize == 1:
        return _from_float8(dtype)(code)
    return _from_float16(code) if dtype.name == "float16" else apply("{} << {}", code, 16).reinterpreted("f32")


def converted(x: Scalar, kind: Kind) -> Scalar:
    """As C converts: a NaN is true, and an integer is widened according to its own sign."""
    if kind == "bool" and x.kind != "bool":
        return _is_nonzero(x) if x.kind == "f32" else ~x.equals(0)
    if kind in ("i64", "u64") and x.kind in ("i32", "u32"):
        x = x.to("i64" if x.kind == "i32" else "u64")
    return x.to(kind)


def ordered(test: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """A comparison of `a` and `b` that is false if either is NaN."""
    return test & ~is_nan(a) & ~is_nan(b) if a.kind == "f32" else test


def clamp(x: Scalar, low: Operand, high: Operand) -> Scalar:
    return minimum(maximum(x, low), high)


def floor(x: Scalar) -> Scalar:
    return apply("floor({})", x)


def nearest(x: Scalar) -> Scalar:
    """The nearest whole number, ties to even."""
    return apply("round({})", x)
