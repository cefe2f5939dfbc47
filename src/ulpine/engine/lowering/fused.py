"""ONNX Runtime's fused activations, norms and products. Each is spelled out, and fusion joins the parts again."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from ulpine.engine.ir import build
from ulpine.engine.ir.build import packed, pointwise
from ulpine.engine.ir.tensor import FLOAT, Tensor
from ulpine.engine.ir.types import INT32
from ulpine.engine.lowering.activations import gelu, named
from ulpine.engine.lowering.elementwise import as_type, combined
from ulpine.engine.lowering.gathers import rows_at
from ulpine.engine.lowering.norms import group_normalised, scaled, standardised
from ulpine.engine.lowering.products import along_channels, conv, gemm, matmul
from ulpine.engine.lowering.reductions import mapped
from ulpine.engine.lowering.rule import MICROSOFT, Op, rule

_BERT_EPSILON = 1e-12


def _present(*operands: Tensor | None) -> list[Tensor]:
    return [operand for operand in operands if operand is not None]


def _sum(*terms: Tensor | None) -> Tensor:
    """Of those that are present, in float32."""
    return combined(operator.add, _present(*terms))


def _activated(x: Tensor, name: str | None, parameters: Sequence[float], like: Tensor) -> Tensor:
    return pointwise(named(name, parameters), x, dtype=like.dtype) if name else as_type(x, like)


@rule("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def biased_gelu(op: Op) -> Tensor:
    form = "tanh" if op.node.op == "FastGelu" else "none"
    return pointwise(lambda *terms: gelu(build.total(terms), form), *op.tensors)


@rule("QuickGelu", domain=MICROSOFT)
def quick_gelu(op: Op) -> Tensor:
    return pointwise(named("Swish", [op.attr("alpha", 1.702)]), op[0])


@rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalization(op: Op) -> list[Tensor]:
    centred = op.node.op == "SkipLayerNormalization"
    beta, bias = (op.optional(3), op.optional(4)) if centred else (None, op.optional(3))
    x = _sum(op[0], op[1], bias)
    norm = standardised(x, [x.rank - 1], op.attr("epsilon", _BERT_EPSILON), centred=centred)
    y = scaled(op[0].dtype, norm.values, op[2], *_present(beta))
    return [y, build.broadcast(norm.mean, norm.inverse.shape), norm.inverse, as_type(x, op[0])]


@rule("EmbedLayerNormalization", domain=MICROSOFT)
def embed_normalization(op: Op) -> list[Tensor]:
    batch, tokens = op[0].shape
    positions = op.optional(8) or build.constant(np.arange(tokens, dtype=np.int32))
    segments = rows_at(op[4], op[1]) if op.optional(1) else None
    x = _sum(rows_at(op[2], op[0]), rows_at(op[3], positions), segments)
    norm = standardised(x, [2], op.attr("epsilon", _BERT_EPSILON))
    mask = op.optional(7) or build.full((batch, 1), INT32, 0)
    words = build.fold("sum", mapped(lambda flag: flag.equals(1).to("i32"), mask, INT32), [1])
    return [scaled(op[2].dtype, norm.values, op[5], op[6]), build.reshape(words, (batch,)), as_type(x, op[2])]


@rule("GroupNorm", "SkipGroupNorm", domain=MICROSOFT)
def group_norm(op: Op) -> list[Tensor]:
    to_first, back = ((0, 3, 1, 2), (0, 2, 3, 1)) if op.attr("channels_last", 1) else (range(4), range(4))
    x, skip, bias = build.transpose(op[0], to_first), op.optional(3), op.optional(4)
    if skip is not None:
        skip = build.reshape(skip, (*skip.shape, 1, 1)) if skip.rank == 2 else build.transpose(skip, to_first)
        x = _sum(x, skip, bias and along_channels(bias, 4))
    y = group_normalised(x, op.attr("groups"), op.attr("epsilon", 1e-5), [op[1], op[2]], FLOAT)
    y = _activated(y, "Swish" if op.attr("activation") else None, (), op[0])
    return [build.transpose(y, back), build.transpose(as_type(x, op[0]), back)]


@rule("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(op: Op) -> Tensor:
    def arranged(x: Tensor, letter: str) -> Tensor:
        order = list(range(x.rank))
        if op.attr(f"transBatch{letter}"):
            order = [*order[1:-1], 0, order[-1]]
        if op.attr(f"trans{letter}"):
            order[-2:] = order[-2:][::-1]
        return packed(x, order)

    product, alpha = matmul(arranged(op[0], "A"), arranged(op[1], "B"), FLOAT), op.attr("alpha", 1.0)
    return pointwise(lambda x: x * alpha, product, dtype=op[0].dtype)


@rule("FusedConv", domain=MICROSOFT)
def fused_conv(op: Op) -> Tensor:
    y = _sum(conv(op), op.optional(3))
    return _activated(y, op.attr("activation"), op.attr("activation_params", ()), op[0])


@rule("FusedGemm", domain=MICROSOFT)
def fused_gemm(op: Op) -> Tensor:
    given = (op.attr(f"activation_{name}") for name in ("alpha", "beta", "gamma"))
    return _activated(gemm(op), op.attr("activation"), [value for value in given if value is not None], op[0])
