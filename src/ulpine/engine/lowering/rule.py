"""What a lowering rule is given, and how it is registered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from ulpine.engine.ir.tensor import Tensor
from ulpine.engine.ir.types import UnsupportedError
from ulpine.graph.model import Graph
from ulpine.numerics.formats import Array, DType
from ulpine.ops.node import Node

MICROSOFT = "com.microsoft"


class Scope(Protocol):
    """What the walk through the graph does for a rule."""

    def contents(self, tensor: Tensor) -> Array:
        """The plan then holds only for these contents, and if the GPU has yet to compute them, it ends before this
        node. So ask only for what steers an operator: shapes, axes and the like."""

    def inline(self, owner: Node, body: Graph, operands: Sequence[Tensor]) -> list[Tensor]:
        """The outputs of a graph that is lowered in place, on behalf of its owner."""

    def draw(self, node: Node) -> tuple[Tensor, int]:
        """Two words, of which the first differs between engines and the second counts their runs, and how often the
        node has drawn already in this plan."""


@dataclass(frozen=True)
class Op:
    """A node with its operands. Their shapes are always known."""

    node: Node
    operands: Sequence[Tensor | None]
    scope: Scope
    wanted: Sequence[bool]  # for each output, whether anything reads it

    def __getitem__(self, index: int) -> Tensor:
        operand = self.optional(index)
        if operand is None:
            raise ValueError(f"input {index} is missing")
        return operand

    def optional(self, index: int) -> Tensor | None:
        return self.operands[index] if index < len(self.operands) else None

    @property
    def tensors(self) -> list[Tensor]:
        return [operand for operand in self.operands if operand is not None]

    @property
    def opset(self) -> int:
        return self.node.opset

    def contents(self, tensor: Tensor) -> Array:
        return self.scope.contents(tensor)

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def attr(self, name: str, default: Any = None) -> Any:
        return self.node.attrs.get(name, default)

    def refuse(self, attrs: Sequence[str] = (), operands: Sequence[int] = ()) -> None:
        """Leaves the node to the host if it sets any of these attributes, or has any of these operands."""
        if any(map(self.attr, attrs)) or any(map(self.optional, operands)):
            raise UnsupportedError(f"this form of {self.node.op}")

    def dtype(self, attr: str, default: DType | None = None) -> DType:
        """The type that an attribute names by its ONNX number."""
        if code := self.attr(attr):
            return np.dtype(tensor_dtype_to_np_dtype(code))
        if default is None:
            raise ValueError(f"`{attr}` names no type")
        return default

    def integers(self, index: int, attr: str = "") -> list[int]:
        """A list that is an operand in some opsets and the attribute `attr` in others; empty if it is not given."""
        operand = self.optional(index)
        given = self.attr(attr, []) if operand is None else self.contents(operand)
        return [int(item) for item in np.ravel(given)]


Rule: TypeAlias = Callable[[Op], Tensor | Sequence[Tensor]]
R = TypeVar("R", bound=Rule)
RULES: dict[tuple[str, str], Rule] = {}


def rule(*ops: str, domain: str = "") -> Callable[[R], R]:
    """Registers the decorated function for each of `ops`, in all their opsets.

    It raises `UnsupportedError` for a form that must run on the host, and `ValueError` for operands that are invalid.
    """

    def register(function: R) -> R:
        RULES.update({(domain, op): function for op in ops})
        return function

    return register
