"""ONNX Runtime's DynamicQuantizeLSTM, which quantises its hidden state anew at every step.

One code that tips the other way at a tie sets off others at each later step, so two right runs part for good. Each step
is therefore judged on the hidden state that the backend itself delivered for the step before.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.compare import distance, scores
from ulpine.numerics.formats import BFLOAT16, FLOAT32, Array, Format
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import observed
from ulpine.ops.integer_products import dynamic_factors, some_codes
from ulpine.ops.quantize import real, scales
from ulpine.ops.record import Call, Case, Result, Value, operator
from ulpine.ops.recurrent import Projection, backward_directions, recurrent_cases, unrolled
from ulpine.ops.specimens import Rng
from ulpine.ops.summation import matmul
from ulpine.ops.term import Term, concatenated, constant

# A hidden state is a sigmoid times a tanh. A Y far beyond that is no state from which a step could be judged.
_LARGEST_STATE = 2


def _cases(rng: Rng) -> Iterator[Case]:
    for case, by_column in zip(recurrent_cases(rng, "LSTM"), (False, True), strict=False):
        x, w, r, bias, _, h, c = case.inputs
        weights = [some_codes(rng, *np.swapaxes(np.asarray(each), 1, 2).shape, signed=True) for each in (w, r)]
        each = weights[0].shape[::2] if by_column else weights[0].shape[:1]
        parameters = [part for _ in weights for part in (scales(rng, *each) / 4, np.zeros(each, np.int8))]
        yield Case([x, *weights, bias, None, h, c, None, *parameters], case.attrs, (1, 2, 3, 8, 9, 10, 11), 3)


def _weights(call: Call, index: int, direction: int) -> Term:
    scale, zero = (real(call, 6 + 2 * index + offset)[direction] for offset in (0, 1))
    return constant((call.tensor(index)[direction] - zero) * scale, rounded=True)


def _requantised(x: Array) -> Term:
    codes, scale = dynamic_factors(constant(x))
    return codes * scale


def _before_each_step(call: Call, y: Array, direction: int) -> Array:
    after = y[:: -1 if backward_directions(call)[direction] else 1, direction]
    first = call[5][direction] if call.has(5) else np.zeros(after.shape[1:])
    return np.concatenate([first[None], after[:-1]])


def _projection(call: Call, y: Array | None, rows: int, direction: int) -> Projection:
    """`y` is the backend's Y, if its steps are followed. So many `rows` of the batch are quantised together."""
    held = _requantised if rows else constant
    r = _weights(call, 2, direction)
    hidden = len(r.value)
    delivered = None if y is None else _before_each_step(call, y, direction)

    def read(step: int, state: Term) -> Term:
        h = state.value[..., :hidden] if delivered is None else delivered[step]
        parts = [held(part) for part in np.split(h, range(rows, len(h), rows) if rows else 1)]
        c = state[..., hidden:]
        return concatenated([concatenated(parts, 0).broadcast(c.value.shape), c], -1)

    return Projection(lambda bias: matmul(held(call[0]), _weights(call, 1, direction), bias), r, read)


def _followed(call: Call, plain: Sequence[Array], outputs: Sequence[Value], format: Format) -> list[Array]:
    """The backend's outputs wherever each is a right step from its own state, and the right step elsewhere."""
    got = [observed(outputs, index, value.shape) for index, value in enumerate(plain)]
    if got[0] is None or not (np.abs(got[0]) <= _LARGEST_STATE).all():
        return list(plain)
    batch, attempts = call.tensor(0).shape[1], []
    # Threads share out the batch, and each quantises its own rows. OpenVINO quantises none, which nothing forbids.
    for rows in (*dict.fromkeys(-(-batch // threads) for threads in range(1, batch + 1)), 0):
        results = unrolled(call, "LSTM", partial(_projection, call, got[0], rows))
        attempts.append([_admitted(result, mine, format) for result, mine in zip(results, got, strict=True)])
        if np.array_equal(attempts[-1][0], got[0]):
            return attempts[-1]
    return attempts[0]


def _admitted(result: Result, got: Array | None, format: Format) -> Array:
    if got is None:
        return np.asarray(result.value)
    allowance = result.allowance(Rounding.declared(format))
    return np.where(scores(distance(got, result.value), allowance) <= 1, got, result.value)


@operator("DynamicQuantizeLSTM", domain="com.microsoft", cases=_cases)
def dynamic_quantize_lstm(call: Call) -> list[Result]:
    steps, batch, _ = call.tensor(0).shape
    if not call.node.outputs[0] or (call.has(4) and (call[4] != steps).any()):
        raise NoReferenceError("its steps can be followed only if it delivers Y and its sequences are of one length")
    plain = [result.value for result in unrolled(call, "LSTM", partial(_projection, call, None, batch))]
    followed: list[tuple[Sequence[Value], list[Array]]] = []  # the three outputs are asked about the same run in turn

    def choose(index: int, outputs: Sequence[Value]) -> Array:
        if not followed or followed[0][0] is not outputs:
            followed[:] = [(outputs, _followed(call, plain, outputs, FLOAT32))]
        return followed[0][1][index]

    def in_bf16(index: int, outputs: Sequence[Value]) -> Array:
        is_on_grid = outputs[0] is not None and BFLOAT16.holds(outputs[0])
        return _followed(call, plain, outputs, BFLOAT16)[index] if is_on_grid else plain[index]

    doubt = "the operator is not specified, and the backend takes its steps in bf16 where ONNX Runtime quantises them"
    return [
        Result(value.astype(np.float32), choose=partial(choose, index), doubt=doubt, other=partial(in_bf16, index))
        for index, value in enumerate(plain)
    ]
