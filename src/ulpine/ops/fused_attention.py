"""The attention operators of ONNX Runtime's own domain."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import Array, is_float
from ulpine.ops.attention import Attended, attend, key_distances, merged_heads, split_heads, with_past
from ulpine.ops.integer_products import centred, number, some_codes
from ulpine.ops.norms import normalise
from ulpine.ops.quantize import scales
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.rotary import angle_tables, draw_tables, rotated
from ulpine.ops.samples import FLOATS, normal, pick, size
from ulpine.ops.summation import matmul
from ulpine.ops.term import Term, concatenated, constant, joined, operand, optional_operand
from ulpine.ops.undefined import open_where, refuse


def _parts(x: Term, widths: Sequence[int]) -> list[Term]:
    ends = np.cumsum(widths)
    return [x[..., end - width : end] for width, end in zip(widths, ends, strict=True)]


def _unpadded(mask: Array, batch: int, keys: int) -> Array:
    """A key padding mask in any of its forms, as booleans with the scores' four axes."""
    if mask.ndim in (2, 3):
        return np.asarray(mask.reshape(len(mask), 1, -1, mask.shape[-1]) > 0)
    if mask.shape not in ((batch,), (2 * batch,)):
        raise NoReferenceError(f"a key padding mask of shape {list(mask.shape)} is not known")
    ends, *starts = mask.reshape(-1, batch, 1, 1, 1)
    return np.asarray((np.arange(keys) < ends) & (np.arange(keys) >= (starts[0] if starts else 0)))


def _attend_masked(call: Call, q: Term, k: Term, v: Term, *, mask: int, bias: Term | None) -> Attended:
    """`mask` is the index of the key padding mask, and `bias` is added to the scores."""
    batch, _, queries, _ = q.value.shape
    keys = k.value.shape[2]
    biases = [bias] if bias else []
    if call.has(mask):
        filter_value = call.attr("mask_filter_value", -10000.0)
        biases.append(constant(np.where(_unpadded(call[mask], batch, keys), 0, filter_value)))
    causal = call.attr("unidirectional", 0) and queries > 1
    return attend(
        call, q, k, v, biases, key_distances(queries, keys, keys - queries) >= 0 if causal else np.ones((), bool)
    )


def _draw_mask(rng: Generator, batch: int, keys: int) -> Array | None:
    lengths = rng.integers(1, keys + 1, batch, np.int32)
    return pick(rng, (None, lengths, (np.arange(keys) < lengths[:, None]).astype(np.int32)))


def _projected_cases(rng: Generator) -> Iterator[Case]:
    for past in (0, size(rng, 1, 5)):
        batch, tokens, heads, inputs = size(rng, 1, 2), size(rng, 1, 9), size(rng, 1, 3), size(rng, 4, 24)
        operands = [
            normal(rng, [batch, tokens, inputs]),
            normal(rng, [inputs, 3 * heads * 8], scale=inputs**-0.5),
            normal(rng, [3 * heads * 8], scale=0.3),
            _draw_mask(rng, batch, past + tokens),
            normal(rng, [2, batch, heads, past, 8]) if past else None,
            None if past else normal(rng, [1, heads, tokens, tokens]),
        ]
        yield Case(operands, {"num_heads": heads, "unidirectional": size(rng, 0, 1)}, (1, 2), outputs=2 if past else 1)


@operator("Attention", domain="com.microsoft", cases=_projected_cases)
def projected_attention(call: Call) -> list[Result]:
    projected = matmul(operand(call, 0), operand(call, 1), optional_operand(call, 2))
    return _attend_projected(call, projected, mask=3, past=optional_operand(call, 4), bias=optional_operand(call, 5))


def _quantised_cases(rng: Generator) -> Iterator[Case]:
    for case, by_column in zip(_projected_cases(rng), (False, True), strict=True):
        x, w, bias = map(np.asarray, case.inputs[:3])
        mask, past = case.inputs[3:5]
        each = bias.shape if by_column else ()
        codes = [some_codes(rng, *x.shape), some_codes(rng, *w.shape, signed=by_column)]
        zeros = [some_codes(rng), some_codes(rng, *each, signed=by_column)]
        operands = [*codes, bias, scales(rng), np.asarray(scales(rng, *each) / 16), mask, *zeros, past]
        yield replace(case, inputs=operands, constant=(1, 2, 4, 7))


