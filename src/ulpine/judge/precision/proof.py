"""Judging one node, and proving on its own result that it used fewer bits than it declares.

A format is never guessed from the size of an error. Either the residual collapses once the operands are rounded to the
format, or every delivered value lies on the format's grid where the exact ones do not. So a result that is scaled by
1.001 is not taken for bf16, whatever other nodes do.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.graph.evaluate import stored
from ulpine.judge.bounds.node import compare_node, reference
from ulpine.judge.comparison import Comparison, Comparisons, passes, worst_of
from ulpine.judge.precision.arithmetic import Precision, coarsest, is_float_tensor, rounded, store_error
from ulpine.numerics.compare import distance, finite_part, magnitude
from ulpine.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Array, Format, Mode, format_of, is_float
from ulpine.ops import has_products
from ulpine.ops.record import Call, Result, Value
from ulpine.ops.traits import Trait, has

NARROW_FORMATS = (FLOAT32, TF32, BFLOAT16, FLOAT16)  # bf16 before float16, whose finer grid holds its values too
# A few values may lie on a grid, or fit a rounding, by chance or by being round. This many distinct ones do not.
_DISTINCT = 8
# Variants of one format (ties, truncation, fewer operands) err within this factor of each other.
SAME_SIZE = 16


@dataclass(frozen=True)
class Rounded:
    """One way to use a narrower format."""

    format: Format
    mode: Mode
    operands: tuple[int, ...]  # those that are rounded
    stored: bool  # the result is on the format's grid too
    clamped: bool = False  # operands beyond the format's range, such as a mask, are held at its end

    def compare(self, call: Call, got: Sequence[Value], prior: Precision) -> tuple[Precision, Comparisons]:
        top = self.format.largest if self.clamped else np.inf
        values = list(call.values)
        for index in self.operands:
            x = values[index]
            values[index] = rounded(
                np.where(np.isinf(x), x, np.clip(x, -top, top)) if self.clamped else x, self.format, self.mode
            )
        precision = replace(
            prior,
            operands=self.format if self.operands else None,
            storage=self.format if self.stored else None,
            proof="residual",
        )
        comparisons = compare_node(replace(call, values=values), got, precision)
        return precision, [replace(c, largest=self.format.largest) for c in comparisons]


@dataclass(frozen=True)
class Judged:
    precision: Precision
    comparisons: Comparisons
    rounded: Rounded | None = None

    @property
    def passes(self) -> bool:
        return passes(self.comparisons)


def judge_node(
    call: Call,
    got: Sequence[Value],
    static: Collection[str],
    prior: Precision,
    known: Collection[Format] = (),
) -> Judged:
    """Tries the sharpest bound first. `prior` is what this node was proved to use, and `known` what others were:
    such a format needs fewer values to be proved, but still has to collapse the residual."""
    results = reference(call)
    declared = replace(prior, operands=None, storage=None)
    uncertain = _within(call, got, static, declared, results)
    if uncertain.passes or worst_of(uncertain.comparisons).misshapen:
        return uncertain
    if (flushed := _flushed(call)) and passes(comparisons := compare_node(flushed, got, declared)):
        return Judged(declared, comparisons)
    plain = uncertain.comparisons
    nearly = None
    for format in (f for f in NARROW_FORMATS if f in known or f is prior.format or _tells(worst_of(plain).got, f)):
        for judged in _rounded(call, got, plain, format, declared):
            if judged.passes:
                return judged
            if has_products(call.node) and _leaves_a_fault(plain[0], judged.comparisons[0]):
                nearly = min(nearly or judged, judged, key=lambda one: np.count_nonzero(one.comparisons[0].shares > 1))
    if nearly:  # a format that explains all but a few elements of a product is proved, and those are a fault
        return nearly
    if prior.format is None and (grid := grid_of(plain, known)):
        prior = replace(prior, operands=grid, storage=grid, proof="on-grid")
    return _within(call, got, static, prior, results) if prior.format else uncertain


def confirm(call: Call, got: Sequence[Value], prior: Precision, likely: Rounded) -> Judged | None:
    """A short cut for a product that rounds as others of its kind did: it spares the run on unrounded operands."""
    if not any(is_varied(x) for x in got if is_float_tensor(x)) or likely not in _variants(call, got, likely.format):
        return None
    if all(likely.format.holds(call.values[index]) for index in likely.operands):  # which would prove nothing
        return None
    with suppress(NoReferenceError):
        if (judged := Judged(*likely.compare(call, got, prior), likely)).passes:
            return judged
    return None


def prove_as(call: Call, got: Sequence[Value], prior: Precision, format: Format) -> Precision | None:
    """A node that was proved to use one format, under the name of another if that is as true of it.

    TF32 and float16 have the same bits, and a single operand, such as a mean, may round alike in any two formats.
    """
    for variant in _variants(call, [] if format is TF32 else got, format):
        with suppress(NoReferenceError):
            precision, comparisons = variant.compare(call, got, prior)
            if passes(comparisons):
                return precision
    return None


def grid_of(comparisons: Comparisons, known: Collection[Format] = ()) -> Format | None:
    """The narrower format whose grid holds all that was delivered, though not the exact values."""
    floats = [c for c in comparisons if is_float(c.got.dtype) and is_float(c.dtype) and not c.misshapen]
    for format in (BFLOAT16, FLOAT16, FLOAT32):
        if all(format.holds(c.got) for c in floats) and any(_shows(c, format, format in known) for c in floats):
            return format
    return None


def is_varied(x: Array) -> bool:
    parts = x.flat[:256], x  # a glance settles most tensors
    return is_float(x.dtype) and any(np.unique(part.astype(np.float64)).size >= _DISTINCT for part in parts)


def _tells(x: Array, format: Format) -> bool:
    """Whether these results can prove a format by themselves. What is left when float32 values near 1 cancel, as in
    exp(x) − 1, lies on the grid of float16's smallest numbers."""
    return is_varied(x) and (format is not FLOAT16 or magnitude(x) * FLOAT16.u > FLOAT32.u)


