"""Support vector machines, with the layout and the arithmetic of libsvm."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.curves import EXP, SIGMOID, TANH, Curve, power_share
from ulpine.ops.ml.scores import FLOAT, ML, as_float, as_rows, class_labels, labelled, some_labels
from ulpine.ops.record import Call, Case, Errors, Result, operator
from ulpine.ops.samples import normal, pick, size, sizes
from ulpine.ops.specimens import Rng
from ulpine.ops.summation import matmul
from ulpine.ops.term import Term, concatenated, constant

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
# libsvm keeps the probability of a pair this far from 0 and 1, and refines those of the classes until they meet the
# conditions of an optimum to this tolerance, divided by their number, or for so many rounds.
_MARGIN, _TOLERANCE, _ROUNDS = 1e-7, 0.005, 100
_RERUNS = 8


def _squared_distances(x: Term, vectors: Array) -> Term:
    value = np.stack([np.square(row - vectors).sum(1) for row in x.value]) if len(x.value) else x.value @ vectors.T

    def carry(error: Array) -> Array:
        reach = np.linalg.norm(error, axis=1, keepdims=True)
        return np.asarray(reach * (2 * np.sqrt(value) + reach))

    def slack(r: Rounding) -> Array:
        # Leniently as |x|² − 2x·v + |v|², whose terms are rounded at their own size.
        lengths = np.linalg.norm(x.value, axis=1, keepdims=True) + np.linalg.norm(vectors, axis=1)
        return np.asarray((r.sum_of(vectors.shape[1]) + 3 * r.u) * (np.square(lengths) if r.lenient else value))

    return Term(value, (x,), carry, slack)


def _kernel(call: Call, count: int) -> Term:
    """The kernel of each row of features with each of `count` support vectors."""
    x, kind = as_rows(as_float(call)), call.attr("kernel_type", "LINEAR")
    vectors = np.reshape(call.node.attrs["support_vectors"], (count, x.value.shape[1]))
    gamma, offset, degree = call.attr("kernel_params") or (0.0, 0.0, 0.0)
    if kind not in _KERNELS:
        raise ValueError(f"unknown kernel_type {kind!r}")
    if kind == "RBF":
        return EXP(_squared_distances(x, vectors).scaled(-gamma))
    if kind == "LINEAR":
        return matmul(x, constant(vectors.T))
    affine = matmul(x.scaled(gamma), constant(vectors.T), constant(offset))
    power = Curve(lambda base: base**degree, lambda base, y, r: power_share(base, degree, r) * np.abs(y))
    return TANH(affine) if kind == "SIGMOID" else power(affine)


def _refuse_transform(call: Call) -> None:
    if call.attr("post_transform", "NONE") != "NONE":
        raise NoReferenceError(f"{call.node.op} with a `post_transform` is not known")


def _some_machine(rng: Rng, kernel: str, vectors: int, rows: int, scores: int) -> tuple[list[Array], dict[str, Any]]:
    features = size(rng, 3, 9)
    lists = {"support_vectors": vectors * features, "coefficients": rows * vectors, "rho": scores}
    attrs = {name: normal(rng, [length]).tolist() for name, length in lists.items()}
    parameters = [1 / features, pick(rng, (0.0, 0.5)), float(size(rng, 2, 4))]
    return [normal(rng, [size(rng, 9, 20), features])], {**attrs, "kernel_type": kernel, "kernel_params": parameters}


def _regressor_cases(rng: Rng) -> Iterator[Case]:
    for kernel in _KERNELS:
        vectors = size(rng, 5, 30)
        inputs, attrs = _some_machine(rng, kernel, vectors, 1, 1)
        yield Case(inputs, {**attrs, "n_supports": vectors, "one_class": int(kernel == "RBF")})


@operator("SVMRegressor", domain=ML, cases=_regressor_cases)
def svm_regressor(call: Call) -> Result:
    _refuse_transform(call)
    count, weights = call.attr("n_supports", 0), np.reshape(call.node.attrs["coefficients"], (-1, 1))
    features = _kernel(call, count) if count else as_rows(as_float(call))
    y = matmul(features, constant(weights), constant(call.node.attrs["rho"]))
    if not call.attr("one_class"):
        return y.result(FLOAT)

    def tips(error: Array | float) -> Array:
        return np.where(np.abs(y.value) > error, 0.0, 2.0)

    def spread(errors: Errors) -> Array:
        return tips(y.bound(None, errors))

    return Result(np.where(y.value > 0, 1.0, -1.0), lambda r: tips(y.bound(r, ())), spread, FLOAT)


def _decisions(call: Call, counts: list[int]) -> Term:
    """One score for each pair of classes, in the order of `np.triu_indices`. A positive one is for the first."""
    coefficients = np.reshape(call.node.attrs["coefficients"], (len(counts) - 1, sum(counts)))
    owner = np.repeat(np.arange(len(counts)), counts)[:, None]
    first, second = np.triu_indices(len(counts), 1)
    weights = coefficients[second - 1].T * (owner == first) + coefficients[first].T * (owner == second)
    return matmul(_kernel(call, sum(counts)), constant(weights), constant(call.node.attrs["rho"]))


def _voted(labels: Array, decisions: Term) -> Result:
    """The class that wins the most pairs; the first of several that win as many."""
    first, second = (np.eye(len(labels))[side] for side in np.triu_indices(len(labels), 1))
    head_start = -np.arange(len(labels)) / len(labels)
    leader = ((decisions.value > 0) @ first + ~(decisions.value > 0) @ second + head_start).argmax(1, keepdims=True)

    def is_open(error: Array) -> Array:
        won, lost = decisions.value - error > 0, decisions.value + error <= 0
        fewest, most = won @ first + lost @ second + head_start, ~lost @ first + ~won @ second + head_start
        return np.asarray((most >= np.take_along_axis(fewest, leader, 1)).sum(1) > 1)

    return labelled(labels[leader[:, 0]], decisions, is_open)


def _coupled(pairs: Array, classes: int, tolerance: Array | float) -> Array:
    """The probabilities of the classes from those of their pairs, by the second method of Wu, Lin and Weng (2004)."""
    first, second = np.triu_indices(classes, 1)
    r = np.zeros((len(pairs), classes, classes))
    r[:, first, second] = np.clip(pairs, _MARGIN, 1 - _MARGIN)
    r[:, second, first] = 1 - r[:, first, second]
    q = np.square(r).sum(1)[:, :, None] * np.eye(classes) - r * r.swapaxes(1, 2)
    p, going = np.full((len(pairs), classes), 1 / classes), np.ones(len(pairs), bool)

    def residuals() -> Array:
        qp = np.einsum("nij,nj->ni", q, p)
        return np.asarray((p * qp).sum(1, keepdims=True) - qp)

    for _ in range(_ROUNDS):
        going &= np.abs(residuals()).max(1) >= tolerance
        if not going.any():
            break
        for index in range(classes):
            p[:, index] += np.where(going, residuals()[:, index] / q[:, index, index], 0)
            p /= p.sum(1, keepdims=True)
    return np.where(np.isnan(pairs).any(1, keepdims=True), np.nan, p)


def _probabilities(call: Call, decisions: Term, classes: int) -> Term:
    slope, offset = (constant(call.node.attrs[name]) for name in ("prob_a", "prob_b"))
    pairs = SIGMOID((decisions * slope + offset).scaled(-1))
    value = _coupled(pairs.value, classes, _TOLERANCE / classes)

    def carry(error: Array) -> Array:
        """Three times the farthest of some reruns. An error can also end the refinement a round sooner or later."""
        rng, shift = np.random.default_rng(0), 4 * error.max(1)
        signs = rng.choice((-1, 1), (_RERUNS, *error.shape))
        reruns = (
            _coupled(pairs.value + sign * error, classes, _TOLERANCE / classes + shift * (-1) ** index)
            for index, sign in enumerate(signs)
        )
        return np.asarray(3 * np.max([np.abs(rerun - value) for rerun in reruns], 0))

    # Every round of the refinement rounds sums over the classes, at the size of the largest probability.
    return Term(value, (pairs,), carry, lambda r: 4 * r.sum_of(classes))


def _classifier_cases(rng: Rng) -> Iterator[Case]:
    for kernel, classes, calibrated in zip(_KERNELS, (2, 3, 4, 2), (False, False, True, True), strict=True):
        counts, pairs = sizes(rng, classes, 2, 6), classes * (classes - 1) // 2
        inputs, attrs = _some_machine(rng, kernel, sum(counts), classes - 1, pairs)
        attrs |= {name: normal(rng, [pairs]).tolist() for name in ("prob_a", "prob_b") if calibrated}
        yield Case(inputs, {**attrs, **some_labels(rng, classes), "vectors_per_class": counts}, outputs=2)


@operator("SVMClassifier", domain=ML, cases=_classifier_cases)
def svm_classifier(call: Call) -> list[Result]:
    _refuse_transform(call)
    labels, counts = class_labels(call), call.attr("vectors_per_class", [])
    if not sum(counts) or len(counts) != len(labels):
        raise NoReferenceError("SVMClassifier without support vectors for each class is not known")
    scores = decisions = _decisions(call, counts)
    if call.attr("prob_a"):
        scores = _probabilities(call, decisions, len(labels))
    elif len(labels) == 2:
        scores = concatenated([decisions.scaled(-1), decisions], 1)
    return [_voted(labels, decisions), scores.result(FLOAT)]
