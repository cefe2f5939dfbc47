"""Which cases the user asks for: suites, operators, or both."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING

from ulpine.checkup.suites import GRAPH_SUITES, SUITES, cases_of
from ulpine.errors import UsageError

if TYPE_CHECKING:
    from ulpine.checkup.case import Case


@dataclass(frozen=True)
class Choice:
    suites: tuple[str, ...]
    operators: tuple[str, ...] = ()  # if there are any, a case must hold one of them

    def cases(self, seed: int) -> dict[tuple[str, str], Case]:
        """By suite and name."""
        suites = (suite for suite in self.suites if suite in GRAPH_SUITES)
        cases = {(suite, case.name): case for suite in suites for case in cases_of(suite, seed) if self._takes(case)}
        if self.operators and not cases:
            raise UsageError(f"No case of {', '.join(self.suites)} has {' or '.join(self.operators)}; name others.")
        return cases

    def _takes(self, case: Case) -> bool:
        return not self.operators or any(node.op in self.operators for node in case.piece.graph.nodes)


def choice_of(entries: Iterable[str]) -> Choice:
    """Each entry holds names in any case, between commas."""
    names = {name.strip().lower() for entry in entries for name in entry.split(",")} - {""}
    suites = tuple(suite for suite in SUITES if suite in names)
    operators = tuple(map(_operator, sorted(names - set(SUITES))))
    return Choice(suites or (GRAPH_SUITES if operators else SUITES), operators)


def _operator(name: str) -> str:
    from ulpine.ops import records

    known = {op.lower(): op for _, op in records()}
    if name in known:
        return known[name]
    near = [known.get(word, word) for word in get_close_matches(name, [*SUITES, *known], 1)]
    raise UsageError(
        f"There is no suite or operator called {name!r}{f' (did you mean {near[0]}?)' if near else ''}; "
        f"choose from {', '.join(SUITES)}, or name an operator such as MatMul."
    )
