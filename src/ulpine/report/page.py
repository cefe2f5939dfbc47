"""Laying out text for a terminal. Whatever is put on a page stays text: it cannot move the cursor or start a line."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

_COLOURS = {"red": "1;31", "green": "1;32", "yellow": "1;33", "bold": "1", "dim": "2"}
_LABEL_WIDTH = 12
_GAP = "  "
_LEAST_ROOM = 8  # for a table's first column, however wide the others are


def printable(text: str) -> str:
    """The text with its control characters spelt out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def abridged(items: Sequence[str], most: int = 4, gap: str = ", ") -> str:
    if len(items) <= most + 1:
        return gap.join(items)
    return f"{gap.join(items[:most])} and {len(items) - most:,} more"


def first_few(lines: Sequence[str], most: int) -> Sequence[str]:
    return lines if len(lines) <= most + 1 else [*lines[:most], f"and {len(lines) - most:,} more"]


def joined(items: Sequence[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def figure(value: float | None, form: str = ".1e") -> str:
    if value is None:
        return "-"
    return "0" if value == 0 and form.endswith("e") else format(value, form)


def tensor_text(dtype: str, shape: Sequence[int] | None) -> str:
    return dtype if shape is None else f"{dtype}[{', '.join(map(str, shape))}]"


class Page:
    def __init__(self, width: int, colour: bool) -> None:
        self._width = max(width, 40)
        self._colour = colour
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._lines).rstrip()

    def gap(self) -> None:
        if self._lines and self._lines[-1]:
            self._lines.append("")

    def say(self, text: str, *, lead: str = "", style: str = "", wrap: bool = True) -> None:
        """A paragraph whose later lines align under its first. Names and paths stay whole, to be copied."""
        lines = [lead + printable(text)]
        if wrap and len(lines[0]) > self._width:
            lines = textwrap.wrap(
                printable(text),
                self._width,
                initial_indent=lead,
                subsequent_indent=" " * len(lead),
                break_long_words=False,
                break_on_hyphens=False,
            )
        self._lines += [self._styled(line.rstrip(), style) for line in lines]

    def field(self, label: str, texts: Iterable[str], *, style: str = "", wrap: bool = True) -> None:
        """A label beside its paragraphs, or nothing if there are none."""
        for index, text in enumerate(filter(None, texts)):
            self.say(text, lead=_GAP + ("" if index else label).ljust(_LABEL_WIDTH), style=style, wrap=wrap)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]], styles: Sequence[str] = ()) -> None:
        """Leaves out empty columns. The last may run past the edge, so it is the place for long names.

        A row of one cell is a heading, and a first cell that is too wide gets a line of its own.
        """
        body = [row for row in rows if len(row) > 1]
        kept = [column for column in range(1, len(header)) if any(row[column] not in ("", "-") for row in body)]
        widths = {column: max(len(printable(row[column])) for row in (header, *body)) for column in kept}
        room = max(self._width - sum(width + len(_GAP) for width in widths.values()) - len(_GAP), _LEAST_ROOM)
        first_width = max((len(printable(row[0])) for row in (header, *body) if len(row[0]) <= room), default=0)
        for row, style in zip((header, *rows), ("dim", *(styles or [""] * len(rows))), strict=True):
            first = printable(row[0])
            if len(row) == 1 or len(first) > first_width:
                self.say(first, lead=_GAP, style=style, wrap=False)
                first = ""
            if len(row) > 1:
                cells = [printable(row[column]).ljust(widths[column]) for column in kept]
                cells = [first.ljust(first_width), *cells] if first_width else cells
                self.say(_GAP.join(cells), lead=_GAP, style=style, wrap=False)

    def _styled(self, line: str, style: str) -> str:
        return f"\x1b[{_COLOURS[style]}m{line}\x1b[0m" if self._colour and style else line
