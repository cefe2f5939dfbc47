"""Figures on tensors for the report: the model's outputs, and the nodes that the user asked to see."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np

from ulpine.errors import NoReferenceError, UsageError
from ulpine.explain.agreement import agreement, classes_last, looks_like_scores
from ulpine.graph.model import Graph
from ulpine.judge.comparison import Tensors, pairs
from ulpine.judge.results import OutputResult, TensorView
from ulpine.judge.trace import Trace
from ulpine.numerics.compare import distance, magnitude, worst
from ulpine.numerics.formats import Array, is_float
from ulpine.ops import compute
from ulpine.ops.node import Node

_SHOWN_CLASSES = 5
_MOST_ITEMS = 100
_FAR = 0.05  # of an output's range: a change that a user would notice


def output_results(outputs: Tensors, exact: Tensors, expected: Tensors) -> Iterator[OutputResult]:
    for output, value in outputs.items():
        references = {name: x for name, _, x in pairs(output, value, exact.get(output))}
        for name, got, _ in pairs(output, value, value):
            yield _output_result(name, got, references.get(name), expected.get(name))


def effect_of(results: Sequence[OutputResult], outputs: Tensors, exact: Tensors) -> str:
    """What has become of the user's answer, if it is another than float64 gives. Right kernels can do that too."""
    for result in results:
        found = result.agreement
        if found and found.kind == "scores" and found.first_change:
            row, mine, right = found.first_change
            rows = f" in {found.changed:,} of {found.rows:,} rows. In row {row:,}," if found.rows > 1 else ":"
            old, new = ("none (NaN)" if index < 0 else index for index in (right, mine))
            return f"The top-1 of {result.name} differs from that of float64{rows} it changed from {old} to {new}."
    far = [result for result in results if result.correlation is not None and _FAR < (result.max_rel or 0) < np.inf]
    if furthest := max(far, key=lambda result: result.max_rel or 0, default=None):
        share = f"up to {furthest.max_rel:.0%} of" if (furthest.max_rel or 0) < 1 else "more than"
        return f"The output {furthest.name} differs from float64 by {share} its range."
    return ""


def _output_result(name: str, got: Array, exact: Array | None, expected: Array | None) -> OutputResult:
    is_text = got.dtype.kind in "OUS"
    numbers = np.zeros(got.shape) if is_text else (np.abs(got) if got.dtype.kind == "c" else got).astype(np.float64)
    nan, infinite, finite = int(np.isnan(numbers).sum()), int(np.isinf(numbers).sum()), numbers[np.isfinite(numbers)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size and not is_text else (None, None)
    result = OutputResult(name, got.shape, got.dtype.name, low, high, nan, infinite, finite.size, None, None, None)
    if nan + infinite and got.ndim > 1:
        items = np.flatnonzero(~np.isfinite(numbers).reshape(len(numbers), -1).all(1))
        result = replace(result, broken_items=tuple(items[:_MOST_ITEMS].tolist()) if len(items) < len(got) else ())
    if expected is not None and expected.shape == got.shape:
        result = replace(result, expected_max_abs=worst(distance(got, expected)))
    if exact is None:
        return result
    result = replace(result, agreement=agreement(name, got, exact))
    if exact.shape != got.shape:
        return result
    largest = worst(distance(got, exact))
    result = replace(result, max_abs=largest, max_rel=largest / (magnitude(exact) or 1.0))
    if not is_float(got.dtype):
        return result
    exact = exact.astype(np.float64)
    result = replace(result, correlation=_correlation(numbers, exact))
    if nan or not looks_like_scores(name, got) or got.shape[-1] < 2 * _SHOWN_CLASSES:
        return result
    mine, right = _top_five(classes_last(numbers)), _top_five(classes_last(exact))
    shared = float((mine[:, :, None] == right[:, None, :]).any(1).mean())
    return replace(result, top5=tuple(mine[0].tolist()), top5_exact=tuple(right[0].tolist()), top5_agreement=shared)


def _correlation(got: Array, exact: Array) -> float | None:
    both = np.isfinite(got) & np.isfinite(exact)
    if both.sum() < 2 or not np.ptp(got[both]) or not np.ptp(exact[both]):
        return None
    scaled = np.stack([x[both] / magnitude(x) for x in (got, exact)])
    return float(np.asarray(np.corrcoef(scaled))[0, 1])


def _top_five(scores: Array) -> Array:
    """Of each row, the first of equal scores first. Five passes cost less than a sort."""
    rest = np.fmax(scores.reshape(-1, scores.shape[-1]), np.finfo(np.float64).min)
    places = []
    for _ in range(_SHOWN_CLASSES):
        places.append(rest.argmax(1))
        rest[np.arange(len(rest)), places[-1]] = -np.inf
    return np.stack(places, 1)


def summary(x: Array) -> str:
    """A tensor's range, with its counts of NaN and infinity if it has any."""
    result = _output_result("", x, None, None)
    parts = [f"{result.low:.6g} to {result.high:.6g}" if result.low is not None else "no finite values"]
    parts += [f"{number:,} {what}" for number, what in ((result.nan, "NaN"), (result.infinite, "infinite")) if number]
    return ", ".join(parts)


def nodes_named(graph: Graph, names: Sequence[str]) -> list[Node]:
    """The nodes with these names or labels, or that make tensors of these names."""
    nodes = []
    for name in names:
        named = [node for node in graph.nodes if name in (node.name, node.label, *node.writes)]
        if not named:
            raise UsageError(f"{graph.name} has no node named {name!r}; --nodes lists them all.")
        nodes += named
    return nodes


def views(trace: Trace, nodes: Sequence[Node]) -> Iterator[TensorView]:
    for node in nodes:
        tensors: list[tuple[Literal["input", "output", "exact"], str, object]] = []
        tensors += [("input", name, trace.values.get(name, (None,))[0]) for name in node.reads]
        tensors += [("output", name, value) for name, value in zip(node.outputs, trace.results(node), strict=True)]
        with suppress(NoReferenceError, KeyError):
            tensors += [("exact", n, r.value) for n, r in zip(node.outputs, compute(trace.call(node)), strict=False)]
        for role, name, value in tensors:
            if isinstance(value, np.ndarray):
                yield TensorView(node.label, role, name, value.shape, value.dtype.name, summary(value), _text(value))


def _text(x: Array) -> str:
    if x.size > 1 and x.dtype.kind not in "OUS" and not distance(x, np.broadcast_to(x.flat[0], x.shape)).any():
        return f"all {x.flat[0]}"
    return np.array2string(x, threshold=48, edgeitems=2, precision=6)
