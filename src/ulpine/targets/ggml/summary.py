"""What a report on llama.cpp tells beyond the judge's own result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ulpine.explain.findings import place_of
from ulpine.explain.views import nodes_named, views
from ulpine.explain.words import count, words
from ulpine.judge.causes.patterns import extent_of, pattern_of
from ulpine.judge.comparison import Comparison
from ulpine.judge.results import Finding, NodeResult, Place, Result, TensorView
from ulpine.judge.trace import Trace
from ulpine.ops import has_products
from ulpine.ops.ggml.blocks import is_blocks, unpacked
from ulpine.ops.ggml.table import Kernel
from ulpine.targets.ggml.dataflow import Dataflow
from ulpine.targets.ggml.precision import kind_of
from ulpine.targets.ggml.replay import kernels

_FORMATS = {"q8": "Q8_1", "q8_0": "Q8_0", "q8_K": "Q8_K"}


def arithmetic_text(node: Kernel) -> str:
    activations, steps = node.arithmetic.activations.partition("-")[0], node.arithmetic.steps
    rounded = f"activations in {_FORMATS.get(activations, activations)}" if activations else ""
    if node.op == "FLASH_ATTN_EXT" and (activations or steps):
        return "attention with float16 queries" + " and sums" * bool(steps)
    told = {"table": "GELU from a float16 table", "float16-sums": "float16 sums", "float16": "float16 products"}
    told |= {"int8": "8-bit activations", "one-pass": "a variance in one pass"}
    return ", ".join(filter(None, (rounded, told.get(steps))))


def _overwritten(trace: Trace, flow: Dataflow) -> Iterator[Finding]:
    """One finding for all operands that are not what the node before had written."""
    nodes, changed = trace.graph.nodes, list(flow.changed_operands())
    for writer, reader, got, right in changed[:1]:
        got, right = (unpacked(x) if is_blocks(x) else x for x in (got, right))
        comparison = Comparison(nodes[writer].label, got, right, right.dtype)
        why = (
            f"its result changed before {nodes[reader].label} ({nodes[reader].op}) read it, as by a write out of "
            f"bounds or a faulty copy between devices: {words(pattern_of(comparison))}"
        )
        places = tuple(dict.fromkeys(place_of(trace.graph, nodes[one[0]]) for one in changed))
        yield Finding("wrong", "node", places, why, tuple(map(words, extent_of([comparison]))))


def _views(trace: Trace, show: Sequence[str]) -> Iterator[TensorView]:
    for node in nodes_named(trace.graph, show):
        given = {name: unpacked(x) if is_blocks(x := trace.values[name][0]) else x for name in node.reads}
        shown = {name: (x, x.dtype) for name, x in given.items()}
        yield from views(replace(trace, values={**trace.values, **shown}), [node])


def summarised(result: Result, trace: Trace, flow: Dataflow, show: Sequence[str]) -> Result:
    recording, nodes = flow.recording, kernels(trace.model)
    result = replace(result, findings=(*_overwritten(trace, flow), *result.findings))
    overwritten = {place for finding in result.findings if finding.verdict == "wrong" for place in finding.places}

    def placed(place: Place) -> Place:
        layer = recording.layers[place.index]
        return place if layer is None else replace(place, module=f"blk.{layer}")

    def located(finding: Finding) -> Finding:
        where = tuple(recording.place(place.index) for place in finding.places[:1])
        return replace(finding, places=tuple(map(placed, finding.places)), evidence=(*where, *finding.evidence))

    def noted(one: NodeResult, node: Kernel) -> NodeResult:
        status = "wrong" if one.place in overwritten else one.status
        return replace(one, place=placed(one.place), status=status, note=one.note or arithmetic_text(node))

    rows = tuple(map(noted, result.nodes, nodes))
    by_design = Counter(
        arithmetic_text(node)
        for row, node in zip(rows, nodes, strict=True)
        if row.status == "sound" and not kind_of(node, trace.call(node).values[0] if has_products(node) else None)
    )
    proved = ", ".join(f"{text} ({count(number, 'node')})" for text, number in by_design.most_common() if text)
    left = [
        node.label for node in nodes if node.device != recording.device and not (node.op == "GET_ROWS" and node.buffer)
    ]
    steps = max((operation.step for operation in recording.operations), default=0) - recording.prompt_batches + 1
    return replace(
        result,
        findings=tuple(map(located, result.findings)),
        nodes=rows,
        inputs=tuple(phrase + f"; then {count(steps, 'step')}" * (steps > 0) for phrase in result.inputs),
        notes=(*[f"ggml's own arithmetic was proved, and is no fault: {proved}."] * bool(proved), *result.notes),
        views=tuple(_views(trace, show)),
        on_cpu=tuple(left),
    )
