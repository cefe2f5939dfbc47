"""Branches and loops, where it is known beforehand which way they go: they are then written out."""

from __future__ import annotations

import numpy as np

from ulpine.engine.ir import build
from ulpine.engine.ir.tensor import Tensor
from ulpine.engine.ir.types import UnsupportedError
from ulpine.engine.lowering.movement import at_position, stacked
from ulpine.engine.lowering.rule import Op, rule
from ulpine.ops.arguments import axis_of

_MOST_UNROLLED = 1024  # every step that is written out adds its own dispatches to the plan


def unrolled(steps: int) -> range:
    if not 0 < steps <= _MOST_UNROLLED:
        raise UnsupportedError(f"a loop of {steps} steps")
    return range(steps)


@rule("If")
def branch(op: Op) -> list[Tensor]:
    return op.scope.inline(op.node, op.attr("then_branch" if op.contents(op[0]).item() else "else_branch"), [])


@rule("Loop")
def loop(op: Op) -> list[Tensor]:
    def holds(condition: Tensor | None) -> bool:
        return condition is None or bool(op.contents(condition).item())

    if op.optional(0) is None or not holds(op.optional(1)):
        raise UnsupportedError("a loop whose number of steps is not known")
    state, steps = [op[index] for index in range(2, len(op.operands))], []
    for step in unrolled(*op.integers(0)):
        counters = [build.constant(np.array(step, np.int64)), build.constant(np.array(True))]
        condition, *outputs = op.scope.inline(op.node, op.attr("body"), counters + state)
        state = outputs[: len(state)]
        steps.append(outputs[len(state) :])
        if not holds(condition):
            break
    return state + [stacked(parts, 0) for parts in zip(*steps, strict=True)]


@rule("Scan")
def scan(op: Op) -> list[Tensor]:
    if op.opset < 9:
        raise UnsupportedError("Scan with a batch axis")

    def setting(name: str, index: int) -> int:
        return int(op.attr(f"scan_{name}")[index]) if op.attr(f"scan_{name}") else 0

    count = op.attr("num_scan_inputs")
    state, steps = op.tensors[:-count], []
    scanned = [(x, axis_of(setting("input_axes", i), x.rank)) for i, x in enumerate(op.tensors[-count:])]
    (length,) = {x.shape[axis] for x, axis in scanned}
    for step in unrolled(length):
        places = [length - 1 - step if setting("input_directions", i) else step for i in range(count)]
        slices = [at_position(x, axis, place) for (x, axis), place in zip(scanned, places, strict=True)]
        outputs = op.scope.inline(op.node, op.attr("body"), state + slices)
        state = outputs[: len(state)]
        steps.append(outputs[len(state) :])
    return state + [
        stacked(parts[::-1] if setting("output_directions", i) else parts, setting("output_axes", i))
        for i, parts in enumerate(zip(*steps, strict=True))
    ]
