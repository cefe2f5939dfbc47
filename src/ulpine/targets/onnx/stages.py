"""Keeping memory to a window of activations: a runtime holds all exposed tensors at once, so it gets them in stages."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ulpine.graph.evaluate import Typed
from ulpine.graph.model import Graph, Port
from ulpine.ops.node import Node

STAGE_BYTES = 2**27
_WEIGHT_SHARE = 1 / 8  # weights count too, but less: the runtime has to hold all of them for the untouched run anyway
MOST_GUESSES = 100  # tensors of unknown size in a stage


def next_stage(graph: Graph, start: int, ports: Mapping[str, Port], seen: Mapping[str, Typed]) -> Sequence[Node]:
    """The nodes from `start` on whose tensors fit into a stage, by the sizes foreseen in `ports`."""
    sizes: dict[str, int] = {}
    # Nothing can be judged before the first stage has run, so it does not wait for heavy weights to be built.
    is_short = not start and sum(weight.nbytes for weight in graph.weights.values()) > STAGE_BYTES / 4
    room = STAGE_BYTES / 4 if is_short else STAGE_BYTES
    total, guesses = 0.0, 0

    def size_of(name: str) -> int:
        return sizes.get(name) or (getattr(seen[name][0], "nbytes", 0) if name in seen else 0)

    for index in range(start, len(graph.nodes)):
        if total > room or guesses >= MOST_GUESSES:
            return graph.nodes[start:index]
        node = graph.nodes[index]
        total += _WEIGHT_SHARE * sum(size_of(name) for name in node.reads if name in graph.weights)
        for name in node.writes:
            sizes[name] = _least_size(ports.get(name))
            if not is_sized(ports.get(name)):  # it is taken to be as large as what it is made from
                guesses += 1
                sizes[name] = max([sizes[name], *(size_of(read) for read in node.reads if read not in graph.weights)])
            total += sizes[name]
    return graph.nodes[start:]


def is_sized(port: Port | None) -> bool:
    return port is not None and port.shape is not None and all(isinstance(size, int) for size in port.shape)


def _least_size(port: Port | None) -> int:
    if port is None or port.dtype is None:
        return 0
    return math.prod(size for size in port.shape or () if isinstance(size, int)) * port.dtype.itemsize
