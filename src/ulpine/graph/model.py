"""A model as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ulpine.numerics.formats import Array, DType
from ulpine.ops.node import Node

if TYPE_CHECKING:
    from onnx import TypeProto


@dataclass(frozen=True)
class Port:
    """An input or output of a graph. An axis is a size, a symbol, or None; what is unknown is None."""

    name: str
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None
    container: TypeProto | None = None  # the full type, for a sequence, map or optional

    @classmethod
    def like(cls, name: str, value: Array) -> Port:
        return cls(name, value.dtype, value.shape)


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]  # in an order in which they can run; local functions are inlined
    inputs: tuple[Port, ...]  # those that must be fed: no initialiser is among them
    outputs: tuple[Port, ...]
    weights: Mapping[str, Array]  # the initialisers, read-only
    opsets: Mapping[str, int]
    ir_version: int = 10
    annotated: Mapping[str, Port] = field(default_factory=dict)  # what the file says of inner tensors
    name: str = "model"  # what to call it in a report
    source: Path | None = None  # a file that holds exactly this graph and that runtimes accept; None once edited
    defaults: tuple[Port, ...] = ()  # the weights that the file also lists as inputs, so that a feed may replace them
    annotated_for: Mapping[str, object] = field(default_factory=dict)  # how the file made each tensor: see value_info

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the cached indexes, which another thread may be filling while this one pickles."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @cached_property
    def position(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.writes}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        readers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                readers.setdefault(name, []).append(node)
        return readers
