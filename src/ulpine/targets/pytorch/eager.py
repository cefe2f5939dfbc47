"""Judging one eager call. Most pass their first comparison; the others go through all of the judge's stages."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.explain.findings import finding_of
from ulpine.explain.pictures import error_maps
from ulpine.judge.comparison import TOO_WIDE
from ulpine.judge.context import Context
from ulpine.judge.faults import Failure, Fault
from ulpine.judge.pipeline import Judgement, judge
from ulpine.judge.precision.arithmetic import Precision
from ulpine.judge.precision.proof import Rounded, confirm, judge_node
from ulpine.judge.record import NodeCheck
from ulpine.judge.reduce import smallest_failure
from ulpine.judge.results import Finding, Place
from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import FLOAT32, format_of, is_float
from ulpine.ops.aten.reference import REGISTERED
from ulpine.targets.pytorch.blocks import passed_in_blocks
from ulpine.targets.pytorch.call import CallTarget
from ulpine.targets.pytorch.journal import Journal
from ulpine.targets.pytorch.program import Program
from ulpine.targets.pytorch.repro import Witness, lightened, precision_settings, with_script

_REGISTER = "it is none of PyTorch's own; give it a reference with ulpine.register_reference"
_STALLS = "float16-accumulation"


class Eager:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._likely: dict[str, Rounded] = {}  # by operator. It decides only what is tried first

    @np.errstate(all="ignore")
    def judge(self, target: CallTarget, place: Place) -> Precision:
        """Enters the call in the journal, and gives the arithmetic that it was proved to use."""
        journal, node, call = self._journal, target.node, target.call
        if target.invocation.op.namespace not in ("aten", "prims") and node.op not in REGISTERED:
            journal.unjudged([place], _REGISTER)
            return Precision()
        try:
            if check := passed_in_blocks(target):
                journal.passed(place, check, (), target.got[0])
                return Precision()
            likely = self._likely.get(node.op)
            judged = confirm(call, target.got, Precision(), likely) if likely else None
            judged = judged or judge_node(call, target.got, node.inputs, _declared(target))
        except NoReferenceError as error:
            journal.unjudged([place], str(error))
            return Precision()
        kinds = undeclared(judged.precision, target)
        if judged.passes and judged.rounded and target.invocation.has_products:
            self._likely[node.op] = judged.rounded
        if judged.passes and all(journal.has(("imprecise", kind)) for kind in kinds):
            journal.passed(place, NodeCheck.of(judged.comparisons), kinds, target.got[0])
            for kind in kinds:
                journal.extend(("imprecise", kind), [place])
        elif not judged.passes and (peak := _peak_beyond_range(target)):
            why = f"its operands reach {peak:.3g}, so that their powers inside this {node.op} leave float32's range"
            journal.enter(place, "unjudged", why)
            journal.add("non-finite", Finding("model-fault", "overflow", (place,), why))
        elif journal.status(place) != "wrong":
            return self._examine(target.kept(), place)
        return judged.precision

    def _examine(self, target: CallTarget, place: Place) -> Precision:
        journal = self._journal
        judgement = self._judgement(target)
        context, outcome = judgement.context, judgement.outcome
        (check,), precision = outcome.nodes.values(), context.precision[target.node]
        kinds = undeclared(precision, target)
        faults = [fault for fault in outcome.faults if fault.verdict != "imprecise" or fault.kind in kinds]
        if not faults and precision.correlated and (check.error or 0) > TOO_WIDE:
            kinds = [_STALLS]
            why = "it keeps a running sum in 16 bits, which grows until further terms no longer count"
            shown = (
                f"Its result is off by {check.error:.2g} of its range, and is within rounding on terms that cancel.",
            )
            allowed = _STALLS in journal.options.allow
            journal.add(("imprecise", _STALLS), Finding("imprecise", _STALLS, (place,), why, shown, allowed=allowed))
        if all(fault.verdict == "imprecise" for fault in faults):
            journal.passed(place, check, kinds, target.got[0])
        for fault in faults:
            finding = replace(finding_of(context.trace.graph, fault, journal.options.allow), places=(place,))
            key: tuple[object, ...] = (fault.verdict, fault.kind)
            if fault.verdict != "imprecise":
                journal.enter(
                    place, "wrong" if fault.verdict == "wrong" else "unjudged", finding.cause, check, target.got[0]
                )
                key += (place.op, fault.cause.pattern)
            is_new = not journal.has(key) and not finding.allowed
            journal.add(key, self._completed(finding, fault, context, target) if is_new else finding)
        return precision

    def _judgement(self, target: CallTarget) -> Judgement:
        """The operands are the kernel's own, so a wrong result stays wrong even if a replay is right."""
        judgement = judge(target, self._journal.options, {})
        if any(fault.kind == "unjudged" for fault in judgement.outcome.faults):
            once = replace(target, can_replay=False)
            vars(once)["node"] = target.node
            return judge(once, self._journal.options, {})
        return judgement

    def _completed(self, finding: Finding, fault: Fault, context: Context, target: CallTarget) -> Finding:
        if target.invocation.draws or fault.failure is None:  # no element of a draw is wrong, and none is expected
            return finding
        return with_call_repro(replace(finding, maps=error_maps(fault)), fault.failure, context, target, self._journal)


def _peak_beyond_range(target: CallTarget) -> float:
    """Norms take squares and inverse cubes of their operands, which a run that diverges drives out of range."""
    if not any(part in target.node.op for part in ("norm", ".var", ".std")):
        return 0.0
    peak = max((magnitude(x) for x in target.operands if is_float(x.dtype) and x.itemsize < 8), default=0.0)
    return peak if peak**3 * FLOAT32.tiny > 1 else 0.0


def _declared(target: CallTarget) -> Precision:
    """A kernel that gives results of 16 bits may keep its float32 ones in 16 bits on the way, as the norms' do."""
    formats = sorted({format_of(y.dtype) for y in target.got if is_float(y.dtype)}, key=lambda format: format.bits)
    is_mixed = len(formats) > 1 and formats[0].bits < FLOAT32.bits and target.node.op.endswith("_backward")
    return Precision(storage=formats[0] if is_mixed else None)


def undeclared(precision: Precision, target: CallTarget) -> list[str]:
    """The kinds of lost precision. A call of mixed types, as autocast makes, declares the narrow one too."""
    declared = {format_of(x.dtype).name for x in target.operands if is_float(x.dtype)}
    return [kind for kind in precision.kinds if kind not in declared]


def with_call_repro(
    finding: Finding, failure: Failure, context: Context, target: CallTarget, journal: Journal
) -> Finding:
    if journal.options.out is None or not target.can_replay:
        return finding
    small = smallest_failure(context, failure)

    def witness(program: Program, shown: Failure) -> Witness:
        comparisons = [replace(c, name=c.name.removeprefix("new ")) for c in shown.comparisons]
        return Witness(program, comparisons, settings=precision_settings())

    def fails(program: Program) -> Witness | None:
        operands = {name: one.layout.read(one.memory.values) for name, one in program.inputs.items()}
        shown = context.failure(small.subgraph.with_operands(operands), small.test)
        return witness(program, shown) if shown else None

    return with_script(finding, lightened(witness(target.program(small.subgraph), small), fails), journal)
