"""The forms in which a command hands over its report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ulpine.cli import console
from ulpine.errors import UsageError

if TYPE_CHECKING:
    from ulpine.report.bisection import Bisection
    from ulpine.report.checkup import Checkup
    from ulpine.report.inspection import Inspection
    from ulpine.report.summary import Report

DEFAULT_OUT = Path("ulpine-out")
_STANDARD_OUTPUT = Path("-")


@dataclass(frozen=True)
class _Form:
    endings: tuple[str, ...]
    opening: bytes  # with which every report of this form begins


# By option. A report has a method `to_OPTION` for each.
_FORMS = {
    "json": _Form((".json",), b'{\n "format"'),
    "html": _Form((".html", ".htm"), b"<!doctype html>\n<!-- Ulpine"),
    "markdown": _Form((".md",), b"## Ulpine"),
}


class Outputs:
    def __init__(self, sources: Sequence[str | Path | None], **requests: Path | None) -> None:
        """Tries each file now, so that no work is lost to it later. `sources` are the files that the work reads."""
        from ulpine.api.targets import real_path, require_target

        asked = {option: target for option, target in requests.items() if target is not None}
        if len({real_path(target) for target in asked.values()}) < len(asked):
            raise UsageError(f"Two of --{', --'.join(asked)} name the same place; give each its own.")
        self._printed = next((option for option, target in asked.items() if target == _STANDARD_OUTPUT), None)
        self._files = {option: target for option, target in asked.items() if option != self._printed}
        for option, target in self._files.items():
            require_target(target, sources)
            _refuse_other_content(option, target)

    def deliver(self, report: Report | Checkup | Bisection | Inspection, text: str) -> None:
        from ulpine.api.targets import replacing

        try:
            console.show(_rendered(report, self._printed).rstrip() if self._printed else text)
        finally:
            for option, target in self._files.items():
                with replacing(target) as file:
                    file.write(_rendered(report, option))


def _rendered(report: object, option: str) -> bytes:
    """UTF-8 whatever the console's encoding. A path may hold bytes that are not."""
    text: str = getattr(report, f"to_{option}")()
    return text.encode(errors="backslashreplace")


def _refuse_other_content(option: str, target: Path) -> None:
    """`--json *.onnx`, or a slip that names a model's data file, must not cost that file."""
    form = _FORMS[option]
    if target.is_file() and target.suffix.lower() not in form.endings:
        with target.open("rb") as file:
            if not form.opening.startswith(file.read(len(form.opening))):
                raise UsageError(
                    f"{target} exists and is not a report; "
                    f"give --{option} a new name, or one ending in {form.endings[0]}."
                )


def default_out() -> Path | None:
    """A folder that nobody asked for is no reason to refuse the check."""
    from ulpine.api.targets import require_folder

    try:
        return require_folder(DEFAULT_OUT)
    except UsageError:
        console.warn(f"{DEFAULT_OUT} cannot be written here, so repros are not kept; choose a place with --out.")
        return None
