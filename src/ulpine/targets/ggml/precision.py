"""Which of ggml's kinds of arithmetic a node used. The evidence is its own result.

A rounding of activations is repeated exactly, and proved by the residual that collapses. Steps that can only be
bounded are taken from the sharpest up, and stand only once `proofs.py` has seen them again in a replay.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulpine.graph.cut import Subgraph
from ulpine.judge.bounds.node import compare_node
from ulpine.judge.comparison import Comparison, Tensors
from ulpine.judge.context import Context, lone_call
from ulpine.judge.precision.arithmetic import Precision
from ulpine.judge.precision.proof import Judged, judge_node
from ulpine.numerics.compare import finite_part
from ulpine.numerics.formats import Array
from ulpine.ops import compute, has_products
from ulpine.ops.ggml.arithmetic import EXACT, Activations, Arithmetic
from ulpine.ops.ggml.blocks import block_length, is_blocks, name_of
from ulpine.ops.ggml.pointwise import TABLED
from ulpine.ops.ggml.table import Kernel, kernel_of, under
from ulpine.ops.mistakes import with_operand
from ulpine.ops.record import Call, Result

_SAMPLE = 24  # rows of the weights. Every activation meets each of them
_COLLAPSED = 3  # a rounding that leaves less than this part of the residual is the one that the kernel made
# A bound on narrow steps is six deviations at the largest partial sums, so the mean error is under a seventh of it.
_OF_THE_BOUND = 0.25
_NO_WORSE = 1.5  # times another residual, as medians of a few dozen errors may differ
_ATTENTION = EXACT, Arithmetic("float16"), Arithmetic("float16", "float16-sums"), Arithmetic("", "float16")


@dataclass(frozen=True)
class Fit:
    arithmetic: Arithmetic
    comparison: Comparison

    @property
    def explains_most(self) -> bool:
        """Then its arithmetic is plain from those elements, and the others are a fault."""
        counted = (self.comparison.exact != 0) | (self.comparison.got != 0)
        return not self.comparison.fails_on_average and bool(np.mean(self.comparison.shares[counted] <= 1) > 0.5)


def kind_of(node: Kernel, weights: Array | None) -> str:
    """The kind of `imprecise` finding that the node's arithmetic is; empty if every processor build uses it too."""
    activations, steps = node.arithmetic.activations, node.arithmetic.steps
    if not has_products(node) or weights is None:
        return "weak-formula" * (steps == "one-pass")
    if steps:
        return {"float16-sums": "float16-accumulation"}.get(steps, steps)
    is_own = activations == {"f16": "float16", "bf16": "bf16"}.get(name_of(weights.dtype))
    return activations if activations in ("float16", "bf16") and not is_own else ""


def compared(call: Call, got: Array, precision: Precision, result: Result | None = None) -> Comparison:
    """The judge's comparison. A bound on narrow steps is wide, so that the errors are held to it on average too."""
    (comparison,) = compare_node(call, [got], precision, None if result is None else [result])
    if not kernel_of(call).arithmetic.is_wide or comparison.misshapen:
        return comparison
    bound = np.broadcast_to(comparison.bound, got.shape)
    return replace(comparison, find_bound=lambda: bound, mean_bound=_OF_THE_BOUND * bound)


