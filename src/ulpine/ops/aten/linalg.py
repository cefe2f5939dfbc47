"""Linear algebra. A solution has a bound that follows from its conditioning. A factorisation is seldom unique, so the
kernel's own is accepted if its factors have their form and multiply to the operand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import linalg

from ulpine.numerics.formats import Array, format_of
from ulpine.ops.aten.pointwise import absolute
from ulpine.ops.aten.rule import open_choice, pointwise, rule
from ulpine.ops.curves import LOG
from ulpine.ops.matmul import determinant_of, elimination_error
from ulpine.ops.term import Term, both

# LAPACK's own tests hold the residual of a factorisation to 30·n·ε of the norm, and ε is 2u.
_RESIDUAL = 60


def _t(x: Term) -> Term:
    return x.moved(lambda a: a.mT)


def solved(a: Term, b: Term, left: bool = True) -> Term:
    if not left:
        return _t(solved(_t(a), _t(b)))
    x, reach = np.linalg.solve(a.value, b.value), np.abs(np.linalg.inv(a.value))

    def carry(of_a: Array | None, of_b: Array | None) -> Array:
        return np.asarray(reach @ np.broadcast_to(both(None if of_a is None else of_a @ np.abs(x), of_b), x.shape))

    return Term(x, (a, b), carry, lambda r: carry(elimination_error(a.value, r), None))


def _identity(a: Term) -> Term:
    return Term(np.broadcast_to(np.eye(a.value.shape[-1]), a.value.shape))


def _fine(a: Term) -> Term:
    """The status that says that all went well."""
    return Term(np.zeros(a.value.shape[:-2], np.int32))


def _triangle(a: Term, upper: bool, unit: bool = False) -> Term:
    part = a.moved(lambda x: np.triu(x, int(unit)) if upper else np.tril(x, -int(unit)))
    return Term(part.value + np.eye(*a.value.shape[-2:]), (part,), both) if unit else part


rule("linalg_inv_ex")(lambda a, **_: [solved(a, _identity(a)), _fine(a)])
rule("linalg_solve_triangular")(
    lambda a, b, upper, left, unitriangular: solved(_triangle(a, upper, unitriangular), b, left)
)
rule("_linalg_det")(lambda a: [determinant_of(a)])
rule("_linalg_slogdet")(lambda a: [pointwise(np.sign)(det := determinant_of(a)), LOG(absolute(det))])


@rule("_linalg_solve_ex")
def solve(a: Term, b: Term, left: bool, **_: Any) -> list[Term]:
    is_vector = b.value.ndim == 1 or b.value.shape == a.value.shape[:-1]
    return [solved(a, b[..., None])[..., 0] if is_vector else solved(a, b, left)]


@rule("triangular_solve")
def triangular_solve(b: Term, a: Term, upper: bool, transposed: bool, unit: bool) -> list[Term]:
    part = _triangle(a, upper, unit)
    return [solved(_t(part) if transposed else part, b)]


@rule("cholesky_solve")
def cholesky_solve(b: Term, factor: Term, upper: bool) -> Term:
    lower = _triangle(_t(factor) if upper else factor, False)
    return solved(_t(lower), solved(lower, b))


rule("cholesky_inverse")(lambda factor, upper: cholesky_solve(_identity(factor), factor, upper))


def _rows(pivots: Array, count: int) -> Array:
    """The permutation matrices that LAPACK's swaps of rows amount to."""
    order = np.broadcast_to(np.arange(count), (*pivots.shape[:-1], count)).copy()
    for at in np.ndindex(pivots.shape):
        row, pair = order[at[:-1]], [at[-1], pivots[at] - 1]
        row[pair] = row[pair[::-1]]
    return np.asarray(np.eye(count)[order].mT)


@rule("lu_unpack")
def lu_unpack(packed: Term, pivots: Term, has_data: bool = True, has_pivots: bool = True) -> list[Any]:
    rank = min(packed.value.shape[-2:])
    factors = [_triangle(packed[..., :rank], False, True), _triangle(packed[..., :rank, :], True)]
    return [Term(_rows(pivots.value, packed.value.shape[-2])) if has_pivots else None, *factors[: 2 * has_data]]


@rule("linalg_lu_solve")
def lu_solve(packed: Term, pivots: Term, b: Term, left: bool, adjoint: bool) -> Term:
    if not left:
        return _t(lu_solve(packed, pivots, _t(b), True, not adjoint))
    factors = lu_unpack(packed, pivots)
    for factor in map(_t, factors[::-1]) if adjoint else factors:
        b = solved(factor, b)
    return b


def _is_near(got: Array, exact: Array, u: float, size: Array | None = None) -> bool:
    """Whether each matrix is as near as a stable method leaves it, given the `size` of what was multiplied."""
    norm = np.abs(exact if size is None else size).max((-1, -2), keepdims=True, initial=0)
    return got.shape == exact.shape and bool(
        np.all(np.abs(got - exact) <= _RESIDUAL * max(exact.shape[-2:]) * u * norm)
    )


