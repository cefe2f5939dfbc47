"""What a check gives back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ulpine.judge.faults import Cause, Fault
from ulpine.judge.record import NodeCheck
from ulpine.ops.node import Node


@dataclass(frozen=True)
class Outcome:
    faults: tuple[Fault, ...] = ()
    nodes: Mapping[Node, NodeCheck] = field(default_factory=dict)  # those that it settles
    notes: tuple[Cause, ...] = ()
    sensitivity: float = 0.0  # the smallest relative fault that it could have seen

    @classmethod
    def of(cls, *faults: Fault) -> Outcome:
        return cls(faults)

    def __add__(self, other: Outcome) -> Outcome:
        return Outcome(
            self.faults + other.faults,
            {**self.nodes, **other.nodes},
            self.notes + other.notes,
            max(self.sensitivity, other.sensitivity),
        )

    @property
    def guilty(self) -> set[Node]:
        return {node for fault in self.faults if fault.verdict == "wrong" for node in fault.nodes}
