"""Reverse-mode differentiation, from a graph to a graph of standard operators. The rules are in `ops/gradients/`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ulpine.errors import UsageError
from ulpine.graph.cut import upstream
from ulpine.graph.files import first_line
from ulpine.graph.given import names_text
from ulpine.graph.model import Graph, Port
from ulpine.graph.origins import builder_for, extended, modernised, origin_of
from ulpine.numerics.formats import is_float
from ulpine.ops import records
from ulpine.ops.gradients.builder import Builder, Origin, Var
from ulpine.ops.gradients.rule import EVERY, FLAT, UNREAD, NoRuleError, Op, rule_for
from ulpine.ops.node import Node
from ulpine.ops.record import Value

PREFIX = "grad_"


def differentiate(
    graph: Graph, wrt: Sequence[str], *, feed: Mapping[str, Value] | None = None, keep_outputs: bool = False
) -> Graph:
    """The graph from the inputs and `grad_<output>` for each float output, to `grad_<name>` for each name in `wrt`.

    With a `feed`, the result holds for inputs of those shapes only, and is simpler.
    """
    if not wrt:
        raise UsageError("There is nothing to differentiate by; name at least one input or weight in `wrt`.")
    if feed is not None:
        graph = with_shapes_of(graph, feed)
    graph = modernised(graph)
    builder = builder_for(graph, feed)
    tensors = {*graph.weights, *graph.producers, *(port.name for port in graph.inputs)}
    for name in wrt:
        if name not in tensors:
            known = names_text([*(port.name for port in graph.inputs), *parameters(graph)])
            raise UsageError(f"The model has no tensor {name!r} to differentiate by; it has {known}.")
        if not is_float(builder.facts.dtype(name)):
            raise UsageError(f"{name!r} holds {builder.facts.dtype(name)}, and only floats have gradients.")
    ends = [p for p in graph.outputs if p.container is None and is_float(builder.facts.dtype(p.name))]
    if not ends:
        raise UsageError("The model has no float output, so it has no gradient.")
    seeds = {port.name: Var(builder, PREFIX + port.name, builder.facts.dtype(port.name)) for port in ends}
    for name in (*seeds, *wrt):
        if PREFIX + name in tensors or (name in seeds and name in wrt):
            raise UsageError(f"The name {PREFIX + name!r} would stand for two tensors; rename {name!r} in the model.")
    gradients = sweep(graph, builder, seeds, wrt)
    for name, gradient in gradients.items():
        builder.define(PREFIX + name, gradient)
    inputs, outputs = ([_gradient_port(graph, builder, name) for name in names] for names in (seeds, gradients))
    return extended(graph, builder, [*graph.inputs, *inputs], [*graph.outputs, *outputs] if keep_outputs else outputs)


def with_shapes_of(graph: Graph, feed: Mapping[str, Value]) -> Graph:
    inputs = tuple(port if port.container else Port.like(port.name, feed[port.name]) for port in graph.inputs)
    return replace(graph, inputs=inputs, source=None)


def _gradient_port(graph: Graph, builder: Builder, name: str) -> Port:
    declared = next((port.shape for port in (*graph.inputs, *graph.outputs) if port.name == name), None)
    found = [axis if isinstance(axis, int) else None for axis in builder.facts.axes(name)]
    if declared is not None and len(declared) == len(found):  # for the names of its free axes
        names = [axis if isinstance(axis, str) else None for axis in declared]
        shape = tuple(symbol if size is None else size for size, symbol in zip(found, names, strict=True))
        return Port(PREFIX + name, builder.facts.dtype(name), shape)
    return Port(PREFIX + name, builder.facts.dtype(name), tuple(found))


def parameters(graph: Graph) -> list[str]:
    """The weights that training would change: finite floats with an axis, other than statistics and settings."""
    arrays = (name for name, weight in graph.weights.items() if weight.ndim and weight.size and is_float(weight.dtype))
    return [name for name in arrays if is_differentiable(graph, name) and np.isfinite(graph.weights[name]).all()]


def is_differentiable(graph: Graph, name: str) -> bool:
    """Whether some node reads the tensor as data, and not as a setting or as the statistics of a batch norm."""
    records()
    for node in graph.consumers.get(name, ()):
        if node.op == "Identity" and node.outputs[0] in graph.consumers:  # exporters share equal weights so
            if is_differentiable(graph, node.outputs[0]):
                return True
            continue
        operands = node.inputs[:3] if node.op == "BatchNormalization" else node.inputs
        # A first operand counts even without a rule, so that the lack is reported and not passed over.
        is_data = name in (*operands[:1], *node.captures)
        if is_data or any(rule_for(node, index) for index, operand in enumerate(operands) if operand == name):
            return True
    return False


def sweep(graph: Graph, builder: Builder, seeds: Mapping[str, Var], wrt: Sequence[str]) -> dict[str, Var]:
    """Writes the nodes that take the gradients `seeds` of some tensors back to those of `wrt`."""
    records()  # imports the rules too
    needed = upstream(graph, seeds)
    nodes = [node for node in graph.nodes if node in needed]
    moving = _moving(nodes, builder, wrt)
    gradients = {name: seed for name, seed in seeds.items() if name in moving}
    for node in reversed(nodes):
        arrived = [gradients.get(name) for name in node.outputs]
        if not any(arrived):
            continue
        for index, name in _carrying(node, moving):
            share = _derive(Op(node, builder, arrived, index), name)
            gradients[name] = gradients[name] + share if name in gradients else share
    results = {}
    for name in wrt:
        builder.origin = Origin(f"gradient of {name}", PREFIX + name, "")
        tensor = builder.tensor(name)
        results[name] = gradients.get(name) or builder.zeros(tensor.shape, tensor.dtype)
    return results


def _carrying(node: Node, moving: Collection[str]) -> list[tuple[int, str]]:
    """The operands through which a change reaches the node's outputs."""
    operands = enumerate(() if node.op in FLAT else node.inputs + node.captures)
    return [(index, name) for index, name in operands if name in moving and (node.op, index) not in UNREAD]


def _moving(nodes: Sequence[Node], builder: Builder, wrt: Sequence[str]) -> set[str]:
    """The float tensors that change with `wrt`."""
    moving = set(wrt)
    for node in nodes:
        if not _carrying(node, moving):
            continue
        if node.domain:  # said at once, because shape inference cannot see past such a node
            raise _refusal(node, "")
        moving.update(name for name in node.writes if is_float(builder.facts.dtype(name)))
    return moving


def _derive(op: Op, name: str) -> Var:
    rule = rule_for(op.node, op.index)
    if rule is None:
        raise _refusal(op.node, f"by its operand {name!r}" if rule_for(op.node, 0) else "")
    if rule.outputs != EVERY and any(op.gradients[rule.outputs :]):
        raise _refusal(op.node, "through its later outputs")
    op.builder.origin = replace(origin_of(op.node), operands=(rule.operand,))
    try:
        return rule.derive(op)
    except NoRuleError as error:
        raise _refusal(op.node, str(error)) from error
    except (ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise UsageError(
            f"Node {origin_of(op.node).name!r} cannot be differentiated, since its attributes or operands do not suit "
            f"{op.node.op} ({first_line(error)}); check the model without gradients first."
        ) from error


def _refusal(node: Node, form: str) -> UsageError:
    operator = f"{node.domain}.{node.op}" if node.domain else node.op
    return UsageError(
        f"Node {origin_of(node).name!r} cannot be differentiated: there is no gradient rule for "
        f"{f'{operator} {form}'.strip()}; differentiate only by tensors that do not pass through it."
    )
