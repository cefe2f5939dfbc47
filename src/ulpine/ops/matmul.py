"""Matrix products, determinants and Einsum."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.random import Generator

from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import Array, is_float, widen
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import in_range
from ulpine.ops.blockwise import Matrix, times_matrix
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import FLOATS, normal, pick, size, sizes
from ulpine.ops.summation import matmul, products
from ulpine.ops.term import Term, concatenated, operand, optional_operand


def _matmul_cases(rng: Generator) -> Iterator[Case]:
    for dtype in (np.float32, *FLOATS, np.int32):
        rows, inner, columns = size(rng, 1, 20), size(rng, 1, 200), size(rng, 1, 40)
        batch = sizes(rng, size(rng, 0, 2), 1, 3)
        left = pick(rng, ([*batch, rows, inner], [*batch, rows, inner], [inner]))
        right = pick(rng, ([inner, columns], [*batch[-1:], inner, columns], [inner]))
        yield Case([normal(rng, left, dtype), normal(rng, right, dtype)], constant=pick(rng, ((), (1,))))


@operator("MatMul", cases=_matmul_cases, products=True)
def matrix_multiply(call: Call) -> Result:
    if not is_float(call.tensor(0).dtype):
        return Result(call[0] @ call[1])
    return scaled_matmul(operand(call, 0), held(call, 1)).result()


def held(call: Call, index: int) -> Term:
    """An operand that is not widened yet: a large matrix never is."""
    return Term(call.tensor(index), operand=index)


def scaled_matmul(a: Term, b: Term, alpha: float = 1, bias: Term | None = None) -> Term:
    """alpha·a·b + bias. The factor may be folded into an operand, which rounds every product once more."""
    if b.value.ndim == 2:
        return times_matrix(a.scaled(alpha), Matrix.plain(b), bias)
    b = b.moved(widen)
    return matmul(a.scaled(alpha), b, bias) if a.value.size <= b.value.size else matmul(a, b.scaled(alpha), bias)


def gemm_cases(rng: Generator) -> Iterator[Case]:
    for dtype in (np.float32, *FLOATS):
        rows, inner, columns = size(rng, 1, 20), size(rng, 1, 200), size(rng, 1, 40)
        flip_a, flip_b = sizes(rng, 2, 0, 1)
        a = normal(rng, [inner, rows] if flip_a else [rows, inner], dtype)
        b = normal(rng, [columns, inner] if flip_b else [inner, columns], dtype)
        c = normal(rng, pick(rng, ([columns], [rows, columns], [rows, 1], [1])), dtype)
        attrs = {"transA": flip_a, "transB": flip_b, "alpha": pick(rng, (1.0, 0.3)), "beta": pick(rng, (1.0, -1.7))}
        yield Case([a, b, c][: size(rng, 2, 3)], attrs, constant=pick(rng, ((), (1,))))


def _oriented(call: Call, index: int) -> Callable[[Array], Array]:
    flipped = call.attr(("transA", "transB")[index], 0) and call.tensor(index).ndim > 1
    return lambda x: x.swapaxes(-1, -2) if flipped else x


def general_product(call: Call) -> Term:
    a, b = operand(call, 0).moved(_oriented(call, 0)), held(call, 1).moved(_oriented(call, 1))
    bias, beta = optional_operand(call, 2), call.attr("beta", 1.0)
    return scaled_matmul(a, b, call.attr("alpha", 1.0), bias.scaled(beta) if bias and beta else None)


@operator("Gemm", cases=gemm_cases, products=True)
def gemm(call: Call) -> Result:
    if is_float(call.tensor(0).dtype):
        return general_product(call).result()
    alpha, beta = call.attr("alpha", 1.0), call.attr("beta", 1.0)
    y, c = _oriented(call, 0)(call[0]) @ _oriented(call, 1)(call[1]), call[2] if call.has(2) else 0
    return Result(y + c if alpha == beta == 1 else (alpha * y + beta * c).astype(y.dtype))


def _grouped_cases(rng: Generator) -> Iterator[Case]:
    for dtype in FLOATS:
        rows, inner, columns = sizes(rng, 3, 2, 20)
        operands = [normal(rng, [rows, inner], dtype), normal(rng, [3, inner, columns], dtype)]
        yield Case([*operands, rng.integers(0, 3, (rows, 2)), normal(rng, [3, columns], dtype)], opset=29)


@operator("GroupedMatMul", cases=_grouped_cases, products=True)
def grouped_matmul(call: Call) -> Result:
    x, bias = operand(call, 0), optional_operand(call, 3)
    weights = operand(call, 1).moved(_oriented(call, 1))
    groups = in_range(call[2], len(weights.value))
    parts = [
        matmul(x[np.nonzero(groups == group)[0]], weights[group], bias and bias[group])
        for group in range(len(weights.value))
    ]
    places = np.argsort(np.argsort(groups.ravel(), kind="stable")).reshape(groups.shape)
    return concatenated(parts, 0)[places].result()


def _determinant_cases(rng: Generator) -> Iterator[Case]:
    yield Case([normal(rng, [size(rng, 2, 4), *[size(rng, 1, 5)] * 2])])


@operator("Det", cases=_determinant_cases)
def determinant(call: Call) -> Result:
    return determinant_of(operand(call, 0)).result()


def elimination_error(x: Array, r: Rounding) -> Array:
    """Elimination is exact for a matrix that is off by a sum's error. Pivoting keeps that near each column's size."""
    return np.broadcast_to((r.sum_of(x.shape[-1]) + 2 * r.u) * np.abs(x).sum(-2, keepdims=True), x.shape)


def determinant_of(x: Term) -> Term:
    def carry(error: Array) -> Array:
        """Each element's error counts by its cofactor."""
        left, values, right = np.linalg.svd(finite_part(x.value))
        others = np.where(np.eye(values.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
        return np.asarray((np.abs(left * others[..., None, :] @ right) * error).sum((-1, -2)))

    return Term(np.asarray(np.linalg.det(x.value)), (x,), carry, lambda r: carry(elimination_error(x.value, r)))


_EQUATIONS = (
    "bij,bjk->bik",
    "bhqd,bhkd->bhqk",
    "ij,kj",
    "...ij,...j->...i",
    "ij->ji",
    "bij->b",
    "i,j->ij",
    "ij,jk,k->i",
)


def _einsum_cases(rng: Generator) -> Iterator[Case]:
    for dtype in (np.float32, *FLOATS):
        equation = pick(rng, _EQUATIONS)
        lengths = {letter: size(rng, 2, 9) for letter in ".bhqdijk"}
        subscripts = equation.replace("...", ".").split("->")[0].split(",")
        yield Case([normal(rng, [lengths[c] for c in word], dtype) for word in subscripts], {"equation": equation})


@operator("Einsum", cases=_einsum_cases, products=True)
def einsum(call: Call) -> Result:
    equation = str(call.node.attrs["equation"]).replace(" ", "")
    contract = partial(np.einsum, equation, optimize=True)
    values = [call[index] for index in range(len(call.values))]
    if not is_float(values[0].dtype):
        return Result(contract(*values))
    terms = _summed_terms(equation, values)
    if len(values) == 2:
        return products(lambda a, b: np.array(contract(a, b)), operand(call, 0), operand(call, 1), terms).result()
    y = np.asarray(contract(*values))
    if len(values) == 1 and terms == 1:
        return Result(y)

    def carry(*errors: Array | None) -> Array:
        sizes = [np.abs(value) for value in values]
        moved = [contract(*sizes[:i], error, *sizes[i + 1 :]) for i, error in enumerate(errors) if error is not None]
        return np.asarray(sum(moved))

    # Operands are contracted pair by pair, and each inner result is stored.
    stages = max(len(values) - 1, 1)
    return Term(
        y,
        tuple(operand(call, index) for index in range(len(values))),
        carry,
        lambda r: (stages * r.sum_of(terms) + (stages - 1) * r.u) * contract(*map(np.abs, values)),
    ).result()


def _summed_terms(equation: str, values: list[Array]) -> int:
    """How many products make one element of the result."""
    left, arrow, kept = equation.partition("->")
    lengths: dict[str, int] = {}
    for word, value in zip(left.split(","), values, strict=True):
        head, _, tail = word.partition("...")
        middle = value.shape[len(head) : value.ndim - len(tail)]
        found = (*value.shape[: len(head)], math.prod(middle), *value.shape[value.ndim - len(tail) :])
        for letter, length in zip(f"{head}.{tail}", found, strict=True):
            lengths[letter] = max(lengths.get(letter, 1), length)
    if not arrow:
        kept = "." + "".join(letter for letter in lengths if left.count(letter) == 1)
    return math.prod(length for letter, length in lengths.items() if letter not in kept)
