"""Elementary functions to a few roundings over their whole range.

WGSL grants its built-ins large absolute errors and leaves their edges open, and drivers reassociate sums, which undoes
the usual compensation tricks. So these reduce their argument on its bits and then sum a Taylor series.
"""

from __future__ import annotations

import math

from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.functions import absolute, horner, nan_test, sqrt, with_sign
from ulpine.engine.ir.scalar import Function, Scalar, where

_INFINITY, _NAN = "from_bits(0x7f800000u)", "from_bits(0x7fc00000u)"
# ln 2 in two parts, of which the first is so short that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = "0.693359375f", "-2.1219444e-4f"


def _lines(*parts: str) -> str:
    return "\n".join(parts)


exp = Function(
    "exact_exp",
    "x",
    _lines(
        "let t = clamp(x, -104.0f, 89.0f);",
        "let n = round(t * 1.442695f);",
        f"let r = fma(-n, {_LN2_LOW}, fma(-n, {_LN2_HIGH}, t));",
        horner("r", *(1 / math.factorial(k) for k in range(8))),
        "let y = select(ldexp(p, i32(max(n, -126.0f))), 0.0f, n < -126.0f);",
        f"return select(select(y, {_INFINITY}, x > 88.72283f), x, {nan_test('x')});",
    ),
)
_expm1_near = Function(
    "expm1_near", "x", _lines(horner("x", *(1 / math.factorial(k) for k in range(2, 10))), "return fma(x * x, p, x);")
)
# With s = f/(2 + f), log(1 + f) is 2·atanh(s), and 2s is f − s·f. This is for 1 + f between √½ and √2.
_LOG1P = _lines(
    "let s = f / (2.0f + f);",
    "let z = s * s;",
    horner("z", *(2 / k for k in (3, 5, 7, 9))),
    "let near = fma(s, fma(z, p, -f), f);",
)
_log1p_near = Function("log1p_near", "f", _lines(_LOG1P, "return near;"))
log = Function(
    "exact_log",
    "x",
    _lines(
        "let raw = bitcast<i32>(x);",
        "let subnormal = raw < 0x800000;",
        "let bits = select(raw, bitcast<i32>(f32(raw)), subnormal);",
        "let shift = (bits - 0x3f3504f3) >> 23u;",
        "let f = bitcast<f32>(bits - (shift << 23u)) - 1.0f;",
        "let n = f32(shift - select(0, 149, subnormal));",
        _LOG1P,
        f"var y = fma(n, {_LN2_HIGH}, fma(n, {_LN2_LOW}, near));",
        "if (raw >= 0x7f800000) { y = x; }",
        f"if (raw < 0) {{ y = {_NAN}; }}",
        "if ((raw & 0x7fffffff) == 0) { y = from_bits(0xff800000u); }",
        "return y;",
    ),
)

