"""The terminal report's tables: outputs, nodes, and the values of a node."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ulpine.explain.effect import short_name
from ulpine.judge.results import OutputResult, Result
from ulpine.report.page import Page, abridged, counted, figure, tensor_text
from ulpine.report.samples import top1_text

_MOST_OUTPUTS = 5
OUTPUT_HEADER = ("", "range", "NaN/inf/finite", "max abs", "max rel", "corr", "top-1", "top-5", "expected")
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
    page.say(f"Against {results[0].reference}: {subject}{selection}{_of_sample(results)}", style="bold")
    page.table(OUTPUT_HEADER, rows)
    for name in shown:
        _put_top5(page, name if len(entries) > 1 else "", entries[name], results[0].reference)
        page.field("NaN or inf", [broken_text(output, backend) for backend, output in entries[name]])


def _of_sample(results: Sequence[Result]) -> str:
    names = dict.fromkeys(shown_sample(result) for result in results)
    return f", on {', '.join(names)}" if all(names) else ""


def shown_sample(result: Result) -> str:
    """Among several samples, the one whose outputs the result holds."""
    return short_name(result.outputs_of) if len(result.samples) > 1 else ""


def broken_text(output: OutputResult, backend: str) -> str:
    items = [str(item) for item in output.broken_items]
    return f"{output.name} on {backend}: only in item{'s' * (len(items) > 1)} {abridged(items)} of the batch" * bool(
        items
    )


def _output_rows(title: str, entries: Sequence[tuple[str, OutputResult]], names_backends: bool) -> list[Sequence[str]]:
    if not names_backends:
        return [(title, *output_figures(output)) for _, output in entries]
    indent = "  " if title else ""
    rows: list[Sequence[str]] = [(indent + backend, *output_figures(output)) for backend, output in entries]
    return [(title,), *rows] if title else rows


def _badness(output: OutputResult) -> tuple[bool, bool, int, float]:
    """Class scores are the answer, and a decoder's cache is none, whatever their errors."""
    error, kind = output.max_rel or 0.0, output.agreement.kind if output.agreement else ""
    return kind == "scores", kind != "cache", output.nan + output.infinite, math.inf if math.isnan(error) else error


def output_figures(output: OutputResult) -> tuple[str, ...]:
    found = output.agreement
    return (
        "-" if output.low is None else f"{figure(output.low, '.3g')} to {figure(output.high, '.3g')}",
        f"{output.nan}/{output.infinite}/{output.finite}",
        figure(output.max_abs),
        figure(output.max_rel),
        figure(output.correlation, ".6f"),
        top1_text(found.rows, found.changed) if found and found.kind == "scores" and found.rows else "-",
        "-" if found and found.changed else figure(output.top5_agreement, ".0%"),  # 100% would hide the change
        figure(output.expected_max_abs),
    )


def _put_top5(page: Page, name: str, entries: Sequence[tuple[str, OutputResult]], reference: str) -> None:
    exact = next((output.top5_exact for _, output in entries if output.top5_exact), None)
    if exact is None:
        return
    others = [(backend, output.top5) for backend, output in entries if output.top5 and output.top5 != exact]
    lists = [f"{' '.join(map(str, exact))}{'' if others else ', as'} in {reference}"]
    lists += [f"{' '.join(map(str, classes))} on {backend}" for backend, classes in others]
    rows = math.prod(entries[0][1].shape[:-1])
    page.field("Top 5", [", ".join(filter(None, (name, f"the first of {rows:,} rows" * (rows > 1)))), *lists])


def put_nodes(page: Page, result: Result) -> None:
    page.gap()
    page.say(f"{counted(len(result.nodes), 'node')} on {result.backend}", style="bold")
    page.say(
        "A score above 1 is more error than rounding allows. Errors are relative to the node's output.",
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
