"""Ulpine: did this backend compute my neural network right, and if not, where and why?"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from ulpine.version import __version__ as __version__

if TYPE_CHECKING:
    from ulpine.api.auditing import audit, register_reference
    from ulpine.api.bisecting import bisect
    from ulpine.api.checking import check
    from ulpine.api.comparing import compare
    from ulpine.api.doctoring import doctor
    from ulpine.api.exporting import export_web
    from ulpine.api.exposing import expose
    from ulpine.api.gradients import gradient
    from ulpine.api.inspecting import inspect
    from ulpine.api.session import Session
    from ulpine.backends.protocol import Backend
    from ulpine.errors import BackendError, UlpineError, UsageError
    from ulpine.judge.results import Finding, Result
    from ulpine.report.bisection import Bisection
    from ulpine.report.checkup import Checkup
    from ulpine.report.inspection import Inspection
    from ulpine.report.summary import Report
    from ulpine.sweeps.course import sweep
    from ulpine.testing import assert_sound

__all__ = [
    "Backend",
    "BackendError",
    "Bisection",
    "Checkup",
    "Finding",
    "Inspection",
    "Report",
    "Result",
    "Session",
    "UlpineError",
    "UsageError",
    "assert_sound",
    "audit",
    "bisect",
    "check",
    "compare",
    "doctor",
    "export_web",
    "expose",
    "gradient",
    "inspect",
    "register_reference",
    "sweep",
]

# Each name is imported when first used, so that the command line starts quickly.
_HOMES = {
    **dict.fromkeys(("audit", "register_reference"), "api.auditing"),
    "check": "api.checking",
    "compare": "api.comparing",
    "doctor": "api.doctoring",
    "export_web": "api.exporting",
    "expose": "api.exposing",
    "gradient": "api.gradients",
    "bisect": "api.bisecting",
    "inspect": "api.inspecting",
    "sweep": "sweeps.course",
    "assert_sound": "testing",
    "Session": "api.session",
    "Bisection": "report.bisection",
    "Inspection": "report.inspection",
    "Checkup": "report.checkup",
    "Report": "report.summary",
    "Backend": "backends.protocol",
    **dict.fromkeys(("Finding", "Result"), "judge.results"),
    **dict.fromkeys(("BackendError", "UlpineError", "UsageError"), "errors"),
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'ulpine' has no attribute {name!r}")
        return getattr(import_module(f"ulpine.{_HOMES[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]