# |x|/2π as a fixed-point fraction, from the 96 bits of 1/2π that matter at x's exponent (Payne and Hanek).
_sine = Function(
    "sine",
    "x quarters",
    _lines(
        "let bits = bitcast<u32>(x) & 0x7fffffffu;",
        "let m = (bits & 0x7fffffu) | 0x800000u;",
        "let offset = max(bits >> 23u, 118u) - 118u;",
        # Selected and not indexed: with a private array, lavapipe took 0.3 s to compile each call.
        "var words = vec4(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u);",
        *(
            f"words = select(words, vec4(words.yzw, {word:#x}u), offset >= {32 * number}u);"
            for number, word in enumerate((0x7D4D3770, 0x36D8A566, 0x4F10E410, 0x7F9458EA), 1)
        ),
        "let first = words.xyz << vec3(offset % 32u);",
        "let second = words.yzw >> vec3(31u - offset % 32u);",
        "let window = first | (second >> vec3(1u));",
        "// The upper words of window * m, by halves.",
        "let a = window >> vec3(16u);",
        "let b = window & vec3(0xffffu);",
        "let middle = a * (m & 0xffffu) + ((b * (m & 0xffffu)) >> vec3(16u));",
        "let crossed = b * (m >> 16u) + (middle & vec3(0xffffu));",
        "let upper = a * (m >> 16u) + (middle >> vec3(16u)) + (crossed >> vec3(16u));",
        "let low = window.y * m + upper.z;",
        "let high = window.x * m + upper.y + u32(low < upper.z);",
        "var quadrant = (high + 0x20000000u) >> 30u;",
        "var r = fma(f32(low), 0x1p-32f, f32(bitcast<i32>(high - (quadrant << 30u)))) * 1.4629180792671596e-9f;",
        "if (bits < 0x3f490fdbu) { quadrant = 0u; r = abs(x); }  // below π/4",
        "quadrant += u32(quarters);",
        "let z = r * r;",
        "var y: f32;",
        "{",
        horner("z", *((-1) ** k / math.factorial(2 * k + 1) for k in range(1, 5))),
        "y = fma(r * z, p, r);",
        "}",
        horner("z", *((-1) ** k / math.factorial(2 * k) for k in range(6))),
        "y = select(y, p, (quadrant & 1u) == 1u);",
        "let flip = ((quadrant & 2u) << 30u) ^ select(bitcast<u32>(x) ^ bits, 0u, quarters > 0.0f);",
        f"return select(bitcast<f32>(bitcast<u32>(y) ^ flip), {_NAN}, bits >= 0x7f800000u);",
    ),
)
atan = Function(
    "exact_atan",
    "x",
    _lines(
        "let a = min(abs(x), 1e30f);",
        "var t = a;",
        "var base = 0.0f;",
        "if (a > 0.41421357f) { t = (a - 1.0f) / (a + 1.0f); base = 0.78539816f; }",
        "if (a > 2.4142137f) { t = -1.0f / a; base = 1.57079633f; }",
        "let z = t * t;",
        horner("z", *((-1) ** k / (2 * k + 1) for k in range(1, 9))),
        "let y = base + fma(t * z, p, t);",
        f"return select(select(y, -y, x < 0.0f), x, {nan_test('x')});",
    ),
)

# C's fmod, by long division of the significands: a − b·trunc(a/b) is wrong for a large quotient.
remainder = Function(
    "remainder",
    "a b",
    f"""
    let sizes = bitcast<vec2<u32>>(vec2(a, b)) & vec2(0x7fffffffu);
    if (sizes.x >= 0x7f800000u || sizes.y > 0x7f800000u || sizes.y == 0u) {{ return {_NAN}; }}
    if (sizes.x < sizes.y) {{ return a; }}
    let exponents = max(sizes >> vec2(23u), vec2(1u));
    let digits = sizes - ((exponents - 1u) << vec2(23u));
    var rest = digits.x % digits.y;
    for (var left = exponents.x - exponents.y; left > 0u; left -= min(left, 8u)) {{
        rest = (rest << min(left, 8u)) % digits.y;
    }}
    let y = ldexp(f32(rest) * 0x1p-23f, i32(exponents.y) - 127);
    return bitcast<f32>(bitcast<u32>(y) | (bitcast<u32>(a) & 0x80000000u));
    """,
)
# C's pow. Small whole exponents are multiplied out, so that 3² is 9. Otherwise |x| is m·2ᵉ, and y·e is kept exact.
power = Function(
    "power",
    "x y",
    _lines(
        "let bits = bitcast<i32>(x) & 0x7fffffff;",
        "let whole = y == trunc(y);",
        "let shift = (bits - 0x3f3504f3) >> 23u;",
        "let f = bitcast<f32>(bits - (shift << 23u)) - 1.0f;",
        _LOG1P,
        "let bounded = clamp(y, -1e30f, 1e30f);",
        "let head = bitcast<f32>(bitcast<u32>(bounded) & 0xfffff000u);",
        "let coarse = head * f32(shift);",
        "let fine = fma(bounded - head, f32(shift), bounded * near * 1.442695f);",
        "let n = round(coarse + fine);",
        "var size = ldexp(exp2((coarse - n) + fine), i32(clamp(n, -126.0f, 128.0f)));",
        f"if (coarse + fine >= 128.0f) {{ size = {_INFINITY}; }}",
        "if (n < -126.0f) { size = 0.0f; }",
        "if (whole && abs(y) <= 64.0f && abs(n) < 120.0f) {",
        "    size = 1.0f;",
        "    var square = abs(x);",
        "    for (var left = u32(abs(y)); left > 0u; left >>= 1u) {",
        "        size *= select(1.0f, square, (left & 1u) == 1u);",
        "        square *= square;",
        "    }",
        "    size = select(size, 1.0f / size, y < 0.0f);",
        "}",
        "let extreme = bits < 0x800000 || bits == 0x7f800000;",
        f"if (extreme) {{ size = select(0.0f, {_INFINITY}, (shift > 0) == (y > 0.0f)); }}",
        "let odd = whole && abs(y) < 0x1p24f && (i32(bounded) & 1) == 1;",
        "var result = bitcast<f32>(bitcast<i32>(size) | select(0, bitcast<i32>(x) ^ bits, odd));",
        "let imaginary = x < 0.0f && !whole && !extreme;",
        f"if (imaginary || bits > 0x7f800000 || {nan_test('y')}) {{ result = {_NAN}; }}",
        "return select(result, 1.0f, bitcast<u32>(x) == 0x3f800000u || (bitcast<u32>(y) << 1u) == 0u);",
    ),
)
whole_power = Function(
    "whole_power",
    "x y",
    """
    var result = $T(1);
    var square = x;
    for (var left = abs(y); left > 0; left /= 2) {
        if (left % 2 == 1) { result *= square; }
        square *= square;
    }
    return select(result, $T(0), y < 0 && abs(x) != 1);
    """,
)


