"""Fused attention and its gradient, as formulas in PyTorch."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional

from ulpine.errors import NoReferenceError
from ulpine.ops.aten.rule import FORMULAS, formula
from ulpine.ops.aten.schema import Tensor


def _wide(*tensors: Tensor) -> list[Tensor]:
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """Keys and values, of which several heads may share one."""
    return x if x.size(1) == q.size(1) else x[:, :, None].expand(-1, -1, q.size(1) // x.size(1), -1, -1).flatten(1, 2)


def _scores(q: Tensor, k: Tensor, settings: dict[str, Any]) -> tuple[Tensor, float]:
    if settings["dropout_p"]:
        raise NoReferenceError("the draws of its dropout are not known")
    scale = q.size(-1) ** -0.5 if settings["scale"] is None else settings["scale"]
    scores = q @ _for_each_head(k, q).mT * scale
    for name in ("attn_mask", "attn_bias"):
        scores = scores if settings.get(name) is None else scores + settings[name]
    if settings["is_causal"]:
        # FlashAttention on a GPU aligns the mask with the last query, and all other kernels with the first.
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1 + settings["shift"] * (k.size(2) - q.size(2)))
        scores = scores.masked_fill(hidden, -math.inf)
    return scores, scale


def _dropped(x: Tensor, settings: dict[str, Any]) -> Tensor:
    """A caller that has found a dropout's draws gives them as `kept`, and its rate as `rate`."""
    return torch.where(settings["kept"], x / (1 - settings["rate"]), 0) if "kept" in settings else x


def attention(query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> list[Tensor]:
    """The other results serve only the gradient, whose formula does without them, and so judges them too."""
    q, k, v = _wide(query, key, value)
    shares = torch.ops.aten._safe_softmax(_scores(q, k, settings)[0], -1)
    return [_dropped(shares, settings).to(query.dtype).to(v.dtype) @ _for_each_head(v, q)]


def attention_backward(grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> list[Tensor]:
    gradient, q, k, v, out = _wide(grad_out, query, key, value, settings["out"])
    scores, scale = _scores(q, k, settings)
    shares = torch.where(scores == -math.inf, 0, (scores - scores.logsumexp(-1, keepdim=True)).exp())
    of_shares = _dropped(gradient @ _for_each_head(v, q).mT, settings)
    of_scores = shares * (of_shares - (gradient * out).sum(-1, keepdim=True))
    shares, of_scores = (x.to(query.dtype).to(q.dtype) for x in (_dropped(shares, settings), of_scores))

    def shared(x: Tensor) -> Tensor:
        return x if k.size(1) == q.size(1) else x.to(query.dtype).unflatten(1, (k.size(1), -1)).sum(2)

    of_query = of_scores @ _for_each_head(k, q) * scale
    return [of_query, shared(of_scores.mT @ q * scale), shared(shares.mT @ gradient), of_scores]


def _register(kernel: str, shift: bool) -> None:
    def backward(**arguments: Any) -> list[Tensor]:
        return attention_backward(arguments.pop("grad_out_", arguments.pop("grad_out", None)), shift=shift, **arguments)

    FORMULAS[f"_scaled_dot_product_{kernel}"] = lambda **arguments: attention(shift=shift, **arguments)
    FORMULAS[f"_scaled_dot_product_{kernel}_backward"] = backward


for _kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"):
    _register(_kernel, shift=_kernel == "flash_attention")


@formula("_native_multi_head_attention")
def multi_head_attention(query: Tensor, key: Tensor, value: Tensor, num_head: int, mask: Tensor, **a: Any) -> Any:
    parts = zip((query, key, value), a["qkv_weight"].chunk(3), a["qkv_bias"].chunk(3), strict=True)
    q, k, v = (functional.linear(*part).unflatten(-1, (num_head, -1)).transpose(1, 2) for part in parts)
    scores = q * q.size(-1) ** -0.5 @ k.mT
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if a["mask_type"] == 1 else mask) != 0, -math.inf)
    shares = scores.softmax(-1)
    y = functional.linear((shares @ v).transpose(1, 2).flatten(2), a["proj_weight"], a["proj_bias"])
    return [y, (shares.mean(1) if a["average_attn_weights"] else shares) if a["need_weights"] else None]


@formula("_transformer_encoder_layer_fwd")
def encoder_layer(src: Tensor, num_heads: int, norm_first: bool, **a: Any) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, num_heads, need_weights=False, **a)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, a["ffn_weight_1"], a["ffn_bias_1"])
        hidden = functional.gelu(hidden) if a["use_gelu"] else hidden.relu()
        return functional.linear(hidden, a["ffn_weight_2"], a["ffn_bias_2"])

    def norm(x: Tensor, index: int) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], a[f"norm_weight_{index}"], a[f"norm_bias_{index}"], a["eps"])

    for index, block in enumerate((attend, feed_forward), 1):
        src = src + block(norm(src, index)) if norm_first else norm(src + block(src), index)
    return src
