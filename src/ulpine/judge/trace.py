"""What ran: every operation with its real operands and results, beside a float64 run of the whole model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ulpine.graph.cut import Subgraph, cut, static_names, upstream
from ulpine.graph.evaluate import Typed, call_of
from ulpine.graph.model import Graph
from ulpine.judge.comparison import Tensors
from ulpine.numerics.paging import page_out
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value
from ulpine.ops.traits import Trait, has


@dataclass(frozen=True, eq=False)
class Trace:
    model: Subgraph
    values: Mapping[str, Typed]  # the target's; the reference's where it gave none. Large ones are mapped from files
    estimated: frozenset[str]  # not delivered, and known only to within rounding
    exact: Tensors  # the model's outputs in float64
    accumulated: Mapping[Node, float | None]  # each node's error against that run
    open: frozenset[Node]  # with elements that the specification leaves open; the float64 run takes the target's
    # It goes on from the target's results at three kinds of node:
    unknown: frozenset[Node]
    random: frozenset[Node]
    choices: frozenset[Node]  # several results are right, and there is no telling which elements differ among them

    @property
    def graph(self) -> Graph:
        return self.model.graph

    @cached_property
    def pinned(self) -> frozenset[Node]:
        return self.unknown | self.random | self.choices

    @cached_property
    def static(self) -> frozenset[str]:
        return static_names(self.graph)

    @property
    def outputs(self) -> dict[str, Value]:
        return {name: self.values[name][0] for name in self.exact}

    def call(self, node: Node) -> Call:
        return call_of(node, self.values)

    def results(self, node: Node) -> list[Value]:
        return [self.values[name][0] if name in self.values else None for name in node.outputs]

    def tensors(self, subgraph: Subgraph) -> dict[str, Value]:
        """What the trace holds for a subgraph's outputs."""
        return {port.name: self.values[port.name][0] for port in subgraph.graph.outputs if port.name in self.values}

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.graph.position.__getitem__)

    def outputs_free_of(self, nodes: Collection[Node]) -> set[str]:
        """The model's outputs that depend on none of these nodes."""
        names = [port.name for port in self.graph.outputs]
        return {name for name in names if not nodes or upstream(self.graph, [name]).isdisjoint(nodes)}

    def cut(self, nodes: Collection[Node], outputs: Collection[str] | None = None) -> Subgraph:
        """These nodes on the tensors that reached them; given `outputs`, with no others."""
        subgraph = cut(self.graph, nodes, self.values, self.static)
        if outputs is None:
            return subgraph
        ports = tuple(port for port in subgraph.graph.outputs if port.name in outputs)
        return Subgraph(replace(subgraph.graph, outputs=ports), subgraph.feed)

    def window(self, nodes: Collection[Node]) -> Subgraph:
        """These nodes with the dequantisers that they read. Handed floats, a runtime would choose other kernels."""
        parents = (self.graph.producers.get(name) for node in nodes for name in node.reads)
        attached = {parent for parent in parents if parent and has(parent, Trait.DEQUANTISES)}
        return self.cut({*nodes, *attached}, {name for node in nodes for name in node.writes})

    def release(self, nodes: Iterable[Node]) -> None:
        """Lets the system reclaim the memory of these nodes' tensors, for a caller that visits all nodes."""
        page_out(self.values[name][0] for node in nodes for name in (*node.reads, *node.writes) if name in self.values)
