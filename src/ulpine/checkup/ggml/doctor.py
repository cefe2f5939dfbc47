"""Choosing ggml's cases, and running them on each device that was named."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from difflib import get_close_matches

from ulpine.backends.protocol import Identity
from ulpine.checkup.ggml.cases import cases
from ulpine.checkup.ggml.sketch import Case
from ulpine.checkup.ggml.trial import SUITE, run_cases
from ulpine.checkup.outcomes import Device, Outcome
from ulpine.errors import BackendError, UsageError
from ulpine.judge.options import Options
from ulpine.judge.results import Finding, Result
from ulpine.targets.ggml.file import require_package
from ulpine.targets.ggml.runtime import Runtime

SUITES = ("devices", SUITE)


@dataclass(frozen=True)
class Visit:
    outcomes: list[Outcome]
    devices: list[Device]
    identities: dict[str, Identity | None]
    suites: tuple[str, ...]
    words: tuple[str, ...]  # the operators and formats that were asked for


def examine(specs: Sequence[str], only: Iterable[str], options: Options, timeout: float) -> Visit:
    require_package()
    names = {name.strip().lower() for entry in only for name in entry.split(",")} - {""}
    suites = tuple(suite for suite in SUITES if suite in names or not names or (suite == SUITE and names - set(SUITES)))
    chosen, words = _chosen(cases(options.seed), names - set(SUITES))
    visit = Visit([], [], {}, suites, words)
    with ExitStack() as opened:
        runtimes = [opened.enter_context(closing(Runtime(spec, timeout))) for spec in specs]
        for runtime in {runtime.spec: runtime for runtime in runtimes}.values():
            try:
                visit.identities[runtime.spec] = runtime.identity()
            except BackendError as error:
                result = Result(
                    "devices/start", runtime.spec, None, (Finding("undecided", "backend", (), str(error)),), ()
                )
                visit.identities[runtime.spec] = None
                visit.outcomes.append(Outcome("devices", "start", "start", "failed", result))
                continue
            visit.devices.extend(_devices(runtime) if "devices" in suites else ())
            visit.outcomes.extend(run_cases(chosen, runtime, options) if SUITE in suites else ())
            runtime.rest()
    used = {device.description for device in visit.devices if device.used}
    visit.devices[:] = dict.fromkeys(one for one in visit.devices if one.used or one.description not in used)
    return visit


def _chosen(every: Sequence[Case], names: set[str]) -> tuple[list[Case], tuple[str, ...]]:
    known = {word.lower(): word for case in every for word in case.words()}
    for name in sorted(names - known.keys()):
        near = [known[word] for word in get_close_matches(name, known, 1)]
        raise UsageError(
            f"ggml has no suite, operator or format called {name!r}{f' (did you mean {near[0]}?)' if near else ''}; "
            f"choose from {', '.join(SUITES)}, or name an operator such as ROPE or a format such as q4_K."
        )
    words = tuple(known[name] for name in sorted(names))
    return [case for case in every if not words or case.words().intersection(words)], words


def _devices(runtime: Runtime) -> list[Device]:
    own = runtime.identity()
    warning = f"{runtime.spec} is a software renderer on the CPU. No real GPU was used." * own.software
    others = [Device(spec, words, False, "name it with --on") for spec, words in runtime.device_specs().items()]
    return [Device(runtime.spec, own.device, True, "named", warning), *others]
