"""`ulpine.doctor`."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

from ulpine.api.arguments import allowed_kinds, backend_for, listed, progress_for, require_usable
from ulpine.api.llamas import is_ggml
from ulpine.api.targets import require_folder
from ulpine.backends import Backend, Identity, default_specs
from ulpine.checkup.choice import choice_of
from ulpine.checkup.outcomes import Outcome
from ulpine.checkup.suites import SUITES
from ulpine.errors import BackendError, UsageError
from ulpine.judge.options import Options, Progress
from ulpine.judge.results import Finding, Result
from ulpine.paths import user_path
from ulpine.report.checkup import Checkup

if TYPE_CHECKING:
    from ulpine.checkup.case import Case

DEFAULT_TIMEOUT = 60.0  # seconds; no case needs a tenth of that, even on a software renderer
_REPEAT = 2  # with the exposed run, three chances for a race to show


def doctor(
    on: str | Backend | Sequence[str | Backend] | None = None,
    *,
    only: str | Iterable[str] = (),
    seed: int = 0,
    allow: str | Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> Checkup:
    """Tests backends without a model. Raises `UsageError` for bad arguments; a backend's failure is an outcome.

    Args:
        on: a backend as `--on` takes it, a `Backend` (which stays open), or a list. By default, all that are installed.
        only: the suites to run, if not all. Names of operators among them keep only the cases that hold one.
        seed: of the values in the cases. Their shapes are the same for every seed.
        allow: kinds of `imprecise` finding that leave the exit code alone, such as "bf16".
        out: a folder for repros. Without it none are written.
        timeout: the seconds that a backend may take over one case before it counts as hung.
        progress: told the stage in words, the steps done, and the steps in all (0 if unknown).
    """
    start = time.perf_counter()
    require_usable(seed, timeout)
    timeout = DEFAULT_TIMEOUT if timeout is None else timeout
    options = Options(
        seed=seed,
        repeat=_REPEAT,
        allow=allowed_kinds(allow),
        out=None if out is None else require_folder(user_path(out)),
        progress=progress_for(progress),
    )
    options.progress("finding the backends", 0, 0)
    named = listed(on)
    if any(map(is_ggml, named)):
        return _doctor_of_ggml(named, [*map(str, listed(only))], options, timeout, start)
    choice = choice_of(map(str, listed(only)))
    suites = choice.suites
    entries = named or (["wgpu"] if suites == ("driver",) else default_specs())
    with ExitStack() as opened:
        backends = _open(entries, timeout, opened)
        if suites == ("driver",) and not any(map(_has_driver, backends)):
            raise UsageError("The driver probes run through wgpu; add --on wgpu.")
        options.progress("making the cases", 0, 0)
        cases = choice.cases(seed)  # while the backends start
        identities, outcomes = _start(backends)
        devices = []
        if "devices" in suites:
            from ulpine.checkup.devices import survey

            # Looking for other runtimes' GPUs starts each of them, so it is done only where that is the question.
            others = default_specs() if named and suites != SUITES else ()
            devices = survey(identities, bool(named), others, DEFAULT_TIMEOUT)
        for spec, backend in backends.items():
            if identity := identities[spec]:
                is_ours = not any(backend is entry for entry in entries)
                outcomes += _run_graphs(cases, backend, is_ours, options, timeout) if cases else []
                if "driver" in suites and _has_driver(spec):
                    from ulpine.checkup.driver.session import probe_driver

                    options.progress("probing the driver", 0, 0)
                    outcomes += probe_driver(spec, identity, timeout, options.out)
    seconds = time.perf_counter() - start
    return Checkup(tuple(outcomes), tuple(devices), identities, suites, seed, seconds, choice.operators)


def _doctor_of_ggml(
    named: Sequence[Any], only: Sequence[str], options: Options, timeout: float, start: float
) -> Checkup:
    from ulpine.checkup.ggml.doctor import examine

    if not all(map(is_ggml, named)):
        raise UsageError("ggml has other cases than the runtimes of ONNX; test it in a run of its own.")
    visit = examine(named, only, options, timeout)
    found = tuple(visit.outcomes), tuple(visit.devices), visit.identities, visit.suites
    return Checkup(*found, options.seed, time.perf_counter() - start, visit.words)


def _open(entries: Sequence[str | Backend], timeout: float, opened: ExitStack) -> dict[str, Backend]:
    """By spec, so that a backend that is named twice is tested once."""
    backends = (opened.enter_context(backend_for(entry, timeout)) for entry in entries)
    return {backend.spec: backend for backend in backends}


def _has_driver(spec: str) -> bool:
    """Whether the spec is the installed wgpu, on any adapter and with any options."""
    return re.match(r"wgpu(?![^:,])", spec) is not None


def _start(backends: Mapping[str, Backend]) -> tuple[dict[str, Identity | None], list[Outcome]]:
    """Who each backend is, and an outcome for each that fails to start."""
    identities: dict[str, Identity | None] = dict.fromkeys(backends)
    outcomes = []
    for spec, backend in backends.items():
        try:
            identities[spec] = backend.identity()
        except BackendError as error:
            result = Result("devices/start", spec, None, (Finding("undecided", "backend", (), str(error)),), ())
            outcomes.append(Outcome("devices", "start", "start", "failed", result))
    return identities, outcomes


def _run_graphs(
    cases: Mapping[tuple[str, str], Case], backend: Backend, is_ours: bool, options: Options, timeout: float
) -> list[Outcome]:
    """Only of a backend that was opened from its spec can more be opened."""
    from ulpine.checkup.lanes import Lanes, widened
    from ulpine.checkup.rounds import run_cases

    with widened(backend, timeout) if is_ours else nullcontext(Lanes([backend])) as lanes:
        return run_cases(cases, lanes, options, timeout)
