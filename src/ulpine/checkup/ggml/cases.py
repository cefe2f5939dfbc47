"""The cases. Sizes lie just off the powers of two, and values reach those at which careless formulas fail."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from ulpine.checkup.ggml.layers import attention, fusions, recurrences, rotations
from ulpine.checkup.ggml.sketch import Case, Weights, step
from ulpine.numerics.formats import Array

FORMATS = (
    *("f32", "f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K"),
    *(
        "iq4_nl",
        "iq4_xs",
        "iq3_xxs",
        "iq3_s",
        "iq2_xxs",
        "iq2_xs",
        "iq2_s",
        "iq1_s",
        "iq1_m",
        "mxfp4",
        "tq1_0",
        "tq2_0",
    ),
)
_ANY_VALUE = (
    *("ABS", "SGN", "NEG", "STEP", "TANH", "ELU", "RELU", "SIGMOID", "GELU", "GELU_ERF", "GELU_QUICK", "SILU"),
    *("HARDSWISH", "HARDSIGMOID", "SOFTPLUS", "FLOOR", "CEIL", "ROUND", "TRUNC", "SQR"),
)


def cases(seed: int) -> list[Case]:
    families = (formats, products, pointwise, rows, movement, attention, rotations, recurrences, fusions)
    return [case for n, family in enumerate(families) for case in family(np.random.default_rng([seed, n]))]


def _ids(rng: Generator, tokens: int, used: int, experts: int) -> Array:
    return np.array([rng.permutation(experts)[:used] for _ in range(tokens)], np.int32)


def formats(rng: Generator) -> Iterator[Case]:
    """One token and a batch take different kernels."""
    normal = rng.standard_normal
    for format in FORMATS:
        case = partial(Case, f"format {format}")
        weights, experts = Weights(normal((72, 512)) / 23, format), Weights(normal((4, 24, 256)) / 16, format)
        yield case("GET_ROWS", step("GET_ROWS", weights, rng.integers(72, size=5, dtype=np.int32)))
        for tokens in (1, 5, 33):
            yield case(f"MUL_MAT for {tokens}", step("MUL_MAT", weights, normal((tokens, 512))))
        for tokens in (1, 33):
            product = step("MUL_MAT_ID", experts, normal((tokens, 1, 256)), _ids(rng, tokens, 2, 4))
            yield case(f"MUL_MAT_ID for {tokens}", product)


def products(rng: Generator) -> Iterator[Case]:
    normal, case = rng.standard_normal, partial(Case, "MUL_MAT")
    for format in ("f32", "f16"):
        for tokens, depth, count in ((1, 257, 129), (17, 31, 1), (33, 65, 63), (127, 131, 129), (3, 8209, 5)):
            weights = Weights(normal((count, depth)) / depth**0.5, format)
            yield case(f"{format}, {tokens}×{depth}×{count}", step("MUL_MAT", weights, normal((tokens, depth))))
        keys = Weights(normal((2, 67, 64)), format)
        for tokens in (1, 37):
            yield case(
                f"{format}, shared heads for {tokens}", step("MUL_MAT", keys, normal((6, tokens, 64)), precision=10)
            )
    loud = normal((33, 1024)) * np.where(np.arange(1024) == 77, 3000, 1)
    for format in ("q4_0", "q4_K", "q8_0"):
        weights = Weights(normal((129, 1024)) / 32, format)
        yield case(f"{format}, a channel of 3,000", step("MUL_MAT", weights, loud))
        yield case(f"{format}, rows of zeros", step("MUL_MAT", weights, normal((3, 1024)) * [[0], [1], [0]]))


def pointwise(rng: Generator) -> Iterator[Case]:
    normal, sizes = rng.standard_normal, np.geomspace(1e-8, 1e8, 129) * rng.uniform(0.8, 1.25, 129)
    wide = np.concatenate([-sizes, [0], sizes])
    for op in _ANY_VALUE:
        yield Case(op, "ordinary", step(op, 3 * normal((3, 257))))
        yield Case(op, "from 1e-8 to 1e8", step(op, wide))
    yield Case("ROUND", "at ties", step("ROUND", np.arange(-8, 9) / 2))
    for op in ("SQRT", "LOG"):
        yield Case(op, "from 1e-30 to 1e30", step(op, np.geomspace(1e-30, 1e30, 129) * rng.uniform(0.8, 1.25, 129)))
    for op in ("EXP", "EXPM1", "SIN", "COS"):
        yield Case(op, "from -80 to 80", step(op, rng.uniform(-80, 80, 257)))
    for op in ("REGLU", "GEGLU", "GEGLU_ERF", "GEGLU_QUICK", "SWIGLU", "SWIGLU_OAI"):
        attrs: dict[str, Any] = {"alpha": 1.702, "limit": 7.0} if op == "SWIGLU_OAI" else {}
        yield Case(op, "two tensors", step(op, 4 * normal((3, 257)), 4 * normal((3, 257)), **attrs))
        yield Case(op, "swapped halves", step(op, 3 * normal((5, 130)), swapped=1, **attrs))
        yield Case(op, "from 1e-8 to 1e8", step(op, wide, normal(wide.size), **attrs))
    for op in ("ADD", "SUB", "MUL", "DIV"):
        for shape, other in (((1028,), (1028,)), ((2, 6, 5, 33), (3, 1, 33)), ((3, 257), (3, 1))):
            yield Case(op, f"{list(shape)} with {list(other)}", step(op, normal(shape), normal(other)))
    yield Case("ADD_ID", "ordinary", step("ADD_ID", normal((5, 2, 33)), normal((4, 33)), _ids(rng, 5, 2, 4)))
    yield Case("SCALE", "ordinary", step("SCALE", normal((3, 257)), scale=0.3))
    yield Case("SCALE", "with a bias", step("SCALE", normal((3, 64)), scale=2.0, bias=1.0), "ggml_scale_bias")
    yield Case("CLAMP", "ordinary", step("CLAMP", wide, min=-1.5, max=2.0))
    yield Case("XIELU", "ordinary", step("XIELU", 3 * normal(257), alpha_n=0.8, alpha_p=0.8, beta=0.5, eps=-1e-6))
    yield Case("LEAKY_RELU", "ordinary", step("LEAKY_RELU", wide, slope=0.1))


def rows(rng: Generator) -> Iterator[Case]:
    normal = rng.standard_normal
    for op in ("NORM", "RMS_NORM", "L2_NORM"):
        for length in (33, 260, 1031, 8209):
            yield Case(op, f"rows of {length}", step(op, normal((2, 3, length)), eps=1e-5))
        yield Case(op, "a mean of 1,000", step(op, normal((4, 64)) + 1000, eps=1e-5))
        yield Case(op, "tiny, zero and huge rows", step(op, normal((3, 64)) * [[1e-4], [0], [1e8]], eps=1e-5))
    for op in ("SUM_ROWS", "MEAN", "SUM", "CUMSUM", "ARGMAX"):
        for length in (33, 4099):
            x = rng.uniform(0.5, 1.5, (7, length))
            yield Case(op, f"rows of {length}", step(op, x, type="i32" if op == "ARGMAX" else "f32"))
    for length in (8, 129, 1023):
        yield Case("ARGSORT", f"rows of {length}", step("ARGSORT", normal((5, length)), type="i32", descending=1))
        yield Case("TOP_K", f"7 of {length}", step("TOP_K", normal((5, length)), type="i32", shape=(5, 7)))
    yield Case("ARGSORT", "ties", step("ARGSORT", np.rint(normal((5, 33))), type="i32"))
    case, causal = partial(Case, "SOFT_MAX"), np.where(np.tri(64, 67, 30), 0, -np.inf)
    for length in (33, 260, 1031, 8209):
        yield case(f"rows of {length}", step("SOFT_MAX", 3 * normal((5, length)), scale=1.0))
    yield case("near ±500", step("SOFT_MAX", normal((2, 37)) + np.array([[500], [-500]]), scale=1.0))
    yield case("masked", step("SOFT_MAX", normal((6, 37, 67)), causal.astype(np.float16), scale=0.125))
    yield case("ALiBi", step("SOFT_MAX", normal((6, 37, 67)), causal - np.arange(67), scale=0.125, max_bias=8.0))
    yield case("sinks", step("SOFT_MAX", normal((6, 37, 67)), causal, normal(6), scale=1.0), "ggml_soft_max_add_sinks")


def movement(rng: Generator) -> Iterator[Case]:
    normal = rng.standard_normal
    turned = normal((2, 5, 33, 17)).astype(np.float32)
    yield Case("CONT", "transposed", step("CONT", turned.swapaxes(2, 3), shape=(2, 5, 17, 33)))
    yield Case("CONT", "permuted", step("CONT", turned.swapaxes(1, 2), shape=(2, 33, 85)))
    yield Case("CPY", "to float16", step("CPY", turned * 100, shape=turned.shape, type="f16"))
    yield Case("CPY", "from float16", step("CPY", turned.astype(np.float16), shape=turned.shape))
    for type, dtype in (("f32", np.float32), ("f16", np.float16)):
        places, cache = rng.permutation(67)[:5].astype(np.int64), normal((67, 130)).astype(dtype)
        yield Case("SET_ROWS", type, step("SET_ROWS", normal((5, 130)), places, cache, type=type))
    for axis in range(4):
        yield Case("CONCAT", f"axis {axis}", step("CONCAT", turned, -turned, dim=axis))
    yield Case("REPEAT", "ordinary", step("REPEAT", normal((3, 1, 5)), shape=(2, 6, 7, 15)))
    yield Case("PAD", "ordinary", step("PAD", turned, shape=(2, 5, 36, 19), right_0=2, right_1=3), "ggml_pad_ext")
    yield Case("FILL", "ordinary", step("FILL", turned, value=-1.5))
    yield Case("DIAG", "ordinary", step("DIAG", normal((3, 1, 33))))
    yield Case("DIAG_MASK_INF", "ordinary", step("DIAG_MASK_INF", turned, n_past=3))
    for kind in range(4):
        yield Case("TRI", f"kind {kind}", step("TRI", normal((2, 33, 33)), kind=kind))
