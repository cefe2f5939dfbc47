"""Conversions between types."""

from __future__ import annotations

from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.build import decoded, pointwise
from ulpine.engine.ir.scalar import Scalar
from ulpine.engine.ir.tensor import Constant, Tensor
from ulpine.engine.ir.types import UnsupportedError, kind_of
from ulpine.engine.lowering.rule import Op, rule
from ulpine.numerics.formats import DType
from ulpine.ops.cast import limits


def narrowed(x: Scalar, dtype: DType, saturate: bool) -> Scalar:
    """`x` converted to `dtype`. Only floats of one byte or less saturate."""
    if x.kind == "f32" and kind_of(dtype) == "u32" and dtype.itemsize < 4:
        x = x.to("i32")  # out of range the result is undefined, and this wraps it as processors do
    value = fn.converted(x, kind_of(dtype))
    if saturate and value.kind == "f32" and dtype.itemsize == 1:
        value = fn.clamp(value, *limits(dtype))
    return fn.rounded(value, dtype)


def cast_to(x: Tensor, dtype: DType, saturate: bool = True) -> Tensor:
    return x if dtype == x.dtype else pointwise(lambda value: narrowed(value, dtype, saturate), x, dtype=dtype)


def widens(narrow: DType, wide: DType) -> bool:
    """Whether `wide` is a float that takes more room, and holds every value of `narrow` exactly."""
    return wide.name in ("float32", "float16", "bfloat16") and narrow.itemsize < wide.itemsize


@rule("Cast", "CastLike")
def cast(op: Op) -> Tensor:
    dtype = op.dtype("to") if op.node.op == "Cast" else op[1].dtype
    if isinstance(op[0], Constant) and op[0].size and widens(op[0].dtype, dtype):
        return decoded(lambda value: fn.converted(value, "f32"), dtype, [op[0].value], (1,) * op[0].rank)
    return cast_to(op[0], dtype, bool(op.attr("saturate", 1)))


@rule("BitCast")
def bit_cast(op: Op) -> Tensor:
    x, dtype = op[0], op.dtype("to")
    if x.dtype.itemsize != dtype.itemsize:
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    if dtype.itemsize < 4 and not {x.dtype.kind, dtype.kind} <= {"i", "u", "b"}:
        raise UnsupportedError("the bits of a narrow float, which is held as a float32")
    kind = kind_of(dtype)
    if "bool" in (x.kind, kind):
        return cast_to(x, dtype)
    return pointwise(lambda value: value.reinterpreted(kind), x, dtype=dtype)
