"""Results that change from run to run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ulpine.diagnose.audit import Audit, differ, relative_error
from ulpine.diagnose.bench import Bench, Outputs
from ulpine.diagnose.explain import describe, explain_values
from ulpine.diagnose.faults import Fault
from ulpine.diagnose.ruling import Ruling, worst_of
from ulpine.errors import BackendError, NoReferenceError
from ulpine.graph.cut import Piece, expose
from ulpine.graph.evaluate import call_of
from ulpine.ops.node import Node

# Runs of each piece once the backend is known to vary: a fault of every third run then shows 96 times in 100.
_RUNS_WHEN_VARYING = 8


@dataclass(frozen=True)
class Stability:
    words: str
    where: str = ""  # the first node that varies
    fault: Fault | None = None
    varies: bool = False  # and it remains to be seen whether by more than rounding


def stability(bench: Bench, audit: Audit, runs: Sequence[Outputs], doubted: Sequence[Node]) -> Stability:
    """Compares repeated runs of the model. The `doubted` nodes failed once and then passed, so they may vary too."""
    pinned = ", with the random nodes' draws pinned" if audit.draws else ""
    if audit.draws and len(runs) > 1:
        rest = set(audit.results) - audit.opaque
        with suppress(BackendError):
            runs = bench.run(audit.cut(rest), len(runs)).outputs if rest else ()
    varied = any(differ(run, runs[0]) for run in runs[1:])
    steady = f"{len(runs)} runs are bit-identical{pinned}" if len(runs) > 1 else ""
    if not varied and not doubted:
        return Stability(steady)
    first, flaky = _vary_exposed(bench, audit, max(len(runs), 3))
    if not varied and not flaky:
        return Stability(steady)
    bench.repeat = _RUNS_WHEN_VARYING
    where = f", first at {first.label} ({first.op})" if first else ""
    if flaky:
        node, ruling = flaky
        cause = f"the result changes between runs by more than rounding: {explain_values(worst_of(ruling))[1]}"
        audit.amend(node, "wrong", cause, ruling)
        failure = bench.trial(audit.cut([node]), bench.is_wrong) or bench.trial(audit.model, bench.is_wrong)
        fault = Fault("wrong", "unstable", (node,), cause, describe(ruling), failure)
        return Stability("runs differ by more than rounding", where, fault)
    return Stability(f"{len(runs)} runs vary", where + pinned, varies=True)


def _vary_exposed(bench: Bench, audit: Audit, repeat: int) -> tuple[Node | None, tuple[Node, Ruling] | None]:
    """The first node that varies, and the first that varies and is wrong in some run."""
    try:
        runs = bench.run(Piece(expose(audit.graph), audit.model.feed), repeat).outputs
    except BackendError:
        return None, None
    first = None
    scopes = [audit.values] + [
        {name: (run.get(name, value), dtype) for name, (value, dtype) in audit.values.items()} for run in runs
    ]
    drawn = {name for node in audit.draws for name in node.writes}
    for node in audit.graph.nodes:
        if drawn.intersection(node.reads) or node in audit.draws:
            drawn.update(node.writes)
            continue
        names = [name for name in node.writes if name in audit.values]
        if not any(relative_error(scope[name][0], audit.values[name][0]) for scope in scopes[1:] for name in names):
            continue
        first = first or node
        if node in audit.opaque or node in audit.cleared or node.has_bodies:
            continue  # its own operands do not decide it
        for scope in scopes:
            with suppress(NoReferenceError):
                got = [scope[name][0] if name in scope else None for name in node.outputs]
                standing = bench.stand(call_of(node, scope), got, audit.static)
                if standing.status == "suspect":
                    return first, (node, standing.ruling)
    return first, None