def _is_orthonormal(q: Array, u: float) -> bool:
    gram = q.mT @ q
    return _is_near(gram, np.broadcast_to(np.eye(q.shape[-1]), gram.shape), u)


def _verified(factors: Sequence[Array | None], is_right: Callable[..., bool]) -> list[Term | None]:
    """`is_right` takes the unit roundoff and the kernel's results, with floats in float64."""

    def chosen(index: int, own: Array) -> Term:
        def choose(got: Sequence[Array]) -> Array:
            wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in got]
            return got[index] if is_right(format_of(got[0].dtype).u, *wide) else own

        return open_choice(Term(own), choose, takes_all=True)

    return [None if own is None else chosen(index, np.asarray(own)) for index, own in enumerate(factors)]


def _symmetric(a: Array, upper: bool) -> Array:
    lower = np.tril(a.mT if upper else a)
    return np.asarray(lower + np.tril(lower, -1).mT)


@rule("linalg_cholesky_ex cholesky")
def cholesky(a: Term, upper: bool, **_: Any) -> list[Term | None]:
    whole = _symmetric(a.value, upper)

    def is_right(u: float, factor: Array, *_: Array) -> bool:
        lower = factor.mT if upper else factor
        is_formed = not np.triu(lower, 1).any() and (np.diagonal(lower, 0, -1, -2) > 0).all()
        return bool(is_formed) and _is_near(lower @ lower.mT, whole, u)

    return [*_verified([np.linalg.cholesky(whole, upper=upper)], is_right), _fine(a)]


@rule("linalg_qr")
def qr(a: Term, mode: str) -> list[Term | None]:
    def is_right(u: float, q: Array, r: Array) -> bool:
        if mode == "r":
            return not np.tril(r, -1).any() and _is_near(r.mT @ r, a.value.mT @ a.value, u)
        return not np.tril(r, -1).any() and _is_orthonormal(q, u) and _is_near(q @ r, a.value, u)

    q, r = np.linalg.qr(a.value, "complete" if mode == "complete" else "reduced")
    return _verified([None if mode == "r" else q, r], is_right)


@rule("_linalg_eigh")
def eigh(a: Term, triangle: str, has_vectors: bool) -> list[Term | None]:
    whole = _symmetric(a.value, triangle.upper() == "U")
    values, vectors = np.linalg.eigh(whole)

    def is_right(u: float, w: Array, v: Array) -> bool:
        are_values = _is_near(w[..., None], values[..., None], u)
        return are_values and (
            not has_vectors or (_is_orthonormal(v, u) and _is_near(v * w[..., None, :] @ v.mT, whole, u))
        )

    return _verified([values, vectors if has_vectors else None], is_right)


@rule("_linalg_svd")
def svd(a: Term, is_full: bool, has_vectors: bool, **_: Any) -> list[Term | None]:
    left, values, right = np.linalg.svd(a.value, is_full)

    def is_right(u: float, p: Array, s: Array, q: Array) -> bool:
        if not (are_values := _is_near(s[..., None], values[..., None], u)) or not has_vectors:
            return are_values
        product = p[..., : s.shape[-1]] * s[..., None, :] @ q[..., : s.shape[-1], :]
        return _is_orthonormal(p, u) and _is_orthonormal(q.mT, u) and _is_near(product, a.value, u)

    return _verified([left if has_vectors else None, values, right if has_vectors else None], is_right)


def _is_lu(a: Array, u: float, rows: Array, lower: Array, upper: Array) -> bool:
    return _is_near(rows @ lower @ upper, a, u, np.abs(lower) @ np.abs(upper))


@rule("linalg_lu_factor_ex")
def lu_factor(a: Term, pivot: bool, **_: Any) -> list[Any]:
    packed, pivots = np.zeros(a.value.shape), np.zeros((*a.value.shape[:-2], min(a.value.shape[-2:])), np.int32)
    for at in np.ndindex(a.value.shape[:-2]) if a.value.size else ():
        packed[at], pivots[at], _ = linalg.lapack.dgetrf(a.value[at])

    def is_right(u: float, own: Array, swaps: Array, _: Array) -> bool:
        return _is_lu(a.value, u, *(factor.value for factor in lu_unpack(Term(own), Term(swaps))))

    return _verified([packed, pivots + 1], is_right)


@rule("linalg_lu")
def lu(a: Term, pivot: bool) -> list[Term | None]:
    def is_right(u: float, rows: Array, lower: Array, upper: Array) -> bool:
        is_formed = not np.triu(lower, 1).any() and not np.tril(upper, -1).any()
        return (
            is_formed
            and (not pivot or _is_orthonormal(rows, 0))
            and _is_lu(a.value, u, rows if pivot else np.eye(lower.shape[-2]), lower, upper)
        )

    return _verified([factor.value for factor in lu_unpack(*lu_factor(a, pivot))], is_right)
