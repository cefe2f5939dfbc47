"""What a rule is: a function of a node and its operands, which are None where omitted, that gives its outputs.

A rule raises `NotImplementedError` for a form of its operator that it does not compute.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from ulpine.backends.on_torch.reader import Node, Tensor

Rule: TypeAlias = Callable[..., Any]
SomeRule = TypeVar("SomeRule", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(*ops: str, wide: bool = False) -> Callable[[SomeRule], SomeRule]:
    """Registers a rule. `wide` is for one of several steps, which works in float32 as a 16-bit kernel does inside."""

    def register(function: SomeRule) -> SomeRule:
        RULES.update(dict.fromkeys(ops, _widened(function) if wide else function))
        return function

    return register


def plain(op: str, function: Rule, wide: bool = False) -> None:
    """Registers a function that takes the operands alone."""
    rule(op, wide=wide)(lambda node, *operands: function(*operands))


def require(condition: object, form: str) -> None:
    if not condition:
        raise NotImplementedError(form)


def listed(node: Node, name: str, operand: Tensor, default: Any = None) -> Any:
    """Numbers that are an attribute in early opsets and an operand in later ones."""
    return node.attr(name, default) if operand is None else operand.reshape(-1).tolist()


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along one axis of a tensor."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank)) if vector.numel() != 1 else vector.reshape(())


def in_float64(function: SomeRule) -> SomeRule:
    """For a function that computes in float64 of its own accord. Metal has no such type, so the CPU stands in."""

    def run(*operands: Any) -> Tensor:
        home = next((x.device for x in operands if getattr(x, "is_mps", False)), None)
        if home is None:
            return function(*operands)
        return function(*(x.cpu() if isinstance(x, torch.Tensor) else x for x in operands)).to(home)

    return run  # type: ignore[return-value]


def _widened(function: Rule) -> Rule:
    def is_half(value: Any) -> bool:
        return getattr(value, "dtype", None) in (torch.float16, torch.bfloat16)

    def run(node: Node, *operands: Tensor) -> Any:
        result = function(node, *(x.float() if is_half(x) else x for x in operands))
        if not is_half(operands[0]):
            return result
        if isinstance(result, tuple):
            return tuple(y.to(operands[0].dtype) for y in result)
        return result.to(operands[0].dtype)

    return run
