"""`ulpine.bisect`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from ulpine.api.arguments import progress_for, require_usable, sample_entries
from ulpine.backends import published_versions
from ulpine.backends.adapters import adapter_for
from ulpine.backends.spec import parse
from ulpine.bisection.search import search
from ulpine.bisection.trial import Evidence, gather
from ulpine.errors import UsageError
from ulpine.graph.given import Given
from ulpine.graph.load import ModelSource, load_model
from ulpine.graph.samples import samples_of
from ulpine.graph.sizes import Shapes
from ulpine.judge.options import Options, Progress
from ulpine.report.bisection import Bisection
from ulpine.targets.onnx.course import Course


def bisect(
    model: ModelSource,
    on: str,
    *,
    good: str,
    bad: str,
    inputs: Given | None = None,
    samples: Iterable[Given] | str | os.PathLike[str] | None = None,
    shapes: Shapes | None = None,
    seed: int = 0,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> Bisection:
    """Finds the release of the backend at which the verdict changes. Raises `UsageError` if an end is not as named.

    `good` may be the newer release, to find a fix. The other arguments are those of `check`.
    """
    spec = parse(on)
    if spec.version:
        raise UsageError(f"{on} names a release; leave out @{spec.version}, and give releases as --good and --bad.")
    if _version(good) == _version(bad):
        raise UsageError(f"{good} is given as both the good release and the bad one; name two releases.")
    good, bad = str(_version(good)), str(_version(bad))
    adapter_for(replace(spec, version=good))
    require_usable(seed, timeout)
    graph = load_model(model)
    course = Course(graph, samples_of(*sample_entries(inputs, samples)), shapes, Options(seed=seed))

    def check(version: str) -> Evidence:
        return gather(str(replace(spec, version=version)), course, timeout)

    def listing() -> list[str]:
        older, newer = sorted((good, bad), key=Version)
        published = published_versions(on, between=(older, newer))
        return [version for version in published if Version(older) < Version(version) < Version(newer)]

    change = search(good, bad, check, listing, progress_for(progress))
    return Bisection(**vars(change), model=graph.name, backend=str(spec))


def _version(text: object) -> Version:
    if not isinstance(text, str):  # the number 1.20 would become release 1.2
        raise UsageError(f"{text!r} is not a version; give one as text, such as '1.20.1'.")
    try:
        return Version(text)
    except InvalidVersion:
        raise UsageError(f"{text!r} is not a version; write one such as 1.20.1.") from None
