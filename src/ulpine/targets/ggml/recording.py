"""A traced run as the judge takes it: each node with the operands that it really read, and so with no links."""

from __future__ import annotations

import mmap
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Subgraph
from ulpine.graph.model import Graph
from ulpine.judge.trace import Trace
from ulpine.numerics.formats import Array
from ulpine.ops import has_products
from ulpine.ops.ggml.blocks import dtype_of, name_of, shape_of
from ulpine.ops.ggml.table import Kernel, attributes_of, node_of
from ulpine.targets.ggml.capture import Operation, Snapshot
from ulpine.targets.ggml.file import File

_NUMBERED = re.compile(r"-(\d+)\b"), re.compile(r"^(?:\w+\.)?blk\.(\d+)\.")


def is_host(buffer: str) -> bool:
    return buffer.startswith(("CPU", "AMX", "BLAS")) or buffer.endswith("_Host")


def tensor_text(x: Array) -> str:
    """Its type, and its lengths in ggml's order."""
    lengths = list(shape_of(x))[::-1]
    while len(lengths) > 1 and lengths[-1] == 1:
        lengths.pop()
    return f"{name_of(x.dtype)} {'×'.join(map(str, lengths))}"


def trace_of(name: str, nodes: Sequence[Kernel], values: Mapping[str, Array], static: Sequence[str]) -> Trace:
    graph = Graph(tuple(nodes), (), (), {key: values[key] for key in static}, {}, name=name)
    typed, nothing = {key: (value, value.dtype) for key, value in values.items()}, frozenset()  # type: ignore[var-annotated]
    return Trace(Subgraph(graph, {}), typed, nothing, {}, dict.fromkeys(nodes), nothing, nothing, nothing, nothing)


@dataclass(frozen=True, eq=False)
class Recording:
    operations: Sequence[Operation]  # after a crash, the last has no result
    file: File
    path: Path  # of the trace's file
    device: str
    prompt_batches: int

    @property
    def is_cut_short(self) -> bool:
        return bool(self.operations) and self.operations[-1].result.at < 0

    def array(self, snapshot: Snapshot, at: int | None = None) -> Array:
        """With ggml's own strides. `at` is another place in the trace's file, where a later run left the tensor."""
        dtype, ne = dtype_of(snapshot.type, *snapshot.block), snapshot.ne
        shape = (*ne[:0:-1], ne[0] // snapshot.block[0])
        if not snapshot.size:
            return np.zeros(shape, dtype)
        if not snapshot.weight:
            content = self._content if at is None else _mapped(self.path)
            return np.ndarray(shape, dtype, content, snapshot.at if at is None else at, snapshot.nb[::-1])
        if (raw := self.file.tensors[snapshot.weight].raw) is None:
            raise NoReferenceError(f"the gguf package does not know the format {snapshot.type}")
        return np.ndarray(shape, dtype, raw, snapshot.start, snapshot.nb[::-1])

    @cached_property
    def _content(self) -> mmap.mmap | bytes:
        return _mapped(self.path)

    @cached_property
    def nodes(self) -> list[Kernel]:
        return list(map(self._node, self.operations, self._labels()))

    @cached_property
    def values(self) -> dict[str, Array]:
        pairs = (
            (name, snapshot)
            for node, operation in zip(self.nodes, self.operations, strict=True)
            for name, snapshot in zip((*node.inputs, node.label), (*operation.sources, operation.result), strict=True)
        )
        return {name: self.array(one) for name, one in pairs if one and (one.weight or one.at >= 0)}

    @cached_property
    def shared_weights(self) -> list[Hashable]:
        """For each product with weights, what it has in common with those that have the same; else None."""
        firsts = (
            op.sources[0] if has_products(node) else None for node, op in zip(self.nodes, self.operations, strict=True)
        )
        return [(one.weight, one.start, one.ne, one.nb) if one and one.weight else None for one in firsts]

    def trace(self, name: str, nodes: Sequence[Kernel]) -> Trace:
        """Of these nodes, which are the recording's own with their arithmetic."""
        operands = zip(self.nodes, self.operations, strict=True)
        static = [
            n for node, op in operands for n, one in zip(node.inputs, op.sources, strict=True) if one and one.weight
        ]
        return trace_of(name, nodes, self.values, static)

    def when(self, index: int) -> str:
        step = self.operations[index].step - self.prompt_batches + 1
        return f"step {step}" if step > 0 else "the prompt"

    def place(self, index: int) -> str:
        """A sentence on where the node stands, and what it reads."""
        operation, layer = self.operations[index], self.layers[index]
        sources = [f"{one.weight or one.name} ({tensor_text(self.array(one))})" for one in operation.sources if one]
        where = "outside the layers" if layer is None else f"in layer {layer}"
        device = self.nodes[index].device
        return f"It runs {where}, in {self.when(index)}, on {device}, and reads {', '.join(sources)}."

    @cached_property
    def layers(self) -> list[int | None]:
        """llama.cpp numbers the tensors that it names. Any other goes with the node that made its operand."""
        layers: list[int | None] = []
        made: dict[tuple[int, int, str], int | None] = {}
        for operation in self.operations:
            sources = [source for source in operation.sources if source]
            named = [_NUMBERED[0].search(operation.result.name), *(_NUMBERED[1].search(s.weight) for s in sources)]
            numbers: list[int | None] = [int(match[1]) for match in named if match]
            if not any(source.weight for source in sources) and not operation.result.name.startswith(
                ("result", "norm")
            ):
                numbers += [made[source.root] for source in sources if made.get(source.root) is not None]
            layers.append(next(iter(numbers), None))
            made[operation.result.root] = layers[-1]
        return layers

    def _labels(self) -> Iterator[str]:
        seen: Counter[tuple[int, str]] = Counter()
        for operation in self.operations:
            name, step = operation.result.name or operation.op.lower(), operation.step - self.prompt_batches + 1
            seen[max(step, 0), name] += 1
            again = seen[max(step, 0), name]
            yield name + f"#{again}" * (again > 1) + f"@{step}" * (step > 0)

    def _node(self, operation: Operation, label: str) -> Kernel:
        result, first = operation.result, operation.sources[0] if operation.sources else None
        return node_of(
            operation.op,
            result.name,
            label,
            [f"{one.weight or one.name} ({label}:{slot})" if one else "" for slot, one in enumerate(operation.sources)],
            attributes_of(operation.op, operation.params),
            shape=result.ne[::-1],
            shapes=tuple(one.ne[::-1] if one else None for one in operation.sources),
            dtype=dtype_of(result.type, *result.block),
            family=operation.family,
            device="CPU" if is_host(result.buffer) else self.device,
            buffer=first.buffer if first and first.weight else "",
        )


def _mapped(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
