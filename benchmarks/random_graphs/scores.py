"""The figures of a run, and its failures."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from benchmarks.random_graphs.precisions import PRECISIONS
from benchmarks.random_graphs.trials import FAMILIES, Record

RELIABLY = 0.95
_FOUND = ("right", "misplaced")


def figures(precision: str, records: Sequence[Record]) -> dict:
    records = [record for record in records if record.trial.precision == precision]
    healthy = [record for record in records if record.trial.family == "healthy"]
    reached = [record for record in records if record.fault and record.outcome != "not reached"]
    outcomes = Counter(record.outcome for record in records)
    claims = [record.sensitivity for record in healthy if record.sensitivity is not None]
    families = {family: [record for record in reached if record.trial.family == family] for family in FAMILIES[1:]}
    ladder = {
        size: _tally([record for record in families["fusion"] if record.fault.error == size])
        for size in PRECISIONS[precision].ladder
    }
    smallest = None
    for size, rung in reversed(ladder.items()):
        if not rung["reached"] or rung["found"] < RELIABLY * rung["reached"]:
            break
        smallest = size
    return {
        "graphs": len(healthy),
        "false_alarms": outcomes["false alarm"],
        "undecided": sum(record.outcome == "undecided" for record in healthy),
        "faults": {family: _tally(members) for family, members in families.items()},
        "not_reached": outcomes["not reached"],
        "false_passes": outcomes["false pass"],
        "errors": outcomes["error"],
        "median_sensitivity": statistics.median(claims) if claims else None,
        "ladder": ladder,
        "smallest_seen": smallest,
        "seconds": sum(record.seconds for record in records),
    }


def _tally(records: Sequence[Record]) -> dict[str, int]:
    found, blamed = (sum(record.outcome in good for record in records) for good in (_FOUND, ("right",)))
    return {"reached": len(records), "found": found, "blamed": blamed}


def is_failure(record: Record) -> bool:
    """A fault that is too small to be required may pass, if the report admits that it could."""
    if record.outcome == "below sensitivity":
        return record.size >= PRECISIONS[record.trial.precision].required
    return record.outcome not in ("right", "not reached")


def describe(record: Record) -> str:
    parts = [f"{record.outcome}: {record.trial} ({record.setup}, {record.nodes} nodes)"]
    if record.fault:
        parts.append(f"planted {record.fault}")
    if record.size is not None:
        parts.append(f"size {record.size:.2g}, outputs moved {record.effect:.2g}, claimed {_size(record.sensitivity)}")
    return "\n    ".join([*parts, *record.said.strip().splitlines()[-1:]])


def table(scores: dict[str, dict]) -> Iterator[str]:
    """In Markdown, with a column for each precision."""
    columns = [_column(score) for score in scores.values()]
    rows = [["", *scores], *([title, *(column[title] for column in columns)] for title in columns[0])]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        yield "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |"


def _column(score: dict) -> dict[str, str]:
    cells = {
        "Graphs": score["graphs"],
        "False alarms": score["false_alarms"],
        "Healthy but undecided": f"{score['undecided']} ({score['undecided'] / max(score['graphs'], 1):.1%})",
    }
    for family, tally in score["faults"].items():
        cells[f"{family.capitalize()} faults: blamed/found/all"] = "{blamed}/{found}/{reached}".format(**tally)
    cells |= {
        "Faults not reached": score["not_reached"],
        "Passes above the claim": score["false_passes"],
        "Errors": score["errors"],
        "Median claimed sensitivity": _size(score["median_sensitivity"]),
    }
    rungs = [f"{_size(size)}: {rung['found']}/{rung['reached']}" for size, rung in score["ladder"].items()]
    for step in range(max(len(precision.ladder) for precision in PRECISIONS.values())):
        cells[f"Fusion faults found, size {step + 1}"] = rungs[step] if step < len(rungs) else ""
    cells["Smallest seen 95 times in 100"] = _size(score["smallest_seen"])
    cells["Seconds in checks"] = round(score["seconds"])
    return {title: str(cell) for title, cell in cells.items()}


def _size(size: float | None) -> str:
    if size is None:
        return "none"
    return f"{100 * size:.3g}%" if size >= 1e-3 else f"{size:.2g}"
