"""Matrix products with weights in any format. The weights are unpacked a few rows at a time, and never kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ulpine.numerics.formats import FLOAT16, Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import in_range
from ulpine.ops.ggml.arithmetic import BLOCK, Arithmetic, as_read, quantising_error, sum_errors
from ulpine.ops.ggml.blocks import has_minimum, is_blocks, minima, shape_of, unpacked
from ulpine.ops.ggml.table import kernel_of, operator
from ulpine.ops.parallel import for_each
from ulpine.ops.record import Call, Result
from ulpine.ops.summation import product_slack, scattered

_PARAMETERS = "precision:i hint:i precision_0:i precision_1:i"  # none changes the exact result
_CHUNK = 2**18  # weights, whose few copies then stay in a core's cache
_HALF_STEP = FLOAT16.tiny * FLOAT16.u  # of float16's subnormals
_IN_FLOAT16 = Rounding(FLOAT16, FLOAT16, FLOAT16)
# The square of the most that a block's offset and its scaled codes reach, in mean squares of its weights. A kernel may
# multiply by the two apart, and so err in proportion to them, not to the weight that they cancel to.
_OFFSET = 8


@dataclass(frozen=True)
class _Rows:
    """One call's activations, a row for each row of its result."""

    x: Array
    matrix: Array  # for each row, which matrix of the weights it meets
    shape: tuple[int, ...]  # of the result
    doubt: Array | None
    sums: Array  # the error of each block's sum, which multiplies the weights' minimum
    arithmetic: Arithmetic


