"""`ulpine.sweep`: the course of a sweep, which is the same wherever its jobs run."""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from ulpine.api.arguments import (
    allowed_kinds,
    floors_of,
    listed,
    progress_for,
    require_usable,
    sample_entries,
    token_count,
)
from ulpine.api.checking import check
from ulpine.api.targets import require_folder
from ulpine.backends.spec import parse
from ulpine.errors import UsageError
from ulpine.graph.samples import samples_of
from ulpine.graph.sizes import parsed_shapes
from ulpine.graph.tensors import read_tensors
from ulpine.judge.options import Progress
from ulpine.judge.results import Result
from ulpine.paths import user_path
from ulpine.report.sweep import Sweep
from ulpine.sweeps.cluster import ClusterPool
from ulpine.sweeps.companions import companion_files
from ulpine.sweeps.jobs import Answer, Job, perform, reason, unchecked
from ulpine.sweeps.ledger import Ledger, fingerprint
from ulpine.sweeps.models import find_models
from ulpine.sweeps.parcels import Files, Parcel
from ulpine.sweeps.pools import LocalPool, Pool
from ulpine.sweeps.workers import Workers, error_of
from ulpine.waiting import GLANCE

AnyPath: TypeAlias = str | os.PathLike[str]

_GIVEN_BY_JOB = ("on", "out", "progress", "inputs", "samples", "expected")
_MOST_DEFAULT_JOBS = 4  # a check holds every tensor of its model, so memory runs out before cores do
_MOST_ATTEMPTS = 3  # a model that takes its worker down would take down every new one
_RESTART_SECONDS = 20.0  # for Dask's nanny to replace a dead worker


def sweep(
    models: AnyPath | Sequence[AnyPath],
    on: str | Sequence[str] | None = None,
    *,
    out: AnyPath | None = None,
    progress: Progress | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    fresh: bool = False,
    **options: Any,
) -> Sweep:
    """Like `check`, for folders of models. A model that cannot be checked is `undecided`, and the rest go on.

    Args:
        models: folders, which are searched for `.onnx` files, and single models.
        out: a folder for repros, and for the results from which a later sweep resumes.
        jobs: how many local processes check at once.
        scheduler: the address of a Dask scheduler, whose workers then do the checks.
        fresh: reuse no earlier result.
        options: the other arguments of `check`. `inputs`, `samples` and `expected` must be files.
    """
    settings = _settled(options)
    found = find_models(map(os.fspath, listed(models)))
    if not found:
        raise UsageError("There is no model to check; name at least one.")
    shared = _tensor_files(*(options.get(name) for name in ("inputs", "samples", "expected")))
    ledger = None if out is None else Ledger(require_folder(user_path(out)))
    specs = [str(parse(spec)) for spec in listed(on)]
    progress = progress_for(progress)

    progress("waiting for the workers", 0, 0)
    with closing(_open_pool(jobs, scheduler)) as pool:
        workers = Workers(pool, specs, settings["timeout"])
        backends = workers.specs
        course = _Course(pool, workers, settings, ledger, fresh)
        for _ in course.run(found, shared):
            progress("checking models", len(course.results), len(found) * len(backends))
    return Sweep(tuple(course.results[model, spec] for model in found for spec in backends), course.reused)


