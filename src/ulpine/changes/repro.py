"""The repro of a change: the changed nodes with the original's result, and the original's nodes beside them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from ulpine.backends.protocol import Backend
from ulpine.changes.emulation import Overflow
from ulpine.changes.ideal import Side
from ulpine.changes.locating import Change
from ulpine.errors import NoReferenceError
from ulpine.graph.cut import Subgraph, upstream
from ulpine.graph.evaluate import Typed, declared_step, evaluate, typed
from ulpine.graph.save import save, with_typed_outputs
from ulpine.graph.tensors import write_npz
from ulpine.judge.comparison import Comparison
from ulpine.judge.faults import Failure
from ulpine.judge.results import Finding
from ulpine.numerics.compare import distance, finite_part
from ulpine.ops.node import Node
from ulpine.targets.onnx.repro import write_repro

_SPARE = 2  # times the loss that the reference sees in these nodes: a backend rounds in other places


def write_change(out: Path, finding: Finding, change: Change, comparison: Comparison, backend: Backend) -> Path:
    side = change.pairing.changed
    part = _as_in_file(side, list(change.nodes), change.name)
    if not comparison.misshapen:  # the bound is for nodes that lose nothing
        real = evaluate(part.graph, part.feed, declared_step)[change.name]
        allowance = comparison.bound + _SPARE * finite_part(distance(real, comparison.got)).max(initial=0)
        comparison = replace(comparison, find_bound=lambda: allowance, mean_bound=None)
    dtype = side.values[change.name][1]
    comparison = replace(comparison, dtype=comparison.dtype if dtype is None else dtype)
    folder = _write(out, finding, part, [comparison], backend)
    if change.original_nodes:
        theirs = _as_in_file(change.pairing.original.side, list(change.original_nodes), change.partner)
        save(with_typed_outputs(theirs.graph), folder / "original.onnx")
        write_npz(folder / "original-inputs.npz", theirs.feed)
    return folder


def write_overflow(out: Path, finding: Finding, overflow: Overflow, backend: Backend) -> Path:
    part = overflow.subgraph
    got, exact = (evaluate(part.graph, part.feed, *step) for step in ([declared_step], []))
    comparisons = [Comparison(name, x, exact[name], x.dtype) for name, x in got.items() if isinstance(x, np.ndarray)]
    return _write(out, finding, part, comparisons, backend)


def _write(out: Path, finding: Finding, part: Subgraph, comparisons: list[Comparison], backend: Backend) -> Path:
    failure = Failure(part, {one.name: one.got for one in comparisons}, comparisons, lambda *_: None)
    return write_repro(out, finding, failure, backend, backend.identity(), 1)


def _as_in_file(side: Side, nodes: list[Node], name: str) -> Subgraph:
    """With the file's own weights, and the quantisers that it reads through."""
    graph, made = side.graph, {tensor for node in nodes for tensor in node.writes}
    read = [tensor for node in nodes for tensor in node.reads if tensor not in made and tensor in side.static]
    before = [upstream(graph, [tensor]) for tensor in read]
    constant = {node for group in before if all(side.static.issuperset(n.reads) for n in group) for node in group}
    members = side.in_order({*nodes, *constant})
    scope: dict[str, Typed] = {**side.values, **{key: typed(weight) for key, weight in graph.weights.items()}}
    if missing := [t for node in members for t in node.reads if t not in scope]:
        raise NoReferenceError(f"{missing[0]} is not known")
    part = side.cut(members, [name], scope)
    raised = tuple(side.lowered.raised(members, [name]))
    weights = {key: graph.weights.get(key, part.graph.weights.get(key)) for node in raised for key in node.reads}
    return Subgraph(
        replace(part.graph, nodes=raised, weights={k: w for k, w in weights.items() if w is not None}), part.feed
    )
