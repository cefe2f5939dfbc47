"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from ulpine.ops.activations import named_activation
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.recurrence import recurrence
from ulpine.ops.samples import normal, pick, size
from ulpine.ops.summation import matmul
from ulpine.ops.term import Term, concatenated, constant, joined, operand
from ulpine.ops.undefined import open_where

_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_ONE = constant(1)


@dataclass(frozen=True)
class Projection:
    """How one direction brings its inputs and its state to the gates."""

    of_inputs: Callable[[Term], Term]  # X·W, given the bias to add
    r: Term  # (hidden, gates·hidden)
    read: Callable[[int, Term], Term] = lambda step, state: state  # what a step makes of the state before it


@dataclass(frozen=True)
class _Cell:
    """One direction of a node. Each step is given the input already multiplied by W, with W's bias."""

    call: Call
    kind: str
    hidden: int
    activations: Sequence[Callable[[Term], Term]]

    def gate(self, x: Term, first: int, count: int = 1) -> Term:
        return x[..., first * self.hidden : (first + count) * self.hidden]

    def activate(self, which: int, x: Term) -> Term:
        if (limit := self.call.attr("clip")) is not None:
            x = Term(np.clip(x.value, -limit, limit), (x,), lambda error: error)
        return self.activations[which](x)

    def rnn(self, h: Term, x: Term, r: Term, bias: Term) -> Term:
        return self.activate(0, matmul(h, r, x + bias))

    def gru(self, h: Term, x: Term, r: Term, bias: Term) -> Term:
        gates = self.activate(0, matmul(h, self.gate(r, 0, 2), self.gate(x, 0, 2) + self.gate(bias, 0, 2)))
        update, reset = self.gate(gates, 0), self.gate(gates, 1)
        if self.call.attr("linear_before_reset", 0):
            candidate = reset * matmul(h, self.gate(r, 2), self.gate(bias, 2)) + self.gate(x, 2)
        else:
            candidate = matmul(reset * h, self.gate(r, 2), self.gate(x, 2) + self.gate(bias, 2))
        return (_ONE - update) * self.activate(1, candidate) + update * h

    def lstm(self, state: Term, x: Term, r: Term, bias: Term, peepholes: Term | None = None) -> Term:
        """The state is h and c side by side."""
        h, c = self.gate(state, 0), self.gate(state, 1)
        sums = matmul(h, r, x + bias)

        def gate(index: int, seen: Term) -> Term:
            inner = self.gate(sums, index)
            return self.activate(0, inner + self.gate(peepholes, index) * seen if peepholes else inner)

        admit = gate(0, c)
        keep = _ONE - admit if self.call.attr("input_forget", 0) else gate(2, c)
        c = keep * c + admit * self.activate(1, self.gate(sums, 3))
        return concatenated([gate(1, c) * self.activations[2](c), c], -1)


def _time_major(call: Call, index: int) -> Term:
    return operand(call, index).transpose(1, 0, 2) if call.attr("layout", 0) else operand(call, index)


def _plain_projection(call: Call, direction: int) -> Projection:
    w, r = (operand(call, index)[direction].transpose(1, 0) for index in (1, 2))
    return Projection(lambda bias: matmul(_time_major(call, 0), w, bias), r)


def _direction(cell: _Cell, projection: Projection, direction: int, *, backward: bool) -> tuple[Term, Term]:
    """The hidden state at each time, and the whole last state."""
    call, width = cell.call, projection.r.value.shape[1]
    biases = operand(call, 3)[direction] if call.has(3) else constant(np.zeros(2 * width))
    order = slice(None, None, -1 if backward else 1)
    inputs = projection.of_inputs(biases[:width])[order]
    steps, batch, _ = inputs.value.shape
    live = (np.arange(steps)[order, None] < (call[4] if call.has(4) else np.full(batch, steps)))[..., None]
    starts = [
        _time_major(call, index)[direction] if call.has(index) else constant(np.zeros((batch, cell.hidden)))
        for index in ((5, 6) if cell.kind == "LSTM" else (5,))
    ]
    weights = [projection.r, biases[width:], *([operand(call, 7)[direction]] if call.has(7) else [])]
    update: Callable[..., Term] = getattr(cell, cell.kind.lower())

    def step(time: int, state: Term, inputs: Term, weights: Sequence[Term]) -> Term:
        updated = update(projection.read(time, state), inputs, *weights)
        return joined([updated, state], lambda either: np.where(live[time], *either))

    initial = concatenated(starts, -1)
    states = recurrence(step, initial, inputs, weights)
    return cell.gate(states, 0).where(live, 0)[order], states[-1] if steps else initial


def recurrent_cases(rng: Generator, op: str) -> Iterator[Case]:
    for dtype in (np.float32, np.float32, np.float16):
        steps, batch, inputs, hidden = size(rng, 1, 12), size(rng, 1, 3), size(rng, 1, 12), size(rng, 2, 20)
        direction = pick(rng, ("forward", "reverse", "bidirectional"))
        ways, width = 1 + (direction == "bidirectional"), _GATES[op] * hidden
        attrs: dict[str, Any] = {"hidden_size": hidden, "direction": direction}
        if op == "GRU":
            attrs["linear_before_reset"] = size(rng, 0, 1)
        operands = [
            normal(rng, [steps, batch, inputs], dtype),
            normal(rng, [ways, width, inputs], dtype, inputs**-0.5),
            normal(rng, [ways, width, hidden], dtype, hidden**-0.5),
            normal(rng, [ways, 2 * width], dtype, 0.3),
            pick(rng, (None, rng.integers(1, steps + 1, batch, np.int32))),
            *(normal(rng, [ways, batch, hidden], dtype) for _ in range(1 + (op == "LSTM"))),
        ]
        yield Case(operands, attrs, (1, 2, 3), outputs=2 + (op == "LSTM"))


def backward_directions(call: Call) -> list[bool]:
    direction = call.attr("direction", "forward")
    return [False, True] if direction == "bidirectional" else [direction == "reverse"]


def recurrent(call: Call) -> list[Result]:
    return unrolled(call, call.node.op, partial(_plain_projection, call))


def unrolled(call: Call, kind: str, projection_of: Callable[[int], Projection]) -> list[Result]:
    """Y, Y_h and Y_c of a node whose cells are of this kind."""
    defaults = _ACTIVATIONS[kind]
    alphas, betas = (iter(call.attr(name, [])) for name in ("activation_alpha", "activation_beta"))
    curves = [named_activation(name, alphas, betas) for name in call.attr("activations") or defaults * 2]
    runs = []
    for index, backward in enumerate(backward_directions(call)):
        projection = projection_of(index)
        hidden = len(projection.r.value)
        cell = _Cell(call, kind, hidden, curves[index * len(defaults) :])
        runs.append(_direction(cell, projection, index, backward=backward))
    y = joined([sequence for sequence, _ in runs], partial(np.stack, axis=1))
    last = joined([state for _, state in runs], np.stack)
    if call.attr("layout", 0):
        y, last = y.transpose(2, 0, 1, 3), last.transpose(1, 0, 2)
    results = [y.result(), last[..., :hidden].result(), last[..., hidden:].result()]
    # A gate need not pass a NaN on, and a sequence without steps has no last state.
    unused = (call[4] == 0).reshape((-1, 1, 1) if call.attr("layout", 0) else (-1, 1)) if call.has(4) else False
    return [
        open_where(each, np.isnan(each.value) | (index > 0 and unused), index) for index, each in enumerate(results)
    ]


for _op in _GATES:
    operator(_op, cases=partial(recurrent_cases, op=_op))(recurrent)
