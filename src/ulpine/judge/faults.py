"""What the checks find, as data. `ulpine.explain` puts it into words."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ulpine.graph.cut import Subgraph
from ulpine.judge.comparison import Comparisons, Tensors
from ulpine.judge.results import Verdict
from ulpine.ops.node import Node

# fmt: off
Topic: TypeAlias = Literal[
    # What the wrong elements hold, and where they lie.
    "shape", "non-finite", "finite", "zeros", "unwritten", "filler", "transposed", "channels-last",
    "read-channels-last", "shifted", "off-by-one", "factor", "offset", "through-float", "int32",
    "all-of", "last-element", "one-element", "slices", "border", "tail", "no-pattern",
    # Mistakes that give the backend's result when the reference commits them.
    "channel", "padding-counted", "padding-left-out", "attribute", "bias", "operand", "broadcast", "skipped",
    "skipped-in-group", "inner-factor", "skipped-bias", "saturation", "eighth-bit",
    # Faults.
    "group", "span", "in-body", "in-context", "unconfined", "unstable", "state", "distribution", "type",
    "format", "fused-format", "float16-accumulation", "int8", "skipped-rounding",
    "weak-formula", "ruinous-formula", "narrow-overflow", "overflow", "underflow", "exact-non-finite",
    "expected", "expected-format", "refused", "untouched-refused",
    # Tests that could not be made.
    "unjudged", "no-reference", "withheld", "body-too-wide", "empty", "fallback", "other-reading", "unproved",
    "too-far-apart", "no-windows", "open-choice", "outputs-unjudged", "missing-outputs", "strangers",
    "expected-unjudged", "chaotic",
    "expected-random", "expected-open", "expected-too-wide", "expected-unproved", "incomplete",
    # Evidence.
    "elements", "on-average", "alone-too", "right-alone", "not-rerun", "minimal", "seven-bits", "cured-by-exposing",
    "fresh-is-right", "moments", "type-alone", "residual", "on-grid", "by-size", "narrow-down",
    "noise-like", "unpacked", "exact-sums", "exact-int8",
    "harm", "special-elements", "reaches-output", "reaches-undefined", "hidden-overflow", "input", "stress",
    "in-output", "in-expected", "repeats", "fails-alone", "fails-together", "invalid",
    # How a node was cleared, and notes.
    "saturated", "whole-body", "first-turns",
    "window", "in-span", "behind-fault", "exposed-copy", "correlated", "transformed",
    "cut-only", "unfused", "windows-too-wide", "amplified", "finiteness", "ill-conditioned", "later-failure",
    "identical", "vary", "vary-wrongly",
]
# fmt: on


@dataclass(frozen=True)
class Cause:
    """A statement: what kind it is, and its particulars, which may be further statements."""

    topic: Topic
    facts: Mapping[str, Any]

    @property
    def pattern(self) -> tuple[object, ...]:
        """The statement without its figures and places. Faults that share it and their operators are one."""
        inner = (fact for value in self.facts.values() for fact in (value if isinstance(value, tuple) else (value,)))
        kept = (fact for fact in inner if isinstance(fact, Cause | str))
        return self.topic, *(fact.pattern if isinstance(fact, Cause) else fact for fact in kept)


def cause(topic: Topic, **facts: Any) -> Cause:
    return Cause(topic, facts)


# Looks for one kind of fault in what came of a subgraph: gives the comparisons that show it, or None.
Test: TypeAlias = Callable[[Subgraph, Tensors], Comparisons | None]


@dataclass(frozen=True, eq=False)
class Failure:
    """A subgraph on which the target was seen to fail, and the test that saw it."""

    subgraph: Subgraph
    got: Tensors
    comparisons: Comparisons
    test: Test


@dataclass(frozen=True)
class Fault:
    verdict: Verdict
    kind: str  # as in `Finding`
    nodes: tuple[Node, ...]
    cause: Cause
    evidence: tuple[Cause, ...] = ()
    failure: Failure | None = None  # what a repro is made from
    within: tuple[Node, ...] = ()  # the guilty nodes of the first node's bodies
