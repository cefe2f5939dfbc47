"""The judge's findings on an export, moved from its last node to the place where it departs from the module."""

from __future__ import annotations

import ast
from contextlib import suppress
from dataclasses import replace

import torch

from ulpine.changes.exports.calls import Call, Subject
from ulpine.changes.exports.departure import Departure, departure, noted
from ulpine.changes.exports.wrapping import as_in_graph
from ulpine.explain.findings import place_of
from ulpine.explain.words import words
from ulpine.graph.branches import unfolded
from ulpine.graph.cut import Subgraph
from ulpine.graph.model import Graph
from ulpine.judge.causes.patterns import pattern_of
from ulpine.judge.comparison import Tensors, relative_error
from ulpine.judge.results import Finding, Place
from ulpine.ops.node import Node
from ulpine.targets.pytorch.sites import Site, traced_site


def located(finding: Finding, subject: Subject, call: Call, graph: Graph, feed: Tensors) -> Finding:
    graph = unfolded(graph, feed)
    operations, ends, changed = subject.recorded(call)
    found = departure(Subgraph(graph, feed), operations, dict(zip((p.name for p in graph.outputs), ends, strict=True)))
    places = tuple(_place(graph, node, found) for node in found.nodes) or finding.places
    if found.is_tie:
        why = "it ranks equal values in another order, which PyTorch leaves open; give inputs without ties"
        return replace(finding, verdict="undecided", places=places, cause=why, evidence=(), maps=(), links=())
    why = _cause(found, changed if changed and _remembers(subject, call) else [])
    return replace(finding, places=places, cause=why, evidence=finding.evidence[1:], maps=(), links=())


def _remembers(subject: Subject, call: Call) -> bool:
    """Whether the earlier call changes this one's outputs."""
    with torch.random.fork_rng([]):
        used, fresh = (subject.outputs(one) for one in (call, replace(call, earlier=None)))
    return any(relative_error(as_in_graph(used[name]), as_in_graph(fresh[name])) for name in used.keys() & fresh.keys())


def _place(graph: Graph, node: Node, found: Departure) -> Place:
    site = found.operation.site if found.operation else _site_of(node)
    return replace(place_of(graph, node), source=site.source, module=site.module)


def _site_of(node: Node) -> Site:
    site, scopes = traced_site({"stack_trace": noted(node, "stack_trace")}), []
    with suppress(ValueError, SyntaxError):
        scopes = ast.literal_eval(noted(node, "name_scopes"))[:-1]
    return replace(site, module=str(scopes[-1]).removeprefix("module").lstrip(".") if scopes else "")


def _cause(found: Departure, changed: list[str]) -> str:
    operation = found.operation
    if changed:
        names = (operation.state if operation and operation.state else changed)[:3]
        return f"the export freezes {' and '.join(names)}, which each call changes; make it an input and an output"
    if found.refusal:
        return f"the export fails on inputs that the module takes: {found.refusal}"
    where = f" at {operation.op}" if operation else ""
    pattern = pattern_of(found.comparison) if found.comparison and not found.comparison.passes else None
    how = f": {words(pattern)}" if pattern and pattern.topic != "no-pattern" else ""
    return f"the export departs from the module{where}{how}"
