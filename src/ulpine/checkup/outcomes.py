"""What the doctor found, as plain data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from ulpine.judge.results import Finding, Result

if TYPE_CHECKING:
    from ulpine.checkup.statistics import Statistic

# The judge's verdicts, with `undecided` told apart by its reason. `failed` is an error other than a lack of support.
Status: TypeAlias = Literal["wrong", "crashed", "hung", "failed", "imprecise", "undecided", "unsupported", "sound"]
STATUSES: tuple[Status, ...] = ("wrong", "crashed", "hung", "failed", "imprecise", "undecided", "unsupported", "sound")


@dataclass(frozen=True)
class Layer:
    """The output of one layer of a deep stack, beside the float64 run."""

    name: str
    magnitude: float  # the largest of its exact values
    absolute: float  # the largest difference
    relative: float  # that, as a share of the magnitude
    own_error: float  # the largest that one of its nodes added, as a share of that node's output
    status: str  # the gravest of its nodes'


@dataclass(frozen=True)
class Growth:
    """How the absolute difference grows through a stack. A ratio is None where every difference is zero."""

    layers: tuple[Layer, ...]
    first: float
    last: float
    total: float | None  # last / first
    largest_step: float | None
    largest_step_at: str
    average: float | None  # the geometric mean of the steps
    statement: str  # whether the growth comes from the model or from a fault


@dataclass(frozen=True)
class Outcome:
    """One case on one backend."""

    suite: str
    group: str  # a row of the report: an operator, a layer or a kind of edge
    case: str  # unique in its suite
    status: Status
    result: Result  # its `model` is "suite/case"
    growth: Growth | None = None
    statistics: tuple[Statistic, ...] = ()

    @property
    def backend(self) -> str:
        return self.result.backend

    @property
    def faults(self) -> tuple[Finding, ...]:
        """The findings that count against the backend. A lack of support does not."""
        return () if self.status == "unsupported" else self.result.findings


@dataclass(frozen=True)
class Device:
    """A runtime or an adapter that was looked for."""

    backend: str  # as `--on` takes it
    description: str
    used: bool
    reason: str  # why it was tested, or why not
    warning: str = ""


def gravest_status(outcomes: Iterable[Outcome]) -> Status:
    """A group with any sound case is not unsupported as a whole."""
    statuses = {outcome.status for outcome in outcomes}
    return min(statuses - {"unsupported"}, key=STATUSES.index, default="unsupported")
