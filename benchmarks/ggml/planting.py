"""A worker whose llama.cpp has a fault. It spoils a node's result in the device's memory, and the run goes on from it.

The fault is in the environment variable below: the operator, the tensor's name, the damage, and when it shows.
"""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from ulpine.targets.ggml import binding, launch, runtime, tracer, worker

VARIABLE = "ULPINE_PLANTED_IN_GGML"


def _nan(x):
    x.flat[x.size // 3] = np.nan


def _one_element(x):
    x.flat[x.size // 2] += np.abs(x).max() / 4


def _tail(x):
    x[..., -3:] = 0


def _reversed(x):
    x[...] = x[..., ::-1].copy()


def _noise(x):
    x += (0.03 * x.std() * np.random.default_rng(0).standard_normal(x.shape)).astype(x.dtype)


DAMAGE = {
    **{f"×{factor}": lambda x, factor=factor: np.multiply(x, factor, out=x) for factor in (0.99, 1.0005, 1.01, 2)},
    "offset": lambda x: np.add(x, np.abs(x).max() / 200, out=x),
    "shifted": lambda x: np.copyto(x, np.roll(x, 1, -1)),
    "nan": _nan,
    "one element": _one_element,
    "tail": _tail,
    "reversed": _reversed,
    "noise": _noise,
    "crash": lambda x: os.abort(),
}


@contextmanager
def planted(op, name, damage, when="always"):
    """`when`: "always"; "in the model", but not in a replay; "fused", only where the nodes before are not stopped at;
    or "afterwards", once the node has been read, as a later write out of bounds would."""
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    variables = {VARIABLE: json.dumps([op, name, damage, when]), "PYTHONPATH": path.rstrip(os.pathsep)}
    with mock.patch.dict(os.environ, variables), mock.patch.object(runtime, "JOB", f"{__name__}:serve"):
        yield


def serve(*arguments):
    op, name, damage, when = json.loads(os.environ[VARIABLE])

    def spoilt(raw, type, ne, nb):
        DAMAGE[damage](np.ndarray(list(ne)[::-1], type[0] + str(int(type[1:]) // 8), raw, 0, list(nb)[::-1]))
        return raw

    class Tracer(tracer.Tracer):
        def __init__(self, library, script, *others):
            super().__init__(library, script, *others)
            self.is_heard, self.callback = self.callback is not None, tracer._CALLBACK(self.visit)

        def visit(self, tensor, is_asking, _):
            fields, library = tensor[0], self._library
            is_it = library.text("ggml_op_desc", tensor) == op and fields.name.decode() == name
            is_it &= not (when == "fused" and self._script.traced)
            if is_asking:
                self.is_wanted = self.is_heard and self._visit(tensor, True, None)
                return self.is_wanted or is_it
            if self.is_wanted and when == "afterwards":
                self._visit(tensor, False, None)
            if is_it:
                type = library.text("ggml_type_name", fields.type)
                library.write(tensor, spoilt(library.read(tensor), type, fields.ne, fields.nb))
            if self.is_wanted and when != "afterwards":
                self._visit(tensor, False, None)
            return True

    def run(self, device, tensors, data, run=binding.Library.run):
        raws, nodes = run(self, device, tensors, data), [entry for entry in tensors if entry["op"]]
        for entry, index in ((entry, index) for index, entry in enumerate(tensors) if entry["op"] == op):
            if when == "always" or (when == "fused" and len(nodes) > 1):
                is_it = entry["name"].partition("@")[0].partition("#")[0] == name
                is_it and spoilt(raws.get(index, np.zeros(2**20, np.uint8)), entry["type"], entry["ne"], entry["nb"])
        return raws

    with mock.patch.object(worker, "Tracer", Tracer), mock.patch.object(binding.Library, "run", run):
        launch.serve(*arguments)
