"""Following NaN and infinity from the call that made them to the loss, a gradient or a result.

A result is a tensor that is read out as a number, that no later call reads, or that outlives the audit without having
been computed with. A NaN that a later call takes away, as `where` does, is no fault, and neither is a −inf mask.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Literal

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ulpine.errors import NoReferenceError
from ulpine.explain.words import words
from ulpine.graph.cut import Subgraph
from ulpine.judge.causes.patterns import index_of
from ulpine.judge.comparison import Comparison, Comparisons, Tensors, failing
from ulpine.judge.faults import Cause, Failure, cause
from ulpine.judge.pipeline import judge
from ulpine.judge.results import Finding, Place
from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import Array, format_of, is_float
from ulpine.ops import compute
from ulpine.ops.aten import schema
from ulpine.ops.aten.interpreter import array_of, storage_of
from ulpine.ops.aten.schema import Tensor
from ulpine.targets.pytorch.call import CallTarget
from ulpine.targets.pytorch.eager import with_call_repro
from ulpine.targets.pytorch.journal import Journal

_UNSCALES = "_amp_foreach_non_finite_check_and_unscale"
_OVERWRITE = ("copy", "fill", "zero", "_foreach_copy", "_foreach_zero", "uniform", "normal", "bernoulli")
_serials = count()


@dataclass(eq=False)
class Origin:
    """The call that made NaN or infinity; without a `target`, the first that read a NaN made elsewhere."""

    place: Place
    target: CallTarget | None
    is_gradient: bool
    is_excused: bool = False  # loss scaling expects gradients to overflow, and skips that step
    serial: int = field(default_factory=lambda: next(_serials))


@dataclass
class _Mark:
    origin: Origin
    storage: Any  # a weak reference, which keeps its address from being reused
    # Looking is what comparisons and slices do. A tensor that was used has passed its values on, or lost them.
    state: Literal["unread", "looked at", "used"]


def _kinds(values: Iterable[Array]) -> set[str]:
    """Which of NaN, inf and -inf occur."""
    special = [x[~finite] for x in values if is_float(x.dtype) and not (finite := np.isfinite(x)).all()]
    return {str(value) for x in special for value in np.unique(x.astype(np.float64))}


def _is_mask(x: Array, origin: Origin) -> bool:
    """Whether the tensor has −inf among finite values, from the logarithm of zero or from a mask that overflowed."""
    if origin.target is None or _kinds([x]) != {"-inf"} or not np.isfinite(x).any():
        return False
    lowest = (y.min(initial=0) <= -format_of(y.dtype).largest / 4 for y in origin.target.operands if is_float(y.dtype))
    return "log" in origin.target.node.op or any(lowest)


class NonFinite:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._marks: dict[int, _Mark] = {}
        self._origins: dict[Place, Origin] = {}  # the first of each place, so that few operands are kept

    def observe(
        self, target: CallTarget, operands: Sequence[Tensor], outputs: Sequence[Any], place: Place, is_gradient: bool
    ) -> None:
        made = [_kinds([y]) for y in target.got]
        if not self._marks and not any(made):
            return
        invocation, name = target.invocation, schema.base_name(target.invocation.op)
        unread = (*schema.outs_of(invocation.op), *["self"] * (name in _OVERWRITE or name.endswith("_like")))
        read = [slot.index for slot in invocation.slots if slot.name not in unread]
        marks = {at: mark for at in read if (mark := self._marks.get(storage_of(operands[at])))}
        special = {at: kinds for at in marks if (kinds := _kinds([target.operands[at]]))}
        origins = [marks[at].origin for at in special]
        # `isfinite` is made of `abs` and comparisons. An index that a NaN has decided is as bad as the NaN.
        computes = name not in ("abs", "nansum", "nanmedian") and any(is_float(y.dtype) for y in target.got)
        picks = not computes and any(y.dtype.kind in "iu" for y in target.got)
        for at, mark in marks.items():
            if computes and at in special:
                mark.state = "used"
            elif mark.state == "unread" and not (picks and "nan" in special.get(at, ())):
                mark.state = "looked at"
        for overflow in origins if name == _UNSCALES else ():
            overflow.is_excused |= overflow.is_gradient
            self._journal.notes["Gradients overflowed under loss scaling, which then skips the step."] = None
        for index, (output, kinds) in enumerate(zip(outputs, made, strict=True)):
            if kinds and (origin := self._origin(target, read, origins, kinds, Origin(place, None, is_gradient))):
                self._mark(
                    output, origin, is_harmless=bool(index) or name == "abs" or _is_mask(target.got[index], origin)
                )
            elif not isinstance(output, bool):
                self.used([output])

    def _origin(
        self, target: CallTarget, read: Sequence[int], origins: Sequence[Origin], kinds: set[str], here: Origin
    ) -> Origin | None:
        numbers = [x for x in schema.listed(list(target.invocation.arguments.values())) if isinstance(x, float)]
        given = _kinds(target.operands[at] for at in read) | {str(x) for x in numbers if not math.isfinite(x)}
        if origins:
            return min(origins, key=lambda origin: (origin.target is None, origin.serial))
        if "nan" in given:
            return here
        if given and kinds - {"-inf"} <= given:
            return None
        if here.place not in self._origins or self._origins[here.place].is_excused:
            self._origins[here.place] = replace(here, target=target.kept())
        return self._origins[here.place]

    def _mark(self, tensor: Tensor, origin: Origin, is_harmless: bool) -> None:
        address = StorageWeakRef(tensor.untyped_storage())
        self._marks[storage_of(tensor)] = _Mark(origin, address, "used" if is_harmless else "unread")

    def holds(self, tensor: Tensor) -> bool:
        return (
            bool(self._marks)
            and not tensor.is_nested
            and torch._C._has_storage(tensor)
            and storage_of(tensor) in self._marks
        )

    def used(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(self.holds, tensors):
            self._marks[storage_of(tensor)].state = "used"

    def viewed(self, views: Sequence[Tensor]) -> None:
        """The views that one call gives of one tensor."""
        if views and self.holds(views[0]) and (mark := self._marks[storage_of(views[0])]).state == "unread":
            mark.state = "unread" if _kinds(map(array_of, views)) else "looked at"

    def read_out(self, tensor: Tensor) -> None:
        if self.holds(tensor) and self._marks[storage_of(tensor)].origin.target:
            self.reaches(tensor, "a result")

    def hand_over(self, source: Tensor, other: NonFinite, tensor: Tensor) -> None:
        """Tells `other` that its tensor has the values of `source`."""
        if self.holds(source) and _kinds([values := array_of(tensor)]):
            origin = self._marks[storage_of(source)].origin
            other._mark(tensor, origin, _is_mask(values, origin))

    def reaches(self, tensor: Tensor, what: str) -> None:
        if self.holds(tensor) and _kinds([array_of(tensor)]):
            self._report(self._marks[storage_of(tensor)].origin, what)

    def finish(self) -> None:
        for mark in self._marks.values():
            is_result = mark.state == "unread" or (mark.state == "looked at" and not mark.storage.expired())
            if is_result and mark.origin.target:
                self._report(mark.origin, "a gradient" if mark.origin.is_gradient else "a result")
            elif is_result:
                place = mark.origin.place
                self._journal.notes[
                    f"A result holds a NaN that was already in an operand of {place.op} at {place.source}."
                ] = None

    def _report(self, origin: Origin, what: str) -> None:
        """Only the first is told. Once a step has made NaN, what follows is its consequence."""
        if origin.is_excused or self._journal.has("non-finite"):
            return
        reach = f"It reaches {what}."
        if origin.target is None:
            why = f"an operand of this {origin.place.op} already holds NaN: suspect the data, or audit an earlier step"
            finding = Finding("model-fault", "overflow", (origin.place,), why, (reach,))
        else:
            finding = _finding(origin.target, origin.place, reach, self._journal)
        self._journal.add("non-finite", finding)


@np.errstate(all="ignore")
def _finding(target: CallTarget, place: Place, reach: str, journal: Journal) -> Finding:
    index, got = next((index, y) for index, y in enumerate(target.got) if _kinds([y]))
    bad = np.isnan(got) if np.isnan(got).any() else ~np.isfinite(got)
    at = index_of(bad)
    evidence = [cause("special-elements", count=int(bad.sum()), size=got.size, at=at, effect=reach)]
    for slot, x in list(zip(target.invocation.slots, target.operands, strict=True))[:3]:
        evidence.append(cause("input", name=[slot.name], value=x, at=at if x.shape == got.shape else None))
    finding = Finding("model-fault", "overflow", (place,), words(_why(target, index, bad)), tuple(map(words, evidence)))
    if journal.options.out is None:
        return finding

    def is_not_finite(subgraph: Subgraph, outputs: Tensors) -> Comparisons | None:
        name = target.node.outputs[index]
        y = outputs[name]
        return failing([Comparison(name, y, np.zeros(y.shape), y.dtype, lambda: format_of(y.dtype).largest)])

    delivered = dict(zip(target.node.outputs, target.got, strict=True))
    failure = Failure(target.model, delivered, is_not_finite(target.model, delivered) or (), is_not_finite)
    return with_call_repro(finding, failure, judge(target, journal.options, {}).context, target, journal)


def _why(target: CallTarget, index: int, bad: Array) -> Cause:
    op, got = target.node.op, target.got[index]
    try:
        exact = np.broadcast_to(compute(target.call)[index].value, got.shape)[bad]
    except (NoReferenceError, ValueError):
        exact = got[bad]
    if np.isfinite(exact).any():
        return cause("overflow", declared=got.dtype.name, op=op, peak=magnitude(exact))
    return cause("exact-non-finite", what="NaN" if np.isnan(got).any() else "infinity", op=op)
