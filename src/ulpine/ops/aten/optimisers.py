"""Fused optimisers and the steps of loss scaling, as formulas in PyTorch. They come one parameter at a time."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ulpine.ops.aten.interpreter import inexact
from ulpine.ops.aten.rule import FORMULAS, formula
from ulpine.ops.aten.schema import Tensor
from ulpine.ops.curves import LIBRARY


def _complement(base: float, power: float = 1) -> Tensor:
    """1 − baseⁿ. A GPU kernel takes it in float32, where the rounding of a base near 1 counts a thousandfold."""
    return inexact(1 - base**power, base**power * (power + LIBRARY * (power != 1)))


def _start(a: dict[str, Any], decays: bool = True) -> tuple[Tensor, Tensor] | None:
    """The parameter and the gradient that the step follows; None if loss scaling skips the step."""
    if a["found_inf"] is not None and a["found_inf"].item():
        return None
    (parameter,), (gradient,) = a["self"], a["grads"]
    if a["grad_scale"] is not None:
        gradient.div_(a["grad_scale"])
    gradient = -gradient if a["maximize"] else gradient
    return parameter, gradient + parameter * a["weight_decay"] if decays and a["weight_decay"] else gradient


def _adam(decoupled: bool, **a: Any) -> None:
    if start := _start(a, decays=not decoupled):
        (parameter, gradient), (mean,), (square,), (step,) = start, a["exp_avgs"], a["exp_avg_sqs"], a["state_steps"]
        first, second, rate, steps = a["beta1"], a["beta2"], float(a["lr"]), step.item()
        mean.copy_(mean + (gradient - mean) * _complement(first))
        square.copy_(square * second + gradient * gradient * _complement(second))
        if a["amsgrad"]:
            square = a["max_exp_avg_sqs"][0].copy_(torch.maximum(a["max_exp_avg_sqs"][0], square))
        if decoupled:
            parameter.mul_(1 - rate * a["weight_decay"])
        spread = (square / _complement(second, steps)).sqrt() + a["eps"]
        parameter.sub_(mean * rate / _complement(first, steps) / spread)


FORMULAS.update(_fused_adam=partial(_adam, False), _fused_adamw=partial(_adam, True))


@formula("_fused_sgd")
def sgd(**a: Any) -> None:
    if start := _start(a):
        parameter, gradient = start
        for buffer in a["momentum_buffer_list"]:
            buffer.copy_(
                gradient if a["is_first_step"] else buffer * a["momentum"] + gradient * _complement(a["dampening"])
            )
            gradient = gradient + buffer * a["momentum"] if a["nesterov"] else buffer
        parameter.sub_(gradient * a["lr"])


@formula("_fused_adagrad")
def adagrad(**a: Any) -> None:
    if start := _start(a):
        (parameter, gradient), (total,), (step,) = start, a["state_sums"], a["state_steps"]
        total.add_(gradient * gradient)
        parameter.sub_(gradient * (a["lr"] / (1 + (step - 1) * a["lr_decay"])) / (total.sqrt() + a["eps"]))


@formula("_amp_foreach_non_finite_check_and_unscale")
def unscale(self: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    for gradient in self:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inv_scale.reshape(()))


@formula("_amp_update_scale")
def update_scale(self: Tensor, growth_tracker: Tensor, found_inf: Tensor, **a: Any) -> Tensor:
    if found_inf.item():
        growth_tracker.zero_()
        return self.mul_(a["scale_backoff_factor"])
    if growth_tracker.add_(1).item() == a["growth_interval"]:
        growth_tracker.zero_()
        if self.item() * a["scale_growth_factor"] <= torch.finfo(self.dtype).max:
            self.mul_(a["scale_growth_factor"])
    return self
