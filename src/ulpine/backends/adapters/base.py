"""What Ulpine needs to know of a runtime.

Adapters are imported before the worker starts, and again beside old releases that have only NumPy for company.
So they import everything but the standard library where they use it.
"""

from __future__ import annotations

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ulpine.backends.protocol import Identity, Loop, Remedy
from ulpine.backends.spec import Spec

if TYPE_CHECKING:
    from ulpine.graph.model import Graph
    from ulpine.graph.save import WeightStore
    from ulpine.ops.record import Value


@dataclass(frozen=True)
class Built:
    """A model that is ready to run."""

    run: Callable[[Mapping[str, Value]], dict[str, Value]]
    # The name and the operator of each node left to the CPU, in the runtime's words. Some know only after a run.
    on_cpu: Callable[[], Sequence[tuple[str, str]]] = list
    profile: Callable[[Mapping[str, Value]], Any] | None = None
    reuses_memory: bool = False  # the next run overwrites the arrays that this one returned
    loop: Callable[[Mapping[str, str]], Loop] | None = None  # where the runtime can keep tensors on its device
    # `run`, which also takes arrays on the device, and leaves the named outputs there.
    run_keeping: Callable[[Mapping[str, Value], Collection[str]], dict[str, Value]] | None = None


@dataclass(frozen=True)
class Operator:
    domain: str
    op: str
    opset: int
    is_function: bool  # ONNX defines it by other operators, which a runtime may run in its place

    @property
    def name(self) -> str:
        return qualified(self.domain, self.op)


def qualified(domain: str, op: str) -> str:
    """An operator with its domain in front, unless that is the standard one."""
    return op if domain in ("", "ai.onnx") else f"{domain}.{op}"


class Adapter(ABC):
    """`gpus`, `lacking`, `start` and after it `build` are called where the runtime runs. The rest never import it."""

    fragile = False  # an error may leave the device unusable until the process ends, as it does on most GPUs
    starts_programs = False  # which are alive between runs too, and must end with the worker
    keeps_state = True  # the runs of one built model share a process, so one may leave something for the next
    fetches_releases = False  # `@VERSION` is no release on PyPI; the adapter gets it itself, and lists `releases`

    def __init__(self, spec: Spec) -> None:
        """Subclasses read their device and options here, and raise `UsageError` for those that cannot be right."""
        self.spec = spec

    def packages(self) -> tuple[str, ...]:
        """What pip must install. `@VERSION` is the release of the first."""
        return ()

    def releases(self, between: tuple[str, str] | None) -> list[str]:
        """See `published_versions`."""
        from ulpine.backends.environments import releases_of

        return releases_of(self.packages()[0], between)

    def prepare(self) -> None:  # noqa: B027  # most have nothing to do
        """Slow work of a first use. It is done in Ulpine's own process, outside any time limit."""

    def companions(self) -> list[str]:
        """What else the environment of `@VERSION` needs, as requirements."""
        return ["numpy", "ml_dtypes"]

    def gpus(self) -> list[str]:
        """The hardware GPUs that the runtime can use, as devices of a spec."""
        return []

    def lacking(self, operators: Sequence[Operator]) -> list[Operator] | None:
        """Those that the default device has for no type at all; None if the runtime cannot tell."""
        return None

    def stage(self, graph: Graph, store: WeightStore) -> Any:
        """The graph in the form that `build` takes."""
        return str(store.file_of(graph))

    @abstractmethod
    def start(self) -> Identity:
        """Imports the runtime and finds the device. Raises `UsageError` if it is not there."""

    @abstractmethod
    def build(self, model: Any) -> Built: ...

    def remedies(self) -> list[Remedy]:
        return []

    @abstractmethod
    def script(self) -> str:
        """See `Backend.script`."""

    def script_for(self, graph: Graph) -> str:
        return self.script()


class GraphAdapter(Adapter):
    """A runtime that is part of Ulpine, and takes a `Graph` instead of a file."""

    def stage(self, graph: Graph, store: WeightStore) -> Graph:
        return graph

    def script(self) -> str:
        return (
            "import ulpine\n\n\n"
            "def run(model_path, feed):\n"
            f"    return ulpine.Session(model_path, on={str(self.spec)!r}).run(feed)\n"
        )


def release_of(version: str) -> tuple[int, ...]:
    """A version as numbers that can be compared."""
    return tuple(map(int, re.findall(r"\d+", version)))


def script_of(functions: Sequence[Callable[..., Any]], body: Sequence[str], starting: Sequence[str] = ()) -> str:
    """A script made of the very functions that an adapter uses, and a `run` with these lines.

    The lines that start the runtime come first. If they fail, the script exits 2, since 1 says that the fault shows.
    """
    guarded = [
        "try:",
        *(f"    {line}" for line in starting),
        "except Exception as error:",
        '    print(f"The runtime did not start, so nothing was tested: {error!a}")',
        "    raise SystemExit(2)",
    ]
    lines = [*guarded, *body] if starting else body
    run = "def run(model_path, feed):\n" + "".join(f"    {line}\n" for line in lines)
    return "\n\n".join(["from typing import Any\n", *map(inspect.getsource, functions), run])
