"""The work of a sweep, as it is done in a local process or on a worker of a cluster."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ulpine.api.checking import check
from ulpine.backends import Backend, Identity, open_backend
from ulpine.errors import BackendError, UlpineError, UsageError
from ulpine.judge.results import Finding, Result
from ulpine.sweeps.companions import beside_model
from ulpine.sweeps.parcels import Files, Parcel
from ulpine.version import __version__

# By spec and time limit. Starting a runtime takes far longer than checking a small model.
_idle: dict[tuple[str, float | None], Backend] = {}


@dataclass(frozen=True)
class Job:
    """One model on one backend."""

    model: str  # as the report names it
    backend: str
    files: Mapping[str, Files | Parcel]  # "model", its companions, each "samples N" and perhaps "expected N"
    options: Mapping[str, Any]  # its other arguments
    wants_repros: bool
    keeps_backend: bool  # open, for the next job of the same process
    version: str = __version__


@dataclass(frozen=True)
class Answer:
    result: Result
    repros: Mapping[str, Parcel] = field(default_factory=dict)  # by the path that a finding gives


def identify(spec: str, timeout: float | None, version: str, keeps_backend: bool) -> Identity | None:
    """None if the backend fails to start, which its checks will report. Raises `UsageError` if it is not there."""
    _require_version(version)
    with ExitStack() as ending, suppress(BackendError):
        backend = ending.enter_context(closing(open_backend(spec, timeout=timeout)))
        identity = backend.identity()
        if keeps_backend:
            _idle[spec, timeout] = backend
            ending.pop_all()
        return identity
    return None


def perform(job: Job) -> Answer:
    """Whatever goes wrong is part of the answer."""
    with tempfile.TemporaryDirectory(prefix="ulpine-", ignore_cleanup_errors=True) as scratch:
        paths: dict[str, Any] = {}
        try:
            _require_version(job.version)
            for role, files in job.files.items():
                paths[role] = files.head if isinstance(files, Files) else files.unpack(Path(scratch, role))
            out = Path(scratch, "repros") if job.wants_repros else None
            samples, expected = (
                [paths[key] for key in paths if key.startswith(word)] for word in ("samples", "expected")
            )
            tensors = (
                {"samples": samples, "expected": expected} if samples else {"expected": next(iter(expected), None)}
            )
            if isinstance(job.files["model"], Files):  # by its name, which may be that of a repository
                result = _checked(job, model=job.model, out=out, **tensors)
            else:
                here = replace(job, options=beside_model(paths, job.options))
                result = _checked(here, model=paths["model"], out=out, **tensors)
        except Exception as error:
            words = reason(error).replace(str(paths.get("model", job.model)), job.model)
            return Answer(unchecked(job.model, job.backend, words))
        repros = {finding.repro: Files.at(Path(finding.repro)).pack() for finding in result.findings if finding.repro}
        return Answer(replace(result, model=job.model), repros)


def _checked(job: Job, **files: Any) -> Result:
    """A backend that has gone wrong is not kept, so that one model's fault cannot be laid on the next."""
    spec, timeout = job.backend, job.options["timeout"]
    backend = _idle.pop((spec, timeout), None) or open_backend(spec, timeout=timeout)
    with ExitStack() as ending:
        ending.callback(backend.close)
        (result,) = check(on=backend, **files, **job.options).results
        if job.keeps_backend and result.verdict not in ("wrong", "undecided"):
            _idle[spec, timeout] = backend
            ending.pop_all()
    return result


def unchecked(model: str, backend: str, cause: str) -> Result:
    return Result(model, backend, None, (Finding("undecided", "unchecked", (), cause),), ())


def reason(error: BaseException) -> str:
    return str(error) if isinstance(error, UlpineError) else f"{type(error).__name__}: {error}".removesuffix(": ")


def _require_version(version: str) -> None:
    if version != __version__:
        raise UsageError(f"A worker has Ulpine {__version__}, not {version}; install the same release everywhere.")
