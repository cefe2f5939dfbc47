"""The operators of recurrent models. A scan gives one flat tensor: its outputs, and then its last state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import Array
from ulpine.ops.activations import SOFTPLUS
from ulpine.ops.arguments import in_range
from ulpine.ops.curves import EXP
from ulpine.ops.ggml.table import operator
from ulpine.ops.record import Call, Result
from ulpine.ops.recurrence import recurrence
from ulpine.ops.summation import matmul, total
from ulpine.ops.term import Term, concatenated, constant, operand

# From a state (sequence, head, row, column) and one token's row vectors (sequence, head, 1, width) to the next state.
Update: TypeAlias = Callable[..., Term]
# Given some heads, their outputs (token, sequence, head, width) and their last state.
Scan: TypeAlias = Callable[[Array], tuple[Term, Term]]

_STATES = 2**19  # elements of all tokens' states that are held at once


def _by_token(x: Array, heads: Array) -> Term:
    """(sequence, token, head, width) as (token, sequence, head, width)."""
    return constant(x[:, :, heads].swapaxes(0, 1))


def _column(row: Term) -> Term:
    return row.moved(lambda x: x.swapaxes(-1, -2))


def _states(update: Update, initial: Array, parts: Sequence[Term], weights: Sequence[Term] = ()) -> Term:
    ends = np.cumsum([0, *(part.value.shape[3] for part in parts)])

    def step(_: int, state: Term, inputs: Term, weights: Sequence[Term]) -> Term:
        return update(state, *(inputs[..., None, ends[i] : ends[i + 1]] for i in range(len(parts))), *weights)

    return recurrence(step, constant(initial), concatenated(parts, 3), weights)


def _read(states: Term, vector: Term) -> Term:
    return matmul(states, vector[..., None])[..., 0]


def _flat(scan: Scan, tokens: int, state: Array, shape: Sequence[int]) -> Result:
    """A few heads at a time. Their terms are made anew for the bound, since all of them would not fit in memory."""
    count = max(_STATES // (tokens * state[:, 0].size), 1)

    def joined(of: Callable[[Term], Array | float]) -> Array:
        def parts() -> Iterator[list[Array]]:
            for first in range(0, state.shape[1], count):
                terms = scan(np.arange(first, min(first + count, state.shape[1])))
                yield [np.broadcast_to(of(term), term.value.shape).copy() for term in terms]

        outputs, states = zip(*parts(), strict=True)
        whole = np.concatenate(outputs, 2).swapaxes(0, 1), np.concatenate(states, 1)
        return np.concatenate([part.reshape(-1) for part in whole]).reshape(shape)

    return Result(joined(lambda term: term.value), lambda r: joined(lambda term: term.bound(r, ())))


def _require_one_snapshot(call: Call) -> None:
    if call.attr("snapshots", 0) > 1:
        raise NoReferenceError(f"Ulpine has no reference for {call.node.op} with several snapshots of its state")


@operator("SSM_CONV", sources=2)
def short_convolution(call: Call) -> Result:
    taps = operand(call, 1)[0, 0, :, None]
    windows = operand(call, 0).moved(lambda x: np.lib.stride_tricks.sliding_window_view(x, taps.value.shape[2], 3))
    return total(windows * taps, (4,))[..., 0].transpose(0, 1, 3, 2).result()


@operator("SSM_SCAN", sources=7, parameters="snapshots:i")
def selective_scan(call: Call) -> Result:
    _require_one_snapshot(call)
    x, steps, decay, b, c = call[1], call[2][0][..., None], call[3][0, 0][:, None], call[4], call[5]
    state = call.tensor(0)[in_range(call.tensor(6).reshape(-1), len(call.tensor(0)))]
    if state.shape[1:3] != x.shape[2:] or len(decay) != x.shape[2]:
        raise ValueError("its state does not fit its input")

    def update(state: Term, x: Term, step: Term, b: Term, decay: Term) -> Term:
        return state * EXP(step * decay) + _column(x * step) * b

    def scan(heads: Array) -> tuple[Term, Term]:
        groups = heads * b.shape[2] // x.shape[2]
        parts = _by_token(x, heads), SOFTPLUS(_by_token(steps, heads)), _by_token(b, groups)
        states = _states(update, state[:, heads], parts, [constant(decay[heads])])
        return _read(states, _by_token(c, groups)), states[-1]

    return _flat(scan, x.shape[1], state, (1, 1, 1, -1))


@operator("GATED_DELTA_NET", sources=6, parameters="snapshots:i")
def gated_delta_rule(call: Call) -> Result:
    _require_one_snapshot(call)
    q, k, v, gate, rate = (call[index] for index in range(5))
    sequences, tokens, count, width = v.shape
    state = call[5].reshape(sequences, count, width, width)

    def update(state: Term, k: Term, v: Term, decay: Term, rate: Term) -> Term:
        state = state * decay
        return state + (_column(v) - matmul(state, _column(k))) * rate * k

    def scan(heads: Array) -> tuple[Term, Term]:
        parts = _by_token(k, heads % k.shape[2]), _by_token(v, heads), EXP(_by_token(gate, heads))
        states = _states(update, state[:, heads], [*parts, _by_token(rate, heads)])
        # A GPU takes the root anew, to a few roundings.
        scale = Term(np.asarray(width**-0.5), slack=lambda r: 4 * r.u * width**-0.5)
        return _read(states, _by_token(q, heads % q.shape[2])) * scale, states[-1]

    return _flat(scan, tokens, state, (1, 1, -1, count * width))


def _sequences(call: Call, indices: Sequence[int], state: int) -> tuple[list[Array], Array]:
    """Operands in which the tokens of all sequences follow each other, taken apart; and the state."""
    count, width = call.tensor(indices[0]).shape[2:]
    initial = call[state].reshape(-1, count, width, width)
    return [call[index].reshape(len(initial), -1, count, width) for index in indices], initial


@operator("RWKV_WKV7", sources=7)
def wkv7(call: Call) -> Result:
    (r, *others), state = _sequences(call, range(6), 6)

    def update(state: Term, decay: Term, k: Term, v: Term, a: Term, b: Term) -> Term:
        return state * decay + _column(v) * k + matmul(state, _column(a)) * b

    def scan(heads: Array) -> tuple[Term, Term]:
        states = _states(update, state[:, heads], [_by_token(x, heads) for x in others])
        return _read(states, _by_token(r, heads)), states[-1]

    return _flat(scan, r.shape[1], state, (1, 1, -1, r[0, 0].size))


def _decayed(state: Term, k: Term, v: Term, decay: Term) -> Term:
    return state * _column(decay) + _column(k) * v


@operator("RWKV_WKV6", sources=6)
def wkv6(call: Call) -> Result:
    (k, v, r, decay), state = _sequences(call, (0, 1, 2, 4), 5)
    bonus = call[3].reshape(*k.shape[2:], 1)

    def scan(heads: Array) -> tuple[Term, Term]:
        keys, values = _by_token(k, heads), _by_token(v, heads)
        states = _states(_decayed, state[:, heads], [keys, values, _by_token(decay, heads)])
        before = concatenated([constant(state[None, :, heads]), states[:-1]], 0)
        seen = before + keys[..., None] * values[..., None, :] * constant(bonus[heads])
        return _read(_column(seen), _by_token(r, heads)), states[-1]

    return _flat(scan, k.shape[1], state, (1, 1, -1, k[0, 0].size))


@operator("GATED_LINEAR_ATTN", sources=5, parameters="scale:f")
def gated_linear_attention(call: Call) -> Result:
    (k, v, q, decay), state = _sequences(call, range(4), 4)

    def scan(heads: Array) -> tuple[Term, Term]:
        states = _states(_decayed, state[:, heads], [_by_token(x, heads) for x in (k, v, decay)])
        return _read(_column(states), _by_token(q, heads).scaled(call.attr("scale", 1.0))), states[-1]

    return _flat(scan, k.shape[1], state, (1, 1, -1, k[0, 0].size))


@operator("SOLVE_TRI", sources=2)
def forward_substitution(call: Call) -> Result:
    """A·X = B for a lower triangle A. Each row's own error reaches the later ones through A's inverse."""
    a, b = np.tril(call[0]), call[1]
    inverse = np.linalg.inv(a)
    x = inverse @ b
    sizes = np.abs(inverse) @ (np.abs(a) @ np.abs(x) + np.abs(b))
    return Result(x, lambda r: (r.sum_of(a.shape[3]) + 5 * r.u) * sizes)
