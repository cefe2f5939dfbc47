"""What really ran, and on what: the head of every report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from ulpine.backends.protocol import Identity
from ulpine.report.page import Page, abridged, counted, first_few

Fields: TypeAlias = dict[str, list[str]]  # by label, its paragraphs

_MOST_INPUTS = 5


def identity_text(identity: Identity) -> str:
    """All of it on one line."""
    parts = (f"{identity.runtime} {identity.version}".strip(), identity.device, identity.driver, *identity.settings)
    return ", ".join(filter(None, parts))


def identity_fields(identity: Identity | None, on_cpu: Sequence[str]) -> Fields:
    if identity is None:
        return {"Ran on": ["nothing: the backend did not start"]}
    return {
        "Ran on": [identity_text(replace(identity, settings=()))],
        "Settings": ["; ".join(identity.settings)],
        "Warning": ["This is a software renderer on the CPU. No real GPU was used."] if identity.software else [],
        "On the CPU": [f"{counted(len(on_cpu), 'node')} fell back: {abridged(on_cpu)}"] if on_cpu else [],
    }


def put_fields(page: Page, fields: Fields) -> None:
    for label, texts in fields.items():
        page.field(label, texts, style="yellow" if label == "Warning" else "")


def input_lines(phrases: Sequence[str]) -> Sequence[str]:
    return first_few(phrases, _MOST_INPUTS)


def put_inputs(page: Page, phrases: Sequence[str]) -> None:
    page.field("Inputs", input_lines(phrases))
