"""What a check found, as plain data."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ulpine.backends.protocol import Identity

Verdict: TypeAlias = Literal["sound", "wrong", "imprecise", "model-fault", "undecided"]
Status: TypeAlias = Literal["sound", "wrong", "imprecise", "unjudged"]
PRECEDENCE: tuple[Verdict, ...] = ("wrong", "model-fault", "imprecise", "undecided", "sound")

# What `--allow` accepts: the kinds of `imprecise` finding.
ALLOWABLE = ("bf16", "tf32", "float16", "float32", "int8", "float16-accumulation", "weak-formula", "skipped-rounding")


@dataclass(frozen=True)
class Place:
    """Where a node stands in the model."""

    name: str  # as in the user's file; the label, for an unnamed node
    label: str  # unique
    op: str
    index: int


@dataclass(frozen=True)
class ErrorMap:
    """Where a tensor is wrong, seen along one or two axes. A cell stands for the worst of its elements."""

    tensor: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]  # that of the rows, if there are several, and that of the columns
    # A character for each cell: "." within the allowance, digit N from 10^N times it, "!" where none could be enough.
    rows: tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    kind: str  # in ALLOWABLE, or node, group, type, unstable, state, overflow, expected, backend, unjudged, ambiguous
    places: tuple[Place, ...]  # the culprit, then the places where the same fault repeats
    cause: str
    evidence: tuple[str, ...] = ()  # a sentence each: how wrong, where, and how it was confirmed
    workaround: str = ""  # verified by a rerun
    repro: str | None = None  # a folder
    allowed: bool = False
    maps: tuple[ErrorMap, ...] = ()
    links: tuple[tuple[int, int], ...] = ()  # around the culprit: the index of a node, and of one that reads from it
    sample: str = ""  # the inputs on which it shows, where several were tried

    @property
    def nodes(self) -> list[str]:
        return [place.name for place in self.places]


@dataclass(frozen=True)
class NodeResult:
    place: Place
    status: Status
    shape: tuple[int, ...] | None = None  # of its first output
    dtype: str = ""
    score: float | None = None  # its own worst error as a share of the allowance; above 1 is a violation
    own_error: float | None = None  # the largest, as a share of the output's largest magnitude
    accumulated_error: float | None = None  # likewise, but against the float64 run of the whole model
    note: str = ""  # the format it was proved to use, how it was cleared, or why it was not judged

    @property
    def allowance(self) -> float | None:
        """The own error at which the node would score 1. None if it was rounded correctly, and so needed none."""
        if not self.score or not self.own_error or math.isinf(self.own_error):
            return None
        return self.own_error / self.score


@dataclass(frozen=True)
class OutputResult:
    """One output of the untouched model, beside the float64 run. A figure that does not apply is None."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    low: float | None
    high: float | None
    nan: int
    infinite: int
    finite: int
    max_abs: float | None  # the largest absolute difference
    max_rel: float | None  # that, as a share of the float64 output's largest magnitude
    correlation: float | None
    top5: tuple[int, ...] | None = None  # of the first row, where the output looks like class scores
    top5_exact: tuple[int, ...] | None = None
    top5_agreement: float | None = None  # the share of the float64 top five that the backend has too, over all rows
    expected_max_abs: float | None = None  # against `--expected`


@dataclass(frozen=True)
class TensorView:
    """The values of one tensor of a node that the user asked to see."""

    node: str
    role: Literal["input", "output", "exact"]
    name: str
    shape: tuple[int, ...]
    dtype: str
    summary: str  # its range, and counts of NaN and infinity
    values: str  # abridged


@dataclass(frozen=True)
class Result:
    """One model on one backend."""

    model: str
    backend: str
    identity: Identity | None  # None if the backend never started
    findings: tuple[Finding, ...]  # the gravest first, then in the model's order
    nodes: tuple[NodeResult, ...]
    outputs: tuple[OutputResult, ...] = ()
    on_cpu: tuple[str, ...] = ()  # labels of the nodes that fell back to the CPU
    by_fallback: tuple[str, ...] = ()  # operators whose reference was `onnx.reference`
    inputs: tuple[str, ...] = ()  # a phrase for each input: read or made, and how
    stability: str = ""  # what the repeated runs showed
    notes: tuple[str, ...] = ()
    views: tuple[TensorView, ...] = ()
    backend_runs: int = 0  # graphs built
    seconds: float = 0.0
    sensitivity: float | None = None  # the smallest relative fault that the check could have seen
    effect: str = ""  # what has become of the answer, if it is far from that of float64
    tried: tuple[str, ...] = ()  # a phrase for each further sample, size or branch that ran
    untried: tuple[str, ...] = ()  # and for each that did not, with the reason

    @property
    def judged(self) -> int:
        return sum(node.status != "unjudged" for node in self.nodes)

    @property
    def verdict(self) -> Verdict:
        return gravest(finding.verdict for finding in self.findings)

    @property
    def exit_code(self) -> int:
        counted = gravest(finding.verdict for finding in self.findings if not finding.allowed)
        return {"sound": 0, "undecided": 3}.get(counted, 1)


def gravest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=PRECEDENCE.index, default="sound")
