"""Which node's result each operand is. ggml's graph says so only through views and memory that is written in place."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ulpine.graph.cut import Subgraph
from ulpine.graph.model import Graph, Port
from ulpine.numerics.formats import Array
from ulpine.ops.ggml.table import Kernel, node_of
from ulpine.targets.ggml.capture import Snapshot
from ulpine.targets.ggml.recording import Recording


@dataclass(frozen=True)
class Link:
    writer: int  # the last node before the reader that wrote any of that memory
    is_whole: bool  # all of the operand lies in its result


def overlap(one: Snapshot, other: Snapshot) -> bool:
    return one.root == other.root and one.start < other.start + other.size and other.start < one.start + one.size


def is_dense(one: Snapshot) -> bool:
    lengths = zip(one.ne, one.nb, strict=True)
    steps = [math.prod(one.ne[:axis]) * one.block[1] for axis in range(4)]
    return one.block[0] == 1 and all(size == 1 or step == own for (size, own), step in zip(lengths, steps, strict=True))


def is_same(read: Snapshot, written: Snapshot) -> bool:
    return (read.start, read.ne, read.nb, read.type) == (written.start, written.ne, written.nb, written.type)


def view_of(array: Array, written: Snapshot, read: Snapshot) -> Array:
    """The part of a result that a reader sees. The array may be of a wider type than the tensor."""
    if is_same(read, written):
        return array
    start, *strides = (size // read.block[1] * array.itemsize for size in (read.start - written.start, *read.nb[::-1]))
    return np.ndarray(read.ne[::-1], array.dtype, np.ascontiguousarray(array).reshape(-1), start, strides)


class Dataflow:
    def __init__(self, recording: Recording) -> None:
        self.recording, self._operations = recording, recording.operations

    @cached_property
    def links(self) -> list[list[Link | None]]:
        """For each node and operand. None is a weight, an input, or a cache as it began."""
        writers: dict[object, list[int]] = {}
        links = []
        for index, operation in enumerate(self._operations):
            links.append([one and self._link(one, writers.get(one.root, [])) for one in operation.sources])
            writers.setdefault(operation.result.root, []).append(index)
        return links

    def _link(self, read: Snapshot, writers: list[int]) -> Link | None:
        for index in reversed(writers):
            if overlap(read, written := self._operations[index].result):
                is_inside = written.start <= read.start and read.start + read.size <= written.start + written.size
                return Link(
                    index, is_same(read, written) or (is_inside and is_dense(written) and read.type == written.type)
                )
        return None

    @cached_property
    def readers(self) -> dict[int, list[tuple[int, Snapshot]]]:
        readers: dict[int, list[tuple[int, Snapshot]]] = {}
        for index, (operation, links) in enumerate(zip(self._operations, self.links, strict=True)):
            for source, link in zip(operation.sources, links, strict=True):
                if source and link and link.is_whole:
                    readers.setdefault(link.writer, []).append((index, source))
        return readers

    def changed_operands(self) -> Iterator[tuple[int, int, Array, Array]]:
        """The writer, the reader, what was read and what had been written, where those differ."""
        array = self.recording.array
        for writer, readers in self.readers.items():
            written = self._operations[writer].result
            for reader, read in readers:
                if read.at != written.at or read.start != written.start:
                    got, right = array(read), view_of(array(written), written, read)
                    if got.tobytes() != right.tobytes():
                        yield writer, reader, got, right

    def upstream(self, index: int, among: Collection[int]) -> list[int]:
        found, pending = {index}, [index]
        while pending:
            writers = {link.writer for link in self.links[pending.pop()] if link and link.writer in among} - found
            found |= writers
            pending += writers
        return sorted(found)

    def subgraph(
        self, nodes: list[Kernel], members: Collection[int], window: Collection[int]
    ) -> tuple[Subgraph, list[Snapshot]]:
        """The members, linked. Its outputs are the last one's result, as the nodes beyond the `window` read it.

        A fused kernel need write no more than that. The snapshots say where each output lies.
        """
        values, linked, last = self.recording.values, dict[str, Kernel](), max(members)

        def name_of(writer: int, read: Snapshot) -> str:
            node, written = nodes[writer], self._operations[writer].result
            if is_same(read, written):
                return node.label
            size = read.block[1]
            attrs = {"start": (read.start - written.start) // size, "strides": [step // size for step in read.nb[::-1]]}
            label = f"{node.label} as {read.ne} from {attrs['start']} by {attrs['strides']}"
            fields = {"shape": read.ne[::-1], "shapes": (node.shape,), "dtype": node.dtype, "device": node.device}
            linked.setdefault(label, node_of("VIEW", node.name, label, [node.label], attrs, **fields))
            return label

        for index in sorted(members):
            operands = zip(nodes[index].inputs, self._operations[index].sources, self.links[index], strict=True)
            inputs = [
                name_of(at.writer, one) if one and at and at.writer in members else name for name, one, at in operands
            ]
            linked[nodes[index].label] = replace(nodes[index], inputs=tuple(inputs))
        result = self._operations[last].result
        seen = [read for reader, read in self.readers.get(last, ()) if reader not in window and not result.lasts]
        outputs = {name_of(last, read): read for read in seen or [result]}
        read = {name: values[name] for node in linked.values() for name in node.reads if name not in linked}
        ports = tuple(Port(name, nodes[last].dtype) for name in outputs)
        graph = Graph(tuple(linked.values()), tuple(Port.like(*one) for one in read.items()), ports, {}, {})
        return Subgraph(graph, read), list(outputs.values())
