"""`command:PROGRAM {model} {inputs} {outputs}`: any program that can read a model and two .npz files."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulpine.backends.adapters.base import Adapter, Built, script_of
from ulpine.backends.endings import ending, is_crash
from ulpine.backends.protocol import Identity
from ulpine.backends.spec import Spec
from ulpine.errors import BackendError, CrashError, UsageError

if TYPE_CHECKING:
    from ulpine.graph.model import Graph
    from ulpine.graph.save import WeightStore
    from ulpine.ops.record import Value

_EXAMPLE = "command:PROGRAM {model} {inputs} {outputs}"


def run_program(words: list[str], model: str, feed: dict[str, Any], scratch: str | None = None) -> dict[str, Any]:
    import re
    import subprocess
    import tempfile
    import zipfile
    from pathlib import Path

    import numpy as np

    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        paths = {"model": model, "inputs": str(Path(folder, "inputs.npz")), "outputs": str(Path(folder, "outputs.npz"))}
        # `numpy.savez` takes names as keywords, so it cannot write a tensor called "file".
        with zipfile.ZipFile(paths["inputs"], "w") as archive:
            for name, value in feed.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, value, allow_pickle=False)
        subprocess.run([re.sub("{(model|inputs|outputs)}", lambda m: paths[m[1]], word) for word in words], check=True)
        with zipfile.ZipFile(paths["outputs"]) as archive:
            read = np.lib.format.read_array
            return {name.removesuffix(".npy"): read(archive.open(name)) for name in archive.namelist()}


def split(line: str, *, windows: bool = os.name == "nt") -> list[str]:
    """Quotes group words. On Windows a backslash belongs to a path; elsewhere it escapes, as in a shell."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if windows:
        lexer.escape = ""
        lexer.quotes = '"'
    try:
        return list(lexer)
    except ValueError as error:
        raise UsageError(f"The command {line!r} cannot be split into words ({error}); check its quotes.") from None


@dataclass(frozen=True)
class _Job:
    model: Path
    scratch: Path
    outputs: Mapping[str, Any]  # the declared type of each, if it is known


class Command(Adapter):
    keeps_state = False

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._words = split(spec.device)
        if not self._words:
            raise UsageError(f"The backend `command` needs a program; write {_EXAMPLE}.")
        if "{outputs}" not in spec.device:
            raise UsageError(f"The command does not say where {{outputs}} goes; write {_EXAMPLE}.")
        program = shutil.which(os.path.expanduser(self._words[0]))  # noqa: PTH111 (Path would drop a leading "./")
        if program is None:
            raise UsageError(f"The program {self._words[0]!r} is missing or not executable; give its full path.")
        self._words[0] = str(Path(program).absolute())

    def stage(self, graph: Graph, store: WeightStore) -> _Job:
        from ulpine.graph.save import with_typed_outputs

        graph = with_typed_outputs(graph)
        return _Job(store.whole_file_of(graph), store.folder, {port.name: port.dtype for port in graph.outputs})

    def start(self) -> Identity:
        return Identity("command", "", self.spec.device)

    def build(self, model: _Job) -> Built:
        return Built(partial(self._run, model))

    def _run(self, job: _Job, feed: Mapping[str, Value]) -> dict[str, Value]:
        import zipfile

        stored = {name: _to_file(name, value) for name, value in feed.items()}
        program = Path(self._words[0]).name
        try:
            results = run_program(self._words, str(job.model), stored, str(job.scratch))
        except subprocess.CalledProcessError as error:
            failure = CrashError if is_crash(error.returncode) else BackendError
            raise failure(f"{program} {ending(error.returncode)}") from None
        except FileNotFoundError as error:
            if Path(error.filename or "").name != "outputs.npz":
                raise
            raise BackendError(f"{program} ended without writing {{outputs}}") from None
        except (zipfile.BadZipFile, ValueError) as error:
            raise BackendError(f"what {program} wrote to {{outputs}} is not a .npz of plain arrays: {error}") from None
        if not results.keys() & job.outputs.keys():
            wanted = next(iter(job.outputs), "")
            raise BackendError(
                f"{program} wrote {sorted(results)[:5]}; name each array as its output, such as {wanted!r}"
            )
        return {name: as_declared(results[name], dtype) for name, dtype in job.outputs.items() if name in results}

    def script(self) -> str:
        return script_of([run_program], [f"return run_program({self._words!r}, str(model_path), dict(feed))"])


def _to_file(name: str, value: Value) -> Value:
    """A .npy file holds strings as Unicode, and the types that NumPy lacks as float32, which holds them exactly."""
    import numpy as np

    from ulpine.numerics.narrow import is_narrow

    if not isinstance(value, np.ndarray):
        raise BackendError(f"the input {name!r} is not a tensor, and a .npz file holds nothing else")
    if is_narrow(value.dtype):
        value = value.astype(np.float32)
    return np.asarray(value, str if value.dtype.kind == "O" else None, order="C")


def as_declared(value: Value, declared: Any) -> Value:
    """The file's type is the program's choice, and says nothing of the runtime: scripts often write 64 bits."""
    import numpy as np

    from ulpine.numerics.formats import is_float

    if value.dtype.kind in "SU":
        return value.astype(str).astype(object)
    value = value.astype(value.dtype.newbyteorder("="), copy=False)
    if declared is None or declared.kind == "O" or value.dtype == declared or value.dtype.kind not in "biuf":
        return value
    with np.errstate(all="ignore"):
        converted = value.astype(declared)
    # Any other rounding would hide what the program really computed, such as 2.5 for an integer or an 8-bit code.
    is_storing = value.dtype.kind == "f" and is_float(declared) and declared.itemsize > 1
    return converted if is_storing or np.array_equal(converted, value, equal_nan=True) else value
