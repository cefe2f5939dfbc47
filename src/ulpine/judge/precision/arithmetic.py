"""The arithmetic that a node is held to: what the model declares, less what that node was proved to drop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ulpine.judge.faults import Topic
from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import BFLOAT16, FLOAT32, TF32, Array, Format, Mode, converted, format_of, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Result


@dataclass(frozen=True)
class Precision:
    shader: bool = False
    lenient: bool = True
    copies: bool = False  # a narrow operand may be a rounded copy of what the kernel read, and no replay can tell
    operands: Format | None = None  # its operands are rounded to this narrower format
    storage: Format | None = None  # its result is
    accumulator: Format | None = None  # its partial sums are
    int8: bool = False  # its first factor is rounded to 8 bits
    # Most kernels of 16 bits take the steps of a formula in float32. A node may show that it does not.
    narrow_steps: bool = False
    correlated: bool = False  # the roundings of its sums fall the same way
    transformed: bool = False  # a Winograd or FFT kernel
    # The share of its bound by which Monte Carlo disturbs it. A bound is a worst case, or six deviations.
    scatter: float = 0.5
    excess: float = 0.0  # an error that it is already blamed for, so that its neighbours can still be judged with it
    proof: Topic = "residual"  # the evidence for its format

    @property
    def declared(self) -> Precision:
        return Precision(self.shader, self.lenient, self.copies, narrow_steps=self.narrow_steps)

    @property
    def format(self) -> Format | None:
        return self.storage or self.operands

    @property
    def kinds(self) -> tuple[str, ...]:
        """What makes it `imprecise`, as `--allow` takes it."""
        named = (self.format and self.format.name, self.accumulator and "float16-accumulation", self.int8 and "int8")
        return tuple(name for name in named if name)

    def rounding(self, call: Call, result: Result) -> Rounding:
        format = coarsest(declared_format(call, result), self.storage)
        rounding = Rounding.declared(format, lenient=self.lenient, shader=self.shader)
        step = FLOAT32 if format.bits < FLOAT32.bits and not self.narrow_steps else format
        return replace(
            rounding, step=step, accumulator=self.accumulator or rounding.accumulator, in_step=self.correlated
        )


@dataclass(frozen=True)
class PrecisionMap:
    """A node without an entry is held to its declared types. Entries go by label, which a shrunk node keeps."""

    declared: Precision
    proved: Mapping[str, Precision] = field(default_factory=dict)

    def __getitem__(self, node: Node) -> Precision:
        return self.proved.get(node.label, self.declared)

    @property
    def formats(self) -> set[Format]:
        return {precision.format for precision in self.proved.values() if precision.format}

    def with_entries(self, entries: Mapping[Node, Precision]) -> PrecisionMap:
        return replace(self, proved={**self.proved, **{node.label: entry for node, entry in entries.items()}})

    def changed(self, **changes: Any) -> PrecisionMap:
        proved = {label: replace(entry, **changes) for label, entry in self.proved.items()}
        return PrecisionMap(replace(self.declared, **changes), proved)

    def fused(self, nodes: Iterable[Node]) -> PrecisionMap:
        """For these nodes as one graph. Where a runtime computes in 16 bits, it keeps inner tensors in them too."""
        own = PrecisionMap(self.declared, {node.label: self[node] for node in nodes})
        formats = own.formats - {TF32}
        if not formats:
            return self
        format = min(formats, key=lambda format: format.bits)
        return own.changed(operands=format, storage=format)

    def as_declared(self) -> PrecisionMap:
        return PrecisionMap(self.declared, {label: entry.declared for label, entry in self.proved.items()})


def declared_format(call: Call, result: Result) -> Format:
    """The format in which a result is declared; for an integer result, that of the floats it is made from."""
    floats = (dtype for dtype in (result.dtype, *call.dtypes) if dtype is not None and is_float(dtype))
    return format_of(next(floats, np.dtype(np.float32)))


def coarsest(*formats: Format | None) -> Format:
    """The rounding of a value that may pass through all of these. Among float16's subnormals, bf16 is the finer."""
    present = [format for format in formats if format]
    narrowest = min(present, key=lambda format: format.bits)
    spacing = max(format.tiny * format.u for format in present)
    return narrowest if spacing == narrowest.tiny * narrowest.u else replace(narrowest, tiny=spacing / narrowest.u)


def store_error(value: Array, format: Format) -> Array:
    """The most that one rounding to `format` moves each element."""
    error = np.asarray(finite_part(np.abs(converted(value, np.float64))))
    np.maximum(error, format.tiny, out=error)
    error *= format.u
    return error


def rounded(x: Array, format: Format, mode: Mode = "even") -> Array:
    """Runtimes saturate in bf16, so that a mask of the lowest float32 does not become −inf."""
    near = format.round(x, mode)
    if format is BFLOAT16 and near.size and np.isinf([near.min(), near.max()]).any():
        near = np.where(np.isfinite(x), np.clip(near, -format.largest, format.largest), near)
    return near


def is_float_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)


def is_small_whole(value: Array) -> bool:
    """Whether all elements are integers that every format holds, as in masks and counts. These suffer no rounding."""
    if value.size and value.flat[-1] % 1 > 0:  # a glance rules out most tensors
        return False
    parts = value.flat[:64], value
    return all(np.array_equal(part, np.clip(np.rint(part), -256, 256)) for part in parts)
