"""Each suite's own table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ulpine.checkup.outcomes import Growth, Outcome, gravest_status
from ulpine.checkup.suites import RANDOM_FALSE_ALARM
from ulpine.report.page import Page, figure

if TYPE_CHECKING:
    from ulpine.report.checkup import Checkup


def put_details(page: Page, checkup: Checkup) -> None:
    for title, used in (("devices that the doctor takes", True), ("devices that it leaves out", False)):
        # A lack of GPUs is a device that only warns.
        devices = [one for one in checkup.devices if one.used == used and (one.description or not one.warning)]
        if devices:
            _put_title(page, title)
        for device in devices:
            page.say(": ".join(filter(None, (device.description, device.reason))), lead=f"  {device.backend:19} ")
    for suite in checkup.suites:
        if outcomes := [outcome for outcome in checkup.outcomes if outcome.suite == suite]:
            _TABLES.get(suite, _put_exceptions)(page, outcomes)


def _put_title(page: Page, title: str) -> None:
    page.gap()
    page.say(title, style="bold")


def _put_grid(
    page: Page, outcomes: Sequence[Outcome], row: Callable[[Outcome], str], cell: Callable[[Sequence[Outcome]], str]
) -> None:
    backends = list(dict.fromkeys(outcome.backend for outcome in outcomes))
    cells: dict[str, dict[str, list[Outcome]]] = {}
    for outcome in outcomes:
        cells.setdefault(row(outcome), {}).setdefault(outcome.backend, []).append(outcome)
    rows = [[name, *(cell(own[b]) if b in own else "-" for b in backends)] for name, own in cells.items()]
    page.table(["", *backends], rows)


def _put_layers(page: Page, outcomes: Sequence[Outcome]) -> None:
    def cell(own: Sequence[Outcome]) -> str:
        differences = (output.max_abs for output in own[0].result.outputs)
        return f"{own[0].status} {figure(next(differences, None))}"

    _put_title(page, "layers: the verdict, and the largest difference from float64")
    _put_grid(page, outcomes, lambda outcome: outcome.case, cell)


def _put_deep(page: Page, outcomes: Sequence[Outcome]) -> None:
    for case in dict.fromkeys(outcome.case for outcome in outcomes):
        growths = {o.backend: o.growth for o in outcomes if o.case == case and o.growth}
        if growths:
            _put_title(page, f"{case}: difference from float64, absolute and relative, and each layer's own error")
            _put_stack(page, growths)
            for backend, growth in growths.items():
                page.say(growth.statement, lead=f"  {backend}: ")


def _put_stack(page: Page, growths: dict[str, Growth]) -> None:
    cells: dict[str, dict[str, str]] = {}
    for backend, growth in growths.items():
        for layer in growth.layers:
            figures = (f"{figure(value):7}" for value in (layer.absolute, layer.relative, layer.own_error))
            cells.setdefault(layer.name, {})[backend] = " ".join([*figures, layer.status.removeprefix("sound")])
    rows = [[name, *(own.get(backend, "-") for backend in growths)] for name, own in cells.items()]
    stacks = growths.values()
    rows += [
        ["first, last", *(f"{figure(growth.first)} {figure(growth.last)}" for growth in stacks)],
        ["total growth", *(_times(growth.total) for growth in stacks)],
        ["largest step", *(f"{_times(growth.largest_step)} {growth.largest_step_at}" for growth in stacks)],
        ["average step", *(_times(growth.average) for growth in stacks)],
    ]
    page.table(["", *growths], rows)


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"×{ratio:.3g}"


def _put_random(page: Page, outcomes: Sequence[Outcome]) -> None:
    def cell(own: Sequence[Outcome]) -> str:
        tests = own[0].statistics
        return own[0].status + (f", {sum(test.passes for test in tests)} of {len(tests)} tests pass" if tests else "")

    _put_title(page, f"random: right generators raise an alarm with a chance under {RANDOM_FALSE_ALARM:g} a backend")
    _put_grid(page, outcomes, lambda outcome: outcome.case, cell)


def _put_driver(page: Page, outcomes: Sequence[Outcome]) -> None:
    def cell(own: Sequence[Outcome]) -> str:
        observed = "" if own[0].result.verdict == "undecided" else own[0].result.notes[0]
        return observed if own[0].status == "sound" else f"{own[0].status} {observed}"

    _put_title(page, "driver")
    _put_grid(page, outcomes, lambda outcome: outcome.case, cell)


def _put_exceptions(page: Page, outcomes: Sequence[Outcome]) -> None:
    """For a suite with too many groups to list them all."""
    troubled = {outcome.group for outcome in outcomes if outcome.faults}
    if troubled:
        _put_title(page, f"{outcomes[0].suite}: the groups with findings")
        _put_grid(page, [o for o in outcomes if o.group in troubled], lambda outcome: outcome.group, gravest_status)


_TABLES = {"layers": _put_layers, "deep": _put_deep, "random": _put_random, "driver": _put_driver}
