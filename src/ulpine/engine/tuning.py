"""Choosing each product's tiling by measurement.

Candidates are timed inside the whole plan, where they meet the caches as they will in use. One that beats the default
is kept only if its node's result, on the operands that it really read, is within the operator's allowance.
"""

from __future__ import annotations

import hashlib
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from ulpine.engine.compiler import Compiler, Divide, divisions, likeliest
from ulpine.engine.gpu.device import AdapterInfo, Device
from ulpine.engine.gpu.player import Player
from ulpine.engine.groups import Group
from ulpine.engine.ir.tensor import Constant, Contraction, Tensor
from ulpine.engine.plan import Plan
from ulpine.engine.tiling import Division
from ulpine.engine.tracing import Trace
from ulpine.errors import BackendError, NoReferenceError
from ulpine.graph.evaluate import call_of, typed
from ulpine.graph.model import Graph
from ulpine.numerics.compare import distance, scores, worst
from ulpine.numerics.formats import FLOAT32, Array, format_of, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops import compute
from ulpine.ops.node import Node

_CANDIDATES = 8
_REPEATS = 3
_WARM_UP_SECONDS = (0.8, 0.05)  # an idle GPU takes the first to raise its clock, and the second keeps it there
_GAIN = 0.97  # a smaller one is noise


def cache_file(adapter: AdapterInfo) -> Path:
    digest = hashlib.sha256(repr((adapter.name, adapter.driver, adapter.api)).encode()).hexdigest()
    return user_cache_path("ulpine") / "tuning" / f"{digest[:16]}.json"


def _read(path: Path) -> dict[str, object]:
    """A file that is missing or damaged is an empty cache. Its entries are only ever matched against candidates."""
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(entries := json.loads(path.read_bytes()), dict):
            return entries
    return {}