def _settled(options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `check` that all jobs share. Each has one spelling, so that a sweep knows its earlier self."""
    arguments = inspect.signature(check).bind_partial(**options)
    arguments.apply_defaults()
    settings = {name: value for name, value in arguments.kwargs.items() if name not in _GIVEN_BY_JOB}
    require_usable(settings["seed"], settings["timeout"], settings["repeat"])
    allow, show = sorted(allowed_kinds(settings["allow"])), listed(settings["show"])
    return settings | {
        "shapes": parsed_shapes(settings["shapes"] or {}),
        "allow": allow,
        "show": show,
        "prompt": listed(settings["prompt"]),
        "tokens": token_count(settings["tokens"]) or None,
        "require": [f"{floor.metric}={floor.least}" for floor in floors_of(settings["require"])],
        **{name: settings[name] and os.fspath(settings[name]) for name in ("tokenizer", "preprocess")},
    }


def _tensor_files(*arguments: Any) -> dict[str, Files]:
    """The files of every sample, under such names as "samples 0" and "expected 0"."""
    given, expected = sample_entries(*arguments)
    for entry in (*given, *expected):
        if not isinstance(entry, str | os.PathLike):
            raise UsageError(
                f"A sweep takes its tensors from a file, not from a {type(entry).__name__}; save them as .npz."
            )
    files, samples = {}, samples_of(given, expected)
    for index, sample in enumerate(samples):
        for argument, role, path in (("samples", "input", sample.inputs), ("expected", "output", sample.expected)):
            if isinstance(path, Path):
                files[f"{argument} {index}"] = Files.at(path)
                if role == "output" or not (sample.is_text or sample.is_picture):
                    read_tensors(path, role, ())  # a damaged one is bad usage, not a failure of every model
    return files


def _open_pool(jobs: int | None, scheduler: str | None) -> Pool:
    if scheduler is not None:
        if jobs is not None:
            raise UsageError("On a cluster, its workers decide how many checks run at once; leave out --jobs.")
        return ClusterPool(scheduler)
    if jobs is not None and jobs < 1:
        raise UsageError(f"A sweep cannot run in {jobs} processes; give it at least one.")
    return LocalPool(jobs or min(max((os.cpu_count() or 1) // 2, 1), _MOST_DEFAULT_JOBS))


@dataclass(frozen=True)
class _Subject:
    """A model with all that its checks read, as it was when the sweep came to it."""

    name: str
    files: Mapping[str, Files]
    stamps: Sequence[Any]
    fingerprint: str
    machines: frozenset[str]  # those that the fingerprint stands for

    @property
    def is_unchanged(self) -> bool:
        return self.stamps == _stamps(self.files)


def _stamps(files: Mapping[str, Files]) -> list[Any]:
    return [own.stamps() for own in files.values()]


@dataclass(eq=False)
class _Task:
    subject: _Subject
    job: Job
    future: Future[Answer] | None = None  # None while no worker has its backend
    places: Sequence[str] = ()
    attempts: int = 0
    waits_since: float = field(default_factory=time.monotonic)


@dataclass
class _Course:
    pool: Pool
    workers: Workers
    options: Mapping[str, Any]
    ledger: Ledger | None
    fresh: bool
    results: dict[tuple[str, str], Result] = field(default_factory=dict)  # by model and backend
    reused: int = 0
    _tasks: list[_Task] = field(default_factory=list)

    def run(self, models: Mapping[str, Path | None], shared: Mapping[str, Files]) -> Iterator[None]:
        """Yields whenever there may be more results. Models are read only just ahead of the workers."""
        for name, own_inputs in models.items():
            self._start(name, own_inputs, shared)
            yield from self._collect(until=2 * self.pool.width() - 1)
        yield from self._collect(until=0)

    def _start(self, name: str, own_inputs: Path | None, shared: Mapping[str, Files]) -> None:
        try:
            files = {"model": Files.of_model(name), **shared}
            if own_inputs and "samples 0" not in files and not self.options["prompt"]:
                files["samples 0"] = Files.at(own_inputs)
            files |= companion_files(name, files, self.options)
            stamps = _stamps(files)  # first, so that a change during the hashing shows
            digest = fingerprint(files, self.options, self.workers.machines) if self.ledger else ""
            subject = _Subject(name, files, stamps, digest, frozenset(self.workers.machines))
            due = [spec for spec in self.workers.specs if not self._recall(subject, spec)]
            sent: Mapping[str, Files | Parcel] = files
            if due and not self.pool.is_local:
                sent = {role: own.pack() for role, own in files.items()}
        except (UsageError, OSError, MemoryError) as error:
            self.results |= {(name, spec): unchecked(name, spec, reason(error)) for spec in self.workers.specs}
            return
        for spec in due:
            job = Job(name, spec, sent, self.options, wants_repros=bool(self.ledger), keeps_backend=self.pool.is_local)
            self._tasks.append(_Task(subject, job))

    def _recall(self, subject: _Subject, spec: str) -> bool:
        if self.ledger is None or self.fresh:
            return False
        result = self.ledger.recall(subject.name, spec, subject.fingerprint, self.workers.identities(spec))
        if result is not None:
            self.results[subject.name, spec] = result
            self.reused += 1
        return result is not None

    def _collect(self, until: int) -> Iterator[None]:
        """Takes in what is done, and waits for more while over `until` jobs are under way."""
        while True:
            is_full = len(self._tasks) > until
            if self._tasks:
                self.workers.refresh()
            for task in list(self._tasks):
                self._place(task)
            running = {task.future: task for task in self._tasks if task.future}
            if is_full and self._tasks and not running:
                time.sleep(GLANCE)
            wait(running, GLANCE if is_full and running else 0, FIRST_COMPLETED)
            for future in filter(Future.done, running):
                error = error_of(future)
                self._finish(running[future], reason(error) if error else future.result())
            yield
            if len(self._tasks) <= until:
                return

    def _place(self, task: _Task) -> None:
        """Sends a job to the workers that have its backend, and again if all of those have left."""
        able = self.workers.having(task.job.backend)
        if task.future is not None:
            if task.future.done() or set(able) & set(task.places):
                return
            task.future.cancel()
            task.future, task.waits_since = None, time.monotonic()
        if task.attempts == _MOST_ATTEMPTS:
            self._finish(task, f"Its workers died {_MOST_ATTEMPTS} times during this check.")
        elif able:
            task.future, task.places = self.pool.submit(able, perform, task.job), able
            task.attempts += 1
        elif time.monotonic() - task.waits_since > _RESTART_SECONDS:
            self._finish(task, f"No worker that has {task.job.backend} is left; start one, and run the sweep again.")

    def _finish(self, task: _Task, outcome: Answer | str) -> None:
        """The outcome is the job's answer, or the reason why there is none."""
        self._tasks.remove(task)
        subject, spec = task.subject, task.job.backend
        answer = Answer(unchecked(subject.name, spec, outcome)) if isinstance(outcome, str) else outcome
        result = answer.result if self.ledger is None else self.ledger.with_repros(answer)
        self.results[subject.name, spec] = result
        if self.ledger is not None and subject.is_unchanged and subject.machines >= self.workers.machines:
            self.ledger.record(result, spec, subject.fingerprint)
