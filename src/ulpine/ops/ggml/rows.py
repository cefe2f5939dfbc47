"""Operators that take each row as a whole: norms, sums and rankings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ulpine.numerics.compare import magnitude
from ulpine.numerics.formats import Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.activations import clipped
from ulpine.ops.curves import SQRT
from ulpine.ops.ggml.table import kernel_of, operator
from ulpine.ops.norms import normalise
from ulpine.ops.record import Call, Result, Value
from ulpine.ops.summation import largest_partial, mean, total
from ulpine.ops.term import Term, operand
from ulpine.ops.traits import Trait

_HARMLESS = 2.0**-14  # of a result's range: the judge's own limit for a loss that is worth a user's attention
_INDEX = np.dtype(np.int32)


@operator("RMS_NORM", parameters="eps:f")
def rms_norm(call: Call) -> Result:
    return normalise(operand(call, 0), (3,), call.attr("eps", 0.0), None, centred=False).y.result()


@operator("NORM", parameters="eps:f")
def norm(call: Call) -> Result:
    """A variance taken as E[x²] − E[x]² needs no mention while it does no harm."""
    y = normalise(operand(call, 0), (3,), call.attr("eps", 0.0), None).y

    def slack(r: Rounding) -> Array:
        harmless = np.minimum(y.bound(r, ()), _HARMLESS * magnitude(y.value))
        return np.asarray(np.maximum(y.bound(replace(r, lenient=False), ()), harmless))

    return y.result() if kernel_of(call).arithmetic.steps == "one-pass" else replace(y.result(), slack=slack)


@operator("L2_NORM", parameters="eps:f")
def l2_norm(call: Call) -> Result:
    x = operand(call, 0)
    return (x / clipped(call.attr("eps", 0.0), np.inf)(SQRT(total(x * x, (3,))))).result()


@operator("SUM_ROWS", "SUM")
def summed(call: Call) -> Result:
    return total(operand(call, 0), (0, 1, 2, 3) if call.node.op == "SUM" else (3,)).result()


@operator("MEAN", traits=Trait.AVERAGES)
def average(call: Call) -> Result:
    return mean(operand(call, 0), (3,)).result()


@operator("CUMSUM")
def running_sum(call: Call) -> Result:
    x = operand(call, 0)
    y = x.value.cumsum(3)
    sizes = largest_partial(np.abs(x.value).cumsum(3), y)
    # A scan in blocks may subtract an element from a sum that holds it, which doubles the roundings.
    return Term(y, (x,), lambda error: error.cumsum(3), lambda r: r.sum_of(2 * y.shape[3]) * sizes).result()


def _ranking(scores: Array, count: int, *, is_sorted: bool) -> Result:
    """The places of each row's `count` lowest scores. Equal scores, and a row with a NaN, leave a choice."""
    mine = np.argsort(scores, 3, kind="stable")[..., :count].astype(_INDEX)

    def choose(outputs: Sequence[Value]) -> Array:
        theirs = np.clip(outputs[0], 0, scores.shape[3] - 1)
        picked = np.take_along_axis(scores, theirs, 3)
        fits = (picked if is_sorted else np.sort(picked, 3)) == np.take_along_axis(scores, mine, 3)
        is_right = fits.all(3) & (np.diff(np.sort(theirs, 3)) != 0).all(3)
        chosen = np.where(is_right[..., None], theirs, mine)
        return np.where(np.isnan(scores).any(3, keepdims=True), outputs[0], chosen)

    return Result(mine, dtype=_INDEX, choose=choose)


@operator("ARGSORT", parameters="descending:i")
def argsort(call: Call) -> Result:
    return _ranking(-call[0] if call.attr("descending", 0) else call[0], call[0].shape[3], is_sorted=True)


@operator("TOP_K", "ARGMAX")
def largest(call: Call) -> Result:
    if call.node.op == "TOP_K":
        return _ranking(-call[0], kernel_of(call).shape[3], is_sorted=False)
    ranking = _ranking(-call[0], 1, is_sorted=True)
    choose = ranking.choose
    assert choose is not None
    column, row = ranking.value.shape, (1, 1, 1, -1)
    return Result(
        ranking.value.reshape(row), dtype=_INDEX, choose=lambda got: choose([got[0].reshape(column)]).reshape(row)
    )
