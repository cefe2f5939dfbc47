"""Judging one call of a compiled region, as it is: on its results, the inputs that it mutates, and its gradients.

The region's graph is run eagerly on copies, only to learn its aten calls. The bounds are the judge's Monte Carlo ones
around a float64 run of those calls.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch

from ulpine.explain.pictures import error_maps
from ulpine.explain.words import words
from ulpine.graph.cut import Subgraph, upstream
from ulpine.judge.bounds.montecarlo import MonteCarlo
from ulpine.judge.causes.patterns import extent_of, pattern_of
from ulpine.judge.comparison import TOO_WIDE, Comparison, worst_of
from ulpine.judge.faults import Failure, Fault
from ulpine.judge.precision.arithmetic import Precision, PrecisionMap
from ulpine.judge.record import NodeCheck
from ulpine.judge.results import Finding, Place
from ulpine.numerics.formats import Array
from ulpine.ops.aten import schema
from ulpine.ops.aten.schema import Tensor
from ulpine.ops.node import Node
from ulpine.ops.traits import Trait, has
from ulpine.targets.pytorch.dispatch import Part
from ulpine.targets.pytorch.nonfinite import NonFinite
from ulpine.targets.pytorch.program import Program
from ulpine.targets.pytorch.recorder import Recorder
from ulpine.targets.pytorch.reduction import Compiler, cut_down
from ulpine.targets.pytorch.repro import precision_settings, with_script
from ulpine.targets.pytorch.round_trips import skipped_roundings
from ulpine.targets.pytorch.sites import Site, traced_site
from ulpine.targets.pytorch.storages import parts_of
from ulpine.targets.pytorch.watch import Watch

SUBJECT = "a compiled region"
_FEW = 8  # nodes
_TOO_WIDE = "rounding alone moves its results as far as a fault would; audit it in float32, or compile smaller parts"
_DRAWS = (
    "compiled code draws its own random numbers at {op}; "
    "to judge what follows, set torch._inductor.config.fallback_random = True"
)


@dataclass(frozen=True, eq=False)
class Region:
    module: Any
    graph: Any  # as Dynamo traced it, before the compiler changed it
    compiler: Compiler

    def held(self) -> dict[str, Tensor]:
        """The tensors that the graph reads from its module, as it does an optimiser's state."""
        names = (node.target for node in self.graph.nodes if node.op == "get_attr")
        return {name: x for name in names if isinstance(x := attrgetter(name)(self.module), torch.Tensor)}


@dataclass(frozen=True)
class Delivered:
    """A tensor that the compiled code gave, and the one that stands for it in the eager run."""

    what: str
    real: Tensor
    got: Array
    eager: Tensor


class _Tracer(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, region: Region, recorder: Recorder, held: Mapping[str, Tensor]) -> None:
        super().__init__(region.module, graph=region.graph)
        self._recorder, self._held, self.extra_traceback = recorder, held, False

    def get_attr(self, target: str, *rest: Any) -> Any:
        return self._held[target] if target in self._held else super().get_attr(target, *rest)

    def run_node(self, node: Any) -> Any:
        self._recorder.site = traced_site(node.meta)
        return super().run_node(node)


