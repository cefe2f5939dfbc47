"""What a smallest failing group is guilty of: a skipped rounding, or a wrong rewrite."""

from __future__ import annotations

import numpy as np

from ulpine.judge.causes.mutations import cause_of, is_result_without
from ulpine.judge.causes.patterns import extent_of
from ulpine.judge.checks.nodes import convict
from ulpine.judge.context import Context
from ulpine.judge.faults import Failure, Fault, cause
from ulpine.numerics.compare import magnitude
from ulpine.ops import has_products
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has, narrows


def skipped_rounding(context: Context, failure: Failure) -> Fault | None:
    if len(failure.subgraph.graph.nodes) == 1 or not (nodes := _unrounded(context, failure)):
        return None
    evidence = (*extent_of(failure.comparisons), cause("minimal"))
    return Fault("imprecise", "skipped-rounding", tuple(nodes), cause("skipped-rounding"), evidence, failure)


def group_fault(context: Context, failure: Failure) -> Fault:
    nodes = failure.subgraph.graph.nodes
    if len(nodes) == 1:
        return convict(context, failure, cause("alone-too"))
    evidence = (*extent_of(failure.comparisons), cause("minimal"))
    if _needs_eighth_bit(context, failure):
        product_first = tuple(sorted(nodes, key=lambda node: not has_products(node)))
        return Fault("wrong", "group", product_first, cause("eighth-bit"), (*evidence, cause("seven-bits")), failure)
    why = cause("group", count=len(nodes), why=cause_of(context, failure))
    return Fault("wrong", "group", nodes, why, evidence, failure)


def _needs_eighth_bit(context: Context, failure: Failure) -> bool:
    """Whether a product with signed 8-bit weights is right on 7 bits, whose pairs of products fit into 16."""
    graph = failure.subgraph.graph
    makers = (graph.producers.get(node.inputs[1]) for node in graph.nodes if has_products(node) and node.inputs[1:])
    names = [maker.inputs[0] for maker in makers if maker and has(maker, Trait.DEQUANTISES)]
    codes = {name: graph.weights[name] for name in names if name in graph.weights}
    halved = {name: x // 2 for name, x in codes.items() if x.dtype == np.int8 and magnitude(x) > 64}
    return bool(halved) and context.is_right(failure.subgraph.with_operands(halved))


def _unrounded(context: Context, failure: Failure) -> list[Node]:
    """The narrowing conversions or quantisers without which the group gives the target's result."""
    graph = failure.subgraph.graph
    roundings = [[node] for node in graph.nodes if narrows(node)]
    for node in graph.nodes:
        readers = graph.consumers.get(node.outputs[0], [])
        if has(node, Trait.QUANTISES) and readers and all(has(reader, Trait.DEQUANTISES) for reader in readers):
            roundings.append([node, *readers])
    choices = [*roundings, [node for rounding in roundings for node in rounding]] if len(roundings) > 1 else roundings
    return next((nodes for nodes in choices if is_result_without(context, failure, nodes, clamping=True)), [])
