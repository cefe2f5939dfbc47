"""The arguments that several of the API's functions share, in the forms in which people give them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, MappingView
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from numbers import Integral, Real
from typing import Any, TypeAlias

from ulpine.backends import Backend, open_backend
from ulpine.errors import UsageError
from ulpine.judge.options import Options, Progress
from ulpine.judge.results import ALLOWABLE, Floor, Metric

_ALLOW_ALIASES = {
    "bfloat16": "bf16",
    "tensorfloat32": "tf32",
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32"), "float32"),
    **dict.fromkeys(("fp16-accumulation", "f16-accumulation", "float16-accumulator"), "float16-accumulation"),
}
_RANGES: dict[Metric, tuple[float, float, str]] = {
    "top1": (0, 1, "a share from 0 to 1, as in top1=0.99"),
    "cosine": (-1, 1, "a number up to 1, as in cosine=0.999"),
    "snr": (-math.inf, math.inf, "a number of decibels, as in snr=40"),
}

Requirements: TypeAlias = str | Iterable[str] | Mapping[str, float]


def require_usable(seed: object, timeout: object, repeat: object = 1) -> None:
    if not isinstance(repeat, Integral) or int(repeat) < 1:
        raise UsageError(f"A model cannot run {repeat!r} times; repeat it at least once.")
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise UsageError(f"The seed is {seed!r}; choose a whole number that is not negative.")
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        raise UsageError(f"The timeout is {timeout!r}; give a positive number of seconds.")


def progress_for(given: Progress | None) -> Progress:
    if given and not callable(given):
        raise UsageError(f"`progress` is {given!r:.80}; give a function of the stage, the steps done and those in all.")
    return given or Options.progress


def listed(value: Any) -> list[Any]:
    """One value, several, or none. A generator such as `Path.glob` counts as several."""
    if value is None:
        return []
    is_several = isinstance(value, list | tuple | set | frozenset | Iterator | MappingView)
    return list(value) if is_several else [value]


def sample_entries(inputs: Any, samples: Any, expected: Any = None) -> tuple[list[Any], list[Any]]:
    """The inputs and the expected outputs, each as a list of samples. In `inputs`, a list is one sample's tensors."""
    if samples is None:
        return [] if inputs is None else [inputs], [] if expected is None else [expected]
    if inputs is not None:
        raise UsageError("Both `inputs` and `samples` are given; pass one of them.")
    if not (entries := listed(samples)):
        raise UsageError("`samples` is empty; give at least one, or leave it out to have inputs made.")
    return entries, listed(expected)


def backend_for(
    entry: str | Backend, timeout: float | None, *, or_dump: bool = False
) -> AbstractContextManager[Backend]:
    """A spec is opened, and closed again. A backend of the caller's stays open."""
    if isinstance(entry, str) and entry.strip().lower().startswith("dump:"):
        from ulpine.targets.dump import Dump

        if not or_dump:
            raise UsageError("A dump cannot run anything; give it to `ulpine check`, with the model that made it.")
        return nullcontext(Dump(entry))
    if isinstance(entry, str) or not hasattr(entry, "identity"):
        return closing(open_backend(entry, timeout=timeout))  # type: ignore[arg-type]  # which refuses any other type
    return nullcontext(entry)


def floors_of(require: Requirements | None) -> tuple[Floor, ...]:
    """`--require`, as "top1=0.99", a list of such, or {"top1": 0.99}."""
    entries = [f"{key}={value}" for key, value in require.items()] if isinstance(require, Mapping) else listed(require)
    return tuple(_floor(word) for entry in entries for word in str(entry).split(","))


def _floor(request: str) -> Floor:
    name, _, text = request.lower().replace(">=", "=").partition("=")
    metric = next((metric for metric in _RANGES if metric == name.strip().replace("-", "").replace("_", "")), None)
    if metric is None:
        raise UsageError(f"{request!r} cannot be required; write METRIC=VALUE with one of {', '.join(_RANGES)}.")
    low, high, words = _RANGES[metric]
    with suppress(ValueError):
        number = text.strip().removesuffix("db" if metric == "snr" else "%")
        least = float(f"{number}e-2" if metric != "snr" and "%" in text else number)
        if low <= least <= high:
            return Floor(metric, least)
    raise UsageError(f"{request!r} cannot be required; give {metric} {words}.")


def token_count(tokens: object) -> int:
    """0 for none."""
    if tokens is not None and (not isinstance(tokens, Integral) or int(tokens) < 1):
        raise UsageError(f"{tokens!r} tokens cannot be generated; ask for at least one.")
    return int(tokens or 0)


def allowed_kinds(entries: str | Iterable[str]) -> frozenset[str]:
    words = [word.strip().lower().replace("_", "-") for entry in listed(entries) for word in str(entry).split(",")]
    kinds = [_ALLOW_ALIASES.get(word, word) for word in words if word]
    for kind in kinds:
        if kind not in ALLOWABLE:
            raise UsageError(f"{kind!r} cannot be allowed; choose from {', '.join(ALLOWABLE)}.")
    return frozenset(kinds)
