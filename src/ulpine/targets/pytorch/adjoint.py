"""The adjoint test, ⟨Jx, y⟩ = ⟨x, Jᵀy⟩: a backward kernel has to be the transpose of the real forward kernel.

It shows what no reference of one call can: two kernels that each follow a right reading of the operator, but not the
same one. That is possible where the forward kernel resamples, and hands its gradient no record of what it read.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ulpine.judge.bounds.node import node_bound
from ulpine.judge.comparison import Comparison
from ulpine.judge.precision.arithmetic import Precision
from ulpine.judge.results import Finding, Place
from ulpine.numerics.formats import Array
from ulpine.ops import compute
from ulpine.ops.aten import schema
from ulpine.ops.aten.invocation import Invocation
from ulpine.ops.aten.schema import Op, Tensor
from ulpine.ops.summation import scattered
from ulpine.targets.pytorch.call import CallTarget
from ulpine.targets.pytorch.journal import Journal
from ulpine.targets.pytorch.recorder import Recorder
from ulpine.targets.pytorch.repro import Witness, made, with_script
from ulpine.targets.pytorch.tensors import copy_of

_RESAMPLERS = ("upsample_", "avg_pool", "reflection_pad", "replication_pad")


class Adjoints:
    """Each geometry is tested once, on one plane of made values."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._tested: set[str] = set()

    def test(self, invocation: Invocation, place: Place) -> None:
        name = schema.base_name(invocation.op)
        if not name.endswith("_backward") or not any(part in name for part in _RESAMPLERS):
            return
        if (key := f"{name}{invocation.arguments}") not in self._tested and invocation.slots[0].layout.size:
            self._tested.add(key)
            self._journal.tally["adjoint test"] += 1
            if finding := _test(invocation, place, self._journal):
                self._journal.enter(place, "wrong", finding.cause)
                self._journal.add(("adjoint", place.op), finding)


def _test(invocation: Invocation, place: Place, journal: Journal) -> Finding | None:
    name, slot = schema.base_name(invocation.op), invocation.slots[0]
    rank = int(next(character for character in name if character.isdigit()))
    forward, backward = (getattr(torch.ops.aten, one).default for one in (name.removesuffix("_backward"), name))
    _, first, *rest = schema.by_position(
        backward, {k: v for k, v in invocation.arguments.items() if k != "grad_input"}
    )[0]
    lengths = rest.pop(0) if "upsample" in name else first.layout.shape
    x, y = (
        made(int(np.prod(shape[-rank:])), -1, 1, slot.dtype, seed).reshape(1, 1, *shape[-rank:]).to(slot.device)
        for seed, shape in enumerate((lengths, slot.layout.shape))
    )
    if "upsample" in name:
        ahead, back = (x, first, *rest), (y, first, list(x.shape), *rest)
    else:
        ahead, back = (x, list(y.shape[2:])) if "adaptive" in name else (x, *rest), (y, x, *rest)
    (left, of_left), (right, of_right) = _product(forward, ahead, y), _product(backward, back, x)
    if abs(left - right) <= of_left + of_right:
        return None
    why = f"it is not the transpose of {schema.name_of(forward)}, and credits other elements than that reads"
    shown = (
        f"On made x and y, forward(x)·y is {left:.6g} and x·backward(y) is {right:.6g}, "
        f"where rounding allows a gap of {of_left + of_right:.2g}."
    )
    finding = Finding("wrong", "node", (place,), why, (shown,))
    recorder = Recorder([x, y])
    with recorder:
        gap = (forward(*ahead).cpu().double() * y.cpu()).sum() - (backward(*back).cpu().double() * x.cpu()).sum()
    program = recorder.program([gap])
    failed = Comparison(program.outputs[0], copy_of(gap), np.zeros(()), np.dtype(float), lambda: of_left + of_right)
    return with_script(finding, Witness(program, [failed]), journal)


def _product(op: Op, args: tuple[Any, ...], other: Tensor) -> tuple[float, float]:
    """The kernel's result times `other`, summed, and how far the kernel's rounding can move that."""
    invocation, operands = Invocation.of(op, schema.by_name(op, args, {}))
    result = op(*args)
    target = CallTarget(invocation.returning([result]), list(map(copy_of, operands)), [copy_of(result)])
    factors: Array = copy_of(other).astype(np.float64)
    (exact,) = compute(target.call)
    errors = np.abs(factors) * node_bound(target.call, exact, Precision(narrow_steps=True))
    return float((target.got[0].astype(np.float64) * factors).sum()), float(
        scattered(errors.sum(), np.square(errors).sum())
    )
