"""Which of a file's `value_info` still holds for a graph that was made from it.

TensorRT needs these shapes. A stale one is worse than none, since ONNX Runtime folds `Shape` nodes by it.
"""

from __future__ import annotations

from collections.abc import Iterator

from ulpine.graph.model import Graph, Port
from ulpine.numerics.formats import Array

_MOST_SIZES = 64  # elements; a larger weight holds no shape, axes or pads


def definitions(graph: Graph) -> dict[str, object]:
    """What makes each tensor, as far as that bears on types and shapes."""
    weights = {name: _outline(weight) for name, weight in graph.weights.items()}
    return {**weights, **{port.name: port for port in graph.inputs}, **graph.producers}


def valid_value_info(graph: Graph) -> Iterator[Port]:
    """The annotations of the inner tensors whose nodes, and all that these read, are as they were in the file."""
    if not graph.annotated_for:
        return
    given = (*graph.inputs, *(Port.like(name, weight) for name, weight in graph.weights.items()))
    unchanged = {port.name for port in given if _is_unchanged(port, graph)}
    declared = {port.name for port in graph.outputs if port.dtype is not None or port.container is not None}
    for node in graph.nodes:
        if unchanged.issuperset(node.reads) and all(graph.annotated_for.get(name) is node for name in node.writes):
            unchanged.update(node.writes)
            yield from (graph.annotated[n] for n in node.writes if n in graph.annotated and n not in declared)


def _is_unchanged(port: Port, graph: Graph) -> bool:
    """In a subgraph, an inner tensor of the file may be an input or a weight, and a symbolic axis may have a size."""
    origin = graph.annotated_for.get(port.name)
    if isinstance(origin, tuple):
        return port.name in graph.weights and origin == _outline(graph.weights[port.name])
    known = origin if isinstance(origin, Port) else graph.annotated.get(port.name)
    if known == port:
        return True
    if known is None or known.shape is None or port.shape is None or len(known.shape) != len(port.shape):
        return False
    sizes = zip(known.shape, port.shape, strict=True)
    return known.dtype == port.dtype and all(old == new for old, new in sizes if isinstance(old, int))


def _outline(weight: Array) -> tuple[object, ...]:
    return weight.dtype, weight.shape, weight.tobytes() if weight.size <= _MOST_SIZES else None