def _save(path: Path, entries: Mapping[str, object]) -> None:
    """Replaces the file in one step. Of two processes that do so at once, one has to measure again."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            fresh = Path(folder) / path.name
            fresh.write_text(json.dumps({**_read(path), **entries}, indent=0, sort_keys=True))
            fresh.replace(path)


def _key(group: Group) -> str:
    root = group.root
    assert isinstance(root, Contraction)
    read = " ".join(f"{source.dtype}{list(source.shape)}" for source in root.sources)
    sizes = [1 + len(group.siblings), *root.shape]
    return f"{sizes} over {root.left.shape[2]} from {read} in {len(group.stages)} stages"


@dataclass(frozen=True)
class _Contest:
    """Products that look alike, and so share their tiling."""

    node: Node  # of the first of them
    roots: list[Tensor]
    candidates: list[Division]  # the default first


@dataclass(frozen=True)
class Tuner:
    graph: Graph
    device: Device
    compiler: Compiler
    checked: bool

    def plan(self, trace: Trace, values: Mapping[str, Array]) -> Plan:
        contests, path = self._contests(trace), cache_file(self.device.info)
        remembered = _read(path)
        chosen = {
            key: candidate
            for key, contest in contests.items()
            for candidate in contest.candidates
            if str(candidate) == remembered.get(key)
        }
        if open_ := {key: contest for key, contest in contests.items() if key not in chosen}:
            fastest = self._race(trace, values, open_)
            chosen |= self._vetted(trace, values, open_, fastest)
            _save(path, {key: str(chosen[key]) for key in open_})
        return replace(self.compiler, divide=_by_root(contests, chosen)).compile(trace.computed)

    def _contests(self, trace: Trace) -> dict[str, _Contest]:
        nodes = {node.label: node for node in self.graph.nodes}
        contests: dict[str, _Contest] = {}
        for group in self.compiler.fused(trace.computed)[0].groups:
            # Fused attention spans several nodes, so no one allowance could vet it. It keeps its default.
            if isinstance(group.root, Contraction) and not group.attention and group.root.node in nodes:
                candidates = list(divisions(group, self.compiler.target)[:_CANDIDATES])
                contest = contests.setdefault(_key(group), _Contest(nodes[group.root.node], [], candidates))
                contest.roots.append(group.root)
        return contests

    def _trial(self, results: Mapping[str, Tensor], divide: Divide, fuse: bool = True) -> Plan:
        """A plan whose kernels are being compiled."""
        compiler = replace(self.compiler, fuse=fuse and self.compiler.fuse, divide=divide, seen={}, sources={})
        return compiler.compile(results, partial(self.device.pipeline, checked=self.checked))

    def _race(self, trace: Trace, values: Mapping[str, Array], contests: Mapping[str, _Contest]) -> dict[str, Division]:
        rounds = range(max(len(contest.candidates) for contest in contests.values()))
        fields = [{key: c.candidates[turn % len(c.candidates)] for key, c in contests.items()} for turn in rounds]
        # Nothing is read back: under the judge, a plan's outputs are all of a model's tensors.
        plans = [replace(self._trial(trace.computed, _by_root(contests, field)), outputs=()) for field in fields]
        self.device.finish_compiling()  # a GPU that waits for the compiler lowers its clock
        keys = {root.node: key for key, contest in contests.items() for root in contest.roots}
        times: dict[str, dict[Division, float]] = {key: {} for key in contests}
        for field, plan in zip(fields, plans, strict=True):
            player = Player(self.device, plan, self.checked)  # made while the last is alive, to share its weights
            warm = time.perf_counter() + _WARM_UP_SECONDS[plan is not plans[0]]
            while time.perf_counter() < warm:
                player.run(values)
            seconds = np.min([player.time(values)[1] for _ in range(_REPEATS)], axis=0)
            spent: defaultdict[str, float] = defaultdict(float)
            for dispatch, taken in zip(plan.dispatches, seconds, strict=True):
                for key in {keys[node] for node in dispatch.nodes if node in keys}:
                    spent[key] += taken
            for key, division in field.items():
                times[key].setdefault(division, spent[key] * (_GAIN if plan is plans[0] else 1))
        return {key: min(entries, key=entries.__getitem__) for key, entries in times.items()}

    def _vetted(
        self, trace: Trace, values: Mapping[str, Array], contests: Mapping[str, _Contest], fastest: dict[str, Division]
    ) -> dict[str, Division]:
        """The fastest where their results are right, and elsewhere the defaults."""
        chosen = {key: contest.candidates[0] for key, contest in contests.items()}
        nodes = {key: contest.node for key, contest in contests.items() if fastest[key] != chosen[key]}
        names = (name for node in nodes.values() for name in node.reads + node.writes)
        tensors = {name: trace.tensors[name] for name in names if name in trace.tensors}
        seen = {name: tensor.value for name, tensor in tensors.items() if isinstance(tensor, Constant)}
        if exposed := {name: tensor for name, tensor in tensors.items() if name not in seen}:
            with suppress(BackendError, NoReferenceError):  # what cannot be vetted keeps its default
                # Fused anew, these products could fall into other kernels, for which their tilings were not made.
                plan = self._trial(exposed, _by_root(contests, fastest), fuse=False)
                seen |= Player(self.device, plan, self.checked).run(values)
                chosen |= {key: fastest[key] for key, node in nodes.items() if is_right(node, seen)}
        return chosen


def _by_root(contests: Mapping[str, _Contest], chosen: Mapping[str, Division]) -> Divide:
    by_root = {root: division for key, division in chosen.items() for root in contests[key].roots}
    return lambda group, target: by_root.get(group.root) or likeliest(group, target)


def is_right(node: Node, seen: Mapping[str, Array]) -> bool:
    """Whether the node's outputs among `seen` are within the allowance, given its inputs there."""
    results = compute(call_of(node, {name: typed(seen[name]) for name in node.reads}))
    for name, result in zip(node.outputs, results, strict=False):
        if name in seen:
            got = seen[name]
            rounding = Rounding.declared(format_of(got.dtype) if is_float(got.dtype) else FLOAT32, shader=True)
            if worst(scores(distance(got, result.value), result.allowance(rounding))) > 1:
                return False
    return True
