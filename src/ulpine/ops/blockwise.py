"""Products with a matrix that is decoded a few columns at a time, so that it is never held in float64 as a whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulpine.numerics.formats import FLOAT32, Array, converted
from ulpine.numerics.rounding import Rounding
from ulpine.ops.parallel import for_each, has_threads
from ulpine.ops.summation import narrow_sizes, product_slack, scattered
from ulpine.ops.term import Bound, Term, both, correctly_rounded, underflow

# Elements of the matrix that are decoded at once: few enough to stay in a cache, enough to hide Python's overhead.
BLOCK = 1 << 18
# BLAS copies the other factor for every block. With this many columns that costs under 2%, and with a quarter of them,
# which leaves more blocks to share between threads, about 10%. A factor of few rows is cheap to copy anyway.
_WIDE_ENOUGH = 1024


@dataclass(frozen=True)
class Matrix:
    """The second factor of a product, of `depth` rows and `width` columns."""

    source: Term  # the operand in which the matrix is linear, in its own type: the matrix itself, or its scales
    depth: int
    width: int
    # Some columns in a float type, from the value of `source` or from its error. They may be a view of that.
    columns: Callable[[Array, slice, type], Array]
    # The relative error of each element, if a backend has to compute them.
    share: Callable[[Rounding], float] | None = None

    @classmethod
    def plain(cls, source: Term) -> Matrix:
        depth, width = source.value.shape
        return cls(source, depth, width, lambda x, some, dtype: converted(x[:, some], dtype))

    def blocks(self, rows: int) -> list[slice]:
        wide_enough = min(4 * rows, _WIDE_ENOUGH) // (4 if has_threads() else 1)
        step = max(BLOCK // max(self.depth, 1), wide_enough, 1)
        return [slice(first, first + step) for first in range(0, self.width, step)]


def times_matrix(a: Term, matrix: Matrix, bias: Term | None = None) -> Term:
    """`a · matrix + bias`, with the bounds of `summation.matmul`. All of them take one pass over the matrix."""
    if a.value.shape[-1] != matrix.depth:
        raise ValueError(f"rows of {a.value.shape[-1]} elements do not fit a matrix of {matrix.depth} rows")
    count, shape = math.prod(a.value.shape[:-1]), (*a.value.shape[:-1], matrix.width)
    rows, flat = a.value.reshape(count, matrix.depth), np.empty((count, matrix.width))

    def multiply(some: slice) -> None:
        np.matmul(rows, matrix.columns(matrix.source.value, some, np.float64), out=flat[:, some])

    for_each(multiply, matrix.blocks(count))
    value = flat.reshape(shape)
    if bias is not None:
        value += bias.value

    def error(r: Rounding | None, of_a: Array | None, of_matrix: Array | None, of_bias: Array | None = None) -> Bound:
        # By name, what multiplies the sizes of the matrix's elements, and what multiplies their squares.
        linear: dict[str, Array] = {} if r is None else {"sizes": rows}
        squared: dict[str, Array] = {}
        if of_a is not None:
            linear["worst"] = of_a.reshape(rows.shape)
            squared["squares"] = np.square(linear["worst"])
        # Each element that a backend computes is off by a share of its size, plus what it loses to underflow.
        share, floor = (matrix.share(r), underflow(r)) if r and matrix.share else (0.0, 0.0)
        if share:
            squared["squares"] = np.asarray(both(squared.get("squares"), np.square(share * rows)))
        if floor > FLOAT32.tiny:
            linear["mixed"] = 2 * share * floor * np.square(rows)
        found = _of_sizes(matrix, linear, squared, wide=r is not None and r.accumulator.bits > FLOAT32.bits)
        worst, squares = both(found.get("worst")), both(found.get("squares"), found.get("mixed"))
        if share:
            worst = worst + share * found["sizes"] + floor * np.abs(rows).sum(1, keepdims=True)
            squares = squares + np.square(floor * rows).sum(1, keepdims=True)
        if of_matrix is not None:
            errors = replace(matrix, source=Term(of_matrix))
            more = _of_sizes(errors, {"worst": rows}, {"squares": np.square(rows)})
            worst, squares = both(worst, more["worst"]), both(squares, more["squares"])
        carried = scattered(worst, squares).reshape(shape) if np.ndim(worst) else None
        own = product_slack(found["sizes"].reshape(shape), value, matrix.depth, bias, r) if r else None
        return both(own, carried, of_bias)

    parents = (a, matrix.source) if bias is None else (a, matrix.source, bias)
    return Term(value, parents, slack=correctly_rounded, joint=error)


def _of_sizes(
    matrix: Matrix, linear: dict[str, Array], squared: dict[str, Array], *, wide: bool = False
) -> dict[str, Array]:
    """By name, |x| · |matrix| for each x of `linear`, and x · matrix² for each of `squared`."""
    factors = {**linear, **squared}
    found = {name: np.empty((len(x), matrix.width)) for name, x in factors.items()}
    narrowed = {} if wide else {name: narrow for name, x in factors.items() if (narrow := narrow_sizes(x))}

    def multiply(names: Sequence[str], sizes: Array, some: slice, scale: float) -> None:
        for name in names:
            x, own = narrowed[name] if sizes.dtype == np.float32 else (np.abs(factors[name]), 1.0)
            np.multiply(x @ sizes, own * scale, out=found[name][:, some], dtype=np.float64)

    def block(some: slice) -> None:
        source = matrix.source.value
        narrow = narrow_sizes(matrix.columns(source, some, np.float32)) if len(narrowed) == len(factors) else None
        sizes, scale = narrow or (np.abs(matrix.columns(source, some, np.float64)), 1.0)
        multiply(list(linear), sizes, some, scale)
        if squared:
            multiply(list(squared), np.square(sizes, out=sizes), some, scale**2)

    for_each(block, matrix.blocks(max(map(len, factors.values()))) if factors else [])
    return found
