"""PyTorch's type promotion and conversions, for terms. A float stays in float64 whatever its type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from ulpine.numerics.compare import finite_part, magnitude
from ulpine.numerics.formats import BFLOAT16, FLOAT32, Array, converted, format_of, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops.aten.pointwise import truncated
from ulpine.ops.aten.rule import Choice, Typing, number, open_choice, pointwise, wide
from ulpine.ops.aten.schema import Tensor, numpy_type, torch_type
from ulpine.ops.term import Term, both, correctly_rounded


@dataclass(frozen=True, eq=False)
class Narrowed(Term):
    """A float that is rounded to a narrower type."""

    dtype: Any = None


def is_real(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def operand_type(typing: Typing, operands: Sequence[Any], asked: Any) -> Any:
    """The type in which an operator takes its operands."""
    if asked is not None:
        return asked
    kind = (
        ELEMENTWISE_TYPE_PROMOTION_KIND.INT_TO_FLOAT if typing == "float" else ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    )
    dtype = elementwise_dtypes(*(x for x in operands if x is not None), type_promotion_kind=kind)[1]
    return torch.int64 if typing == "summed" and not is_real(dtype) else dtype


def natural_type(value: Array, tensors: Sequence[Tensor]) -> Any:
    """That of a result whose rule does not say."""
    if not is_float(value.dtype) and value.dtype.kind != "c":
        return torch_type(value.dtype)
    reals = [x.dtype for x in tensors if is_real(x.dtype)] or [torch.get_default_dtype()]
    dtype = reduce(torch.promote_types, reals)
    return dtype.to_complex() if value.dtype.kind == "c" else dtype.to_real()


def promoted(x: Term | complex, source: Any, dtype: Any, *, exactly: bool) -> Term:
    """An operand of type `source`, or a number, in the type of an operator. A comparison rounds it `exactly`."""
    target = numpy_type(dtype)
    if not is_real(dtype):
        term = x if isinstance(x, Term) else Term(np.asarray(x))
        return as_type(term, source or torch.int64, dtype)
    if isinstance(x, Term) and source == dtype:
        return wide(x)
    if exactly:
        term = x if isinstance(x, Term) else Term(np.asarray(x))
        return term if source and _holds(dtype, source) else wide(Term(converted(term.value, target), (term,), both))
    if not isinstance(x, Term):
        return number(complex(x) if dtype.is_complex else float(x.real))
    y = wide(as_type(x, source, torch.complex128 if dtype.is_complex else torch.float64))
    is_exact = _holds(dtype, source) if is_real(source) else magnitude(y.value) <= 2**BFLOAT16.bits
    return y if is_exact else Term(y.value, (y,), both, correctly_rounded)


def _holds(dtype: Any, source: Any) -> bool:
    if not is_real(source):
        return False
    ours, theirs = torch.finfo(dtype), torch.finfo(source)
    return bool(ours.eps <= theirs.eps and ours.tiny <= theirs.tiny)


def as_type(x: Term, source: Any, dtype: Any) -> Term:
    """A result of type `source`, as it is stored in another."""
    y = _as_type(x, source, dtype)
    return open_choice(y, x.choose, x.takes_all) if isinstance(x, Choice) and y is not x else y


def _as_type(x: Term, source: Any, dtype: Any) -> Term:
    target, held = numpy_type(dtype), x.value.dtype
    if held == target and source == dtype:
        return x
    if dtype == torch.bool:
        return pointwise(lambda values: values != 0)(x)
    if (held.kind == "c") != dtype.is_complex:
        x = Term(x.value.astype(np.complex128) if dtype.is_complex else x.value.real, (x,), both)
    if not is_real(dtype):
        return truncated(wide(x), target) if is_float(x.value.dtype) else Term(x.value.astype(target), (x,), both)
    if held.kind in "iub" and not dtype.is_complex:
        x = Term(x.value.astype(np.float64), (x,), both)
        return x if magnitude(x.value) <= 2 ** format_of(target).bits else _narrowed(x, dtype)
    return x if not is_real(source) or _holds(dtype, source) else _narrowed(wide(x), dtype)


def _narrowed(x: Term, dtype: Any) -> Term:
    format = format_of(numpy_type(dtype.to_real() if dtype.is_complex else dtype))

    def slack(_: Rounding) -> Array:
        return np.asarray(format.u * np.maximum(finite_part(np.abs(x.value)), format.tiny))

    return Narrowed(x.value, (x,), both, slack, dtype=dtype)


def unrounded(x: Term, dtype: Any) -> Term:
    """A result without its last conversion, which the allowance grants. Kernels may convert by way of float32."""
    if not isinstance(x, Narrowed) or x.dtype != dtype:
        return x
    share = FLOAT32.u if dtype.itemsize < 4 else 0
    return Term(x.value, x.parents, both, lambda _: share * finite_part(np.abs(x.value)) if share else 0.0)
