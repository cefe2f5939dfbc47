"""Filling in the templates. Every value is escaped, and the page may neither load nor send anything."""

from __future__ import annotations

import base64
import hashlib
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from ulpine.checkup.faults import distinct_faults
from ulpine.report import checkup_text, comparison, samples, setting, tables, wording
from ulpine.report.html.depth import depth_chart
from ulpine.report.html.figures import heat_map, neighbourhood
from ulpine.report.html.grid import case_grids, failing_cases, search_terms
from ulpine.report.html.nodes import shown_nodes
from ulpine.report.html.series import samples_chart, tokens_chart
from ulpine.report.page import counted, printable, tensor_text
from ulpine.version import __version__

if TYPE_CHECKING:
    from ulpine.report.checkup import Checkup
    from ulpine.report.summary import Report


def check_page(report: Report) -> str:
    return _filled("check.html", report=report, backends=list(dict.fromkeys(r.backend for r in report.results)))


def doctor_page(checkup: Checkup) -> str:
    faults = distinct_faults(checkup.outcomes)
    return _filled("doctor.html", checkup=checkup, faults=faults, grids=case_grids(checkup, faults))


def for_notebook(page: str) -> str:
    """In a frame of its own, the page and the notebook cannot restyle or script each other."""
    frame = Markup(
        '<div style="height: 640px; resize: vertical; overflow: hidden">'
        '<iframe title="Ulpine report" sandbox="allow-scripts" style="width: 100%; height: 100%; border: 0" '
        'srcdoc="{}"></iframe></div>'
    )
    return str(frame.format(page))


def _filled(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_spelt_out,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = environment.get_template("report.js").render()
    environment.globals |= {
        "version": __version__,
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **{
            module.__name__.rpartition(".")[2]: module
            for module in (checkup_text, comparison, samples, setting, tables, wording)
        },
        **{helper.__name__: helper for helper in (counted, tensor_text, depth_chart, heat_map, neighbourhood)},
        **{
            helper.__name__: helper
            for helper in (shown_nodes, failing_cases, search_terms, samples_chart, tokens_chart)
        },
    }
    return environment


def _spelt_out(value: Any) -> Any:
    """Control characters could hide part of a name, or turn the text around it backwards."""
    return printable(value) if type(value) is str else value
