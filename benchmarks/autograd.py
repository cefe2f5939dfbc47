"""Whole-model gradients beside PyTorch's autograd, and DeformConv beside torchvision's.

    .venv-zoo/bin/python -m benchmarks.autograd_models FOLDER
    python -m benchmarks.autograd FOLDER [--on BACKEND]...

Gives, for each backend and for PyTorch's own float32, the largest error of any gradient, as a share of its length.
"""

import argparse
from pathlib import Path

import numpy as np

import ulpine
from ulpine.graph.evaluate import evaluate
from ulpine.graph.load import load_model


def worst(got, exact):
    """A gradient that is zero by symmetry, such as that of the keys' bias, is measured against the typical one."""
    lengths = {name: np.linalg.norm(array) for name, array in exact.items()}
    typical = np.median(list(lengths.values()))
    errors = {}
    for name, length in lengths.items():
        scale = length if length > 1e-9 * typical else typical
        errors[name] = np.linalg.norm(got[f"grad_{name}"] - exact[name]) / scale
    return f"{max(errors.values()):.1e} ({max(errors, key=errors.get)})"


def compare(path, backends):
    def stored(part):
        return dict(np.load(path.with_suffix(f".{part}.npz")))

    exact, feed = stored("float64"), stored("inputs")
    backward = ulpine.gradient(path, list(exact))
    print(f"{path.stem}: {len(exact)} gradients, {len(backward.graph.node)} nodes")
    pytorchs = {f"grad_{name}": gradient for name, gradient in stored("float32").items()}
    print(f"  PyTorch in float32: {worst(pytorchs, exact)}", flush=True)
    for on in backends:
        got = evaluate(load_model(backward), feed) if on == "float64" else ulpine.Session(backward, on).run(feed)
        print(f"  {on}: {worst(got, exact)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--on", action="append", help='a backend, or "float64" for the reference')
    options = parser.parse_args()
    for path in sorted(options.folder.glob("*.onnx")):
        compare(path, options.on or ["float64", "onnxruntime"])


if __name__ == "__main__":
    main()
