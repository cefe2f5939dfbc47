"""What only this target can add to a finding: a switch that cures it, and a repro."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial

from ulpine.backends.protocol import Remedy
from ulpine.errors import BackendError, UlpineError
from ulpine.explain.repro import with_repro
from ulpine.graph.cut import Subgraph
from ulpine.judge.context import Context
from ulpine.judge.faults import Failure, Fault
from ulpine.judge.reduce import smallest_failure
from ulpine.judge.results import Finding
from ulpine.targets.ggml.replay import Replayer, kernels
from ulpine.targets.ggml.repro import write_repro
from ulpine.targets.ggml.runtime import Runtime

# By kind of finding, a word in the switches to try first. Each try compiles its shaders anew.
_LIKELY = {"float16": "F16", "float16-accumulation": "F16", "int8": "INTEGER", "group": "FUSION"}


def remedy_text(remedy: Remedy) -> str:
    return f"{remedy.words} (--on {remedy.spec})"


def needs_whole_run(finding: Finding, remedy: Remedy) -> bool:
    """Whether this remedy may cure a fault that no replay has cured."""
    if finding.workaround or not (finding.verdict == "wrong" or finding.kind in ("backend", "ambiguous")):
        return False
    if "flash" in remedy.words:
        return not finding.places or finding.places[0].op == "FLASH_ATTN_EXT"
    return not finding.places or (finding.verdict == "wrong" and not finding.maps)  # which come with a replay's failure


class Finisher:
    """ggml reads its switches once, so each setting has a worker of its own, started when it is first needed."""

    def __init__(self, runtime: Runtime, opened: ExitStack) -> None:
        self._runtime = runtime
        self._open: Callable[[str], Runtime] = cache(lambda spec: opened.enter_context(runtime.beside(spec)))

    def finish(self, context: Context, finding: Finding, fault: Fault) -> Finding:
        if fault.failure is None:
            return finding
        finding = replace(finding, workaround=self._cure(context, fault.failure, fault.kind))
        if (out := context.options.out) is None:
            return finding
        failure = smallest_failure(context, fault.failure) if fault.failure.comparisons else fault.failure
        return with_repro(finding, partial(write_repro, out, context.trace.graph.name, finding, failure, self._runtime))

    def _cure(self, context: Context, failure: Failure, kind: str) -> str:
        """The first switch under which the failing nodes come out right."""
        subgraph = failure.subgraph
        is_on_device = kernels(subgraph)[-1].device == self._runtime.device
        likely = _LIKELY.get(kind, "")
        remedies = sorted(self._runtime.remedies(), key=lambda remedy: likely not in remedy.words)
        for remedy in remedies if is_on_device else ():
            if len(subgraph.graph.nodes) == 1 and "FUSION" in remedy.words:
                continue
            with suppress(UlpineError):
                runs = Replayer(self._open(remedy.spec), subgraph).replay(subgraph)
                is_right = not isinstance(runs, BackendError) and context.is_right(subgraph, runs)
                if is_right and not any(failure.test(subgraph, got) for got in runs):  # type: ignore[union-attr]
                    return remedy_text(remedy)
        return ""


def crash_of(subgraph: Subgraph) -> Failure:
    """A subgraph that gives no result at all."""
    return Failure(subgraph, {}, (), lambda *_: None)
