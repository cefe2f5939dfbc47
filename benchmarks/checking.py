"""Times `ulpine check` beside Polygraphy, as whole processes, on the zoo's models.

    python -m benchmarks.checking [--polygraphy PATH] [--runs N]

Polygraphy (with onnx, onnxruntime and onnx_graphsurgeon) is best installed in an environment of its own.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import onnx
from onnx import numpy_helper

from benchmarks import zoo
from benchmarks.measuring import ULPINE, Cost, measure

FAULTY_NODE, CHANNEL = "/layer3/layer3.1/conv2/Conv", 37
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")

# The same fault as `_drop_channel` makes, behind a backend that stays loaded in its worker.
_FIND = f"""
import sys, ulpine
from ulpine.backends import open_backend
backend = open_backend("onnxruntime")
from tests.support.backends import Sabotaged, dropping
(result,) = ulpine.check(sys.argv[1], Sabotaged(backend, {FAULTY_NODE!r}, dropping({CHANNEL}, 1)), out="out").results
assert [finding.nodes for finding in result.findings] == [[{FAULTY_NODE!r}]] and result.findings[0].repro
print(result.backend_runs)
backend.close()
"""


def _drop_channel(source: Path, target: Path) -> Path:
    model = onnx.load(source)
    name = next(node.input[1] for node in model.graph.node if node.name == FAULTY_NODE)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    weights = numpy_helper.to_array(tensor).copy()
    weights[:, CHANNEL] = 0
    tensor.CopyFrom(numpy_helper.from_array(weights, name))
    onnx.save(model, target)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--polygraphy", default="polygraphy")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("parts", nargs="*", default=["start", "check", "find", "memory"])
    arguments = parser.parse_args()
    peer, runs = arguments.polygraphy, arguments.runs
    marked = ("--onnxrt", "--onnx-outputs", "mark", "all")
    save = ("--save-inputs", "inputs.json", "--save-outputs", "outputs.json")

    def compare(task: str, ours: Cost, theirs: Cost) -> None:
        print(f"{task}: Ulpine {ours}; Polygraphy {theirs}; {theirs.seconds / ours.seconds:.1f}×", flush=True)

    if "start" in arguments.parts:
        from tests.support.judging import convnet
        from ulpine.graph.save import save as save_graph

        print("--help:", measure([(*ULPINE, "--help")], runs))
        with tempfile.TemporaryDirectory() as folder:
            save_graph(convnet(), small := Path(folder, "small.onnx"))
            print("ten nodes:", measure([(*ULPINE, "check", small, "--on", "onnxruntime")], runs), flush=True)
    for name in ("resnet50", "minilm") if "check" in arguments.parts else ():
        model = zoo.path(name)
        shapes = ("--input-shapes", *(f"{n}:[1,{zoo.TOKENS}]" for n in TEXT_INPUTS)) if name == "minilm" else ()
        sized = ("--shape", f"input_ids=1x{zoo.TOKENS}") if name == "minilm" else ()
        load = ("--load-inputs", "inputs.json", "--load-outputs", "outputs.json")
        theirs = measure([(peer, "run", model, *marked, *shapes, *save), (peer, "run", model, *marked, *load)], runs)
        compare(f"check {name}", measure([(*ULPINE, "check", model, "--on", "onnxruntime", *sized)], runs), theirs)
    if "find" in arguments.parts:
        model = zoo.path("resnet50")
        with tempfile.TemporaryDirectory() as folder:
            faulty = _drop_channel(model, Path(folder, "faulty.onnx"))
            load = (
                "--load-inputs",
                "layers.json",
                "--load-outputs",
                "outputs.json",
                "--atol",
                "1e-3",
                "--rtol",
                "1e-3",
            )
            test = (peer, "run", "polygraphy_debug.onnx", "--onnxrt", *load)
            route = [
                (peer, "run", model, *marked, *save),
                (peer, "data", "merge", "inputs.json", "outputs.json", "-o", "layers.json"),
                (peer, "debug", "reduce", faulty, "-o", "small.onnx", "--load-inputs", "layers.json", "--check", *test),
            ]
            ours = measure([(sys.executable, "-c", _FIND, model)], runs)
            compare(f"find a faulty Conv ({ours.output.strip()} backend runs)", ours, measure(route, 1))
    for name in ("yolo11x", "cait-xs24") if "memory" in arguments.parts else ():
        print(f"check {name}:", measure([(*ULPINE, "check", zoo.path(name), "--on", "onnxruntime")], 1), flush=True)


if __name__ == "__main__":
    main()
