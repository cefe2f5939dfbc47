"""Inlining a model's local functions, remembering which call each new node came from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx

from ulpine.graph.expansion import call_levels, functions_of, key_of

_MARKER = "ulpine.marker"


def inlined_nodes(model: onnx.ModelProto) -> list[list[onnx.NodeProto] | None]:
    """For each node of the main graph, the nodes that take its place, or None if it stays as it is."""
    if not model.functions:
        return [None] * len(model.graph.node)
    from onnx.inliner import inline_selected_functions

    functions, levels = functions_of(model), call_levels(model)

    # The inliner keeps the order of nodes, so a marker before each one tells where its expansion starts.
    # It is given no weights, as it would copy them several times.
    skeleton = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    skeleton.graph.input.extend(model.graph.input)
    skeleton.graph.input.extend(onnx.ValueInfoProto(name=tensor.name) for tensor in model.graph.initializer)
    for node in model.graph.node:
        skeleton.graph.node.extend([onnx.NodeProto(domain=_MARKER), node])
    # The specification lets a function import another version only where its operators are the same in both.
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for function in skeleton.functions:
        for entry in function.opset_import:
            entry.version = versions.setdefault(entry.domain, entry.version)

    # The inliner ignores a function's default attributes, so they are written into its calls, from the outside in.
    for level in levels:
        for call in nested_nodes(skeleton.graph.node):
            if key_of(call) in level:
                stated = {attr.name for attr in call.attribute}
                defaults = functions[key_of(call)].attribute_proto
                call.attribute.extend(attr for attr in defaults if attr.name not in stated)
        skeleton = inline_selected_functions(skeleton, [key[:2] for key in level])

    groups: list[list[onnx.NodeProto]] = []
    for node in skeleton.graph.node:
        if node.domain == _MARKER:
            groups.append([])
        else:
            groups[-1].append(node)
    return [
        group if any(key_of(inner) in functions for inner in nested_nodes([node])) else None
        for node, group in zip(model.graph.node, groups, strict=True)
    ]


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their bodies at any depth."""
    for node in nodes:
        yield node
        for attr in node.attribute:
            yield from nested_nodes(attr.g.node)
