"""The process in which an audited script runs. It imports nothing heavy before the script has imported PyTorch, since a
script may first set variables that NumPy and PyTorch read as they load."""

from __future__ import annotations

import json
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ulpine.errors import UsageError

if TYPE_CHECKING:
    from ulpine.targets.pytorch.session import Session


class _LastStep(SystemExit):
    """Unwinds the program as `sys.exit()` does."""


class _AfterImport(MetaPathFinder):
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._is_seeking = name, then, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        if name != self._name or self._is_seeking:
            return None
        self._is_seeking = True
        spec: Any = find_spec(name)
        self._is_seeking = False
        load = spec.loader.exec_module

        def load_and_go_on(module: Any) -> None:
            load(module)
            sys.meta_path.remove(self)
            self._then()

        spec.loader.exec_module = load_and_go_on
        return spec


class _Run:
    def __init__(self, request: dict[str, Any]) -> None:
        self._request, self._folder, self._process = request, Path(request["folder"]), os.getpid()
        self._session: Session | None = None

    def start(self) -> None:
        own, sys.path[:] = sys.path[:], sys.path[1:]  # a file beside the script must not stand in for a library
        try:
            from ulpine.api.auditing import started
            from ulpine.judge.options import Options

            request = self._request
            options = Options(allow=frozenset(request["allow"]), out=request["out"] and Path(request["out"]))
            steps = range(*request["steps"])
            self._session = started(request["program"], steps, options, on_finding=self._save, on_last_step=self._end)
        except UsageError as error:
            self.refuse(str(error))
        finally:
            sys.path[:] = own
        self._save()

    def refuse(self, why: str) -> None:
        (self._folder / "refusal").write_text(why, encoding="utf-8")
        os._exit(1)

    def _save(self, is_final: bool = False) -> None:
        from ulpine.api.targets import replacing
        from ulpine.report.summary import Report

        if self._session:
            result = self._session.result(steps_are_owed=self._request["steps_are_owed"], is_final=is_final)
            with replacing(self._folder / "report.json") as file:
                file.write(Report((result,)).to_json().encode())

    def _end(self) -> None:
        self._save(is_final=True)
        (self._folder / "complete").touch()
        if not self._request["keep_running"]:
            raise _LastStep

    def finish(self) -> None:
        if self._session and os.getpid() == self._process:
            self._session.stop()
            self._save(is_final=True)
            (self._folder / "complete").touch()


def main() -> None:
    request = json.loads(sys.argv[1])
    program, run = request["program"], _Run(request)
    sys.argv[:2] = [program]
    sys.path.insert(0, str(Path.cwd() if request["is_module"] else Path(program).resolve().parent))
    sys.meta_path.insert(0, _AfterImport("torch", run.start))
    # As Python does it: `runpy`'s public functions would take the module away before the program's exit handlers run.
    module = sys.modules["__main__"] = ModuleType("__main__")
    try:
        if not request["is_module"]:
            vars(module).update(__file__=(path := str(Path(program).absolute())), __cached__=None)
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
        elif _is_module(program):
            runpy._run_module_as_main(program)  # type: ignore[attr-defined]
        else:
            run.refuse(f"There is no module {program}.")
    except _LastStep:
        Path(request["folder"], "ended").touch()
    except Exception as error:  # shown as Python shows it, without the frames that started the program
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__spec__") in (__spec__, runpy.__spec__):
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        sys.exit(1)
    finally:
        run.finish()


def _is_module(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ValueError:
        return False
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return False


if __name__ == "__main__":
    main()