def _shows(comparison: Comparison, format: Format, is_known: bool) -> bool:
    if format_of(comparison.dtype).bits <= format.bits or not (is_known or _tells(comparison.got, format)):
        return False
    return not format.holds(stored(comparison.exact, comparison.dtype))


def _within(
    call: Call, got: Sequence[Value], static: Collection[str], precision: Precision, results: Sequence[Result]
) -> Judged:
    """In 16 bits the operands that the kernel read are uncertain, and its steps may be as narrow as its result."""
    floats = (format_of(dtype) for dtype in (*call.dtypes, results[0].dtype) if dtype is not None and is_float(dtype))
    if coarsest(precision.format, FLOAT32, *floats).bits >= FLOAT32.bits and not precision.int8:
        return Judged(precision, compare_node(call, got, precision, results))
    judged = Judged(precision, compare_node(call, got, precision, results, static))
    if precision.narrow_steps or judged.passes:
        return judged
    return _within(call, got, static, replace(precision, narrow_steps=True), results)


def _rounded(
    call: Call, got: Sequence[Value], plain: Comparisons, format: Format, prior: Precision
) -> Iterator[Judged]:
    for index, variant in enumerate(_variants(call, got, format)):
        with suppress(NoReferenceError):
            yield (judged := Judged(*variant.compare(call, got, prior), variant))
            if not index and not variant.clamped and _is_of_another_size(variant, plain, judged.comparisons):
                return


def _leaves_a_fault(before: Comparison, after: Comparison) -> bool:
    if after.misshapen or after.score < SAME_SIZE:
        return False
    return bool(np.count_nonzero(after.shares > 1) * SAME_SIZE < np.count_nonzero(before.shares > 1))


def _variants(call: Call, got: Sequence[Value], format: Format) -> Iterator[Rounded]:
    floats = tuple(
        index
        for index, (value, dtype) in enumerate(zip(call.values, call.dtypes, strict=True))
        if is_float_tensor(value) and dtype is not None and format_of(dtype).bits > format.bits
    )
    results = [value for value in got if is_float_tensor(value)]
    is_stored = bool(results) and all(format_of(x.dtype).bits > format.bits and format.holds(x) for x in results)
    if format is TF32 and (is_stored or not (has_products(call.node) or has(call.node, Trait.COMPOUND))):
        return
    if format is FLOAT16 and any(magnitude(call.values[index]) > format.largest for index in floats):
        yield Rounded(format, "even", floats, is_stored, clamped=True)
    subsets = [floats, floats[:2], *((index,) for index in floats[:3]), ()]
    modes: tuple[Mode, ...] = ("even", "away", "truncate") if format in (TF32, BFLOAT16) else ("even",)
    for mode in modes:
        for operands in dict.fromkeys(subsets if mode == "even" else subsets[:2]):
            if operands or is_stored:
                yield Rounded(format, mode, operands, is_stored)


def _is_of_another_size(variant: Rounded, plain: Comparisons, comparisons: Comparisons) -> bool:
    """Whether the error is so unlike this format's that its other variants need no trying."""
    index = list(plain).index(worst_of(plain))
    before, after = plain[index], comparisons[index]
    if after.misshapen or not is_varied(before.exact):  # a few errors have no usual size: each may cancel by chance
        return False
    moved = finite_part(distance(after.exact, before.exact))
    if variant.stored:
        moved = moved + store_error(before.exact, variant.format)
    error = finite_part(before.gap)
    size, usual = float(np.sqrt(error).mean()) ** 2, float(np.sqrt(moved).mean()) ** 2  # a few faulty ones add little
    return size > SAME_SIZE * usual or size * SAME_SIZE**2 < usual


def _flushed(call: Call) -> Call | None:
    """The call as read by a processor or GPU that takes float32 subnormals for zero; None if it has none."""
    values = list(call.values)
    for index, (value, dtype) in enumerate(zip(call.values, call.dtypes, strict=True)):
        if isinstance(value, np.ndarray) and dtype == np.float32:
            subnormal = (np.abs(value) < FLOAT32.tiny) & (value != 0)
            values[index] = np.where(subnormal, value * 0, value) if subnormal.any() else value
    return None if all(a is b for a, b in zip(values, call.values, strict=True)) else replace(call, values=values)
