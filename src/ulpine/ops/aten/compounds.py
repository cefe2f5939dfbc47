"""Formulas in PyTorch for compound operators that PyTorch does not decompose."""

from __future__ import annotations

import math
from typing import Any

import torch

from ulpine.errors import NoReferenceError
from ulpine.ops.aten.rule import formula
from ulpine.ops.aten.schema import Tensor

_SUM, _MEAN, _MAX = range(3)  # the modes of an embedding bag


@formula("addbmm")
def addbmm(self: Tensor, batch1: Tensor, batch2: Tensor, beta: Any, alpha: Any) -> Tensor:
    return torch.addmm(self, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta=beta, alpha=alpha)


@formula("_trilinear")
def trilinear(sumdim: list[int], **a: Any) -> Tensor:
    factors = [a[f"i{at}"] for at in (1, 2, 3)]
    for at in range(3):
        for dim in sorted(a[f"expand{at + 1}"]):
            factors[at] = factors[at].unsqueeze(dim)
    return (factors[0] * factors[1] * factors[2]).sum(sumdim)


@formula("_cdist_forward")
def distances(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    if p == 2 and (compute_mode == 1 or (not compute_mode and max(x1.size(-2), x2.size(-2)) > 25)):
        return torch.ops.aten._euclidean_dist(x1, x2)
    return torch.linalg.vector_norm(x1[..., None, :] - x2[..., None, :, :], p, -1)


@formula("_cdist_backward")
def distances_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    gaps, length = x1[..., None, :] - x2[..., None, :, :], cdist[..., None]
    if p == math.inf:
        raise NoReferenceError("its gradient depends on which gap the forward kernel rounded highest")
    slopes = gaps.sign() * (1 if p == 1 else (gaps.abs() / length) ** (p - 1))
    return (torch.where((gaps == 0) | (length == 0) | (p == 0), 0, slopes) * grad[..., None]).sum(-2)


@formula("_pdist_forward")
def pair_distances(self: Tensor, p: float) -> Tensor:
    return distances(self, self, p, 2)[torch.ones(len(self), len(self), dtype=torch.bool).triu(1)]


@formula("embedding_renorm")
def embedding_renorm(self: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = indices.flatten().unique()
    lengths = torch.linalg.vector_norm(self[rows], norm_type, 1, keepdim=True)
    return self.index_put_([rows], self[rows] * torch.where(lengths > max_norm, max_norm / (lengths + 1e-7), 1))


def _bags(indices: Tensor, offsets: Tensor, count: int, padding: int) -> tuple[Tensor, Tensor, Tensor]:
    """The positions of the indices that count, the bag of each, and the size of each bag."""
    bags = torch.bucketize(torch.arange(len(indices)), offsets.long(), right=True) - 1
    counted = ((indices != padding) & (bags < count)).nonzero()[:, 0]
    return counted, bags[counted], torch.bincount(bags[counted], minlength=count).clamp_min(1)[:, None]


@formula("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, mode: int, **a: Any) -> list[Tensor]:
    count = len(offsets) - a["include_last_offset"]
    counted, bags, sizes = _bags(indices, offsets, count, a["padding_idx"])
    rows, empty = weight[indices[counted]], weight.new_zeros(count, weight.size(1))
    if mode == _MAX:
        return [empty.index_reduce(0, bags, rows, "amax", include_self=False)]
    if a["per_sample_weights"] is not None:
        rows = rows * a["per_sample_weights"][counted, None]
    sums = empty.index_add(0, bags, rows)
    return [sums / sizes if mode == _MEAN else sums]


@formula("_embedding_bag_backward")
def embedding_bag_backward(grad: Tensor, indices: Tensor, offsets: Tensor, mode: int, **a: Any) -> Tensor:
    if a["scale_grad_by_freq"]:
        raise NoReferenceError("its scaling by frequency is not known")
    counted, bags, sizes = _bags(indices, offsets, len(grad), a["padding_idx"])
    table = grad.new_zeros(a["num_weights"], grad.size(1))
    if mode == _MAX:
        filled = bags.unique()
        return table.scatter_add(0, a["maximum_indices"][filled].long(), grad[filled])
    rows = (grad / sizes if mode == _MEAN else grad)[bags]
    return table.index_add(
        0, indices[counted], rows if a["per_sample_weights"] is None else rows * a["per_sample_weights"][counted, None]
    )


@formula("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, **a: Any) -> Tensor:
    counted, bags, _ = _bags(indices, offsets, len(grad), a["padding_idx"])
    return grad.new_zeros(len(indices)).index_put([counted], (grad[bags] * weight[indices[counted]]).sum(1))


@formula("_weight_norm_interface_backward")
def weight_norm_backward(grad_w: Tensor, saved_v: Tensor, saved_g: Tensor, saved_norms: Tensor, dim: int) -> Any:
    others = [axis for axis in range(saved_v.dim()) if axis != dim]
    along = ((grad_w * saved_v).sum(others, keepdim=True) if others else grad_w * saved_v) / saved_norms
    return [saved_g / saved_norms * (grad_w - saved_v * along / saved_norms), along]


@formula("hardshrink_backward softshrink_backward")
def shrink_backward(self: Tensor, lambd: float, **gradient: Tensor) -> Tensor:
    return torch.where(self.abs() <= lambd, 0, *gradient.values())


@formula("rrelu_with_noise_backward")
def random_slopes_backward(
    grad_output: Tensor, self: Tensor, noise: Tensor, lower: float, upper: float, **a: Any
) -> Any:
    """No forward call draws a slope beyond its range."""
    return grad_output * torch.where(self > 0, 1, noise.clamp(lower, upper) if a["training"] else (lower + upper) / 2)


@formula("masked_scatter_backward")
def masked_scatter_backward(grad_output: Tensor, mask: Tensor, sizes: list[int]) -> Tensor:
    picked = grad_output.masked_select(mask)
    return torch.nn.functional.pad(picked, (0, math.prod(sizes) - len(picked))).reshape(sizes)


@formula("_pack_padded_sequence")
def packed_sequence(input: Tensor, lengths: Tensor, batch_first: bool) -> list[Tensor]:
    is_live = torch.arange(int(lengths[0]))[:, None] < lengths
    return [(input.transpose(0, 1) if batch_first else input)[: len(is_live)][is_live], is_live.sum(1)]


@formula("fake_quantize_per_tensor_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def fake_quantise(self: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int, **a: Any) -> list[Tensor]:
    if not a.get("fake_quant_enabled", True):
        return [self.clone(), torch.ones_like(self, dtype=torch.bool)]
    codes = (self / scale).round() + zero_point
    return [(codes.clamp(quant_min, quant_max) - zero_point) * scale, (codes >= quant_min) & (codes <= quant_max)]


@formula("fake_quantize_per_channel_affine_cachemask")
def fake_quantise_channels(self: Tensor, scale: Tensor, zero_point: Tensor, axis: int, **limits: int) -> list[Tensor]:
    shape = [-1, *[1] * (self.dim() - axis - 1)]
    return fake_quantise(self, scale.reshape(shape), zero_point.reshape(shape), **limits)


@formula("nonzero_static")
def nonzero_static(self: Tensor, size: int, fill_value: int) -> Tensor:
    found = self.nonzero()[:size]
    return torch.nn.functional.pad(found, (0, 0, 0, size - len(found)), value=fill_value)


@formula("linalg_householder_product")
def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    rows, columns = input.shape[-2:]
    return _reflected(input, tau, torch.eye(rows, columns, dtype=input.dtype).expand(input.shape), False)


@formula("ormqr")
def times_reflections(self: Tensor, input2: Tensor, input3: Tensor, left: bool, transpose: bool) -> Tensor:
    return (
        _reflected(self, input2, input3, transpose) if left else _reflected(self, input2, input3.mT, not transpose).mT
    )


def _reflected(packed: Tensor, tau: Tensor, x: Tensor, transposed: bool) -> Tensor:
    vectors = packed.tril(-1) + torch.eye(*packed.shape[-2:], dtype=packed.dtype)
    for at in range(tau.size(-1))[:: 1 if transposed else -1]:
        vector = vectors[..., at, None]
        x = x - tau[..., at, None, None] * vector * (vector.mT @ x)
    return x
