"""Proving that a node computed in fewer bits than it declares.

A format is never guessed from the size of an error. The operands are rounded to it and the node is recomputed: only
if the residual then collapses to that of the declared type is the format proved. One more rounding of the result is
allowed only when every delivered value lies on the format's grid. So a result scaled by 1.001 is not taken for bf16.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulpine.diagnose.arithmetic import Arithmetic, store_error
from ulpine.diagnose.ruling import Ruling, passes, rule, worst_of
from ulpine.errors import NoReferenceError
from ulpine.numerics.compare import distance, finite_part, worst
from ulpine.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Array, Format, Mode, format_of, is_float
from ulpine.ops import has_products
from ulpine.ops.record import Call, Value

NARROW_FORMATS = (FLOAT32, TF32, BFLOAT16, FLOAT16)  # bf16 before float16, whose finer grid holds its values too
# A few values may lie on a grid, or fit a rounding, by chance or by being round. This many distinct ones do not.
_DISTINCT = 8
# Variants of one format (ties, truncation, fewer operands) err within this factor of each other.
_SAME_SIZE = 16


@dataclass(frozen=True)
class Hypothesis:
    format: Format
    mode: Mode
    operands: tuple[int, ...]  # those that are rounded
    stored: bool  # the result is on the format's grid too

    def rounded(self, call: Call) -> Call:
        return replace(call, values=[self._round(v) if i in self.operands else v for i, v in enumerate(call.values)])

    def _round(self, x: Array) -> Array:
        if self.format is BFLOAT16:  # runtimes saturate, so that a mask of the lowest float32 does not become −inf
            x = x.astype(np.float32)
            x = np.where(np.isfinite(x), np.clip(x, -BFLOAT16.largest, BFLOAT16.largest), x)
        return self.format.round(x, self.mode)

    def rule(self, call: Call, got: Sequence[Value], arithmetic: Arithmetic) -> Ruling:
        within = replace(arithmetic.declared, storage=self.format if self.stored else None)
        return rule(self.rounded(call), got, within.allowance, largest=self.format.largest)


def prove(
    call: Call, got: Sequence[Value], plain: Ruling, arithmetic: Arithmetic, likely: Hypothesis | None = None
) -> tuple[Hypothesis, Ruling] | None:
    """The format that explains a failed `plain` ruling, with the ruling under it. `likely` is tried first."""
    failed = worst_of(plain)
    if failed.misshapen:
        return None
    known = [format for format in (arithmetic.storage, arithmetic.factors) if format]
    telling = is_float(failed.got.dtype) and is_varied(failed.got)
    for format in dict.fromkeys([*known, *(NARROW_FORMATS if telling else ())]):
        candidates = list(_hypotheses(call, got, format))
        candidates.sort(key=lambda hypothesis: hypothesis != likely)
        for hypothesis in candidates:
            try:
                ruling = hypothesis.rule(call, got, arithmetic)
            except NoReferenceError:
                continue
            if passes(ruling):
                return hypothesis, ruling
            if hypothesis.operands == _floats(call, format) and _out_of_reach(hypothesis, plain, ruling):
                break
    return None


def _hypotheses(call: Call, got: Sequence[Value], format: Format) -> Iterator[Hypothesis]:
    floats = _floats(call, format)
    results = [value for value in got if isinstance(value, np.ndarray) and is_float(value.dtype)]
    stored = bool(results) and all(format_of(v.dtype).bits > format.bits and format.holds(v) for v in results)
    if format is TF32 and (stored or not has_products(call.node)):
        return
    subsets = [floats, floats[:2], *((index,) for index in floats[:3]), ()]
    modes: tuple[Mode, ...] = ("even", "away", "truncate") if format in (TF32, BFLOAT16) else ("even",)
    for mode in modes:
        for operands in dict.fromkeys(subsets if mode == "even" else subsets[:2]):
            if operands or stored:
                yield Hypothesis(format, mode, operands, stored)


def _floats(call: Call, format: Format) -> tuple[int, ...]:
    """The operands that are declared wider than `format`."""
    return tuple(
        index
        for index, (value, dtype) in enumerate(zip(call.values, call.dtypes, strict=True))
        if isinstance(value, np.ndarray)
        and dtype is not None
        and is_float(dtype)
        and format_of(dtype).bits > format.bits
    )


def _out_of_reach(hypothesis: Hypothesis, plain: Ruling, ruling: Ruling) -> bool:
    """Whether the error is of another size than this format's, so that its variants need no trying."""
    index = list(plain).index(worst_of(plain))
    before, after = plain[index], ruling[index]
    if after.misshapen or not is_float(before.exact.dtype):
        return False
    moved = finite_part(distance(after.exact, before.exact))
    if hypothesis.stored:
        moved = moved + store_error(before.exact, hypothesis.format)
    error = finite_part(before.gap)
    return worst(error) > _SAME_SIZE * worst(moved) or float(error.mean()) * _SAME_SIZE**2 < float(moved.mean())


def is_varied(x: Array) -> bool:
    flat = x.reshape(-1)
    return any(np.unique(part.astype(np.float64)).size >= _DISTINCT for part in (flat[:256], flat))
