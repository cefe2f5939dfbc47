"""Cutting a compiled region's fault down to a few calls, and seeking a compiler setting that cures it."""

from __future__ import annotations

import io
import logging
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config

from ulpine.errors import NoReferenceError
from ulpine.explain.words import count
from ulpine.judge.bounds.montecarlo import MonteCarlo
from ulpine.judge.comparison import Comparisons, passes
from ulpine.judge.precision.arithmetic import Precision, PrecisionMap
from ulpine.judge.precision.proof import judge_node
from ulpine.judge.reduce import fewest_nodes
from ulpine.ops.node import Node
from ulpine.targets.pytorch.dispatch import Part
from ulpine.targets.pytorch.program import Program, Step
from ulpine.targets.pytorch.recorder import Recorder
from ulpine.targets.pytorch.repro import Witness, lightened, precision_settings
from ulpine.targets.pytorch.storages import parts_of
from ulpine.targets.pytorch.tensors import Frozen, copy_of, frozen, random_streams_kept, thawed

_MOST_SECONDS = 300
# Inductor's settings that each switch one kind of transformation off, the cheapest loss first.
_CURES: tuple[dict[str, Any], ...] = (
    {"pattern_matcher": False},
    {"joint_graph_constant_folding": False},
    {"emulate_precision_casts": True},
    {"layout_optimization": False},
    {"inplace_buffers": False},
    {"allow_buffer_reuse": False},
    {"epilogue_fusion": False},
    {"max_fusion_size": 1},
    {"realize_opcount_threshold": 0},
    {"cpp.simdlen": 1},
)
_KERNEL = re.compile(r"^(\w+) = async_compile\.", re.MULTILINE)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiler:
    """How a region was compiled."""

    dynamic: bool
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, module: Any, backend: Any) -> Compiler:
        inputs = (node.meta.get("example_value") for node in module.graph.nodes if node.op == "placeholder")
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        options = getattr(backend, "config", None)
        return cls(any(isinstance(x, torch.SymInt) for x in inputs), dict(options) if isinstance(options, dict) else {})

    def spelt(self) -> str:
        return f"torch.compile(program, dynamic={self.dynamic}{f', options={self.options!a}' * bool(self.options)})"


