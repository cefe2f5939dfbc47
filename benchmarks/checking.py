"""Times `ulpine check` beside Polygraphy, as whole processes with default settings, all on `onnxruntime`.

    python -m benchmarks.checking [--polygraphy PATH] [--runs N] [PART...]

The models come from `make zoo`. Polygraphy (with onnx, onnxruntime and onnx_graphsurgeon) is best installed in an
environment of its own.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import numpy_helper

from benchmarks import scaling, zoo
from benchmarks.measuring import ULPINE, Cost, measure

FAULTY_NODE, CHANNEL = "/layer3/layer3.1/conv2/Conv", 37
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
SIZED = ("--shape", f"input_ids=1x{zoo.TOKENS}")

# Polygraphy's options.
MARKED = ("--onnxrt", "--onnx-outputs", "mark", "all")
SAVE = ("--save-inputs", "inputs.json", "--save-outputs", "outputs.json")

# A fault of tests/support/backends.py, behind a backend that stays loaded in its worker.
_FIND = f"""
import sys, ulpine
from ulpine.backends import open_backend
backend = open_backend("onnxruntime")
from tests.support.backends import Sabotaged, dropping, one_element
fault = one_element if sys.argv[2] == "element" else dropping({CHANNEL}, 1)
(result,) = ulpine.check(sys.argv[1], Sabotaged(backend, {FAULTY_NODE!r}, fault), out="out").results
assert [finding.nodes for finding in result.findings] == [[{FAULTY_NODE!r}]] and result.findings[0].repro
print(result.backend_runs)
backend.close()
"""


@dataclass(frozen=True)
class Setting:
    peer: str
    runs: int
    folder: Path  # for generated models

    def check(self, model: Path, *options: str, runs: int = 0) -> Cost:
        return measure([(*ULPINE, "check", model, "--on", "onnxruntime", *options)], runs or self.runs)


def start(setting: Setting) -> None:
    print("--help:", measure([(*ULPINE, "--help")], setting.runs))
    print("check ten nodes:", setting.check(scaling.deep(1, setting.folder / "ten.onnx")))


def check(setting: Setting) -> None:
    tokens = ("--input-shapes", *(f"{name}:[1,{zoo.TOKENS}]" for name in TEXT_INPUTS))
    load = ("--load-inputs", "inputs.json", "--load-outputs", "outputs.json")
    for name, ours, theirs in (("resnet50", (), ()), ("minilm", SIZED, tokens)):
        run = setting.peer, "run", zoo.path(name), *MARKED
        peers = measure([(*run, *theirs, *SAVE), (*run, *load)], setting.runs)
        _compare(f"check {name}", setting.check(zoo.path(name), *ours), peers)
    print("check minilm-int8:", setting.check(zoo.path("minilm-int8"), *SIZED))


def find(setting: Setting) -> None:
    model, peer = zoo.path("resnet50"), setting.peer
    faulty = _drop_channel(model, setting.folder / "faulty.onnx")
    load = ("--load-inputs", "layers.json")
    test = (peer, "run", "polygraphy_debug.onnx", "--onnxrt", *load, "--load-outputs", "outputs.json")
    route = [
        (peer, "run", model, *MARKED, *SAVE),
        (peer, "data", "merge", "inputs.json", "outputs.json", "-o", "layers.json"),
        (peer, "debug", "reduce", faulty, "-o", "small.onnx", *load, "--check", *test, "--atol=1e-3", "--rtol=1e-3"),
    ]
    ours = measure([(sys.executable, "-c", _FIND, model, "channel")], setting.runs)
    _compare(f"find a faulty Conv ({ours.output.strip()} backend runs)", ours, measure(route, 1))
    ours = measure([(sys.executable, "-c", _FIND, model, "element")], setting.runs)
    print(f"find one wrong element ({ours.output.strip()} backend runs): {ours}")


def memory(setting: Setting) -> None:
    for name in ("yolo11x", "cait-xs24"):
        print(f"check {name}:", setting.check(zoo.path(name), runs=1))
    print("check 2.3 GB of weights:", setting.check(scaling.language_model(setting.folder / "large.onnx"), runs=1))


def growth(setting: Setting) -> None:
    for blocks in (100, 1000):
        print(f"check {10 * blocks} nodes:", setting.check(scaling.deep(blocks, setting.folder / "deep.onnx")))
    for batch in (1, 10):
        model = scaling.batched(zoo.path("resnet50"), batch, setting.folder / "batched.onnx")
        print(f"check resnet50 on a batch of {batch}:", setting.check(model))


def _compare(task: str, ours: Cost, theirs: Cost) -> None:
    print(f"{task}: Ulpine {ours}; Polygraphy {theirs}; {theirs.seconds / ours.seconds:.1f}×")


def _drop_channel(source: Path, target: Path) -> Path:
    model = onnx.load(source)
    name = next(node.input[1] for node in model.graph.node if node.name == FAULTY_NODE)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    weights = numpy_helper.to_array(tensor).copy()
    weights[:, CHANNEL] = 0
    tensor.CopyFrom(numpy_helper.from_array(weights, name))
    onnx.save(model, target)
    return target


PARTS = {part.__name__: part for part in (start, check, find, memory, growth)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--polygraphy", default="polygraphy")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Setting(arguments.polygraphy, arguments.runs, Path(folder)))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
