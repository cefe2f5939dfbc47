"""`ulpine.audit`, and the references of custom operators."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from ulpine.api.arguments import allowed_kinds
from ulpine.api.targets import require_folder
from ulpine.errors import UsageError
from ulpine.judge.options import Options
from ulpine.judge.results import Finding
from ulpine.paths import user_path
from ulpine.report.summary import Report

if TYPE_CHECKING:
    from ulpine.targets.pytorch.session import Session

Function = TypeVar("Function", bound=Callable[..., Any])
_OLDEST = 2, 11


def audit(
    *,
    steps: str | range | None = None,
    allow: str | Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    name: str = "",
) -> Audit:
    """Judges the PyTorch code in a `with` block, eager or compiled. Afterwards, `report` has the verdict.

    Args:
        steps: the optimiser steps to judge, as "A:B" or a range, from 0 within the block. By default, all of it.
        allow: kinds of `imprecise` finding that leave the exit code alone, such as "tf32".
        out: a folder for repros. Without it none are written.
        name: what the report calls the program. By default, the name of the caller's file.
    """
    _require_torch()
    folder = None if out is None else require_folder(user_path(out)).absolute()
    name = name or Path(sys._getframe(1).f_code.co_filename).name
    return Audit(name, None if steps is None else steps_of(steps), Options(allow=allowed_kinds(allow), out=folder))


class Audit:
    def __init__(self, name: str, steps: range | None, options: Options) -> None:
        self._name, self._steps, self._options = name, steps, options
        self._session: Session | None = None
        self._report: Report | None = None

    def __enter__(self) -> Audit:
        if self._session is not None:
            raise UsageError("This audit has been used; call ulpine.audit() again for another block.")
        self._session = started(self._name, self._steps, self._options)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        assert self._session
        self._session.stop()
        is_failure = error is not None and not (isinstance(error, SystemExit) and not error.code)
        failures = [failure(f"raised {error!r:.300}")] if is_failure else []
        self._report = Report((self._session.result(*failures, steps_are_owed=self._steps is not None),))

    @property
    def report(self) -> Report:
        if self._report is None:
            raise UsageError("The report is made when the `with` block ends; read it after the block.")
        return self._report


def register_reference(op: Any, reference: Function | None = None) -> Any:
    """Gives a custom operator or a Triton kernel the function that it is judged against. Also a decorator.

    Args:
        op: the operator or the kernel, or an operator's name such as "mylib::blend".
        reference: takes the same arguments, and computes the same with PyTorch's own operators. It returns what the
            operator returns, and overwrites what that overwrites. Its allowance is derived from its steps.
    """
    if reference is None:
        return lambda function: register_reference(op, function)
    _require_torch()
    from ulpine.targets.pytorch.custom import register

    register(op, reference)
    return reference


def started(name: str, steps: range | None, options: Options, **callbacks: Callable[[], None]) -> Session:
    _require_torch()
    try:
        from ulpine.targets.pytorch.journal import Journal
        from ulpine.targets.pytorch.session import Session

        journal = Journal(name, options, callbacks.pop("on_finding", lambda: None))
        session = Session(journal, steps, **callbacks)
        session.start()
    except (ImportError, AttributeError) as error:
        version = sys.modules["torch"].__version__
        raise UsageError(f"PyTorch {version} lacks what an audit needs ({error}); upgrade Ulpine.") from error
    return session


def _require_torch() -> None:
    try:
        import torch
    except ImportError as error:
        raise UsageError(f"An audit needs PyTorch, which cannot be imported ({error}); install it.") from error
    if torch.__version__ < _OLDEST:
        raise UsageError(f"An audit needs PyTorch {_OLDEST[0]}.{_OLDEST[1]} or later, and this is {torch.__version__}.")


def failure(how: str) -> Finding:
    return Finding("undecided", "unchecked", (), f"the program {how}, so only what ran until then was judged")


def steps_of(steps: str | range) -> range:
    if isinstance(steps, str) and (match := re.fullmatch(r"\s*([0-9]{0,18}):([0-9]{1,18})\s*", steps)):
        steps = range(int(match[1] or 0), int(match[2]))
    if not isinstance(steps, range) or not steps or steps.step != 1 or steps.start < 0:
        raise UsageError(f"{steps!r} names no steps; give A:B, which counts from 0 and leaves out B, such as 90:92.")
    return steps
