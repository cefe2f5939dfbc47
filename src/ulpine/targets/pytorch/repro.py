"""The repro of a PyTorch finding: a script that needs only PyTorch, with its inputs and some expected elements."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ulpine.explain.repro import Repro, verbatim, with_repro, write_repro_folder
from ulpine.judge.comparison import Comparison, Comparisons
from ulpine.judge.results import Finding
from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import is_float
from ulpine.ops.aten.schema import name_of, torch_type
from ulpine.targets.pytorch.journal import BACKEND, Journal
from ulpine.targets.pytorch.program import Program
from ulpine.targets.pytorch.tensors import Frozen, Memory, copy_of

_ELEMENTS = 128  # of each wrong tensor, the worst
_SMALL_BYTES = 2**15  # of inputs, which leaves room for the rest within 50 KB
_KEPT_BYTES = 2**10  # an input this small is never replaced by a made one
_CODE_CHARACTERS = 2**13

_SCRIPT = '''"""Runs `program` on tensors.pt, and compares it with float64. Exits 1 if the fault shows."""

import sys
from pathlib import Path

import torch
{settings}

{program}


{made}

def load(path):
    saved = torch.load(path)
    storages = [(made(**one) if isinstance(one, dict) else one).to(device) for one, device in saved["storages"]]
    inputs = {{}}
    for name, (at, *layout) in saved["inputs"].items():  # the layout is an offset, a shape and strides
        inputs[name] = storages[at].new_empty(0).set_(storages[at].untyped_storage(), *layout)
    return inputs, saved["expected"]


def shows_fault(got, shape, places, exact, allowance):
    if got.is_complex() and not exact.is_complex():
        got = torch.view_as_real(got.resolve_conj())
    if list(got.shape) != shape:
        print(f"its shape is {{list(got.shape)}}, and should be {{shape}}")
        return True
    got = got.cpu().reshape(-1)[places].to(exact.dtype)
    is_near = (got == exact) | (got.isnan() & exact.isnan()) | ((got - exact).abs() <= allowance)
    print(f"{{int((~is_near).sum())}} of the {{len(got)}} elements that are checked are wrong")
    for at in (~is_near).nonzero()[:5, 0]:
        expected = f"{{exact[at].item()}} +- {{allowance[at]:.2g}}"
        print(f"  element {{int(places[at])}}: got {{got[at].item()}}, expected {{expected}}")
    return not is_near.all()


if __name__ == "__main__":
    inputs, expected = load(Path(__file__).with_name("tensors.pt"))
    tensors = inputs | dict(zip({outputs!r}, {callable}(*inputs.values())))
    faulty = False
    for name, check in expected.items():
        print(f"{{name}}:", end=" ")
        faulty |= shows_fault(torch.as_tensor(tensors[name]), *check)
    sys.exit(1 if faulty else 0)
'''


def made(size: int, low: float, high: float, dtype: torch.dtype, seed: int) -> torch.Tensor:
    """Values between `low` and `high` that are the same on every machine."""
    draws = torch.randint(2**24, [size], generator=torch.Generator().manual_seed(seed), device="cpu")
    values = low + (high - low) * draws.double() / 2**24
    return (values if dtype.is_floating_point else values.round()).to(dtype)


@dataclass(frozen=True, eq=False)
class _Made(Memory):
    recipe: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Witness:
    """A program that was seen to fail. Each comparison has the name of one of its variables."""

    program: Program
    comparisons: Comparisons
    callable: str = "program"  # as the script calls it
    settings: Sequence[str] = ()  # statements that come first
    kernel: str = ""  # the generated code


def lightened(witness: Witness, fails: Callable[[Program], Witness | None]) -> Witness:
    """If its inputs are large and the fault does not need their values, with inputs that the script makes."""
    memories = dict.fromkeys(one.memory for one in witness.program.inputs.values())
    if sum(memory.values.nbytes for memory in memories) <= _SMALL_BYTES:
        return witness
    fresh = {memory: _made_like(memory, seed) for seed, memory in enumerate(memories)}
    inputs = {name: Frozen(fresh[one.memory], one.layout) for name, one in witness.program.inputs.items()}
    return fails(replace(witness.program, inputs=inputs)) or witness


def _made_like(memory: Memory, seed: int) -> Memory:
    if memory.values.nbytes <= _KEPT_BYTES or memory.values.dtype.kind == "c":
        return memory
    values = finite_part(memory.values.astype(np.float64))
    low, high = float(values.min()), float(values.max())
    recipe: dict[str, Any] = {
        "size": values.size,
        "low": low,
        "high": high,
        "dtype": torch_type(memory.values.dtype),
        "seed": seed,
    }
    return _Made(copy_of(made(**recipe)), memory.device, recipe)


def precision_settings() -> list[str]:
    """The statements that give a fresh process the arithmetic that is in force."""
    backends = torch.backends
    paths = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
    owners = {path: getattr(getattr(backends, path.split(".")[0]), path.split(".")[1], None) for path in paths}
    chosen = {path: getattr(owner, "fp32_precision", "none") for path, owner in owners.items()}
    lines = [f'torch.backends.{path}.fp32_precision = "{value}"' for path, value in chosen.items() if value != "none"]
    lines = [line for line in lines if torch.cuda.is_available() or "mkldnn" in line]
    lines += ["torch.backends.cudnn.benchmark = True"] * backends.cudnn.benchmark
    return lines + [
        f"torch.backends.{name}.enabled = False" for name in ("cudnn", "mkldnn") if not getattr(backends, name).enabled
    ]


def with_script(finding: Finding, witness: Witness, journal: Journal) -> Finding:
    if (out := journal.options.out) is None:
        return finding
    program = witness.program
    title = " + ".join(dict.fromkeys(name_of(step.op) for step in program.steps))
    script = _SCRIPT.format(
        settings="".join(f"\n{line}" for line in witness.settings) + "\n" * bool(witness.settings),
        program=program.source(),
        made=inspect.getsource(made),
        outputs=list(program.outputs),
        callable=witness.callable,
    )
    details = [verbatim(program.source().splitlines()), *map(str, finding.evidence[:1])]
    repro = Repro(f"{BACKEND}-{finding.places[0].op}"[:60], title, script, partial(_write_files, witness), details)
    return with_repro(finding, lambda: write_repro_folder(out, repro, finding, BACKEND, journal.identity()))


def _write_files(witness: Witness, folder: Path) -> None:
    inputs = witness.program.inputs
    memories = list(dict.fromkeys(one.memory for one in inputs.values()))
    saved = {
        "storages": [
            (dict(one.recipe) if isinstance(one, _Made) else Memory(one.values, "cpu").tensor(), str(one.device))
            for one in memories
        ],
        "inputs": {
            name: (memories.index(one.memory), one.layout.offset, one.layout.shape, one.layout.strides)
            for name, one in inputs.items()
        },
        "expected": {c.name: _expectation(c) for c in [c for c in witness.comparisons if not c.passes][:2]},
    }
    torch.save(saved, folder / "tensors.pt")
    if witness.kernel:
        (folder / "kernel.py").write_text(witness.kernel[:_CODE_CHARACTERS], encoding="utf-8")


def _expectation(comparison: Comparison) -> list[Any]:
    exact = comparison.exact
    places = np.zeros(0, int) if comparison.misshapen else np.argsort(-comparison.shares, None, stable=True)[:_ELEMENTS]
    allowance = np.broadcast_to(0.0 if comparison.misshapen else comparison.allowance, exact.shape).flat[places]
    wide = np.float64 if is_float(comparison.dtype) else np.complex128 if exact.dtype.kind == "c" else np.int64
    parts = places, exact.flat[places].astype(wide), allowance.astype(np.float64)
    return [list(exact.shape), *(torch.from_numpy(np.array(part)) for part in parts)]
