"""The bound of one node: its record's rounding error, plus what uncertainty in its operands can add."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.judge.comparison import TOO_WIDE, Comparison, Comparisons, pairs
from ulpine.judge.precision.arithmetic import Precision, coarsest, is_float_tensor, is_small_whole, store_error
from ulpine.numerics.compare import distance, finite_part, magnitude, worst
from ulpine.numerics.formats import FLOAT32, Array, format_of, is_float, widen
from ulpine.ops import compute
from ulpine.ops.block_quantized import int8_error
from ulpine.ops.mistakes import with_operand
from ulpine.ops.record import Call, Errors, Result, Value
from ulpine.ops.term import both
from ulpine.ops.traits import Trait, has, narrows, picked_scores, summed_axis

# The transforms of Winograd F(4×4, 3×3) scale values by up to 100 and back; cuDNN stays far inside this margin.
_TRANSFORM_GAIN = 4
# A near tie between two candidates of a selection flips in a quarter of random draws; 48 miss it once in a million.
_DRAWS = 48
_INNER_ROUNDINGS = 16  # those of all steps may move a recurrence this many times as far as those of its operands


def reference(call: Call) -> list[Result]:
    """The exact results, for a caller that may ask for the same bound twice."""
    return [replace(result, slack=cache(result.slack)) if result.slack else result for result in compute(call)]


def compare_node(
    call: Call,
    got: Sequence[Value],
    precision: Precision,
    results: Sequence[Result] | None = None,
    static: Collection[str] | None = None,
) -> Comparisons:
    """Each delivered output beside the exact one. Given the `static` tensors, the others are uncertain."""
    results = compute(call) if results is None else results
    errors = cache(lambda: operand_errors(call, precision, static or ()))
    spreads = cache(lambda: _propagated(call, results, errors()))
    largest = precision.storage.largest if precision.storage else None

    def bound(index: int, result: Result) -> Array | float:
        wide = worst_case(index, result)
        return _capped_by_reruns(call, index, result, wide, precision) if has(call.node, Trait.RECURS) else wide

    def worst_case(index: int, result: Result) -> Array | float:
        own = node_bound(call, result, precision)
        if static is None:
            return own
        if has(call.node, Trait.SELECTS) and (error := errors()[0]) is not None and error.size:
            return own + np.where(is_contender(call, got[index], result.value, 2 * np.max(error)), spreads()[index], 0)
        return own + spreads()[index]

    comparisons = []
    for index, result in enumerate(permitted(results, got)):
        for name, mine, exact in pairs(call.node.outputs[index], got[index], result.value):
            single = result if isinstance(result.value, np.ndarray) else Result(exact, dtype=result.dtype)
            dtype = exact.dtype if result.dtype is None else result.dtype
            comparisons.append(Comparison(name, mine, exact, dtype, partial(bound, index, single), largest))
    return comparisons


def node_bound(call: Call, result: Result, precision: Precision) -> Array | float:
    if precision.transformed:
        loudest = _at_loudest(call)
        return _TRANSFORM_GAIN * node_bound(loudest, compute(loudest)[0], replace(precision, transformed=False))
    if precision.storage and result.slack is None and is_float(result.value.dtype):
        bound: Array | float = store_error(result.value, precision.storage)
    else:
        bound = result.allowance(precision.rounding(call, result))
    return bound + precision.excess if precision.excess else bound


def _capped_by_reruns(
    call: Call, index: int, result: Result, bound: Array | float, precision: Precision
) -> Array | float:
    """A recurrence's worst case soon outgrows its values, though most forget their errors. Reruns show if this does."""
    floor = TOO_WIDE / 4 * magnitude(result.value)
    if worst(np.asarray(bound)) <= floor:
        return bound
    rng, u = np.random.default_rng(0), coarsest(precision.rounding(call, result).result, precision.operands).u
    moves = [0.0]
    for _ in range(2):
        values = [widen(x) * (1 + rng.choice([-u, u], x.shape)) if is_float_tensor(x) else x for x in call.values]
        moves.append(worst(distance(compute(replace(call, values=values))[index].value, result.value)))
    return np.asarray(np.minimum(bound, max(floor, _INNER_ROUNDINGS * max(moves))))


def is_contender(call: Call, indices: Array, exact: Array, margin: float) -> Array:
    """Where a ranking's indices pick a score within `margin` of the right one. A near tie leaves only those open."""
    theirs, right = picked_scores(call, indices), picked_scores(call, exact)
    return np.ones(exact.shape, bool) if theirs is None or right is None else distance(theirs, right) <= margin


def permitted(results: Sequence[Result], got: Sequence[Value]) -> Iterator[Result]:
    """The results; where the specification leaves a choice, with the choice nearest to `got`."""
    for result, mine in zip(results, got, strict=False):
        if result.choose and mine is not None:
            # Outputs of a wrong shape match no choice, and are left to fail against the plain value.
            with np.errstate(all="ignore"), suppress(ValueError, IndexError):
                result = replace(result, value=np.asarray(result.choose(got)), choose=None)
        yield result


