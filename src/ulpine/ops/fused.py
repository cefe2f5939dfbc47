"""ONNX Runtime's fused norms, activations and products."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

import numpy as np
from numpy.random import Generator

from ulpine.numerics.formats import Array
from ulpine.ops.activations import GELU, GELU_TANH, named_activation, swish
from ulpine.ops.conv import conv_cases, convolution
from ulpine.ops.integer_products import number, some_codes
from ulpine.ops.matmul import gemm_cases, general_product, held, scaled_matmul
from ulpine.ops.norms import EPSILON, group_normalised, normalise
from ulpine.ops.quantize import scales
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import FLOATS, any_shape, normal, pick, pointwise_cases, size, sizes
from ulpine.ops.term import Term, looked_up, operand, optional_operand

contrib = partial(operator, domain="com.microsoft")

_BERT_EPSILON = 1e-12
_FLOAT32 = np.dtype(np.float32)


def _sum(*terms: Term | None) -> Term:
    """The sum of the terms that are present, in any order."""
    parts = [term for term in terms if term]
    whole = reduce(Term.__add__, parts)
    if len(parts) < 3:
        return whole
    return replace(whole, slack=lambda r: r.u * reduce(np.add, (np.abs(part.value) for part in parts)))


def _biased_cases(rng: Generator) -> Iterator[Case]:
    for dtype in FLOATS:
        shape = any_shape(rng)
        yield Case([normal(rng, shape, dtype, 2), normal(rng, shape[-1:], dtype)], constant=(1,))


@contrib("Gelu", cases=pointwise_cases())
@contrib("BiasGelu", "FastGelu", cases=_biased_cases)
def gelu(call: Call) -> Result:
    curve = GELU_TANH if call.node.op == "FastGelu" else GELU
    return curve(_sum(operand(call, 0), optional_operand(call, 1))).result()


@contrib("QuickGelu", cases=pointwise_cases(alpha=(0.5, 2)))
def quick_gelu(call: Call) -> Result:
    return swish(call.attr("alpha", float(np.float32(1.702)))).result(call[0])


def _skip_cases(rng: Generator, weights: int) -> Iterator[Case]:
    for dtype in FLOATS:
        shape = [*sizes(rng, 2, 1, 4), size(rng, 8, 70)]
        vectors = [normal(rng, shape[-1:], dtype) for _ in range(size(rng, 1, weights))]
        operands = [normal(rng, shape, dtype), normal(rng, shape, dtype), *vectors]
        yield Case(operands, {"epsilon": 1e-5}, tuple(range(2, len(operands))))


@contrib("SkipLayerNormalization", cases=partial(_skip_cases, weights=3))
@contrib("SkipSimplifiedLayerNormalization", cases=partial(_skip_cases, weights=2))
def skip_norm(call: Call) -> list[Result]:
    centred = call.node.op == "SkipLayerNormalization"
    x = _sum(operand(call, 0), operand(call, 1), optional_operand(call, 4 if centred else 3))
    beta = optional_operand(call, 3) if centred else None
    epsilon = call.attr("epsilon", _BERT_EPSILON)
    norm = normalise(x, (x.value.ndim - 1,), epsilon, operand(call, 2), beta, centred=centred)
    return [norm.y.result(), norm.centre.result(_FLOAT32), norm.inverse.result(_FLOAT32), x.result()]


def _embed_cases(rng: Generator) -> Iterator[Case]:
    batch, tokens, hidden = size(rng, 1, 3), size(rng, 1, 9), 4 * size(rng, 2, 16)
    ids = [rng.integers(0, rows, (batch, tokens), np.int32) for rows in (30, 2)]
    weights = [normal(rng, shape) for shape in ([30, hidden], [12, hidden], [2, hidden], [hidden], [hidden])]
    mask = (np.arange(tokens) < rng.integers(1, tokens + 1, (batch, 1))).astype(np.int32)
    yield Case([*ids, *weights, mask], {"epsilon": 1e-5}, (2, 3, 4, 5, 6), outputs=size(rng, 2, 3))


@contrib("EmbedLayerNormalization", cases=_embed_cases)
def embed_norm(call: Call) -> list[Result]:
    positions = call[8] if call.has(8) else np.arange(call.tensor(0).shape[1])
    segments = looked_up(call, 4, call[1]) if call.has(1) else None
    x = _sum(looked_up(call, 2, call[0]), looked_up(call, 3, positions), segments)
    return [*_normalised_embeddings(call, x, operand(call, 5), operand(call, 6)), x.result()]


def _quantised_embed_cases(rng: Generator) -> Iterator[Case]:
    for case in _embed_cases(rng):
        tables = [some_codes(rng, *np.asarray(table).shape) for table in case.inputs[2:7]]
        parameters = [*(scales(rng) for _ in tables), *(some_codes(rng) for _ in tables)]
        operands = [*case.inputs[:2], *tables, case.inputs[7], *parameters]
        yield Case(operands, case.attrs, (*range(2, 7), *range(8, 18)), outputs=2)


@contrib("QEmbedLayerNormalization", cases=_quantised_embed_cases)
def quantised_embed_norm(call: Call) -> list[Result]:
    def decoded(index: int, rows: Array | None = None) -> Term:
        codes = operand(call, index) if rows is None else looked_up(call, index, rows)
        return replace(codes - number(call, index + 11), slack=None) * number(call, index + 6)

    segments = decoded(4, call[1]) if call.has(1) else None
    x = _sum(decoded(2, call[0]), decoded(3, np.arange(call.tensor(0).shape[1])), segments)
    return _normalised_embeddings(call, x, decoded(5), decoded(6))


def _normalised_embeddings(call: Call, x: Term, gamma: Term, beta: Term) -> list[Result]:
    """The norm of the summed embeddings, and the number of words in each text."""
    norm = normalise(x, (2,), call.attr("epsilon", _BERT_EPSILON), gamma, beta)
    words = (call[7] == 1).sum(1) if call.has(7) else np.zeros(len(x.value))
    return [norm.y.result(), Result(words.astype(np.int32))]


def _group_cases(rng: Generator, skip: bool) -> Iterator[Case]:
    for dtype in FLOATS:
        groups = size(rng, 1, 4)
        shape = [*sizes(rng, 3, 2, 5), groups * size(rng, 1, 4)]
        shapes = [shape, shape[-1:], shape[-1:], *([shape, shape[-1:]] if skip else [])]
        attrs = {"groups": groups, "activation": size(rng, 0, 1), "epsilon": 1e-5}
        yield Case([normal(rng, each, dtype) for each in shapes], attrs, (1, 2))


@contrib("GroupNorm", cases=partial(_group_cases, skip=False))
@contrib("SkipGroupNorm", cases=partial(_group_cases, skip=True))
def group_norm(call: Call) -> list[Result]:
    to_first, back = ((0, 3, 1, 2), (0, 2, 3, 1)) if call.attr("channels_last", 1) else ((0, 1, 2, 3),) * 2
    skip, bias = optional_operand(call, 3), optional_operand(call, 4)
    if skip:
        skip = skip[:, :, None, None] if skip.value.ndim == 2 else skip.transpose(*to_first)
    x = _sum(operand(call, 0).transpose(*to_first), skip, bias and bias.reshape(-1, 1, 1))
    y = group_normalised(x, call.attr("groups"), call.attr("epsilon", EPSILON), operand(call, 1), operand(call, 2))
    y = swish(1)(y) if call.attr("activation", 0) else y
    return [y.transpose(*back).result(), x.transpose(*back).result()]


def _matmul_cases(rng: Generator) -> Iterator[Case]:
    for dtype in FLOATS:
        batch, rows, inner, columns = *sizes(rng, 2, 1, 5), *sizes(rng, 2, 1, 60)
        flip_a, flip_b = sizes(rng, 2, 0, 1)
        a = normal(rng, [batch, inner, rows] if flip_a else [batch, rows, inner], dtype)
        b = normal(rng, [batch, columns, inner] if flip_b else [batch, inner, columns], dtype)
        yield Case([a, b], {"transA": flip_a, "transB": flip_b, "alpha": pick(rng, (1.0, 0.3))})


@contrib("FusedMatMul", "TransposeMatMul", cases=_matmul_cases, products=True)
def fused_matmul(call: Call) -> Result:
    def arranged(index: int, letter: str) -> Term:
        order = list(range(call.tensor(index).ndim))
        if call.attr(f"transBatch{letter}", 0):
            order = [*order[1:-1], 0, order[-1]]
        if call.attr(f"trans{letter}", 0):
            order[-2:] = order[-2:][::-1]
        return (held if index else operand)(call, index).transpose(*order)

    return scaled_matmul(arranged(0, "A"), arranged(1, "B"), call.attr("alpha", 1.0)).result()


def _conv_cases(rng: Generator) -> Iterator[Case]:
    activations = {"Relu": [], "Sigmoid": [], "LeakyRelu": [0.1], "Clip": [-1.0, 2.0], "HardSigmoid": [0.2, 0.5]}
    for case in list(conv_cases(rng))[:3]:
        name, parameters = pick(rng, list(activations.items()))
        attrs = {**case.attrs, "activation": name, **({"activation_params": parameters} if parameters else {})}
        yield replace(case, attrs=attrs)


@contrib("FusedConv", cases=_conv_cases, products=True)
def fused_conv(call: Call) -> Result:
    y = convolution(call, optional_operand(call, 3))
    parameters = iter(call.attr("activation_params", []))
    name = call.attr("activation")
    return (named_activation(name, parameters, parameters)(y) if name else y).result()


def _gemm_cases(rng: Generator) -> Iterator[Case]:
    for case in list(gemm_cases(rng))[:2]:
        yield replace(case, attrs={**case.attrs, "activation": pick(rng, ("Relu", "Tanh", "Sigmoid"))})


@contrib("FusedGemm", cases=_gemm_cases, products=True)
def fused_gemm(call: Call) -> Result:
    given = [call.attr(f"activation_{name}") for name in ("alpha", "beta", "gamma")]
    parameters = iter([value for value in given if value is not None])
    return named_activation(call.node.attrs["activation"], parameters, parameters)(general_product(call)).result()