def expm1(x: Scalar) -> Scalar:
    return where(absolute(x) < 0.5, _expm1_near(x), exp(x) - 1)


def log1p(x: Scalar) -> Scalar:
    return where((x > -0.29) & (x < 0.41), _log1p_near(x), log(x + 1))


def softplus(x: Scalar) -> Scalar:
    return fn.maximum(x, 0) + log1p(exp(-absolute(x)))


def sin(x: Scalar) -> Scalar:
    return _sine(x, 0)


def cos(x: Scalar) -> Scalar:
    return _sine(x, 1)


def tan(x: Scalar) -> Scalar:
    return sin(x) / cos(x)


def asin(x: Scalar) -> Scalar:
    return atan(x / sqrt((1 - x) * (1 + x)))


def acos(x: Scalar) -> Scalar:
    # The domain is tested because a driver may give 0 for a quotient of two huge numbers.
    return where(absolute(x) > 1, math.nan, 2 * atan(sqrt((1 - x) / (1 + x))))


def _half_exp(x: Scalar) -> Scalar:
    """exp(|x|)/2, which is finite a little further than exp(|x|)."""
    far = absolute(x) > 64
    return exp(absolute(x) - where(far, 1, 0)) * where(far, math.e / 2, 0.5)


def sinh(x: Scalar) -> Scalar:
    grown = expm1(absolute(x))
    return with_sign(where(absolute(x) < 10, (grown + grown / (grown + 1)) * 0.5, _half_exp(x)), x)


def cosh(x: Scalar) -> Scalar:
    half = _half_exp(x)
    return half + 0.25 / half


def asinh(x: Scalar) -> Scalar:
    size = absolute(x)
    near = log1p(size + x * x / (1 + sqrt(1 + x * x)))
    return with_sign(where(size < 1e4, near, log(size) + math.log(2)), x)


def acosh(x: Scalar) -> Scalar:
    above = x - 1
    return where(x < 1, math.nan, where(x < 1e4, log1p(above + sqrt(above * (x + 1))), log(x) + math.log(2)))


def atanh(x: Scalar) -> Scalar:
    size = absolute(x)
    return where(size > 1, math.nan, with_sign(0.5 * log1p(2 * size / (1 - size)), x))