def extreme_choices(results: Sequence[Result], sign: int) -> list[Result]:
    """The highest or the lowest result that the specification permits."""

    def extreme(result: Result) -> Value:
        if not isinstance(result.value, np.ndarray) or result.dtype is None or result.dtype.kind in "OUS":
            return None
        top = min(format_of(result.dtype).largest, 1e30) if is_float(result.dtype) else 100
        return np.full(result.value.shape, sign * top).astype(result.dtype)

    return list(permitted(results, [extreme(result) for result in results]))


def operand_errors(call: Call, precision: Precision, static: Collection[str]) -> list[Array | None]:
    """How far each operand that the kernel read may be from the one in the trace; None if not at all.

    A runtime may hold a float16 tensor in float32 and round only the copy that it hands out. A conversion is given no
    such doubt: its purpose is the rounding.
    """

    def error(index: int) -> Array | None:
        value, dtype = call.values[index], call.dtypes[index]
        if index == 0 and precision.int8:
            return quantising_error(call)
        is_exact = (
            has(call.node, Trait.CONVERTS) and not precision.format and (narrows(call.node) or not precision.copies)
        )
        if not is_float_tensor(value) or dtype is None or is_exact:
            return None
        format = coarsest(format_of(dtype), precision.operands, precision.storage)
        if format.bits >= FLOAT32.bits:
            return None
        is_given = call.node.inputs[index] in static  # exactly, so that it moves only if it is off the grid
        if is_given and (format is format_of(dtype) or format.holds(value)):
            return None
        return None if is_small_whole(value) else store_error(value, format)

    return [error(index) for index in range(len(call.values))]


def quantising_error(call: Call) -> Array:
    """That of one scale for each row, which is the coarsest in use. No code is over 255 from its zero point."""
    x = call[0]
    if not is_float(x.dtype):
        return int8_error(np.full(x.shape, 255.0))
    peaks = finite_part(np.abs(x)).max(summed_axis(call), keepdims=True, initial=0)
    return np.broadcast_to(int8_error(peaks), x.shape)


def shifted(value: Array, shift: Array | float) -> Array:
    """`value + shift`: in float64 for floats, and within the type for the others."""
    if is_float(value.dtype):
        with np.errstate(invalid="ignore"):
            return np.asarray(widen(value) + shift)
    if value.dtype == bool:
        return np.asarray(value.astype(np.float64) + shift > 0.5)
    if value.dtype.kind not in "iu":
        return value
    limits = np.iinfo(value.dtype)
    moved = np.clip(np.rint(value + np.asarray(shift, np.float64)), limits.min, min(limits.max, 2**62))
    return np.where(shift == 0, value, moved.astype(value.dtype))


def _at_loudest(call: Call) -> Call:
    """A convolution with each input plane and each filter at its largest magnitude throughout."""
    for index in (0, 1):
        size = np.abs(call[index])
        call = with_operand(
            call, index, np.broadcast_to(size.max(tuple(range(2, size.ndim)), keepdims=True), size.shape)
        )
    return call


def _propagated(call: Call, results: Sequence[Result], errors: Errors) -> list[Array | float]:
    """How far each result can move when the operands are off by `errors`. Without a rule, the reference is rerun."""
    spreads: list[Array | float] = [0.0] * len(results)
    if all(error is None for error in errors):
        return spreads
    if has(call.node, Trait.ADDS):
        return [both(*errors)]
    plain = [i for i, result in enumerate(results) if not result.spread and isinstance(result.value, np.ndarray)]
    for operand, error in enumerate(errors if plain else ()):
        if error is None:
            continue
        rng = np.random.default_rng(0)
        draws = _DRAWS if any(_is_selection(call, results[i]) for i in plain) else 0
        ends = (1.0,) if has(call.node, Trait.WHOLE | Trait.MOVES) else (1.0, -1.0)  # those are linear in each operand
        moves: list[Array | float] = [0.0] * len(results)
        for signs in (*ends, *(rng.choice([-1.0, 1.0], error.shape) for _ in range(draws))):
            with suppress(NoReferenceError):
                moved = compute(with_operand(call, operand, shifted(call.values[operand], signs * error)))
                for i in plain:
                    moves[i] = np.maximum(moves[i], _move(call, results[i], moved[i].value))
        spreads = [spread + move for spread, move in zip(spreads, moves, strict=True)]
    with np.errstate(all="ignore"):
        return [r.spread(errors) if r.spread else spread for r, spread in zip(results, spreads, strict=True)]


def _move(call: Call, result: Result, moved: Array) -> Array | float:
    if moved.shape != result.value.shape:
        return 0.0
    move = distance(moved, result.value)
    if _is_selection(call, result):
        return np.where(move > 0, np.inf, 0)  # one index is no nearer than another
    # A step out of the operator's domain says nothing of how far a right result can be.
    return np.where(np.isnan(moved), 0, move) if is_float(moved.dtype) else move


def _is_selection(call: Call, result: Result) -> bool:
    """Whether the result depends on the order of the operand's elements, which a common shift leaves as it is."""
    return has(call.node, Trait.SELECTS) and (result.value.dtype == np.int64 or has(call.node, Trait.STEP))
