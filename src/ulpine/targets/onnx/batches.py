"""Many subgraphs as one ONNX graph, since a runtime takes far longer to build a graph than to run it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ulpine.graph.cut import Subgraph
from ulpine.graph.model import Port
from ulpine.graph.proto import claim
from ulpine.ops.node import Node
from ulpine.ops.record import Value
from ulpine.ops.traits import Trait, has
from ulpine.targets.onnx.stages import STAGE_BYTES


def batches(subgraphs: Sequence[Subgraph]) -> list[list[int]]:
    """The places of subgraphs that can run together: they fit into memory, and a node stands once among them.

    Only a dequantiser may stand twice, since each of its readers takes it along.
    """
    groups: list[list[int]] = []
    sizes: list[float] = []
    members: list[set[str]] = []
    for index, subgraph in enumerate(subgraphs):
        nodes = subgraph.graph.nodes
        size = sum(getattr(x, "nbytes", 0) for x in subgraph.feed.values())
        size += sum(x.nbytes for x in subgraph.graph.weights.values()) / 4
        if any(node.has_bodies for node in nodes):  # they read tensors by name, so these cannot be renamed
            size = math.inf
        labels = {node.label for node in nodes if len(nodes) == 1 or not has(node, Trait.DEQUANTISES)}
        fitting = (i for i, own in enumerate(sizes) if own + size <= STAGE_BYTES and labels.isdisjoint(members[i]))
        if (place := next(fitting, len(groups))) == len(groups):
            groups, sizes, members = [*groups, []], [*sizes, 0], [*members, set()]
        groups[place].append(index)
        sizes[place] += size
        members[place] |= labels
    return groups


def side_by_side(subgraphs: Sequence[Subgraph]) -> tuple[Subgraph, list[dict[str, str]]]:
    """The joined graph, and for each subgraph the names that its outputs have there.

    Results keep their names as far as can be, and operands give way.
    """
    if len(subgraphs) == 1:
        return subgraphs[0], [{port.name: port.name for port in subgraphs[0].graph.outputs}]
    results = {name for subgraph in subgraphs for name in subgraph.graph.producers}
    taken = results.union(*(subgraph.operands for subgraph in subgraphs))
    labels: set[str] = set()
    made: set[str] = set()
    nodes: list[Node] = []
    inputs: list[Port] = []
    outputs: list[Port] = []
    feed: dict[str, Value] = {}
    weights: dict[str, Value] = {}
    names = []
    for subgraph in subgraphs:
        graph = subgraph.graph
        # Each has inputs of its own, lest a runtime fuse across them. Equal weights are shared.
        clashing = [name for name in subgraph.feed if name in results or name in feed or name in weights]
        clashing += [n for n, x in graph.weights.items() if n in results or n in feed or weights.get(n, x) is not x]
        new = {name: claim(name, taken) for name in (*clashing, *made.intersection(graph.producers))}
        made.update(graph.producers)
        nodes += (_renamed(node, new, claim(node.label, labels)) for node in graph.nodes)
        inputs += (replace(port, name=new.get(port.name, port.name)) for port in graph.inputs)
        outputs += (replace(port, name=new.get(port.name, port.name)) for port in graph.outputs)
        feed |= {new.get(name, name): value for name, value in subgraph.feed.items()}
        weights |= {new.get(name, name): value for name, value in graph.weights.items()}
        names.append({port.name: new.get(port.name, port.name) for port in graph.outputs})
    joined = replace(
        subgraphs[0].graph, nodes=tuple(nodes), inputs=tuple(inputs), outputs=tuple(outputs), weights=weights
    )
    return Subgraph(joined, feed), names


def _renamed(node: Node, new: Mapping[str, str], label: str) -> Node:
    if label == node.label and new.keys().isdisjoint((*node.inputs, *node.outputs)):
        return node
    inputs, outputs = (tuple(new.get(name, name) for name in names) for names in (node.inputs, node.outputs))
    proto = type(node.proto)()
    proto.CopyFrom(node.proto)
    proto.input[:], proto.output[:] = inputs, outputs
    return replace(node, label=label, inputs=inputs, outputs=outputs, proto=proto)
