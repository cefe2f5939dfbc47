"""`burn[@VERSION][:BACKEND]`: Burn's importer turns the model into Rust, and the user's cargo builds that."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulpine.backends.adapters.base import Adapter, Built, release_of, script_of
from ulpine.backends.adapters.burn_builds import BACKENDS, IMPORTER, OLDEST, Workshop, releases
from ulpine.backends.adapters.burn_project import main_source, manifest, run_program, run_project
from ulpine.backends.adapters.command import as_declared
from ulpine.backends.endings import ending, is_crash
from ulpine.backends.protocol import Identity
from ulpine.backends.spec import Spec
from ulpine.errors import BackendError, CrashError, UnsupportedError, UsageError

if TYPE_CHECKING:
    from ulpine.graph.model import Graph
    from ulpine.graph.save import WeightStore
    from ulpine.ops.record import Value

_NEWEST = "0.22.1"  # that the template is known to fit
_PROCESSORS = ("flex", "ndarray")


@dataclass(frozen=True)
class _Job:
    program: Path
    folder: Path  # with the weights
    inputs: list[str]
    outputs: list[tuple[str, Any, bool]]  # the name, the declared type, and whether it is a scalar


class Burn(Adapter):
    keeps_state = False
    starts_programs = True
    fetches_releases = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        spec.allow_only()
        release = (*release_of(_NEWEST if spec.version in ("", "0") else spec.version), 0)[:3]  # "0" stands for any
        if len(release) < 3 or release < (0, OLDEST):
            raise UsageError(f"Ulpine builds Burn from 0.{OLDEST}.0 on; name such a release, as in burn@{_NEWEST}.")
        backend = spec.device or ("flex" if release[1] > OLDEST else "ndarray")
        if backend not in BACKENDS:
            raise UsageError(f"Burn has no backend {backend!r}; choose from {', '.join(BACKENDS)}.")
        self._workshop = Workshop(".".join(map(str, release)), backend)

    def releases(self, between: tuple[str, str] | None) -> list[str]:
        return releases()

    def prepare(self) -> None:
        self._workshop.prepare()

    def stage(self, graph: Graph, store: WeightStore) -> _Job:
        """The program is compiled here, outside the worker's time limit: a slow compiler is no hang of Burn's."""
        from ulpine.graph.save import with_typed_outputs

        graph = with_typed_outputs(graph)
        outputs = [(port.name, port.dtype, port.shape == ()) for port in graph.outputs]
        folder = Path(tempfile.mkdtemp(dir=store.folder))
        program = self._workshop.program(store.whole_file_of(graph), folder, len(graph.inputs), len(outputs))
        return _Job(program, folder, [port.name for port in graph.inputs], outputs)

    def start(self) -> Identity:
        workshop = self._workshop
        return Identity("burn", workshop.version, workshop.backend, shader=workshop.backend not in _PROCESSORS)

    def build(self, model: _Job) -> Built:
        run = partial(_run, model)
        weakref.finalize(run, shutil.rmtree, model.folder, ignore_errors=True)
        return Built(run)

    def script(self) -> str:
        raise UnsupportedError("Burn builds a program for each model, so its script needs the model")

    def script_for(self, graph: Graph) -> str:
        from ulpine.graph.save import with_typed_outputs

        setup = {
            "importer": self._workshop.importer_dependencies,
            "importer_source": IMPORTER,
            "dependencies": self._workshop.dependencies(),
            "prelude": self._workshop.prelude,
            "inputs": [port.name for port in graph.inputs],
            "outputs": [(port.name, port.shape == ()) for port in with_typed_outputs(graph).outputs],
        }
        functions = (manifest, main_source, run_program, run_project)
        return script_of(functions, [f"return run_project(model_path, feed, {setup!r})"])


def _run(job: _Job, feed: Mapping[str, Value]) -> dict[str, Value]:
    inputs = [feed[name] for name in job.inputs]
    try:
        results = run_program([str(job.program)], job.folder, inputs, len(job.outputs))
    except subprocess.CalledProcessError as error:
        failure = CrashError if is_crash(error.returncode) else BackendError
        raise failure(f"Burn's program {ending(error.returncode)}") from None
    except (AttributeError, ValueError) as error:
        raise UnsupportedError(f"Burn takes only tensors of numbers ({error})") from None
    # Burn has no tensor without an axis.
    named = zip(job.outputs, results, strict=True)
    return {
        name: as_declared(x.reshape(()) if scalar and x.size == 1 else x, dtype) for (name, dtype, scalar), x in named
    }
