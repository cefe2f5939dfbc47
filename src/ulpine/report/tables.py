"""The terminal report's tables: outputs, nodes, and the values of a node."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ulpine.judge.results import OutputResult, Result
from ulpine.report.page import Page, counted, figure, tensor_text

_MOST_OUTPUTS = 5
OUTPUT_HEADER = ("", "range", "NaN/inf/finite", "max abs", "max rel", "corr", "top-5", "expected")
_NODE_STYLES = {"sound": "", "wrong": "red", "imprecise": "yellow", "unjudged": "yellow"}


def put_outputs(page: Page, results: Sequence[Result]) -> None:
    """The outputs of one model, its backends side by side."""
    entries: dict[str, list[tuple[str, OutputResult]]] = {}
    for result in results:
        for output in result.outputs:
            entries.setdefault(output.name, []).append((result.backend, output))
    if not entries:
        return
    worst = sorted(entries, key=lambda name: max(_badness(output) for _, output in entries[name]), reverse=True)
    shown = [name for name in entries if name in worst[:_MOST_OUTPUTS]]

    titles = {name: f"{name} {tensor_text(entries[name][0][1].dtype, entries[name][0][1].shape)}" for name in shown}
    rows: list[Sequence[str]] = []
    for name in shown:
        title = titles[name] if len(entries) > 1 else ""  # an only output is named in the heading
        rows += _output_rows(title, entries[name], names_backends=len(results) > 1)
    subject = titles[shown[0]] if len(entries) == 1 else "the outputs"
    selection = f" (the worst {len(shown)} of {len(entries)})" if len(shown) < len(entries) else ""
    page.gap()
    page.say(f"Against float64: {subject}{selection}", style="bold")
    page.table(OUTPUT_HEADER, rows)
    for name in shown:
        _put_top5(page, name if len(entries) > 1 else "", entries[name])


def _output_rows(title: str, entries: Sequence[tuple[str, OutputResult]], names_backends: bool) -> list[Sequence[str]]:
    if not names_backends:
        return [(title, *output_figures(output)) for _, output in entries]
    indent = "  " if title else ""
    rows: list[Sequence[str]] = [(indent + backend, *output_figures(output)) for backend, output in entries]
    return [(title,), *rows] if title else rows


def _badness(output: OutputResult) -> tuple[int, float]:
    error = output.max_rel or 0.0
    return output.nan + output.infinite, math.inf if math.isnan(error) else error


def output_figures(output: OutputResult) -> tuple[str, ...]:
    return (
        "-" if output.low is None else f"{figure(output.low, '.3g')} to {figure(output.high, '.3g')}",
        f"{output.nan}/{output.infinite}/{output.finite}",
        figure(output.max_abs),
        figure(output.max_rel),
        figure(output.correlation, ".6f"),
        figure(output.top5_agreement, ".0%"),
        figure(output.expected_max_abs),
    )


def _put_top5(page: Page, name: str, entries: Sequence[tuple[str, OutputResult]]) -> None:
    exact = next((output.top5_exact for _, output in entries if output.top5_exact), None)
    if exact is None:
        return
    others = [(backend, output.top5) for backend, output in entries if output.top5 and output.top5 != exact]
    lists = [f"{' '.join(map(str, exact))}{'' if others else ', as'} in float64"]
    lists += [f"{' '.join(map(str, classes))} on {backend}" for backend, classes in others]
    page.field("Top 5", [name, *lists])


def put_nodes(page: Page, result: Result) -> None:
    page.gap()
    page.say(f"{counted(len(result.nodes), 'node')} on {result.backend}", style="bold")
    page.say(
        "A score above 1 breaks the allowance. A node's own and accumulated errors are relative to its output.",
        lead="  ",
    )
    rows = [
        (
            str(node.place.index + 1),
            node.status,
            figure(node.score, ".2g"),
            figure(node.own_error),
            figure(node.accumulated_error),
            node.place.op,
            f"{node.place.label} ({node.note})" if node.note else node.place.label,
        )
        for node in result.nodes
    ]
    styles = [_NODE_STYLES[node.status] for node in result.nodes]
    page.table(("", "status", "score", "own", "accumulated", "operator", "node"), rows, styles)


def put_views(page: Page, result: Result) -> None:
    for node in dict.fromkeys(view.node for view in result.views):
        page.gap()
        page.say(f"Node {node} on {result.backend}", style="bold")
        for view in result.views:
            if view.node == node:
                page.field(view.role.title(), [f"{view.name} {tensor_text(view.dtype, view.shape)}: {view.summary}"])
                page.field("", view.values.splitlines(), wrap=False)
