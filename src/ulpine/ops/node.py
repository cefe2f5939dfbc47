"""One node of an ONNX graph, with its attributes as Python values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx import NodeProto

    from ulpine.ops.record import Record


@dataclass(frozen=True, eq=False)
class Node:
    name: str  # as in the user's file: possibly empty, possibly shared with another node
    label: str  # unique in its graph; equal to `name` wherever that is unique
    op: str
    domain: str  # "" for the standard operators
    opset: int  # the version of `domain` that the model imports
    inputs: tuple[str, ...]  # "" marks an omitted optional tensor
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]  # int, float, str, array, a `Graph`, or a list of one of these
    captures: tuple[str, ...]  # tensors of enclosing graphs that this node's bodies read
    proto: NodeProto
    record: Record | None = None  # of an operator that is not ONNX's, and so is in no table

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs + self.captures if name)

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if name)

    @property
    def has_bodies(self) -> bool:
        return any(attribute.HasField("g") for attribute in self.proto.attribute)
