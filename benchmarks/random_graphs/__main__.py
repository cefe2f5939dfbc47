"""Scores the judge on seeded random graphs. Each is checked healthy, with a fusion fault, and with one other fault.

    python -m benchmarks.random_graphs --seeds 0:1200 [--only PRECISION] [--jobs N] [--json FILE]
    python -m benchmarks.random_graphs --trial bf16/8/fusion [--save MODEL.onnx]

Each seed makes one graph, and the precisions take turns. Exits 1 if a failure is listed.
"""

from __future__ import annotations

import argparse
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path

import onnx

from benchmarks.random_graphs import scores
from benchmarks.random_graphs.models import random_model
from benchmarks.random_graphs.precisions import PRECISIONS
from benchmarks.random_graphs.trials import FAMILIES, Runner, Trial, run_all, trials_of

COMMAND = "python -m benchmarks.random_graphs"


def seed_range(text: str) -> range:
    start, stop = map(int, text.split(":"))
    if not 0 <= start < stop:
        raise ValueError(text)
    return range(start, stop)


def rerun(trial: Trial, save: Path | None) -> bool:
    if save:
        onnx.save(random_model(trial.seed, trial.setup.form).proto, save)
    with Runner() as runner:
        record, report = runner.run(trial)
    print(report.text(nodes=True, width=160) if report else record.said, scores.describe(record), sep="\n")
    return not scores.is_failure(record)


def score(arguments: argparse.Namespace) -> bool:
    names = arguments.only or list(PRECISIONS)
    graphs = [trials_of(names[seed % len(names)], seed) for seed in arguments.seeds]
    length = -(-len(graphs) // arguments.jobs)
    shares = [
        [trial for trials in graphs[start : start + length] for trial in trials if trial.family in arguments.trials]
        for start in range(0, len(graphs), length)
    ]
    with ProcessPoolExecutor(len(shares), get_context("spawn")) as pool:
        records = [record for share in pool.map(run_all, shares) for record in share]
    failures = sorted(filter(scores.is_failure, records), key=lambda record: record.outcome)
    for record in failures:
        print(f"{scores.describe(record)}\n    {COMMAND} --trial {record.trial}")
    figures = {name: scores.figures(name, records) for name in names if any(g[0].precision == name for g in graphs)}
    print("", *scores.table(figures), f"\n{len(failures)} failures in {len(records)} trials", sep="\n")
    if arguments.json:
        trials = [{**asdict(record), "trial": str(record.trial)} for record in records]
        arguments.json.write_text(json.dumps({"precisions": figures, "trials": trials}, indent=1), encoding="utf-8")
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser(COMMAND, description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--seeds", type=seed_range, metavar="A:B", help="from A up to B, which is left out")
    what.add_argument("--trial", type=Trial.parse, metavar="ID", help="rerun one trial and print its report")
    parser.add_argument("--only", action="append", choices=PRECISIONS, help="give every seed to these precisions")
    parser.add_argument("--trials", nargs="+", choices=FAMILIES, default=FAMILIES, help="run only these")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=Path, metavar="FILE", help="for the figures and every trial")
    parser.add_argument("--save", type=Path, metavar="FILE", help="for the model of --trial")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be 1 or more")
    return 0 if (rerun(arguments.trial, arguments.save) if arguments.trial else score(arguments)) else 1


if __name__ == "__main__":
    sys.exit(main())
