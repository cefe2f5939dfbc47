"""The suites of graphs. Adding one is a module with `cases(seed)`, and a line in `GRAPH_SUITES`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ulpine.checkup.case import Case

# Each is a module of this package, imported when it runs so that `--help` can list them quickly.
GRAPH_SUITES = ("layers", "deep", "operators", "gradients", "random")
SUITES = ("devices", *GRAPH_SUITES, "driver")

# A bound on the chance that right generators fail the random suite: the sum over its own tests and the judge's.
RANDOM_FALSE_ALARM = 1e-7


def cases_of(suite: str, seed: int) -> list[Case]:
    return list(import_module(f"{__name__}.{suite}").cases(seed))
