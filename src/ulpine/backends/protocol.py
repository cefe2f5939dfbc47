"""The seam between the judge and anything that runs ONNX graphs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ulpine.graph.model import Graph
    from ulpine.ops.record import Value


@dataclass(frozen=True)
class Identity:
    """What really runs."""

    runtime: str
    version: str
    device: str
    driver: str = ""
    software: bool = False  # a "GPU" that is a software renderer
    shader: bool = False  # computes in WGSL, whose built-in functions are granted more error than a C library's
    settings: tuple[str, ...] = ()  # in force and bearing on the numbers, such as "inference precision bf16"


class Feed(dict[str, "Value"]):
    """Inputs by name, for a built model that has already run the feeds in `earlier`, in that order.

    A runtime that keeps something of one run for the next is right on a fresh model, and wrong in service.
    """

    def __init__(self, values: Mapping[str, Value], earlier: Sequence[Mapping[str, Value]] = ()) -> None:
        super().__init__(values)
        self.earlier = tuple(earlier)


@dataclass(frozen=True)
class Run:
    outputs: Sequence[Mapping[str, Value]]  # one for each repeat; a tensor that was not delivered is missing
    on_cpu: tuple[str, ...] = ()  # labels of the nodes that a GPU backend left to the CPU
    earlier: int = 0  # how many of a `Feed`'s earlier feeds really ran


@dataclass(frozen=True)
class Remedy:
    """A setting that might cure a fault. It is offered to the user only once a rerun has shown that it does."""

    words: str  # such as "turn the graph optimiser off"
    spec: str  # the backend with that setting, as `--on` takes it
    quantised_only: bool = False  # not worth a rerun unless the fault involves 8-bit integers


class Backend(Protocol):
    @property
    def spec(self) -> str:
        """The backend as `--on` takes it."""

    def identity(self) -> Identity:
        """Raises `UsageError` if the runtime or device is not there, and `BackendError` if it fails to start."""

    def run(self, graph: Graph, feed: Mapping[str, Value], repeat: int = 1) -> Run:
        """Builds the graph once and runs it `repeat` times. Raises `BackendError`, after which it can be used again.

        The earlier feeds of a `Feed` run first. One that the runtime refuses or crashes on is left out.
        """

    def remedies(self) -> Sequence[Remedy]:
        """The least drastic first."""

    def script(self, graph: Graph | None = None) -> str:
        """Python source, with its imports, of `run(model_path, feed) -> dict`, needing only NumPy and the runtime.

        Given a graph, it need run no other, and may be the shorter for it.
        """

    def close(self) -> None: ...


class Loop(Protocol):
    """Runs of one graph, in which some outputs of each run, the state, are inputs of the next."""

    def load(self, state: Mapping[str, Value]) -> None:
        """Sets the state, by the names of the inputs."""

    def state(self) -> dict[str, Value]: ...

    def run(self, feeds: Iterable[Mapping[str, Value]]) -> list[dict[str, Value]]:
        """One run for each feed, and its other outputs. After a failure the state must be loaded anew."""


class Program(Protocol):
    """One graph, built once in this process."""

    @property
    def identity(self) -> Identity: ...

    @property
    def on_cpu(self) -> tuple[str, ...]:
        """The labels of the nodes that a GPU backend leaves to the CPU. For wgpu, those of the last run."""

    def run(self, feed: Mapping[str, Value], keep: Collection[str] = ()) -> dict[str, Value]:
        """Raises `BackendError` if the runtime refuses. One that can leaves the outputs in `keep` on its device."""

    def loop(self, carried: Mapping[str, str]) -> Loop:
        """`carried` maps each output that is state to its input."""

    def profile(self, feed: Mapping[str, Value]) -> Any:
        """The time of each kernel, as `Engine.profile` gives it. Raises `UsageError` on any backend but wgpu."""