class Replay:
    """The eager run of one call of a region."""

    def __init__(self, region: Region, watch: Watch, inputs: Sequence[Tensor]) -> None:
        self._region, self._watch, self._journal = region, watch, watch.journal
        self._proved: dict[Node, Precision] = {}
        self._covered: set[Node] = set()
        self.nonfinite = NonFinite(watch.journal)
        self.recorder = Recorder(inputs, self._observe)

    def forward(self, args: Sequence[Any], held: Mapping[str, Tensor]) -> list[Any]:
        with _own_saved_tensors(), self.recorder:
            return schema.listed(_Tracer(self._region, self.recorder, held).run(*args, enable_io_processing=False))

    def backward(self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        self.recorder.site = Site(is_gradient=True)
        with self.recorder:
            return torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True, allow_unused=True)

    def _place(self, node: Node) -> Place:
        return self._journal.place(node.op, self.recorder.sites[node])

    def _observe(self, part: Part, node: Node, site: Site) -> None:
        """A library's products are the same in compiled code, so that their eager results prove their arithmetic."""
        target, place = part.target(), self._place(node)
        self._journal.devices.update(y.device for y in part.outputs)
        self.nonfinite.observe(target, part.operands, part.outputs, place, site.is_gradient)
        if part.invocation.has_products and _may_lose_bits(node, part.outputs[0]):
            self._proved[node] = self._watch.eager.judge(target, place)

    def judge(self, delivered: Sequence[Delivered]) -> None:
        by_name = {self.recorder.judged(one.eager): one for one in delivered}
        for one in (one for one in delivered if one.real.dtype != one.eager.dtype):
            self.misdelivered(one, f"comes as {one.real.dtype}, where it should be {one.eager.dtype}")
        subgraph = self.recorder.subgraph(list(by_name))
        comparisons = self._compare(subgraph, {name: parts_of(one.got) for name, one in by_name.items()})
        behind = {c.name: self._computing(subgraph, [c.name]) for c in comparisons}
        wrong = [c for c in comparisons if not c.passes and not self._is_unknowable(subgraph, c, behind[c.name])]
        for comparison in sorted((c for c in comparisons if c.passes), key=lambda c: c.sensitivity()[0]):
            self._passed(comparison, behind[comparison.name])
            if casts := skipped_roundings(subgraph, comparison, behind[comparison.name], self.recorder.sites):
                self._skipped(casts, by_name[comparison.name].what)
        for node, why in self.recorder.unknown.items():
            if node.op.startswith("aten."):
                self._journal.unjudged([self._place(node)], why)
        if wrong:
            self._wrong(subgraph, wrong, by_name)
        for one in delivered:
            self.nonfinite.hand_over(one.eager, self._watch.nonfinite, one.real)

    def misdelivered(self, one: Delivered, how: str) -> None:
        """A fault that is in no value."""
        names = [self.recorder.value(one.eager)]
        places = tuple(dict.fromkeys(map(self._place, self._computing(self.recorder.subgraph(names), names)[::-1])))
        for place in places[:1]:
            self._journal.enter(place, "wrong", how)
        self._journal.add(
            (self._region, how), Finding("wrong", "type", places, f"in the compiled code, {one.what} {how}")
        )

    def _compare(self, subgraph: Subgraph, got: Mapping[str, Array]) -> list[Comparison]:
        precision = PrecisionMap(Precision()).with_entries(self._proved)
        bound = MonteCarlo(subgraph, precision, self._journal.options.seed, self.recorder.choices)
        return list(bound.compare(got, any_choice=False))

    def _computing(self, subgraph: Subgraph, names: Sequence[str]) -> list[Node]:
        found = upstream(subgraph.graph, names)
        return [node for node in subgraph.graph.nodes if node in found and node in self.recorder.sites]

    def _is_unknowable(self, subgraph: Subgraph, comparison: Comparison, nodes: Sequence[Node]) -> bool:
        """Enters the nodes as unjudged if the tensor lies behind a value that the eager run cannot foretell."""
        recorder, own_draws = self.recorder, not torch._inductor.config.fallback_random
        read = {comparison.name, *(name for node in upstream(subgraph.graph, [comparison.name]) for name in node.reads)}
        reasons = [
            *(_DRAWS.format(op=node.op) for node in nodes if node.record and node.record.random and own_draws),
            *(
                f"{node.op} in it has no reference"
                for node in nodes
                if node in recorder.unknown and node.op.startswith("aten.")
            ),
            *(f"it differs from the eager run behind {op}" for name, op in recorder.pinned.items() if name in read),
        ]
        if reasons:
            self._journal.unjudged(list(map(self._place, nodes)), reasons[0], SUBJECT)
        return bool(reasons)

    def _passed(self, comparison: Comparison, nodes: Sequence[Node]) -> None:
        """A bound as wide as the signal proves nothing. If sharper tests have covered all but a few of its nodes, it is
        that of a sum that cancels; otherwise it has grown by being carried."""
        check, fresh = NodeCheck.of([comparison]), [node for node in nodes if node not in self._covered]
        self._covered.update(fresh)
        if check.sensitivity > TOO_WIDE and len(fresh) <= _FEW:
            check = replace(check, sensitivity=0, ill_conditioned=comparison.exact.size)
        elif check.sensitivity >= 1:
            self._journal.unjudged(list(map(self._place, fresh)), _TOO_WIDE, SUBJECT)
            return
        for node in fresh:
            self._journal.passed(self._place(node), check, self._proved.get(node, Precision()).kinds)
            check = replace(check, ill_conditioned=0)

    def _skipped(self, casts: Sequence[Node], what: str) -> None:
        kind, places = "skipped-rounding", tuple(map(self._place, casts))
        why = f"the compiled code skips a round trip through a narrower type, which is what {what} is made of"
        for place in places:
            self._journal.enter(place, "imprecise", kind)
        self._journal.add(kind, Finding("imprecise", kind, places, why, allowed=kind in self._journal.options.allow))

    def _wrong(self, subgraph: Subgraph, wrong: Sequence[Comparison], by_name: Mapping[str, Delivered]) -> None:
        journal, failed = self._journal, worst_of(wrong)
        key, what = ("region", self._region), by_name[failed.name].what
        if journal.has(key):
            return
        maps = error_maps(
            Fault("wrong", "group", (), pattern_of(failed), (), Failure(subgraph, {}, wrong, lambda *_: None))
        )
        places = tuple(dict.fromkeys(map(self._place, reversed(self._computing(subgraph, [failed.name])))))
        why = f"the compiled code gets {what} wrong: {words(pattern_of(failed))}"
        finding = Finding("wrong", "group", places, why, tuple(map(words, extent_of(wrong))), maps=maps)
        journal.add(key, finding)  # in case the process does not survive what follows
        eager = [by_name[c.name].eager for c in wrong]
        whole = self.recorder.program([one.eager for one in by_name.values()])
        finding = self._localised(finding, whole, [self.recorder.variable(x) for x in eager])
        for place in finding.places:
            journal.enter(place, "wrong", "as one of a group")
        journal.withdraw(key)
        journal.add(key, finding)

    def _localised(self, finding: Finding, whole: Program, wrong: Sequence[str]) -> Finding:
        reduced = cut_down(whole, wrong, self._region.compiler)
        if reduced is None:
            lost = "The fault does not show when these calls are compiled anew by themselves, so it was not cut down."
            return replace(finding, evidence=(*finding.evidence, lost))
        steps = reduced.witness.program.steps
        ordered = sorted(steps, key=lambda step: schema.is_view(step.op))
        places = tuple(dict.fromkeys(self._journal.place(schema.name_of(step.op), step.site) for step in ordered))
        evidence = (*finding.evidence, *reduced.evidence)
        finding = replace(finding, places=places, evidence=evidence, workaround=reduced.workaround)
        return with_script(finding, reduced.witness, self._journal)


def _own_saved_tensors() -> Any:
    """The program's hooks, such as a checkpoint's, must not see what the eager run saves."""
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x) if has_hooks else nullcontext()


def _may_lose_bits(node: Node, result: Tensor) -> bool:
    if result.dtype != torch.float32:
        return has(node, Trait.CONVOLVES)  # which may add its parts up in 16 bits
    return result.device.type != "cpu" or any("mkldnn" in line for line in precision_settings())
