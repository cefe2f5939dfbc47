"""ONNX Runtime's mixtures of experts: a router sends each token through a few of many feed-forward networks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import Array, format_of
from ulpine.ops.activations import clipped, gelu, swish
from ulpine.ops.arguments import declared, error_of, observed
from ulpine.ops.block_quantized import INT8_LEVEL, Packed, as_converted, unpacked
from ulpine.ops.blockwise import Matrix, times_matrix
from ulpine.ops.curves import LIBRARY
from ulpine.ops.matmul import held
from ulpine.ops.record import Call, Case, Errors, Result, Value, operator
from ulpine.ops.samples import FLOATS, normal, pick, size, uniform
from ulpine.ops.softmax import softmax
from ulpine.ops.specimens import Rng, filled
from ulpine.ops.summation import total
from ulpine.ops.term import Bound, Term, both, concatenated, constant, operand
from ulpine.ops.undefined import refuse

# Applies one of an expert's three layers, numbered from 0, to some tokens. None if the node has no such layer.
Layer: TypeAlias = Callable[[int, int, Term], Term | None]

# A token with more ways than this to settle a tie of its router is left open.
_MOST_ROUTES = 16
# Kernels skip an expert whose weight is no more than this.
_NEGLIGIBLE = 1e-8


@dataclass(frozen=True)
class _Routes:
    """The sets of experts that tokens may be sent to: first the best one of each token, then those that tie with it."""

    token: Array
    experts: Array  # (routes, k)
    margin: Array  # for each token, by how much its last expert beats the best one left out
    is_open: Array  # for each token, whether its routes are too many to list, or a NaN has to be ranked


def _routes(logits: Array, k: int, u: float) -> _Routes:
    if not 0 < k <= logits.shape[1]:
        raise ValueError(f"k is {k}, and there are {logits.shape[1]} experts")
    order = np.argsort(-logits, 1, kind="stable")
    ranked = np.pad(np.take_along_axis(logits, order, 1), [(0, 0), (0, 1)], constant_values=-np.inf)
    # A kernel may rank probabilities, each off by the roundings of its exponent, of exp and of its own type.
    reach = 2 * (u * (2 + ranked[:, 0] - ranked[:, k - 1]) + LIBRARY * min(u, 2.0**-24))
    margin, is_open = ranked[:, k - 1] - ranked[:, k], np.asarray(np.isnan(logits).any(1))
    tokens, experts = list(range(len(logits))), order[:, :k].tolist()
    for token in np.flatnonzero((margin <= reach) & np.isfinite(reach)).tolist():
        sure = int((ranked[token, :k] > ranked[token, k] + reach[token]).sum())
        last = int((ranked[token] >= ranked[token, k - 1] - reach[token]).sum())
        is_open[token] |= math.comb(last - sure, k - sure) > _MOST_ROUTES
        if not is_open[token]:
            _, *others = combinations(order[token, sure:last].tolist(), k - sure)
            tokens += [token] * len(others)
            experts += [[*order[token, :sure], *rest] for rest in others]
    return _Routes(np.array(tokens, np.intp), np.array(experts, np.intp).reshape(-1, k), margin, is_open)


def _activated(call: Call, first: Term, third: Term | None) -> Term:
    kind, fusion = call.attr("activation_type", "relu"), call.attr("swiglu_fusion", 0)
    if kind != "swiglu":
        relu = clipped(0, np.inf)
        steps: dict[str, Callable[[Term], Term]] = {"relu": relu, "gelu": gelu("tanh"), "silu": swish(1)}
        steps |= {"identity": lambda x: x, "relu2": lambda x: relu(x) * relu(x)}
        y = steps[kind](first)
        return y if third is None else y * third
    if fusion:
        half = first.value.shape[1] // 2
        first, third = (first[:, ::2], first[:, 1::2]) if fusion == 1 else (first[:, :half], first[:, half:])
    if third is None:
        raise NoReferenceError("SwiGLU with neither `swiglu_fusion` nor a third layer is not known")
    limit = call.attr("swiglu_limit", np.inf)
    gate = swish(call.attr("activation_alpha", 1.0))(clipped(-np.inf, limit)(first))
    return gate * (clipped(-limit, limit)(third) + constant(call.attr("activation_beta", 0.0)))


def _outputs(call: Call, layer: Layer, x: Term, routes: _Routes) -> Term:
    """(routes, k, hidden): what each expert of each route makes of its token."""
    pairs, places = np.unique(routes.experts * len(x.value) + routes.token[:, None], return_inverse=True)
    experts, tokens = np.divmod(pairs, max(len(x.value), 1))
    parts = [x[:0]]
    for expert in np.unique(experts).tolist():
        some = x[tokens[experts == expert]]
        first = layer(expert, 0, some)
        last = first and layer(expert, 1, _activated(call, first, layer(expert, 2, some)))
        if last is None:
            raise ValueError("the weights of the first or of the second layer are missing")
        parts.append(last)
    return concatenated(parts, 0)[places.reshape(routes.experts.shape)]


def _mixture(call: Call, layer: Layer, *, normalised: bool, weights: Term | None = None) -> Result:
    """`weights` take the place of the softmax of the router's logits in mixing the experts."""
    refuse(call, ["use_sparse_mixer"])
    shape = call.tensor(0).shape
    x, logits = operand(call, 0).reshape(math.prod(shape[:-1]), shape[-1]), operand(call, 1)
    if logits.value.shape != (len(x.value), len(call.tensor(2))):
        raise ValueError(f"the router gives {list(logits.value.shape)}, not a logit for each token and expert")
    routes = _routes(logits.value, call.attr("k", 1), format_of(declared(call, 1)).u)
    shares = (weights or softmax(logits, (1,)))[routes.token[:, None], routes.experts]
    shares = shares / total(shares, (1,)) if normalised else shares
    shares = Term(shares.value, (shares,), both, lambda _: _NEGLIGIBLE)
    parts = _outputs(call, layer, x, routes) * shares[..., None]
    y = reduce(Term.__add__, (parts[:, index] for index in range(routes.experts.shape[1])))
    count = len(x.value)

    def of_tokens(error: Bound, is_open: Array) -> Array:
        """The largest error of any of a token's routes."""
        errors = np.broadcast_to(error, y.value.shape)
        largest = errors[:count].copy()
        np.maximum.at(largest, routes.token[count:], errors[count:])
        largest[is_open] = np.inf
        return np.asarray(largest.reshape(shape))

    def spread(errors: Errors) -> Array:
        reach = 2 * np.broadcast_to(error_of(errors, 1), logits.value.shape).max(1)
        return of_tokens(y.bound(None, errors), (routes.margin <= reach) & (reach > 0))

    def choose(outputs: Sequence[Value]) -> Array:
        """A token takes one route with all of its elements."""
        chosen, got = y.value[:count].copy(), observed(outputs, 0, shape)
        for token in np.unique(routes.token[count:]) if got is not None else ():
            assert got is not None
            rows = y.value[routes.token == token]
            reach = 2 * np.abs(rows).max()  # from farther away, all routes would seem equally near
            chosen[token] = rows[np.square(rows - got.reshape(chosen.shape)[token].clip(-reach, reach)).sum(1).argmin()]
        return np.asarray(chosen.reshape(shape))

    return Result(
        y.value[:count].reshape(shape),
        lambda rounding: of_tokens(y.bound(rounding, ()), routes.is_open),
        spread,
        choose=choose if len(routes.token) > count else None,
    )


