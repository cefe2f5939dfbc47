"""What a graph must be for any runtime, and for the judge, to make sense of it.

This asks less than ONNX's checker does, which refuses many models that runtimes run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cache

from onnx import defs

from ulpine.errors import UsageError
from ulpine.graph.model import Graph
from ulpine.ops.node import Node

OLDEST_OPSET = 7  # before it, broadcasting had other rules
_ABSURD_OPSET = 2**31  # ONNX's own tools count in 32 bits
_BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",), "SequenceMap": ("body",)}


def require_valid(graph: Graph, subject: str) -> None:
    for domain, version in graph.opsets.items():
        if not 0 <= version < _ABSURD_OPSET:
            raise UsageError(f"{subject} is damaged (it imports opset {version} of {domain!r}); export it again.")
    opset = graph.opsets.get("", 1)
    if opset < OLDEST_OPSET and any(node.domain == "" for node in graph.nodes):
        raise UsageError(
            f"{subject} uses opset {opset}, and Ulpine reads {OLDEST_OPSET} and later; "
            "convert it with onnx.version_converter."
        )
    if not graph.outputs:
        raise UsageError(f"{subject} has no outputs, so there is nothing to compute; export it again.")
    if flaw := next(_flaws(graph), None) or next(_gaps(graph), None):
        raise UsageError(f"{subject} {flaw}; export it again.")


def _defined(graph: Graph) -> Counter[str]:
    written = (name for node in graph.nodes for name in node.writes)
    return Counter([*graph.weights, *(port.name for port in graph.inputs), *written])


def _gaps(graph: Graph) -> Iterator[str]:
    """Of the main graph. What a body reads from outside counts as read by its node."""
    defined = _defined(graph)
    for name, readers in graph.consumers.items():
        if name not in defined:
            yield f"is incomplete: node {readers[0].label!r} reads {name!r}, which nothing produces"
    for port in graph.outputs:
        if port.name not in defined:
            yield f"is incomplete: nothing produces its output {port.name!r}"


def _flaws(graph: Graph) -> Iterator[str]:
    """Of the graph and of its bodies, each as the predicate of a sentence."""
    defined = _defined(graph)
    ports = (*graph.inputs, *graph.outputs)
    names = [*defined, *(text for node in graph.nodes for text in (node.name, node.op, node.domain, *node.attrs))]
    axes = [axis for port in ports for axis in port.shape or ()]
    if any(isinstance(name, bytes) for name in (*names, *axes)):  # as protobuf hands over what is not UTF-8
        yield "is damaged (a name is not UTF-8)"
    if not all(port.name for port in ports):
        yield "has an input or an output without a name"
    for name, count in defined.items():
        if count > 1:
            yield f"defines the tensor {name!r} more than once"
    for node in graph.nodes:
        if lack := _lack(node):
            yield f"is incomplete: node {node.label!r} lacks {lack}"
        for body in node.attrs.values():
            if isinstance(body, Graph):
                yield from _flaws(body)


def _lack(node: Node) -> str:
    if node.domain:
        return ""
    for name in _BODIES.get(node.op, ()):
        body = node.attrs.get(name)
        if not isinstance(body, Graph):
            return f"its {name}"
        if node.op == "If" and (len(body.outputs) != len(node.outputs) or body.inputs):
            return f"a {name} that takes nothing and gives its outputs"
    operands, attributes = _required(node.op, node.opset)
    for position, name in operands.items():
        if not any(node.inputs[position : position + 1]):
            return f"its operand {name}"
    for name in _textual(node.op, node.opset):
        if not isinstance(node.attrs.get(name, ""), str):
            return f"a text in its attribute {name}"
    return next((f"its attribute {name}" for name in attributes if name not in node.attrs), "")


@cache
def _required(op: str, opset: int) -> tuple[dict[int, str], list[str]]:
    """The operands, by position, and the attributes that a standard operator cannot do without."""
    if not defs.has(op, opset):
        return {}, []
    schema, options = defs.get_schema(op, opset), defs.OpSchema.FormalParameterOption
    # Leaving out what later became optional, such as the `roi` of Resize, has a plain meaning, and runtimes allow it.
    spare = {formal.name for formal in defs.get_schema(op).inputs if formal.option == options.Optional}
    operands = {
        position: formal.name
        for position, formal in enumerate(schema.inputs)
        if formal.option == options.Single and formal.name not in spare
    }
    return operands, [name for name, attribute in schema.attributes.items() if attribute.required]


@cache
def _textual(op: str, opset: int) -> list[str]:
    """The attributes that hold a word, such as a mode, for which no number can stand."""
    attributes = defs.get_schema(op, opset).attributes if defs.has(op, opset) else {}
    return [name for name, attribute in attributes.items() if attribute.type == defs.OpSchema.AttrType.STRING]