def fit(call: Call, got: Array, precision: Precision, likely: Arithmetic | None = None) -> Fit:
    """The sharpest arithmetic that explains the result, or else the one under which it is a plain fault."""
    if has_products(call.node):
        arithmetic = fit_product(call, got, precision)
        found = Fit(arithmetic, compared(under(call, arithmetic), got, precision))
        if found.comparison.passes or got.shape[3] <= _SAMPLE:
            return found
        # The sample may have fitted an arithmetic that is only nearly the kernel's. The worst rows tell them apart.
        worst = np.argsort(found.comparison.shares.max((0, 1, 2)))[-_SAMPLE // 4 :]
        other = fit_product(call, got, precision, also=worst)
        again = found if other == arithmetic else Fit(other, compared(under(call, other), got, precision))
        return again if again.comparison.passes else found
    candidates = _candidates(call)
    if (
        likely
        and likely in candidates[1:]
        and (known := _tried(call, got, precision, likely))
        and known.comparison.passes
    ):
        return known
    return _first(call, got, precision, candidates)


def fit_product(call: Call, got: Array, precision: Precision, also: Array | None = None) -> Arithmetic:
    """On a few rows of the weights, so that the whole product is computed only once."""
    weights = call.tensor(0)
    if got.shape[3] != weights.shape[2] or not got.size:
        return EXACT
    rows = np.linspace(0, got.shape[3] - 1, _SAMPLE).astype(int)
    rows = np.unique(rows) if also is None else np.union1d(rows, also)
    call, got = with_operand(call, 0, weights[:, :, rows]), got[..., rows]
    fits: list[Fit] = []
    for tried in filter(None, (_tried(call, got, precision, Arithmetic(how)) for how in _roundings(weights))):
        # A wide bound may hold a rounding that the kernel never made. Repeating that one only adds to the residual.
        if not tried.arithmetic.is_wide or _residual(tried) <= _NO_WORSE * _residual(fits[0]):
            if tried.comparison.passes:
                return tried.arithmetic
            fits.append(tried)
    if plain := [one for one in fits if one.explains_most and not one.arithmetic.is_wide]:
        return min(plain, key=lambda one: np.count_nonzero(one.comparison.shares > 1)).arithmetic
    best = min(fits, key=_residual).arithmetic.activations
    if best.startswith("q8") and min(map(_residual, fits)) * _COLLAPSED > _residual(fits[0]):
        best = ""
    # A GPU's codes may differ near a tie, which the rest of its error hides.
    rounding: Activations = "q8-open" if best.startswith("q8_0") else best
    unpacking, sums = Arithmetic(rounding, "float16"), Arithmetic(rounding, "float16-sums")
    others = [Arithmetic("", "int8")] * is_blocks(weights)
    wide = [sums, *others] if _is_summed_from_float16(got) else [unpacking, *others, sums]
    return _first(call, got, precision, [Arithmetic(best), *wide]).arithmetic


def _is_summed_from_float16(got: Array) -> bool:
    """A float16 value, or a float32 sum of a few, mostly has its last 6 bits clear. Others do once in 64 times."""
    words = got[got != 0].astype(np.float32).view(np.uint32)
    return bool(words.size and np.mean(words % 64 == 0) > 0.25)


def factor_of(comparison: Comparison) -> float:
    """The constant factor that brings the exact values nearest to the delivered ones."""
    exact, got = (finite_part(x.astype(np.float64)).ravel() for x in (comparison.exact, comparison.got))
    return float(exact @ got / (exact @ exact)) if exact @ exact else 1.0


def _residual(one: Fit) -> float:
    """What is left of the error once a constant factor is taken out, which would otherwise hide the rounding."""
    comparison = one.comparison
    left = np.abs(comparison.got - factor_of(comparison) * comparison.exact)[comparison.exact != 0]
    return float(np.median(np.nan_to_num(left, nan=np.inf))) if left.size else 0.0


def _roundings(weights: Array) -> Iterator[Activations]:
    yield ""
    if is_blocks(weights):
        yield from ("q8_K", "q8_K-fused") if block_length(weights.dtype) % 256 == 0 else ()
        yield from ("q8_0", "q8_0-even", "q8-open")
    yield "bf16" if name_of(weights.dtype) == "bf16" else "float16"


def _candidates(call: Call) -> Sequence[Arithmetic]:
    if call.node.op == "FLASH_ATTN_EXT":
        return _ATTENTION
    if call.node.op in TABLED:
        return EXACT, Arithmetic(steps="table")
    return (EXACT, Arithmetic(steps="one-pass")) if call.node.op == "NORM" else (EXACT,)


def _tried(call: Call, got: Array, precision: Precision, arithmetic: Arithmetic) -> Fit | None:
    """None if the arithmetic overflows where float32 does not: that is no excuse for an infinity."""
    comparison = compared(under(call, arithmetic), got, precision)
    special = ~np.isfinite(comparison.exact)
    if arithmetic.activations and special.any() and np.isfinite(compute(under(call, EXACT))[0].value[special]).any():
        return None
    return Fit(arithmetic, comparison)


def _first(call: Call, got: Array, precision: Precision, candidates: Sequence[Arithmetic]) -> Fit:
    fits = []
    for tried in filter(None, (_tried(call, got, precision, arithmetic) for arithmetic in candidates)):
        if tried.comparison.passes or tried.comparison.misshapen:
            return tried
        fits.append(tried)
    if len(fits) == 1:
        return fits[0]
    # It is a fault. Its pattern shows best under the arithmetic that the kernel has apart from it.
    unscaled = got / (factor_of(fits[0].comparison) or 1)
    fitting = (one for one in fits if compared(under(call, one.arithmetic), unscaled, precision).passes)
    return next(fitting, None) or min(fits, key=lambda one: _unexplained(one) + 0.05 * fits.index(one))


def _unexplained(one: Fit) -> float:
    return float(np.mean(one.comparison.shares > 1))


class GgmlContext(Context):
    """A lone node has its arithmetic proved anew, since a cut or a switch may lead ggml to another kernel."""

    def judge_alone(self, subgraph: Subgraph, got: Tensors) -> Judged:
        call, (result,) = lone_call(subgraph, got)
        precision = self.precision[call.node]
        found = fit(call, result, precision)
        if found.comparison.passes or found.arithmetic.is_wide:
            return Judged(precision, [found.comparison])
        # The operands were read from the device itself, so that none is uncertain.
        return judge_node(under(call, found.arithmetic), [result], call.node.reads, precision, self.known_formats)
