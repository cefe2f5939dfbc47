"""RNN, GRU and LSTM, written out step by step. The inputs' products are taken for all steps at once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ulpine.engine.ir import build
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.build import pointwise
from ulpine.engine.ir.scalar import Scalar, where
from ulpine.engine.ir.tensor import FLOAT, Tensor
from ulpine.engine.ir.types import UnsupportedError
from ulpine.engine.lowering.activations import named
from ulpine.engine.lowering.control_flow import unrolled
from ulpine.engine.lowering.elementwise import as_type
from ulpine.engine.lowering.movement import at_position, stacked
from ulpine.engine.lowering.products import matmul
from ulpine.engine.lowering.rule import Op, rule

_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


@dataclass(frozen=True)
class _Cell:
    """One direction of a node. A step takes the input times W, with W's bias, and the state, and gives the next."""

    op: Op
    activations: Sequence[Callable[[Scalar], Scalar]]
    weights: Tensor  # R, transposed
    bias: Tensor  # R's
    peepholes: Tensor | None

    def gate(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        hidden = self.weights.shape[0]
        return build.narrow(x, x.rank - 1, first * hidden, (first + count) * hidden)

    def recurrence(self, h: Tensor, first: int, count: int = 1) -> Tensor:
        product = matmul(h, self.gate(self.weights, first, count), FLOAT)
        return pointwise(operator.add, product, self.gate(self.bias, first, count))

    def activate(self, which: int, *terms: Scalar) -> Scalar:
        x, limit = build.total(terms), self.op.attr("clip")
        return self.activations[which](x if limit is None else fn.clamp(x, -limit, limit))

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [pointwise(partial(self.activate, 0), x, self.recurrence(h, 0))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        gates = pointwise(partial(self.activate, 0), self.gate(x, 0, 2), self.recurrence(h, 0, 2))
        if self.op.attr("linear_before_reset"):
            carried = pointwise(operator.mul, self.gate(gates, 1), self.recurrence(h, 2))
        else:
            carried = self.recurrence(pointwise(operator.mul, self.gate(gates, 1), h), 2)
        candidate = pointwise(partial(self.activate, 1), carried, self.gate(x, 2))
        update = self.gate(gates, 0)
        return [pointwise(lambda new, kept, old: (1 - kept) * new + kept * old, candidate, update, h)]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        sums = pointwise(operator.add, x, self.recurrence(h, 0, 4))

        def gate(index: int, seen: Tensor) -> Tensor:
            peeped = [pointwise(operator.mul, seen, self.gate(self.peepholes, index))] if self.peepholes else []
            return pointwise(partial(self.activate, 0), self.gate(sums, index), *peeped)

        admit = gate(0, c)
        keep = pointwise(lambda share: 1 - share, admit) if self.op.attr("input_forget") else gate(2, c)
        c = pointwise(lambda i, f, old, new: f * old + i * self.activate(1, new), admit, keep, c, self.gate(sums, 3))
        return [pointwise(lambda o, cell: o * self.activations[2](cell), gate(1, c), c), c]


def _time_major(op: Op, x: Tensor) -> Tensor:
    return build.transpose(x, (1, 0, 2)) if op.attr("layout") else x


def _direction(op: Op, way: int, backward: bool) -> list[Tensor]:
    """The hidden state at each time, and then the last state."""
    x, defaults = _time_major(op, op[0]), _ACTIVATIONS[op.node.op]
    (steps, batch, _), (width, hidden) = x.shape, op[2].shape[1:]
    names = (op.attr("activations") or defaults * 2)[way * len(defaults) :]
    w, r = (build.transpose(at_position(op[index], 0, way), (1, 0)) for index in (1, 2))
    biases = at_position(op[3], 0, way) if op.optional(3) else build.full([2 * width], FLOAT, 0)
    peepholes = at_position(op[7], 0, way) if op.optional(7) else None
    cell = _Cell(op, [named(name) for name in names], r, build.narrow(biases, 0, width, 2 * width), peepholes)
    inputs = pointwise(operator.add, matmul(x, w, FLOAT), build.narrow(biases, 0, 0, width))
    zeros = build.full((batch, hidden), FLOAT, 0)
    starts = (5, 6) if op.node.op == "LSTM" else (5,)
    state = [at_position(_time_major(op, op[index]), 0, way) if op.optional(index) else zeros for index in starts]
    outputs = [zeros] * steps
    for time in unrolled(steps)[:: -1 if backward else 1]:
        new = getattr(cell, op.node.op.lower())(at_position(inputs, 0, time), *state)
        outputs[time] = _while_alive(op, time, new[0], zeros)
        state = [_while_alive(op, time, *pair) for pair in zip(new, state, strict=True)]
    return [stacked(outputs, 0), *state]


def _while_alive(op: Op, time: int, value: Tensor, otherwise: Tensor) -> Tensor:
    """`value` for the sequences that have not ended."""
    if op.optional(4) is None:
        return value
    lengths = build.reshape(op[4], (value.shape[0], 1))
    return pointwise(lambda a, b, length: where(length > time, a, b), value, otherwise, lengths)


@rule(*_ACTIVATIONS)
def recurrent(op: Op) -> list[Tensor]:
    if op.attr("activation_alpha") or op.attr("activation_beta"):
        raise UnsupportedError("activations with parameters")
    direction = op.attr("direction", "forward")
    ways = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    sequences, *states = zip(*(_direction(op, way, backward) for way, backward in enumerate(ways)), strict=True)
    y = build.transpose(stacked(sequences, 1), (2, 0, 1, 3) if op.attr("layout") else range(4))
    return [as_type(result, op[0]) for result in (y, *(_time_major(op, stacked(last, 0)) for last in states))]
