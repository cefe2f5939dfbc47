"""What the models share: their features, the transform of their scores, and a classifier's labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import FLOAT32, Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import declared
from ulpine.ops.curves import SIGMOID, Curve
from ulpine.ops.record import Call, Result
from ulpine.ops.samples import pick
from ulpine.ops.softmax import softmax
from ulpine.ops.specimens import Rng
from ulpine.ops.term import Term, both, concatenated, constant, correctly_rounded, operand
from ulpine.ops.undefined import open_where

ML = "ai.onnx.ml"
# These operators give float32 whatever the type of their input.
FLOAT = np.dtype(np.float32)
# In the order of TreeEnsemble's numbers for them.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
# SOFTMAX_ZERO leaves out a score up to this size, in ONNX Runtime and in onnx.reference.
_ZERO = 1e-7


def as_float(call: Call) -> Term:
    """The first operand, which a kernel may round to float32 if it has another type."""
    x = operand(call, 0)
    return x if declared(call, 0) == FLOAT else Term(x.value, (x,), both, correctly_rounded)


def as_rows(x: Term) -> Term:
    """One row of features for each sample. A vector is one sample."""
    if x.value.ndim not in (1, 2):
        raise ValueError(f"the features have {x.value.ndim} axes, not one or two")
    return x.moved(np.atleast_2d)


def _probit(p: Array) -> Array:
    from scipy.special import ndtri

    return np.asarray(ndtri(p))


def _probit_slack(_: Array, y: Array, r: Rounding) -> Array:
    # ONNX Runtime and onnx.reference both take Winitzki's formula for the inverse of erf(2p − 1). It is good to 0.4%,
    # and ends in the root of a difference of numbers near 4.3. Forming 2p − 1 moves p by u.
    return np.asarray(0.004 * np.abs(y) + math.sqrt(32 * r.u) + r.u * math.sqrt(2 * math.pi) * np.exp(y * y / 2))


def _softmax_of_nonzero(x: Term) -> Term:
    kept = np.abs(x.value) > _ZERO
    y = softmax(x.where(kept, -np.inf), (1,), empty_is_zero=True)

    def undecided(error: Array | float) -> Array:
        """Rows with a score that may or may not count as zero, or with no other score."""
        near = (np.abs(x.value) <= _ZERO + error) & (np.abs(x.value) + error > FLOAT32.u * _ZERO)
        return np.where(near.any(1, keepdims=True) | ~kept.any(1, keepdims=True), np.inf, 0)

    def carry(of_y: Array | None, of_x: Array) -> Array:
        return np.asarray(both(of_y, undecided(of_x)))

    return Term(y.value, (y, x), carry, lambda _: undecided(0))


def transformed(x: Term, transform: str) -> Term:
    if transform not in TRANSFORMS:
        raise ValueError(f"unknown post_transform {transform!r}")
    steps: dict[str, Callable[[Term], Term]] = {
        "SOFTMAX": partial(softmax, axes=(1,)),
        "LOGISTIC": SIGMOID,
        "SOFTMAX_ZERO": _softmax_of_nonzero,
        "PROBIT": Curve(_probit, _probit_slack),
    }
    return steps[transform](x) if transform in steps else x


def scores_result(raw: Term, transform: str, dtype: np.dtype[Any] = FLOAT, output: int = 0) -> Result:
    """The transformed scores. Kernels clamp a transform's argument, so a NaN need not survive one."""
    result = transformed(raw, transform).result(dtype)
    return result if transform == "NONE" else open_where(result, np.isnan(result.value), output)


def class_labels(call: Call) -> Array:
    if texts := call.attr("classlabels_strings"):
        return np.array(texts, object)
    return np.array(call.attr("classlabels_ints") or call.node.attrs["classlabels_int64s"], np.int64)


def labelled(labels: Array, scores: Term, is_open: Callable[[Array], Array]) -> Result:
    """Each row's label. `is_open` tells from the errors of `scores` in which rows another label could win."""

    def reach(error: Array | float) -> Array:
        return np.where(is_open(np.broadcast_to(error, scores.value.shape)), np.inf, 0)

    def slack(r: Rounding) -> Array:
        r = Rounding.declared(FLOAT32) if r.u < FLOAT32.u else r  # scores are float32 even for float64 features
        return reach(scores.bound(r, ()) + r.u * np.abs(scores.value))

    return Result(labels, slack, lambda errors: reach(scores.bound(None, errors)))


def top_label(call: Call, raw: Term) -> Result:
    """The label of each row's highest score. Nothing says which of two equal scores wins, or where a NaN ranks."""
    labels = class_labels(call)
    if raw.value.shape[1] != len(labels):
        raise ValueError(f"there are {raw.value.shape[1]} scores for {len(labels)} classes")
    leader = raw.value.argmax(1, keepdims=True)

    def is_open(error: Array) -> Array:
        beaten = raw.value + error < np.take_along_axis(raw.value - error, leader, 1)
        return np.asarray((~beaten).sum(1) > 1)

    return labelled(labels[leader[:, 0]], raw, is_open)


def classified(call: Call, raw: Term) -> list[Result]:
    """The labels and the scores, from one raw score for each class."""
    return [top_label(call, raw), scores_result(raw, call.attr("post_transform", "NONE"), output=1)]


def two_sided(call: Call, score: Term, *, is_probability: bool) -> Term:
    """The raw scores of two classes from that of the second, which is a probability or else a margin."""
    if call.attr("post_transform", "NONE") not in ("NONE", "LOGISTIC"):
        raise NoReferenceError(f"nothing says how {call.attr('post_transform')} makes two scores out of one")
    return concatenated([constant(1) - score if is_probability else score.scaled(-1), score], 1)


def with_other_reading(results: Sequence[Result], doubt: str, other: Callable[[], Sequence[Result]]) -> list[Result]:
    others = cache(other)

    def value(index: int, _: object) -> Array:
        return np.asarray(others()[index].value)

    return [replace(result, doubt=doubt, other=partial(value, index)) for index, result in enumerate(results)]


def some_labels(rng: Rng, classes: int, integers: str = "classlabels_ints") -> dict[str, Any]:
    """For cases: the attribute that names the classes, by text or by numbers that are not their places."""
    texts, numbers = [f"class {index}" for index in range(classes)], list(range(3 * classes, 0, -3))
    options: list[dict[str, Any]] = [{"classlabels_strings": texts}, {integers: numbers}]
    return pick(rng, options)
