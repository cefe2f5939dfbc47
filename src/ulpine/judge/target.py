"""The seam between the judge and whatever ran the operations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

from ulpine.errors import BackendError
from ulpine.graph.cut import Subgraph
from ulpine.judge.comparison import Tensors
from ulpine.ops.node import Node
from ulpine.ops.record import Value


class Target(Protocol):
    @property
    def model(self) -> Subgraph:
        """The operations in the order in which they ran, with their inputs."""

    @property
    def shader(self) -> bool:
        """Whether it computes in WGSL, whose built-in functions are granted more error than a C library's."""

    @property
    def is_live(self) -> bool:
        """False if all it has is a recording, so that no test that needs a run is owed."""

    def record(self) -> Iterator[tuple[Node, list[Value]]]:
        """Each node with its results, None where withheld. Raises `BackendError` if the model does not run."""

    def untouched(self) -> Sequence[Tensors] | BackendError:
        """The outputs of each repeat of the model as the user has it, after it has run other inputs if it can."""

    def rerun(self, exposed: Sequence[str], repeat: int, *, warm: bool) -> Sequence[Tensors] | BackendError:
        """The whole model with these tensors as outputs too; if `warm`, after those other inputs."""

    @property
    def warmed(self) -> bool:
        """Whether the untouched model did run other inputs first."""

    def replay(self, subgraph: Subgraph, repeat: int = 1) -> Sequence[Tensors] | BackendError:
        """The outputs of each repeat of a subgraph, or why they are unavailable."""

    def replay_all(self, subgraphs: Sequence[Subgraph]) -> list[Tensors | None]:
        """The outputs of each subgraph, None where unavailable, in as few builds as can be."""
