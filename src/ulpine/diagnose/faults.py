"""A fault between its discovery and the report."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ulpine.diagnose.bench import Failure
from ulpine.judge.results import Verdict
from ulpine.ops.node import Node


@dataclass(frozen=True)
class Fault:
    verdict: Verdict
    kind: str
    nodes: tuple[Node, ...]
    cause: str
    evidence: tuple[str, ...] = ()
    failure: Failure | None = None  # what a repro is made from
    pattern: str = ""  # the cause without its particulars: faults that share it and their operators are one
    within: tuple[Node, ...] = ()  # the guilty nodes of the first node's bodies


def fold(faults: Iterable[Fault]) -> list[Fault]:
    """One fault for all the repeats of each: the first, with the nodes of the others appended."""
    repeats: dict[object, list[Fault]] = {}
    for fault in faults:
        operators = tuple(sorted(node.op for node in (*fault.nodes, *fault.within)))
        repeats.setdefault((fault.verdict, fault.kind, operators, fault.pattern or fault.cause), []).append(fault)
    folded = []
    for first, *others in repeats.values():
        nodes = tuple(dict.fromkeys(node for fault in (first, *others) for node in fault.nodes))
        more = (f"The same fault shows in {count(len(others), 'more place')}.",) if others else ()
        folded.append(replace(first, nodes=nodes, evidence=first.evidence + more))
    return folded


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
