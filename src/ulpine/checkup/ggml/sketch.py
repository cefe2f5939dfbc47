"""A case for ggml, written as nested calls. Shapes are in NumPy's order, and are padded to four axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ulpine.graph.cut import Subgraph
from ulpine.graph.model import Graph, Port
from ulpine.numerics.formats import Array
from ulpine.ops import compute
from ulpine.ops.ggml.blocks import dtype_of, shape_of
from ulpine.ops.ggml.pointwise import family_of
from ulpine.ops.ggml.table import Kernel, node_of
from ulpine.ops.record import Call


@dataclass(frozen=True, eq=False)
class Weights:
    """Values that the library is to quantise."""

    values: Array
    format: str


@dataclass(frozen=True, eq=False)
class Step:
    op: str
    sources: Sequence[Step | Weights | Array | None]
    attrs: dict[str, Any] = field(default_factory=dict)
    shape: Sequence[int] = ()  # of the result, where the operands do not tell it
    type: str = "f32"


@dataclass(frozen=True)
class Case:
    group: str
    detail: str
    last: Step
    needs: str = ""  # a function that only builds with this form of the operator have

    @property
    def name(self) -> str:
        return f"{self.group}: {self.detail}"

    def words(self) -> set[str]:
        """Its operators and formats, by which `--only` chooses."""

        def within(part: object) -> set[str]:
            if isinstance(part, Step):
                return {part.op}.union(*map(within, part.sources))
            return {part.format} if isinstance(part, Weights) else set()

        return within(self.last)


def step(op: str, *sources: Any, shape: Sequence[int] = (), type: str = "f32", **attrs: Any) -> Step:
    stored = {name: float(np.float32(value)) if isinstance(value, float) else value for name, value in attrs.items()}
    return Step(op, sources, stored, shape, type)


def _padded(shape: Sequence[int]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + tuple(shape)


def subgraph_of(case: Case, device: str, quantise: Callable[[Array, str], Array], repacked: str = "") -> Subgraph:
    """`repacked` is the buffer for the weights of products."""
    names, values, nodes = dict[int, str](), dict[str, Array](), list[Kernel]()

    def named(part: Step | Weights | Array | None) -> str:
        if part is None or id(part) in names:
            return names.get(id(part), "")
        if isinstance(part, Step):
            nodes.append(node := made(part))
            name, x = node.label, np.zeros(node.shape, node.dtype)
        else:
            name, x = f"x{len(values) - len(nodes)}", stored(part)
        names[id(part)], values[name] = name, x.reshape(_padded(x.shape))
        return name

    def stored(part: Weights | Array) -> Array:
        if not isinstance(part, Weights):
            return part.astype(np.float32) if part.dtype == np.float64 else part
        dtype = dtype_of(part.format)
        return quantise(part.values, part.format) if dtype.names else part.values.astype(dtype)

    def made(part: Step) -> Kernel:
        inputs = [named(source) for source in part.sources]
        operands, label = [values.get(name) for name in inputs], f"{part.op.lower()}_{len(nodes)}"
        node = node_of(part.op, label, label, inputs, part.attrs, shape=_padded(part.shape), dtype=dtype_of(part.type))
        (result,) = compute(Call(node, operands, [None if x is None else x.dtype for x in operands]))
        shapes = tuple(None if x is None else shape_of(x) for x in operands)
        buffer = repacked if isinstance(part.sources[0], Weights) else ""
        return replace(
            node, shape=result.value.shape, shapes=shapes, family=family_of(part.op), device=device, buffer=buffer
        )

    output = Port(named(case.last), nodes[-1].dtype)
    feed = {name: x for name, x in values.items() if all(name != node.label for node in nodes)}
    inputs = tuple(Port.like(name, x) for name, x in feed.items())
    return Subgraph(Graph(tuple(nodes), inputs, (output,), {}, {}, name="operators"), feed)