def _bias(call: Call, index: int, expert: int) -> Term | None:
    return operand(call, index)[expert] if call.has(index) else None


def _some_mixture(rng: Rng, activation: str, dtype: Any) -> tuple[list[Array], list[list[int]], dict[str, Any]]:
    """For cases: the tokens and their logits, the shapes of the weights of two layers, and the attributes."""
    tokens, experts, hidden, inner = size(rng, 3, 9), size(rng, 3, 6), 32 * size(rng, 1, 2), 32 * size(rng, 1, 3)
    attrs: dict[str, Any] = {"k": size(rng, 1, 3), "activation_type": activation, "normalize_routing_weights": 1}
    if activation == "swiglu":
        attrs |= {"swiglu_fusion": 1, "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 2.0}
    inputs = [normal(rng, [*pick(rng, ([], [1])), tokens, hidden], dtype), normal(rng, [tokens, experts], dtype)]
    return inputs, [[experts, inner * (1 + (activation == "swiglu")), hidden], [experts, hidden, inner]], attrs


def _cases(rng: Rng) -> Iterator[Case]:
    for activation in ("relu", "gelu", "silu", "swiglu"):
        inputs, shapes, attrs = _some_mixture(rng, activation, np.float32)
        for shape in shapes:
            inputs += [normal(rng, shape, scale=0.2), normal(rng, shape[:2])]
        yield Case(inputs, {**attrs, "normalize_routing_weights": size(rng, 0, 1)}, (2, 3, 4, 5))


@operator("MoE", domain="com.microsoft", cases=_cases)
def mixture_of_experts(call: Call) -> Result:
    def layer(expert: int, number: int, x: Term) -> Term | None:
        if not call.has(index := 2 + 2 * number):
            return None
        # Older files declare the two axes the other way round, over the same bytes.
        weights = held(call, index)[expert].reshape(-1, x.value.shape[1]).transpose(1, 0)
        return times_matrix(x, Matrix.plain(weights), _bias(call, index + 1, expert))

    return _mixture(call, layer, normalised=bool(call.attr("normalize_routing_weights")))


def _quantized_cases(rng: Rng) -> Iterator[Case]:
    for bits, block, dtype in ((4, 0, np.float32), (8, 0, np.float32), (4, 32, pick(rng, FLOATS)), (4, 16, np.float32)):
        inputs, shapes, attrs = _some_mixture(rng, "swiglu", dtype)
        zeros = []
        for experts, width, depth in shapes:
            grid = [experts, width, depth // block] if block else [experts, width]
            scales = uniform(rng, grid, 0.3 / 2**bits, 0.6 / 2**bits, dtype)
            inputs += [filled(rng, [experts, width, depth * bits // 8], np.uint8), scales, normal(rng, grid[:2], dtype)]
            zeros.append(filled(rng, [*grid[:-1], -(-grid[-1] * bits // 8)], np.uint8))
        operands = [*inputs, *pick(rng, ([], [None, None, None, *zeros]))]
        attrs |= {"expert_weight_bits": bits, **({"block_size": block} if block else {})}
        yield Case(operands, attrs, tuple(range(2, len(operands))))


@operator("QMoE", domain="com.microsoft", cases=_quantized_cases)
def quantized_mixture_of_experts(call: Call) -> Result:
    if call.attr("quant_type", "int") != "int" or call.attr("weights_prepacked") == 1:
        raise NoReferenceError("QMoE is known only with integer weights that are not prepacked for one provider")

    def layer(expert: int, number: int, x: Term) -> Term | None:
        if not call.has(index := 2 + 3 * number):
            return None
        bits = call.attr(f"fc{number + 1}_expert_weight_bits", call.attr("expert_weight_bits", 4))
        depth, scales = x.value.shape[1], held(call, index + 1)[expert]
        codes, is_blocked = call.tensor(index)[expert].reshape(-1, depth * bits // 8), scales.value.ndim == 2
        zeros = call.tensor(11 + number)[expert] if call.has(11 + number) else None
        if zeros is not None and not is_blocked:  # those of successive columns share a byte
            zeros = unpacked(zeros, bits)[: len(codes), None]
        scales = scales.reshape(len(codes), -1)
        block = depth // scales.value.shape[1]
        # Of weights in blocks, the operator's text promises float activations only to those of 4 bits. The kernel for
        # 8 bits quantises them at every level, and that for 2 bits looks their sums up in tables of 8 bits.
        is_coarse = is_blocked and (bits != 4 or call.attr("accuracy_level") == INT8_LEVEL)
        weights = Packed(codes, scales, zeros, bits, depth, block).matrix()
        return times_matrix(as_converted(x, INT8_LEVEL * is_coarse, block), weights, _bias(call, index + 2, expert))

    weights, normalised = operand(call, 14) if call.has(14) else None, bool(call.attr("normalize_routing_weights"))
    result = _mixture(call, layer, normalised=normalised, weights=weights)
    if normalised or weights:
        return result

    def other(outputs: Sequence[Value]) -> Array:
        always = _mixture(call, layer, normalised=True)
        return np.asarray(always.choose(outputs) if always.choose else always.value)

    doubt = "ONNX Runtime's CPU kernel of QMoE normalises the routing weights even with `normalize_routing_weights=0`"
    return replace(result, doubt=doubt, other=other)
