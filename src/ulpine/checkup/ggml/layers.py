"""Cases of the compound operators, and of the groups of nodes that backends fuse."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from ulpine.checkup.ggml.sketch import Case, Step, Weights, step
from ulpine.numerics.formats import Array

_FLOAT32_SUMS = 10  # GGML_PREC_F32, which llama.cpp always asks of attention
_MASK_ROWS = 64  # older builds read a mask in tiles of so many
_ROTATION = {"freq_base": 10000.0, "freq_scale": 1.0, "attn_factor": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}


def _attend(q: Array, k: Array, v: Array, *sinks: Array, bias: Array | float = 0.0, **attrs: float) -> Step:
    """The queries are the last of the keys."""
    tokens, keys = q.shape[-2], k.shape[-2]
    mask = np.where(np.tri(-(-tokens // _MASK_ROWS) * _MASK_ROWS, keys, keys - tokens), bias, -np.inf)
    halves = (x.astype(np.float16) for x in (k, v, mask))
    settings: dict[str, Any] = {"scale": q.shape[-1] ** -0.5, "precision": _FLOAT32_SUMS, **attrs}
    return step("FLASH_ATTN_EXT", q, *halves, *sinks, **settings)


def attention(rng: Generator) -> Iterator[Case]:
    normal, case = rng.standard_normal, partial(Case, "FLASH_ATTN_EXT")
    for tokens, keys, width in (
        (1, 256, 64),
        (3, 256, 64),
        (67, 256, 64),
        (1, 1280, 128),
        (33, 512, 128),
        (1, 256, 80),
    ):
        operands = normal((6, tokens, width)), normal((2, keys, width)), normal((2, keys, width))
        yield case(f"{tokens} to {keys}, heads of {width}", _attend(*operands))
    for tokens in (1, 33):
        q, k, v = normal((6, tokens, 64)), normal((2, 256, 64)), normal((2, 256, 64))
        yield case(f"ALiBi for {tokens}", _attend(q, k, v, bias=np.arange(256.0) - 255, max_bias=8.0))
        yield case(f"softcap for {tokens}", _attend(3 * q, 3 * k, v, logit_softcap=10.0))
        yield case(f"sinks for {tokens}", _attend(q, k, v, 3 + normal(6)), "ggml_flash_attn_ext_add_sinks")
        yield case(f"q and k of 400 for {tokens}", _attend(400 * q, 400 * k, v))
        yield case(f"flat, over values of 1,000, for {tokens}", _attend(0 * q, k, 1000 + v))


def _rope(x: Step | Array, positions: Array, *factors: Array, **attrs: float) -> Step:
    settings: dict[str, Any] = _ROTATION | {"n_dims": 64} | attrs
    return step("ROPE", x, positions.astype(np.int32), *factors, **settings)


def rotations(rng: Generator) -> Iterator[Case]:
    x, early, case = rng.standard_normal((7, 3, 64)), np.arange(7), partial(Case, "ROPE")
    yarn = {"freq_scale": 0.25, "ext_factor": 1.0, "n_ctx_orig": 4096}
    for name, mode in (("neighbours", 0), ("halves", 2)):
        yield case(name, _rope(x, early, mode=mode))
        yield case(f"{name}, in part", _rope(x, early, mode=mode, n_dims=20))
        yield case(f"{name}, far on", _rope(x, 5**early + 17, mode=mode, freq_base=5e5))
        yield case(f"{name}, with YaRN", _rope(x, early + 100, mode=mode, **yarn))
        yield case(f"{name}, with factors", _rope(x, early + 100, rng.uniform(1, 8, 32), mode=mode))
    sections = {"section_0": 12, "section_1": 10, "section_2": 10}
    yield case("sections", _rope(x, rng.integers(50, size=28), mode=8, **sections))
    # Interleaved sections came without a function of their own, a little before this one.
    yield case("interleaved sections", _rope(x, rng.integers(50, size=28), mode=40, **sections), "ggml_cumsum")


def recurrences(rng: Generator) -> Iterator[Case]:
    normal, first = rng.standard_normal, np.zeros(1, np.int32)
    for tokens in (1, 33):
        detail = f"{tokens} tokens"
        yield Case("SSM_CONV", detail, step("SSM_CONV", normal((128, tokens + 3)), normal((128, 4))))
        for name, (heads, width, state, rates) in {"Mamba": (128, 1, 16, 16), "Mamba-2": (4, 64, 128, 1)}.items():
            inputs = normal((heads, width, state)), normal((tokens, heads, width)), normal((tokens, heads))
            rest = -np.exp(normal((heads, rates))), normal((tokens, 1, state)), normal((tokens, 1, state)), first
            yield Case("SSM_SCAN", f"{name}, {detail}", step("SSM_SCAN", *inputs, *rest))
        q, k, v, a, b = normal((5, tokens, 4, 64)) / 8
        decay, memory, gates = rng.uniform(0.5, 1, q.shape), normal(4 * 64 * 64), rng.uniform(0, 1, (2, tokens, 4, 1))
        yield Case("GATED_DELTA_NET", detail, step("GATED_DELTA_NET", q, k, v, -gates[0], gates[1], memory))
        yield Case("RWKV_WKV6", detail, step("RWKV_WKV6", k, v, q, normal((4, 64)), decay, memory))
        yield Case("RWKV_WKV7", detail, step("RWKV_WKV7", q, decay, k, v, a, b, memory))
        yield Case("GATED_LINEAR_ATTN", detail, step("GATED_LINEAR_ATTN", k, v, q, decay, memory, scale=0.125))
    yield Case(
        "SOLVE_TRI",
        "ordinary",
        step("SOLVE_TRI", np.tril(normal((2, 33, 33)), -1) / 8 + np.eye(33), normal((2, 33, 5))),
    )


def fusions(rng: Generator) -> Iterator[Case]:
    normal, case = rng.standard_normal, partial(Case, "fusions")
    for tokens in (1, 33):
        x, heads = normal((tokens, 512)), normal((tokens, 3, 64))
        for op in ("RMS_NORM", "NORM"):
            scaled = step("MUL", step(op, x, eps=1e-5), normal(512))
            yield case(f"{op}, MUL for {tokens}", scaled)
            yield case(f"{op}, MUL, ADD for {tokens}", step("ADD", scaled, normal(512)))
        summed = step("ADD", step("ADD", step("ADD", x, normal(x.shape)), normal(x.shape)), normal(x.shape))
        yield case(f"three ADDs for {tokens}", summed)
        yield case(f"ADDs, RMS_NORM, MUL for {tokens}", step("MUL", step("RMS_NORM", summed, eps=1e-5), normal(512)))
        turned = _rope(step("MUL", step("RMS_NORM", heads, eps=1e-5), normal(64)), np.arange(tokens) + 5, mode=2)
        yield case(f"RMS_NORM, MUL, ROPE for {tokens}", turned)
        convolved = step("SSM_CONV", normal((128, tokens + 3)), normal((128, 4)))
        yield case(f"SSM_CONV, ADD, SILU for {tokens}", step("SILU", step("ADD", convolved, normal(128))))
    for format in ("f16", "q4_K"):
        x = normal((1, 512))
        gate, up = (step("MUL_MAT", Weights(normal((72, 512)) / 23, format), x) for _ in range(2))
        yield case(f"{format} MUL_MAT, ADD, ADD", step("ADD", step("ADD", gate, normal(72)), normal(72)))
        yield case(f"two {format} MUL_MATs, SWIGLU", step("SWIGLU", gate, up))
