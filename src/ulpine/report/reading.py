"""From a JSON report back to results."""

from __future__ import annotations

import json
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ulpine.errors import UsageError
from ulpine.judge.results import Result
from ulpine.report.document import FORMAT

_fields_of = cache(get_type_hints)


def from_json(text: str | bytes) -> tuple[Result, ...]:
    """Keys that this release does not know are skipped, and those that an older one left out take their defaults."""
    try:
        document = json.loads(text)
        if document["format"] != FORMAT:
            raise UsageError(f"The report has format {document['format']}, and this Ulpine reads {FORMAT}; upgrade it.")
        results: tuple[Result, ...] = _restored(document["results"], tuple[Result, ...])
        for result in results:
            _require_drawable(result)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise UsageError(f"This is not a whole report ({type(error).__name__}: {error}); write it again.") from error
    if not results:  # which would read as sound
        raise UsageError("The report holds no results; write it again.")
    return results


def _require_drawable(result: Result) -> None:
    indices = {node.place.index for node in result.nodes}
    for finding in result.findings:
        if not all(len(link) == 2 and link[0] < link[1] and indices.issuperset(link) for link in finding.links):
            raise ValueError("a finding's links do not lead from one node to a later one")
        for errors in finding.maps:
            if not errors.rows or len(errors.axes) > 2 or not set(errors.axes) <= set(range(len(errors.shape))):
                raise ValueError("a finding's map does not fit its tensor")


def _restored(value: Any, kind: Any) -> Any:
    """The inverse of `document.plain`, for a value of this type."""
    form, parts = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        entries = _of_type(value, dict)
        return kind(
            **{name: _restored(entries[name], own) for name, own in _fields_of(kind).items() if name in entries}
        )
    if form in (UnionType, Union):  # always X | None
        return None if value is None else _restored(value, parts[0])
    if form is tuple:  # always of one type
        return tuple(_restored(element, parts[0]) for element in _of_type(value, list))
    if form is Literal:
        if value not in parts:
            raise ValueError(f"{value!r} is none of {', '.join(parts)}")
        return value
    return float(value) if kind is float else _of_type(value, kind)


def _of_type(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{type(value).__name__} in place of {kind.__name__}")
    return value
