"""One case on one backend: the judge's result, and what a failure to run amounts to."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ulpine.backends.protocol import Backend, Identity, Remedy, Run
from ulpine.checkup.case import Case
from ulpine.checkup.outcomes import Outcome, Status
from ulpine.errors import BackendError, CrashError, HangError, UnsupportedError, UsageError
from ulpine.explain.findings import place_of
from ulpine.graph.model import Graph
from ulpine.judge.options import Options
from ulpine.judge.results import Finding, NodeResult, Result
from ulpine.ops.record import Value
from ulpine.targets.onnx.examine import examine

WHEN_EXPOSED = "with every tensor as an output, "

# How runtimes say that they lack an operator, a type or a form. Any other error on a valid graph is a failure.
_LACK = re.compile(
    r"not[ _]implemented|unsupported|(not|n't|only|no|limited)( \w+)? support|supports? only|no conversion rule"
    r"|no op registered|not a registered|official support|Type Error: Type '"
    r"|does not fit in the 32 bits|this device lacks|takes no input of type|takes only tensors",
    re.IGNORECASE,
)
_ASIDE = re.compile(r"\b(warn|warning|info|note|debug)\b|\wWarning\b|\[[WI]:", re.IGNORECASE)


def try_case(suite: str, case: Case, backend: Backend, options: Options) -> Outcome:
    graph = replace(case.piece.graph, name=suite)  # which begins the name of a repro's folder
    watched = _Watched(backend, graph)
    try:
        (result,) = examine(graph, case.piece.feed, [watched], options)
    except Exception as error:  # one case must not cost the user the hundreds of others
        return not_run(suite, case, backend.spec, f"Ulpine failed on it, which is a bug to report: {error!r}")
    # Cases go to the ends of their types on purpose. If the backend followed them rightly, nothing is amiss.
    findings = tuple(finding for finding in result.findings if finding.verdict != "model-fault")
    result = replace(result, model=f"{suite}/{case.name}", findings=findings)
    assert result.verdict != "model-fault"
    status: Status = result.verdict
    if watched.error is not None and status != "wrong":
        status = status_of(watched.error)
    elif watched.exposed_error is not None and status == "sound":
        # The judge has worked around it, but the exposed form is as valid a graph as the case.
        status = status_of(watched.exposed_error)
        finding = Finding("undecided", "backend", (), f"{WHEN_EXPOSED}{watched.exposed_error}")
        result = replace(result, findings=(finding,))
    outcome = Outcome(suite, case.group, case.name, status, result)
    return case.review(outcome, watched.outputs) if case.review and watched.outputs else outcome


def not_run(suite: str, case: Case, backend: str, reason: str) -> Outcome:
    graph = case.piece.graph
    nodes = tuple(NodeResult(place_of(graph, node), "unjudged", note=reason) for node in graph.nodes)
    finding = Finding("undecided", "unjudged", (), f"the case was not judged: {reason}")
    return Outcome(
        suite, case.group, case.name, "undecided", Result(f"{suite}/{case.name}", backend, None, (finding,), nodes)
    )


def status_of(error: BackendError) -> Status:
    if isinstance(error, HangError):
        return "hung"
    if isinstance(error, CrashError):
        return "crashed"
    if isinstance(error, UnsupportedError):
        return "unsupported"
    # The message ends with what the runtime last printed, where a warning may speak of something else that it lacks.
    told = (line for line in str(error).splitlines() if not _ASIDE.search(line))
    return "unsupported" if any(map(_LACK.search, told)) else "failed"


class _Watched:
    """A backend that remembers what became of the case's graph."""

    def __init__(self, backend: Backend, graph: Graph) -> None:
        self._backend = backend
        self._graph = graph
        self.outputs: Mapping[str, Value] = {}
        self.error: BackendError | None = None
        self.exposed_error: BackendError | None = None

    @property
    def spec(self) -> str:
        return self._backend.spec

    def identity(self) -> Identity:
        try:
            return self._backend.identity()
        except (BackendError, UsageError) as error:  # it started once, so an earlier case has cost it the device
            self.error = CrashError(f"the backend did not start again: {error}")
            raise self.error from error

    def run(self, graph: Graph, feed: Mapping[str, Value], repeat: int = 1) -> Run:
        if graph is not self._graph:
            return self._run_variant(graph, feed, repeat)
        if self.error is not None:  # a graph of one node is its own exposed form, and need not hang twice
            raise self.error
        try:
            run = self._backend.run(graph, feed, repeat)
        except BackendError as error:
            self.error = error
            raise
        self.outputs = run.outputs[0]
        return run

    def _run_variant(self, graph: Graph, feed: Mapping[str, Value], repeat: int) -> Run:
        try:
            return self._backend.run(graph, feed, repeat)
        except BackendError as error:
            if graph.nodes == self._graph.nodes and status_of(error) != "unsupported":
                self.exposed_error = error
            raise

    def remedies(self) -> Sequence[Remedy]:
        """The judge would start a backend for each remedy and each case. The doctor tries them once, at the end."""
        return ()

    def script(self, graph: Graph | None = None) -> str:
        return self._backend.script(graph)

    def close(self) -> None:
        """The backend stays open for the next case."""
