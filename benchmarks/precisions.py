"""Times `ulpine check` in each precision against float32, as whole processes at given shapes.

    python -m benchmarks.precisions [--on BACKEND]... [--seeded] [--runs N] [MODEL...]

The float32 models come from `make zoo`. With --seeded they are built from seeded weights instead, which needs PyTorch,
timm and transformers, but no network. Their other forms, and the 4-bit decoder, are made on first use and kept beside
the zoo.
"""

from __future__ import annotations

import argparse
import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import ulpine
from benchmarks import forms, llama, zoo
from benchmarks.measuring import ULPINE, Cost, measure
from ulpine.backends import open_backend

DECODER = "llama-1b"
MODELS = ("resnet50", "vit-b", "swin-t", "minilm", DECODER)
SHAPES = {"minilm": {"input_ids": f"1x{zoo.TOKENS}"}, DECODER: llama.sizes(tokens=32, past=8)}
_ROW = "{:<20} {:<9} {:<9} {:>8} {:>8} {:>7} {:>10}  {:<11}  {}"


@dataclass(frozen=True)
class Variant:
    precision: str
    form: str  # of the model
    spec: str


def _declared(spec: str, *precisions: str) -> list[Variant]:
    return [Variant(precision, precision, spec) for precision in precisions]


# The first variant of each is the baseline.
VARIANTS = {
    "onnxruntime": _declared("onnxruntime", "float32", "float16", "int8"),
    "onnxruntime:webgpu": _declared("onnxruntime:webgpu", "float32", "float16", "int8"),
    "openvino": [
        Variant("float32", "float32", "openvino:cpu,precision=f32"),
        Variant("bf16", "float32", "openvino:cpu,precision=bf16"),
    ],
    "torch": _declared("torch", "float32", "float16", "bfloat16"),
    "torch:cuda": [
        Variant("float32", "float32", "torch:cuda,tf32=off"),
        Variant("tf32", "float32", "torch:cuda,tf32=on"),
        *_declared("torch:cuda", "float16", "bfloat16"),
    ],
}


def variants_of(backend: str, model: str) -> list[Variant]:
    if model == DECODER:  # whose operators are ONNX Runtime's own
        return _declared(backend, "int4") if backend.startswith("onnxruntime") else []
    return VARIANTS[backend]


def has_bf16() -> bool:
    """OpenVINO chooses bf16 by itself on a CPU that has it. Elsewhere there is nothing to time."""
    with closing(open_backend("openvino")) as backend:
        return any("bf16" in setting for setting in backend.identity().settings)


def prepared(model: str, wanted: Collection[str], seeded: bool) -> dict[str, Path]:
    """The files of these forms of the model."""
    logging.disable(logging.WARNING)  # the converters give advice
    folder = zoo.FOLDER.with_name("precisions")
    folder.mkdir(parents=True, exist_ok=True)
    if model == DECODER:
        path = folder / f"{model}-int4.onnx"
        return {form: path if path.exists() else llama.write(path, llama.Size()) for form in wanted}
    stem, source = f"{model}-seeded" if seeded else model, zoo.path(model)
    if seeded:
        source = _kept(folder / f"{stem}.onnx", lambda target: zoo.export(zoo.build(model), target))
    int8 = forms.static_int8 if model == "resnet50" else forms.dynamic_int8
    converters = {"float16": forms.float16, "bfloat16": forms.bfloat16, "int8": int8}
    return {
        form: source if form == "float32" else _kept(folder / f"{stem}-{form}.onnx", partial(converters[form], source))
        for form in wanted
    }


def _kept(path: Path, write: Callable[[Path], object]) -> Path:
    if not path.exists():
        unfinished = path.with_suffix(".part.onnx")
        write(unfinished)
        unfinished.replace(path)
    return path


def checked(model: str, file: Path, spec: str, runs: int) -> tuple[Cost, ulpine.Result]:
    shapes = [f"--shape={name}={shape}" for name, shape in SHAPES.get(model, {}).items()]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        cost = measure([(*ULPINE, "check", file, "--on", spec, *shapes, "--json", report)], runs, exits=(0, 1, 3))
        (result,) = ulpine.Report.from_json(report.read_bytes()).results
    return cost, result


def rows(backend: str, model: str, files: dict[str, Path], runs: int) -> Iterator[str]:
    baseline = None
    for variant in variants_of(backend, model):
        try:
            cost, result = checked(model, files[variant.form], variant.spec, runs)
        except RuntimeError as error:  # one failure should not cost the other rows
            yield f"{backend} {model} {variant.precision} failed: {error}"
            continue
        baseline = cost if variant.precision == "float32" else baseline
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in result.findings))
        yield _ROW.format(
            backend,
            model,
            variant.precision,
            f"{cost.seconds:.2f} s",
            f"{cost.cpu_seconds:.2f} s",
            f"{cost.seconds / baseline.seconds:.1f}×" if baseline else "",
            f"{cost.mebibytes:,.0f} MiB",
            "none" if result.sensitivity is None else f"{result.sensitivity:.2g}",
            f"{result.verdict} ({kinds})" if kinds else result.verdict,
        )


def run(backends: Sequence[str], models: Sequence[str], seeded: bool, runs: int) -> None:
    wanted = [{variant.form for backend in backends for variant in variants_of(backend, model)} for model in models]
    # In processes that end, so that their memory and threads are gone before anything is timed.
    with ProcessPoolExecutor(max(1, os.cpu_count() // 3), get_context("spawn")) as pool:
        files = list(pool.map(partial(prepared, seeded=seeded), models, wanted))
    print(_ROW.format("Backend", "Model", "Precision", "Time", "CPU", "Ratio", "Memory", "Sensitivity", "Verdict"))
    for backend in backends:
        for model, its_files in zip(models, files, strict=True):
            for row in rows(backend, model, its_files, runs):
                print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--on", action="append", choices=VARIANTS, help="by default onnxruntime and openvino")
    parser.add_argument("--seeded", action="store_true")
    parser.add_argument("--runs", type=int, default=1, help="of each check; the median is printed")
    arguments = parser.parse_args()
    models, backends = list(dict.fromkeys(arguments.models or MODELS)), arguments.on or ["onnxruntime", "openvino"]
    if unknown := set(models) - set(MODELS):
        parser.error(f"not among the models: {', '.join(sorted(unknown))}")
    if not arguments.seeded and (absent := [m for m in models if m != DECODER and not zoo.path(m).exists()]):
        parser.error(f"the zoo lacks {', '.join(absent)}; run `make zoo`, or pass --seeded")
    if "openvino" in backends and not has_bf16():
        print("This CPU has no bf16, so openvino is left out.")
        backends = [backend for backend in backends if backend != "openvino"]
    if backends:
        run(backends, models, arguments.seeded, arguments.runs)


if __name__ == "__main__":
    main()