@dataclass(frozen=True)
class Reduced:
    witness: Witness
    evidence: tuple[str, ...]
    workaround: str


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, *request: Any) -> Any:
        """None if it fails or crashes, which is never taken for the fault."""
        command = [sys.executable, "-P", str(Path(__file__).with_name("compiler_worker.py"))]
        process = self._process = self._process or subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        assert process.stdin and process.stdout
        torch.save(request, saved := io.BytesIO())
        try:
            process.stdin.write(saved.tell().to_bytes(8) + saved.getvalue())
            process.stdin.flush()
            reply = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            return None
        if isinstance(reply, str):
            _log.debug("the program does not compile: %s", reply)
        return None if isinstance(reply, str) else reply

    def close(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(OSError):
                self._process.communicate()
        self._process = None


class _Trials:
    def __init__(self, worker: _Worker) -> None:
        self._worker, self._deadline = worker, time.monotonic() + _MOST_SECONDS
        changed = torch._inductor.config.codegen_config().splitlines()
        self._settings = [*precision_settings(), *["import torch._inductor.config"] * bool(changed), *changed]

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def run(self, program: Program, compiler: Compiler) -> Witness | None:
        """What comes of compiling it; None if that cannot be judged."""
        source = "\n".join([*self._settings, program.source()])
        reply = self._worker.ask(source, compiler.dynamic, dict(compiler.options), thawed(program.inputs.values()))
        try:
            comparisons = _compare(program, reply[0]) if reply else None
        except (NoReferenceError, RuntimeError, IndexError):
            return None
        kernel = _kernels_of(reply[1]) if reply else ""
        return None if comparisons is None else Witness(program, comparisons, compiler.spelt(), self._settings, kernel)

    def fails(self, program: Program, compiler: Compiler) -> Witness | None:
        witness = self.run(program, compiler)
        return witness if witness and not passes(witness.comparisons) else None


def _kernels_of(code: str) -> str:
    """Without the imports before them and the benchmark after."""
    first = _KERNEL.search(code)
    return re.split(r"^def (?:get_args|benchmark_compiled_module)", code[first.start() if first else 0 :], flags=re.M)[
        0
    ]


def _compare(program: Program, got: Sequence[Any]) -> Comparisons:
    proved: dict[Node, Precision] = {}

    def prove(part: Part, node: Node, _: object) -> None:
        if part.invocation.has_products:
            target = part.target()
            proved[node] = judge_node(target.call, target.got, target.node.inputs, Precision()).precision

    inputs = thawed(program.inputs.values())
    recorder = Recorder(inputs, prove)
    with recorder:
        outputs = program.function()(*inputs)
    names = [recorder.judged(x) for x in (*outputs, *inputs)]
    variables = dict(zip(names, (*program.outputs, *program.inputs), strict=True))
    subgraph = recorder.subgraph(names)
    if any(node.record and node.record.random for node in subgraph.graph.nodes):
        raise NoReferenceError("its draws are its own")
    bound = MonteCarlo(subgraph, PrecisionMap(Precision()).with_entries(proved), 0, recorder.choices)
    comparisons = bound.compare(dict(zip(names, map(parts_of, map(copy_of, got)), strict=True)), any_choice=False)
    return [replace(comparison, name=variables[comparison.name]) for comparison in comparisons]


def _values(program: Program) -> dict[str, Frozen]:
    """Each variable as it was when it was made."""
    scope = {"torch": torch, **dict(zip(program.inputs, thawed(program.inputs.values()), strict=True))}
    values: dict[str, Frozen] = {}
    for step in program.steps:
        exec(step.source(), scope)
        values |= {name: frozen([scope[name]])[0] for name in step.results if name != "_"}
    return values


def cut_down(whole: Program, wrong: Sequence[str], compiler: Compiler) -> Reduced | None:
    """None if the fault does not show when the program is compiled anew."""
    devices = [one.memory.device for one in whole.inputs.values()]
    if compiler.dynamic:
        whole = replace(whole, steps=tuple(step.with_open_sizes() for step in whole.steps))
    with closing(_Worker()) as worker, random_streams_kept(devices), torch.no_grad(), torch._C._DisableAutocast():
        trials = _Trials(worker)
        starts = whole.leading_to(wrong[:1]), whole.leading_to([*whole.outputs, *whole.inputs])
        best = next(filter(None, (trials.fails(start, compiler) for start in starts)), None)
        if best is None:
            return None
        start, values, seen = best.program, _values(best.program), set[tuple[Step, ...]]()

        def fails(steps: list[Step]) -> bool:
            nonlocal best
            is_new = tuple(steps) not in seen and not trials.is_late
            seen.add(tuple(steps))
            witness = trials.fails(start.only(steps, values), compiler) if is_new else None
            best = witness or best
            return witness is not None

        fewest_nodes(start.steps, fails)
        extent = "as far as time allowed" if trials.is_late else "and no fewer show it"
        told = f"Of the region's {count(len(whole.steps), 'call')}, it shows on {len(best.program.steps):,}, {extent}."
        kernels = f"The generated code has {', '.join(names[:3])}." if (names := _KERNEL.findall(best.kernel)) else ""
        cure = _cure(trials, best.program, start, compiler)
        return Reduced(
            lightened(best, lambda program: trials.fails(program, compiler)), (told, kernels)[: 1 + bool(kernels)], cure
        )


def _cure(trials: _Trials, small: Program, start: Program, compiler: Compiler) -> str:
    """A setting counts only if the region's own calls come out right under it too."""
    variants = {f"options={cure!a}": replace(compiler, options={**compiler.options, **cure}) for cure in _CURES}
    static = {"dynamic=False": replace(compiler, dynamic=False)} if compiler.dynamic else {}
    for told, variant in (static | variants).items():
        runs = (None if trials.is_late else trials.run(program, variant) for program in (small, start))
        if all(witness and passes(witness.comparisons) for witness in runs):
            return f"torch.compile(..., {told})"
    return ""
