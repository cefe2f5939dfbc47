"""The arithmetic that a backend is held to: what the model declares, less what the backend was proved to drop."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import FLOAT32, TF32, Array, Format, format_of, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops import has_products
from ulpine.ops.block_quantized import int8_error
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Result


@dataclass(frozen=True)
class Arithmetic:
    shader: bool = False
    lenient: bool = True
    storage: Format | None = None  # tensors are kept in this narrower format
    factors: Format | None = None  # the factors of sums of products are rounded to this
    accumulator: Format | None = None  # float16 sums are accumulated in this
    quantising: frozenset[Node] = frozenset()  # products that round their first factor to 8 bits

    @property
    def declared(self) -> Arithmetic:
        return Arithmetic(self.shader, self.lenient)

    @property
    def with_wide_sums(self) -> Arithmetic:
        """A narrow accumulator's allowance is wide enough to hide a fault, so each node has to earn it anew."""
        return replace(self, accumulator=None)

    def knowing(self, format: Format) -> Arithmetic:
        """The arithmetic to hold a backend to, once it is proved to use this format.

        A runtime that multiplies in bf16 or float16 also keeps the tensors that nobody looks at in that format.
        """
        return (
            replace(self, factors=TF32) if format is TF32 else replace(self, storage=_narrowest(format, self.storage))
        )

    def quantising_at(self, node: Node) -> Arithmetic:
        return replace(self, quantising=self.quantising | {node})

    def format_at(self, node: Node) -> str:
        """The name of the narrower format that the node is held to; empty if there is none."""
        format = self.storage or self.factors
        return "int8" if node in self.quantising else format.name if format else ""

    def rounding(self, call: Call, result: Result) -> Rounding:
        format = _coarsest(declared_format(call, result), self.storage)
        rounding = Rounding.declared(format, lenient=self.lenient, shader=self.shader)
        if self.accumulator and format.bits <= self.accumulator.bits:
            return replace(rounding, accumulator=self.accumulator)
        return rounding

    def allowance(self, call: Call, result: Result) -> Array | float:
        if self.storage and result.slack is None and is_float(result.value.dtype):
            return store_error(result.value, self.storage)
        return result.allowance(self.rounding(call, result))

    def fused_allowance(self, call: Call, result: Result) -> Array | float:
        """The allowance of a node whose result only feeds others.

        A runtime may regroup across such a node, as in (x + a)·b = x·b + a·b. A sum is then rounded at the size of its
        terms, however much they cancel.
        """
        allowance = self.allowance(call, result)
        if call.node.op not in ("Add", "Sub") or not is_float(result.value.dtype):
            return allowance
        step = self.rounding(call, result).step
        return np.asarray(allowance + 2 * np.minimum(*(store_error(term, step) for term in call.values)))

    def blurs(self, call: Call, static: Collection[str]) -> bool:
        inputs = enumerate(call.node.inputs)
        return any(self.blur(call, index, static=name in static) is not None for index, name in inputs)

    def blur(self, call: Call, index: int, *, static: bool) -> Array | None:
        """How far the operand that the kernel read may be from the one that was exposed; None if not at all.

        A runtime may hold a float16 tensor in float32 and round only the copy that it hands out, or hand out float32
        and pass bf16 on. A Cast is given no such doubt: its purpose is the rounding.
        """
        value, dtype = call.values[index], call.dtypes[index]
        if index == 0 and call.node in self.quantising:
            return _quantising_error(call)
        if not isinstance(value, np.ndarray) or dtype is None or not is_float(dtype):
            return None
        if call.node.op == "Cast" and not self.storage:
            return None
        format = _coarsest(format_of(dtype), self.storage, self.factors if has_products(call.node) else None)
        if format.bits >= FLOAT32.bits or is_small_whole(value):
            return None
        if static:  # it was given exactly, so it moves only if it is off the grid
            return None if format.holds(value) else store_error(value, format)
        return store_error(value, format)


def _quantising_error(call: Call) -> Array:
    """That of one scale for each row, which is the coarsest in use. No code is over 255 from its zero point."""
    x = call[0]
    if not is_float(x.dtype):
        return int8_error(np.full(x.shape, 255.0))
    peaks = finite_part(np.abs(x)).max(summed_axis(call), keepdims=True, initial=0)
    return np.broadcast_to(int8_error(peaks), x.shape)


def summed_axis(call: Call) -> int:
    """Of the first factor of a matrix product."""
    return 0 if call.attr("transA") else -1


def declared_format(call: Call, result: Result) -> Format:
    """The format in which a result is declared; for an integer result, that of the floats it is made from."""
    floats = (dtype for dtype in (result.dtype, *call.dtypes) if dtype is not None and is_float(dtype))
    return format_of(next(floats, np.dtype(np.float32)))


def flush_subnormals(call: Call) -> Call | None:
    """The call as read by a processor or GPU that takes float32 subnormals for zero; None if it has none."""
    values = list(call.values)
    for index, (value, dtype) in enumerate(zip(call.values, call.dtypes, strict=True)):
        if isinstance(value, np.ndarray) and dtype == np.float32:
            subnormal = (np.abs(value) < FLOAT32.tiny) & (value != 0)
            values[index] = np.where(subnormal, value * 0, value) if subnormal.any() else value
    return None if all(a is b for a, b in zip(values, call.values, strict=True)) else replace(call, values=values)


def store_error(value: Array, format: Format) -> Array:
    """The most that one rounding to `format` moves each element."""
    error = np.asarray(finite_part(np.abs(value.astype(np.float64, copy=False))))
    np.maximum(error, format.tiny, out=error)
    error *= format.u
    return error


def is_small_whole(value: Array) -> bool:
    """Whether all elements are integers that every format holds, as in masks and counts. These suffer no rounding."""
    return all(
        np.array_equal(part, np.clip(np.rint(part), -256, 256))
        for part in (value.flat[:64], value)  # a glance rules out most tensors
    )


def _coarsest(*formats: Format | None) -> Format:
    """The rounding of a value that may pass through all of these. Among float16's subnormals, bf16 is the finer."""
    narrowest = _narrowest(*formats)
    spacing = max(format.tiny * format.u for format in formats if format)
    return narrowest if spacing == narrowest.tiny * narrowest.u else replace(narrowest, tiny=spacing / narrowest.u)


def _narrowest(*formats: Format | None) -> Format:
    return min((format for format in formats if format), key=lambda format: format.bits)
