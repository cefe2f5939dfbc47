"""What `inspect` found in a file, for the terminal and as JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ulpine.graph.given import shape_text
from ulpine.graph.model import Port
from ulpine.inspection.health import Health, Problem
from ulpine.inspection.operators import OperatorUse
from ulpine.report.document import document_of
from ulpine.report.page import Page, abridged, counted, first_few, joined, tensor_text

_MOST_LINES = 10  # of a list; the JSON has them all
_HEALTHY = "No weight is NaN, infinite, absurdly large or mere filler. Nothing was run."
_UNHEALTHY = "Some weights look ruined; save or export them again, or go back to an earlier checkpoint."


@dataclass(frozen=True)
class Terminal:
    """An input or an output."""

    name: str
    dtype: str  # for what is no tensor: sequence, map or optional
    shape: tuple[int | str | None, ...] | None

    @classmethod
    def of(cls, port: Port) -> Terminal:
        if port.container is not None:
            return cls(port.name, str(port.container.WhichOneof("value")).removesuffix("_type"), None)
        dtype = "untyped" if port.dtype is None else "text" if port.dtype.kind == "O" else port.dtype.name
        return cls(port.name, dtype, port.shape)

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{'' if self.shape is None else shape_text(self.shape)}"


@dataclass(frozen=True, repr=False)
class Inspection:
    file: str
    kind: Literal["onnx", "safetensors", "gguf"]
    weights: Health
    opsets: dict[str, int] = field(default_factory=dict)
    inputs: tuple[Terminal, ...] = ()
    outputs: tuple[Terminal, ...] = ()
    operators: tuple[OperatorUse, ...] = ()
    backends: tuple[str, ...] = ()  # the installed ones, which were asked
    settings: dict[str, str] = field(default_factory=dict)  # of a GGUF model: its architecture and sizes

    @property
    def healthy(self) -> bool:
        return not self.weights.problems

    @property
    def exit_code(self) -> int:
        return 0 if self.healthy else 1

    def to_json(self) -> str:
        """The text that `--json` writes."""
        return document_of("inspect", self, healthy=self.healthy, exit_code=self.exit_code)

    def text(self, *, width: int = 100, colour: bool = False) -> str:
        page, health = Page(width, colour), self.weights
        page.say(f"{'healthy' if self.healthy else 'unhealthy'}: {self.file}", style="green" if self.healthy else "red")
        page.say(_HEALTHY if self.healthy else _UNHEALTHY, lead="  ")
        page.field("Problems", first_few([_problem(problem) for problem in health.problems], _MOST_LINES), style="red")
        page.field("Model", [", ".join(f"{key} {value}" for key, value in self.settings.items())])
        page.field("Weights", _weights(health))
        page.field("Inputs", first_few([str(port) for port in self.inputs], _MOST_LINES))
        page.field("Outputs", first_few([str(port) for port in self.outputs], _MOST_LINES))
        page.field("Opsets", [", ".join(f"{domain} {version}" for domain, version in self.opsets.items())])
        if self.operators:
            nodes = counted(sum(use.count for use in self.operators), "node")
            page.field("Operators", [f"{nodes}: " + ", ".join(f"{use.name}×{use.count}" for use in self.operators)])
            page.field("Backends", _support(self.backends, self.operators))
            page.field("Judge", _judging(self.operators))
        return str(page)

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Inspection of {self.file}: problems={len(self.weights.problems)}>"


def _problem(problem: Problem) -> str:
    what: Mapping[str, str] = {
        "nan": "NaN",
        "infinity": "infinite",
        "absurd": f"absurdly large, up to {problem.value:.3g}",
        "filler": f"the filler {problem.value:.6g}",
    }
    share = f"{problem.count:,} of {math.prod(problem.shape):,} {'is' if problem.count == 1 else 'are'}"
    return f"{problem.tensor} {tensor_text(problem.dtype, problem.shape)}: {share} {what[problem.kind]}"


def _weights(health: Health) -> list[str]:
    types = ", ".join(f"{count:,} {dtype}" for dtype, count in health.elements.items())
    lines = [f"{counted(health.tensors, 'tensor')}{f': {types}' if types else ''}"]
    if health.low is not None:
        floats = "healthy floats" if health.problems else "floats"
        lines.append(f"the {floats} run from {health.low:.3g} to {health.high:.3g}")
    if health.unread:
        lines.append(f"not examined, for their type: {abridged(health.unread)}")
    return lines


def _support(backends: Sequence[str], operators: Sequence[OperatorUse]) -> list[str]:
    lines, able = [], []
    for backend in backends:
        if operators[0].supported[backend] is None:
            lines.append(f"{backend} did not say which operators it has")
        elif missing := [use for use in operators if not use.supported[backend]]:
            lines.append(f"{backend} {_gaps(backend, missing)}")
        else:
            able.append(backend)
    if able:
        lines.append(f"{joined(able)} {'has' if len(able) == 1 else 'have'} every operator")
    return lines


def _gaps(backend: str, missing: Sequence[OperatorUse]) -> str:
    """The engine hands what it lacks to the judge's references, where there is one."""
    on_cpu = [use.name for use in missing if backend == "wgpu" and use.reference != "none"]
    absent = [use.name for use in missing if use.name not in on_cpu]
    phrases = {"lacks {}": absent, "runs {} on the CPU": on_cpu}
    return ", and ".join(phrase.format(", ".join(names)) for phrase, names in phrases.items() if names)


def _judging(operators: tuple[OperatorUse, ...]) -> list[str]:
    gaps = {"fallback": "recomputes {} by ONNX's own code", "none": "cannot recompute {}"}
    names = {kind: ", ".join(use.name for use in operators if use.reference == kind) for kind in gaps}
    return [gaps[kind].format(names[kind]) for kind in gaps if names[kind]] or ["has a reference for every operator"]
