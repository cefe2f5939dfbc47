"""What a check found, as plain data."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ulpine.backends.protocol import Identity

Verdict: TypeAlias = Literal["sound", "wrong", "imprecise", "model-fault", "undecided"]
Status: TypeAlias = Literal["sound", "wrong", "imprecise", "unjudged"]
Metric: TypeAlias = Literal["top1", "cosine", "snr"]
PRECEDENCE: tuple[Verdict, ...] = ("wrong", "model-fault", "imprecise", "undecided", "sound")

# What `--allow` accepts: the kinds of `imprecise` finding.
ALLOWABLE: tuple[str, ...] = (
    "bf16",
    "tf32",
    "float16",
    "float32",
    "int8",
    "float16-accumulation",
    "weak-formula",
    "skipped-rounding",
)
ALLOWABLE += ("int2", "int4", "int16", "float8")  # which only `compare` finds


@dataclass(frozen=True)
class Place:
    """Where a node stands in the model."""

    name: str  # as in the user's file; the label, for an unnamed node
    label: str  # unique
    op: str
    index: int
    source: str = ""  # as file:line, where the model's own code is known
    module: str = ""  # the path of the module that holds it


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
    original_nodes: tuple[str, ...] = ()  # in a comparison, the names of the same place in the original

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
class Agreement:
    """How near one output is to its reference. A figure that does not apply is None."""

    output: str
    kind: Literal["scores", "numbers", "labels", "cache"]
    error: float  # the largest difference, as a share of the reference's largest magnitude
    cosine: float | None = None
    snr: float | None = None  # in dB; minus infinity for a NaN or another shape
    rows: int = 0  # that have a top-1
    changed: int = 0  # the rows whose top-1 is another
    first_change: tuple[int, ...] = ()  # of scores: the row, its top-1, and that of the reference


@dataclass(frozen=True)
class SampleResult:
    """How near the outputs for one sample are to their reference. Each figure is that of the worst output."""

    name: str
    error: float | None = None  # None if there were no outputs to compare
    cosine: float | None = None
    snr: float | None = None
    rows: int = 0
    changed: int = 0
    has_scores: bool = False  # whether the top-1 is that of class scores or labels, and so worth telling unasked
    verdict: Verdict | None = None  # None if it had only the cheap pass


@dataclass(frozen=True)
class Floor:
    """One `--require`, and what came of it."""

    metric: Metric
    least: float
    reached: float | None = None  # None if it could not be measured

    @property
    def met(self) -> bool:
        return self.reached is not None and self.reached >= self.least


@dataclass(frozen=True)
class Generation:
    """The tokens that two sides generate from one prompt, each with its own cache."""

    prompt: str
    text: str
    reference_text: str
    tokens: tuple[int, ...]
    reference_tokens: tuple[int, ...]
    reference: str = "float64"  # what to call the other side
    first_difference: int | None = None  # counted from 0
    choices: tuple[str, ...] = ()  # there: the token, and that of the reference
    margin: float | None = None  # by which the reference's logits prefer its own
    cause: Literal["", "near tie", "drift", "fault", "undecided"] = ""
    errors: tuple[float, ...] = ()  # of each step's logits, with both sides given the reference's tokens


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
    agreement: Agreement | None = None
    broken_items: tuple[int, ...] = ()  # where only some items of the batch hold NaN or infinity: the first 100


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
class LayerResult:
    """One lossy layer of a changed model, and what it alone does to the outputs."""

    place: Place
    original_nodes: tuple[str, ...]
    kinds: tuple[str, ...]
    snr: float | None  # of the outputs, in dB, with every other layer as the original has it
    share: float  # of the noise that all the measured layers make


@dataclass(frozen=True)
class Repair:
    """What came of `--repair`."""

    path: str  # "" if nothing was written
    words: str
    layers: int = 0  # that are lossy, or wrong
    restored: tuple[LayerResult, ...] = ()
    floors: tuple[Floor, ...] = ()  # on the samples that were held out; if nothing was written, at the nearest
    searched: int = 0  # samples
    held_out: int = 0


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
    samples: tuple[SampleResult, ...] = ()
    floors: tuple[Floor, ...] = ()
    generations: tuple[Generation, ...] = ()
    outputs_of: str = ""  # the sample that `inputs` and `outputs` are of
    reference: str = "float64"  # what the outputs are set beside
    original: str = ""  # in a comparison, the model with which `model` is compared
    layers: tuple[LayerResult, ...] = ()  # the worst first
    repair: Repair | None = None

    @property
    def judged(self) -> int:
        return sum(node.status != "unjudged" for node in self.nodes)

    @property
    def verdict(self) -> Verdict:
        return gravest(finding.verdict for finding in self.findings)

    @property
    def exit_code(self) -> int:
        """A floor that is not met fails even a sound result. Floors that are met excuse `imprecise`, and no more."""
        if self.repair and self.repair.path:  # the file that was written meets them
            return 0 if self.verdict in ("sound", "imprecise") else 3 if self.verdict == "undecided" else 1
        if any(floor.reached is not None and not floor.met for floor in self.floors):
            return 1
        verdicts: set[Verdict] = {finding.verdict for finding in self.findings if not finding.allowed}
        if self.floors:
            is_met = all(floor.met for floor in self.floors)
            verdicts = verdicts - {"imprecise"} if is_met else verdicts | {"undecided"}
        return {"sound": 0, "undecided": 3}.get(gravest(verdicts), 1)


def gravest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=PRECEDENCE.index, default="sound")