def _rows(call: Call) -> _Rows:
    *stack, count, terms = shape_of(call.tensor(0))
    x = call.tensor(1)
    if x.shape[3] != terms:
        raise ValueError("the rows of its factors differ in length")
    if call.node.op == "MUL_MAT_ID":
        ids = in_range(call.tensor(2)[0, 0], stack[1])
        if len(ids) != x.shape[1] or ids.shape[1] % x.shape[2] or ids.min(initial=0) < 0:
            raise ValueError("its indices do not fit its activations")
        x, matrix = x[:, :, np.arange(ids.shape[1]) % x.shape[2]], ids
    else:
        if x.shape[0] % stack[0] or x.shape[1] % stack[1]:
            raise ValueError("its first factor cannot be repeated to fit the second")
        outer, inner = (np.arange(x.shape[axis]) * stack[axis] // x.shape[axis] for axis in (0, 1))
        matrix = np.broadcast_to((outer[:, None] * stack[1] + inner)[..., None], x.shape[:3])
    arithmetic = kernel_of(call).arithmetic
    given = unpacked(x).reshape(-1, terms)
    rows, doubt = as_read(given, arithmetic.activations)
    sums = np.zeros((len(rows), terms // BLOCK * has_minimum(call.tensor(0).dtype)))
    if sums.size and arithmetic.activations.startswith("q8_0"):
        sums = sum_errors(given, arithmetic.activations)
    if arithmetic.steps == "int8":
        doubt = quantising_error(rows)
    return _Rows(rows, matrix.reshape(-1), (*x.shape[:3], count), doubt, sums, arithmetic)


def multiply(calls: Sequence[Call], *, in_threads: bool = False, bounded: bool = True) -> list[Result]:
    """The results of products with the same weights. Unpacking those costs most, and is done once for all."""
    weights, all_rows = calls[0].tensor(0), [_rows(call) for call in calls]
    *_, count, terms = shape_of(weights)
    x, matrix = np.concatenate([rows.x for rows in all_rows]), np.concatenate([rows.matrix for rows in all_rows])
    sums = np.concatenate([rows.sums for rows in all_rows])
    starts = np.cumsum([0, *(len(rows.x) for rows in all_rows)])
    owner = np.repeat(np.arange(len(calls)), np.diff(starts))
    value, sizes, extra = (np.zeros((len(x), count)) for _ in range(3))
    sizes_of = partial(_sizes, blocks=is_blocks(weights))
    step = max(_CHUNK // max(terms, 1), 1)

    def fill(index: int, mine: Array, rows: Array, of_rows: Array, first: int) -> None:
        part = slice(first, first + step)
        packed = weights[divmod(index, weights.shape[1])][part]
        w = unpacked(packed).astype(np.float64)
        value[mine, part] = y = rows @ w.T + sums[mine] @ minima(packed).T if sums.size else rows @ w.T
        if not bounded:
            return
        of_weights = sizes_of(w)
        sizes[mine, part] = of_rows @ of_weights.T
        factor = _Factor(w, np.square(of_weights) / BLOCK if is_blocks(weights) else None)
        for number, own in enumerate(all_rows):
            if (own.arithmetic.steps or own.doubt is not None) and (here := owner[mine] == number).any():
                extra[mine[here], part] = factor.error(own, mine[here] - starts[number], y[here])

    for index in np.unique(matrix):
        mine = np.flatnonzero(matrix == index)
        work = partial(fill, int(index), mine, x[mine], sizes_of(x[mine]))
        (for_each if in_threads else _in_turn)(work, range(0, count, step))

    def result(number: int) -> Result:
        own, shape = slice(*starts[number : number + 2]), all_rows[number].shape

        def slack(r: Rounding) -> Array:
            return np.asarray(product_slack(sizes[own].copy(), value[own], terms, None, r) + extra[own]).reshape(shape)

        return Result(value[own].reshape(shape), slack if bounded else None, dtype=np.dtype(np.float32))

    return [result(number) for number in range(len(calls))]


def _in_turn(work: Callable[[int], None], blocks: Sequence[int]) -> None:
    for block in blocks:
        work(block)


def _sizes(x: Array, *, blocks: bool) -> Array:
    """Factors whose product bounds Σ|a·b|. For blocks they are norms, which cover an offset that is summed apart."""
    if not blocks:
        return np.abs(x)
    parts = x.reshape(len(x), -1, BLOCK)
    return np.asarray(np.sqrt(np.einsum("ijk,ijk->ij", parts, parts)))


class _Factor:
    """Rows of weights, and what narrower steps add to the error of a product with them."""

    def __init__(self, w: Array, mean_squares: Array | None) -> None:
        self._w, self._mean_squares = w, mean_squares
        self._squares: Array | None = None

    def error(self, own: _Rows, rows: Array, y: Array) -> Array:
        x, (how, steps) = own.x[rows], (own.arithmetic.activations, own.arithmetic.steps)
        error = np.zeros(y.shape)
        if steps == "int8" and own.doubt is not None:
            error += scattered(np.inf, self._of_weights(own.doubt[rows]) + self._of_offsets(own.doubt[rows]))
        elif own.doubt is not None and own.doubt[rows].any():
            error += own.doubt[rows] @ np.abs(self._w).T
        if how == "q8-open" and self._mean_squares is not None:  # a GPU rounds each block's sum, for the offset
            sums = np.abs(x.reshape(len(x), -1, BLOCK).sum(2)) + 2 * BLOCK * FLOAT16.tiny
            error += 2 * FLOAT16.u * scattered(np.inf, np.square(sums) @ (_OFFSET * self._mean_squares).T)
        if not steps:
            return error
        # Unpacking a weight in float16 rounds twice, and so do a product and its factor.
        squares = self._of_weights(x)
        error += 2 * FLOAT16.u * (scattered(np.inf, 2 * squares + self._of_offsets(x)) + np.abs(y))
        error += 2 * _HALF_STEP * scattered(np.inf, np.square(x).sum(1, keepdims=True) + x.shape[1])
        if steps == "float16-sums":
            # Σ|a·b| would admit any result here. Partial sums wander as a random walk does, from 0 to the result.
            shares = np.array([[_IN_FLOAT16.sum_of(terms)] for terms in np.count_nonzero(x, 1)])
            error += shares * (np.sqrt(y * y + 2 * squares) + FLOAT16.tiny)
        return error

    def _of_weights(self, x: Array) -> Array:
        if self._squares is None:
            self._squares = np.square(self._w).T
        return np.asarray(np.square(x) @ self._squares)

    def _of_offsets(self, x: Array) -> Array | float:
        if self._mean_squares is None:
            return 0.0
        return np.asarray(np.square(_sizes(x, blocks=True)) @ (_OFFSET * self._mean_squares).T)


@operator("MUL_MAT", sources=2, parameters=_PARAMETERS, products=True)
@operator("MUL_MAT_ID", sources=3, parameters=_PARAMETERS, products=True)
def product(call: Call) -> Result:
    return multiply([call], in_threads=True)[0]