@operator("QAttention", domain="com.microsoft", cases=_quantised_cases)
def quantised_attention(call: Call) -> list[Result]:
    products = matmul(centred(call, 0, 6), centred(call, 1, 7)) * (number(call, 3) * number(call, 4))
    return _attend_projected(call, products + operand(call, 2), mask=5, past=optional_operand(call, 8), bias=None)


def _attend_projected(call: Call, projected: Term, *, mask: int, past: Term | None, bias: Term | None) -> list[Result]:
    """`projected` holds Q, K and V side by side."""
    refuse(call, ("do_rotary", "past_present_share_buffer"))
    widths = call.attr("qkv_hidden_sizes") or [projected.value.shape[-1] // 3] * 3
    q, k, v = (split_heads(part, call.attr("num_heads")) for part in _parts(projected, widths))
    if past:
        k, v = concatenated([past[0], k], 2), concatenated([past[1], v], 2)
    y = _attend_masked(call, q, k, v, mask=mask, bias=bias).y
    return [merged_heads(y).result(), *([joined([k, v], np.stack).result()] if any(call.node.outputs[1:]) else [])]


def _multi_head_cases(rng: Generator) -> Iterator[Case]:
    for past in (0, size(rng, 1, 5)):
        batch, queries, heads, causal = size(rng, 1, 2), size(rng, 1, 9), size(rng, 1, 3), size(rng, 0, 1)
        keys = queries if causal or past else size(rng, 1, 30)
        operands = [
            *(normal(rng, [batch, tokens, heads * 8]) for tokens in (queries, keys, keys)),
            pick(rng, (None, normal(rng, [3 * heads * 8]))),
            _draw_mask(rng, batch, past + keys),
            pick(rng, (None, normal(rng, [batch, 1, queries, past + keys]))),
            *(normal(rng, [batch, heads, past, 8]) for _ in range(2 if past else 0)),
        ]
        yield Case(operands, {"num_heads": heads, "unidirectional": causal}, outputs=3 if past else 1)


def _unpacked(call: Call) -> list[Term]:
    """Q, K and V of MultiHeadAttention, each (batch, heads, tokens, width)."""
    parts = []
    for x in (operand(call, index) for index in range(3) if call.has(index)):
        if x.value.ndim == 5:
            parts += [x[:, :, :, index].transpose(0, 2, 1, 3) for index in range(x.value.shape[3])]
        else:
            parts.append(split_heads(x, call.attr("num_heads")))
    return parts


@operator("MultiHeadAttention", domain="com.microsoft", cases=_multi_head_cases)
def multi_head_attention(call: Call) -> list[Result]:
    refuse(call, (), (8, 9))
    parts = _unpacked(call)
    if bias := optional_operand(call, 3):
        heads = call.attr("num_heads")
        biases = _parts(bias, [heads * part.value.shape[3] for part in parts])
        cached = call.has(1) and call.tensor(1).ndim == 4  # such keys and values have had their bias
        for index in range(1 if cached else 3):
            parts[index] = parts[index] + biases[index].reshape(heads, 1, -1)
    queries, keys = (part.value.shape[2] for part in parts[:2])
    if queries not in (1, keys):
        refuse(call, ("unidirectional",))  # nothing says which of the keys then precede a query
    q, k, v = parts[0], with_past(call, 6, parts[1]), with_past(call, 7, parts[2])
    stages = _attend_masked(call, q, k, v, mask=4, bias=optional_operand(call, 5))
    return [merged_heads(stages.y).result(), k.result(), v.result(), stages.masked.result()]


def _grouped_cases(rng: Generator) -> Iterator[Case]:
    for dtype, past in zip((np.float32, *FLOATS), (0, size(rng, 1, 20), size(rng, 0, 5)), strict=True):
        tokens, groups = size(rng, 1, 6), size(rng, 1, 2)
        batch, heads = 1 if past and tokens > 1 else size(rng, 1, 2), groups * size(rng, 1, 3)
        attrs: dict[str, Any] = {"num_heads": heads, "kv_num_heads": groups, "softcap": pick(rng, (0.0, 0.0, 3.0))}
        attrs |= {"do_rotary": size(rng, 0, 1), "rotary_interleaved": size(rng, 0, 1)}
        attrs |= {"local_window_size": pick(rng, (-1, -1, 3)), "smooth_softmax": pick(rng, (0, 0, 1))}
        parts = [normal(rng, [batch, tokens, count * 16], dtype) for count in (heads, groups, groups)]
        operands = [
            *(parts if rng.random() < 0.5 else [np.concatenate(parts, -1), None, None]),
            *(normal(rng, [batch, groups, past, 16], dtype) for _ in range(2)),
            np.full(batch, past + tokens - 1, np.int32),
            np.asarray(past + tokens, np.int32),
            *(draw_tables(rng, 8, dtype) if attrs["do_rotary"] else ()),
        ]
        yield Case(operands, attrs, outputs=3)


def _appended(call: Call, index: int, x: Term, positions: Array, capacity: int) -> Term:
    """The cache at `index`, grown to `capacity`, with x written at `positions` (batch, tokens)."""
    batch, heads, _, width = x.value.shape

    def write(parts: Sequence[Array]) -> Array:
        cache = np.zeros((batch, heads, capacity, width))
        for past in parts[1:]:
            cache[:, :, : past.shape[2]] = past
        np.put_along_axis(cache, positions[:, None, :, None], parts[0], 2)
        return cache

    return joined([x, operand(call, index)] if call.has(index) else [x], write)


def _grouped_heads(call: Call, positions: Array) -> list[Term]:
    """The new Q, K and V of GroupQueryAttention, normalised and rotated as the node asks."""
    counts = [call.attr("num_heads"), call.attr("kv_num_heads"), call.attr("kv_num_heads")]
    if call.has(1):
        parts = [operand(call, index) for index in range(3)]
    else:
        parts = _parts(operand(call, 0), [count * call.tensor(0).shape[-1] // sum(counts) for count in counts])
    parts = [split_heads(part, count) for part, count in zip(parts, counts, strict=True)]
    for index, name in enumerate(("q_norm_epsilon", "k_norm_epsilon")):
        if weight := optional_operand(call, 14 + index):
            epsilon = call.attr(name, call.attr("qk_norm_epsilon", 1e-6))
            parts[index] = normalise(parts[index], (3,), epsilon, weight, centred=False).y
        if call.attr("do_rotary", 0):
            tables = angle_tables(call, 7, positions)
            parts[index] = rotated(parts[index], *tables, interleaved=bool(call.attr("rotary_interleaved", 0)))
    return parts


@operator("GroupQueryAttention", domain="com.microsoft", cases=_grouped_cases)
def group_query_attention(call: Call) -> list[Result]:
    refuse(call, ("sliding_window_cache", "qk_output"), (12, 13, 16))
    if call.has(3) and not is_float(call.tensor(3).dtype):
        raise NoReferenceError("GroupQueryAttention with a quantised cache is not known")
    tokens, longest = call.tensor(0).shape[1], int(call[6].item())
    lengths = call[5].reshape(-1, 1) + 1
    first_prompt = tokens == longest  # shorter prompts of the batch are then padded on the right
    past = np.zeros_like(lengths) if first_prompt else np.maximum(lengths - tokens, 0)
    positions = past + np.arange(tokens)
    turns = positions
    if call.has(9):  # of a first prompt's positions only the first is read
        turns = call[9].flat[0] + positions if first_prompt else call[9]
    q, k, v = _grouped_heads(call, turns)
    capacity = max(longest, call.tensor(3).shape[2] if call.has(3) else 0)
    k, v = _appended(call, 3, k, positions, capacity), _appended(call, 4, v, positions, capacity)

    keys = int(lengths.max())
    stale = (np.arange(capacity) >= lengths)[:, None, :, None]
    behind = key_distances(tokens, keys, past)
    visible = ~stale[:, :, None, :keys, 0] & ((behind >= 0) | (not call.attr("causal", 1)))
    if call.attr("local_window_size", -1) >= 0:
        visible &= behind < call.attr("local_window_size")
    sink = operand(call, 11).reshape(-1, 1, 1) if call.has(11) else None
    sink = sink or (constant(0) if call.attr("smooth_softmax", 0) == 1 else None)
    biases = [operand(call, 10)[..., :keys]] if call.has(10) else []
    live_k, live_v = (cache[:, :, :keys].where(~stale[:, :, :keys], 0) for cache in (k, v))
    y = merged_heads(attend(call, q, live_k, live_v, biases, visible, sink).y)
    padding = (positions >= lengths)[..., None]
    return [open_where(y.result(), padding), open_where(k.result(), stale, 1), open_where(v.result(), stale, 2)]
