"""The doctor's grid of cases by backends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ulpine.checkup.faults import Sighting
from ulpine.checkup.outcomes import STATUSES, Outcome, Status, gravest_status

if TYPE_CHECKING:
    from ulpine.report.checkup import Checkup


@dataclass(frozen=True)
class Cell:
    """One group of cases on one backend."""

    status: Status
    cases: Sequence[tuple[Outcome, int | None]]  # each with the number of the fault that it shows


@dataclass(frozen=True)
class Row:
    group: str
    cells: Sequence[Cell | None]  # for each backend

    @property
    def gravity(self) -> int:
        """Rows with findings sort first."""
        statuses = [cell.status for cell in self.cells if cell and cell.status != "unsupported"]
        return min(map(STATUSES.index, statuses), default=STATUSES.index("sound"))


def case_grids(checkup: Checkup, faults: Sequence[Sequence[Sighting]]) -> dict[str, list[Row]]:
    """The rows of each suite. Suites and rows with findings come first."""
    numbers: dict[int, int] = {}
    for number, sightings in enumerate(faults, 1):
        for sighting in sightings:
            numbers.setdefault(id(sighting.outcome), number)
    suites: dict[str, dict[str, list[Outcome]]] = {}
    for outcome in checkup.outcomes:
        suites.setdefault(outcome.suite, {}).setdefault(outcome.group, []).append(outcome)

    def cell(group: Sequence[Outcome], backend: str) -> Cell | None:
        own = [outcome for outcome in group if outcome.backend == backend]
        return Cell(gravest_status(own), [(outcome, numbers.get(id(outcome))) for outcome in own]) if own else None

    grids = {}
    for suite, groups in suites.items():
        rows = [Row(name, [cell(group, backend) for backend in checkup.backends]) for name, group in groups.items()]
        grids[suite] = sorted(rows, key=lambda row: row.gravity)
    return dict(sorted(grids.items(), key=lambda suite: suite[1][0].gravity))


def failing_cases(grids: Mapping[str, Sequence[Row]]) -> list[tuple[Outcome, int | None]]:
    """The gravest first, each with the number of the fault that it shows."""
    cells = (cell for rows in grids.values() for row in rows for cell in row.cells if cell)
    cases = (case for cell in cells for case in cell.cases if case[0].status not in ("sound", "unsupported"))
    return sorted(cases, key=lambda case: STATUSES.index(case[0].status))


def search_terms(outcome: Outcome) -> str:
    """A case is also found by its operators, since a faulty Conv fails cases that are named after other things."""
    operators = dict.fromkeys(node.place.op for node in outcome.result.nodes)
    return " ".join([outcome.suite, outcome.group, outcome.case, outcome.backend, outcome.status, *operators]).lower()
