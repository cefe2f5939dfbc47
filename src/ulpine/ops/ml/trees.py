"""Ensembles of decision trees."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import Array, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import bounded, declared
from ulpine.ops.ml.forest import MODES, UNEQUAL, Forest, forest_of, numbers
from ulpine.ops.ml.scores import (
    ML,
    TRANSFORMS,
    as_rows,
    class_labels,
    classified,
    scores_result,
    some_labels,
    two_sided,
    with_other_reading,
)
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import normal, pick, size
from ulpine.ops.specimens import Rng
from ulpine.ops.summation import largest_partial
from ulpine.ops.term import Term, operand

# In the order of TreeEnsemble's numbers for them.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


def _raw_scores(call: Call, forest: Forest, targets: int, aggregate: str = "SUM") -> Term:
    """The weights of the leaves that each row reaches, joined for each target, plus the base values."""
    if aggregate not in _AGGREGATES:
        raise ValueError(f"unknown aggregate_function {aggregate!r}")
    if forest.target.max(initial=0) >= targets:
        raise ValueError(f"a weight is for target {forest.target.max()}, and there are {targets}")
    x, trees = as_rows(operand(call, 0)), len(forest.roots)
    shape, base = bounded([len(x.value), targets]), numbers(call.node, "base_values")
    base = np.broadcast_to(base if base.size else 0.0, targets)
    adds, divisor = aggregate in ("SUM", "AVERAGE"), trees if aggregate == "AVERAGE" else 1

    def weights(walkers: Array, leaves: Array) -> tuple[Array, Array]:
        """Where in the flattened result each weight of these leaves goes, and the weight."""
        owner, entry = forest.weights_at(leaves)
        return walkers[owner] // trees * targets + forest.target[entry], forest.weight[entry] / divisor

    def summed(places: Array, terms: Array) -> Array:
        return np.bincount(places, terms, shape[0] * targets).astype(np.float64).reshape(shape)

    places, reached = weights(*forest.leaves(x.value))
    value = summed(places, reached) if adds else _extremes(aggregate, places, reached, shape)

    def carry(error: Array) -> Array:
        """A tree with a split that the error could tip may swap its leaf for any other within reach."""
        walkers, leaves = forest.leaves(x.value, error)
        torn = np.bincount(walkers)[walkers] > 1
        where, swapped = weights(walkers[torn], leaves[torn])
        return summed(where, np.abs(swapped) if adds else np.full(swapped.shape, np.inf))

    def slack(r: Rounding) -> Array:
        # A forest's weights are often equal, so that the roundings of their sum all fall one way: each is counted.
        roundings = summed(places, reached != 0) + 3 if adds else 1  # with the base, and a reciprocal of the count
        sizes = (summed(places, np.abs(reached)) if adds else np.abs(value)) + np.abs(base)
        error = (roundings * r.accumulator.u + r.u) * largest_partial(sizes, value + base)
        if is_float(declared(call, 0)):
            return np.asarray(error)
        return np.asarray(error + carry(np.abs(x.value.astype(np.float32) - x.value)))  # integers compare as floats

    return Term(value + base, (x,), carry, slack)


def _extremes(aggregate: str, places: Array, weights: Array, shape: Sequence[int]) -> Array:
    """A target that no leaf has a weight for is 0."""
    extremes = np.full(shape, np.nan)
    (np.fmin if aggregate == "MIN" else np.fmax).at(extremes.reshape(-1), places, weights)
    return np.where(np.isnan(extremes), 0, extremes)


def _both_readings(call: Call, results: Callable[[Forest], list[Result]]) -> list[Result]:
    """The results, with a doubt where a NaN may meet BRANCH_NEQ."""
    forest = forest_of(call.node)
    unequal = forest.mode[: len(forest.missing_is_true)] == UNEQUAL
    if not (unequal & ~forest.missing_is_true).any() or not np.isnan(call[0]).any():
        return results(forest)
    doubt = "a NaN follows `nodes_missing_value_tracks_true`, but to ONNX Runtime it is also unequal to any threshold"
    other = replace(forest, missing_is_true=forest.missing_is_true | unequal)
    return with_other_reading(results(forest), doubt, lambda: results(other))


def _classified(call: Call, forest: Forest) -> list[Result]:
    classes = len(class_labels(call))
    if classes > 2 or len(np.unique(forest.target)) > 1:
        return classified(call, _raw_scores(call, forest, classes))
    # Converters give two classes one score, that of the second class, and file it under the first.
    if classes != 2 or forest.target.any() or numbers(call.node, "base_values").size > 1:
        raise NoReferenceError("nothing says how this classifier's one score is shared out between its classes")
    score, is_plain = _raw_scores(call, forest, 1), call.attr("post_transform", "NONE") == "NONE"
    is_probability = is_plain and bool((forest.weight >= 0).all())
    results = classified(call, two_sided(call, score, is_probability=is_probability))
    if is_probability or not is_plain:
        return results
    doubt = "with one score s of either sign for two classes, ONNX Runtime gives the first −s, and onnx.reference 1 − s"
    return with_other_reading(results, doubt, lambda: classified(call, two_sided(call, score, is_probability=True)))


def _some_trees(rng: Rng, dtype: type = np.float32) -> tuple[Array, dict[str, Any], list[tuple[int, int]]]:
    """Features, the attributes of some full trees of depth 3, and the tree and the number of each leaf.

    Features and thresholds are multiples of a half, so that many are equal.
    """
    trees, features = size(rng, 3, 8), size(rng, 2, 6)
    tree, number = np.divmod(np.arange(15 * trees), 15)
    is_branch = number < 7
    x = np.rint(2 * normal(rng, [size(rng, 20, 40), features], np.float64))
    x = (np.where(np.abs(x) > 3, np.nan, x / 2) if np.dtype(dtype).kind == "f" else x).astype(dtype)
    columns = {
        "treeids": tree,
        "nodeids": number,
        "featureids": rng.integers(0, features, tree.size) * is_branch,
        "modes": np.where(is_branch, np.take(MODES, rng.integers(0, UNEQUAL, tree.size)), "LEAF"),
        "values": rng.integers(-2, 3, tree.size) / 2,
        "truenodeids": (2 * number + 1) * is_branch,
        "falsenodeids": (2 * number + 2) * is_branch,
        "missing_value_tracks_true": rng.integers(0, 2, tree.size),
    }
    leaves = list(zip(tree[~is_branch].tolist(), number[~is_branch].tolist(), strict=True))
    return x, {f"nodes_{name}": column.tolist() for name, column in columns.items()}, leaves


def _some_weights(prefix: str, leaves: list[tuple[int, int]], weights: Array) -> dict[str, Any]:
    """`weights` has a row for each leaf, and a column for each target."""
    entries = [(*leaf, target) for leaf in leaves for target in range(weights.shape[1])]
    names = (f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids")
    columns = dict(zip(names, map(list, zip(*entries, strict=True)), strict=True))
    return {**columns, f"{prefix}_weights": weights.ravel().tolist()}


def _classifier_cases(rng: Rng) -> Iterator[Case]:
    # A random forest and a boosted model, each of two classes and of more.
    for scores, transform in ((1, "NONE"), (1, "LOGISTIC"), (3, "NONE"), (4, "SOFTMAX")):
        x, attrs, leaves = _some_trees(rng, pick(rng, (np.float32, np.float32, np.float64, np.int64)))
        weights = normal(rng, [len(leaves), scores])
        if transform == "NONE":
            weights = (weights % 1) * 8 / len(leaves)
        else:
            attrs["base_values"] = normal(rng, [scores]).tolist()
        attrs |= _some_weights("class", leaves, weights) | some_labels(rng, max(scores, 2), "classlabels_int64s")
        yield Case([x], {**attrs, "post_transform": transform}, outputs=2)


@operator("TreeEnsembleClassifier", domain=ML, cases=_classifier_cases)
def tree_classifier(call: Call) -> list[Result]:
    return _both_readings(call, lambda forest: _classified(call, forest))


def _regressor_cases(rng: Rng) -> Iterator[Case]:
    for aggregate in _AGGREGATES:
        (x, attrs, leaves), targets = _some_trees(rng), size(rng, 1, 3)
        attrs |= _some_weights("target", leaves, normal(rng, [len(leaves), targets]))
        attrs |= {"n_targets": targets, "aggregate_function": aggregate, "base_values": normal(rng, [targets]).tolist()}
        yield Case([x], attrs)


@operator("TreeEnsembleRegressor", domain=ML, cases=_regressor_cases)
def tree_regressor(call: Call) -> list[Result]:
    def results(forest: Forest) -> list[Result]:
        raw = _raw_scores(call, forest, call.node.attrs["n_targets"], call.attr("aggregate_function", "SUM"))
        return [scores_result(raw, call.attr("post_transform", "NONE"))]

    return _both_readings(call, results)


def _ensemble_cases(rng: Rng) -> Iterator[Case]:
    for aggregate, transform in ((0, 0), (1, TRANSFORMS.index("SOFTMAX_ZERO")), (size(rng, 2, 3), 0)):
        x, old, leaves = _some_trees(rng)
        is_branch = np.array(old["nodes_modes"]) != "LEAF"
        column = {name: np.array(values)[is_branch] for name, values in old.items()}
        mode = np.array([MODES.index(name) for name in column["nodes_modes"]], np.uint8)
        mode[1::7] = MODES.index("BRANCH_MEMBER")
        attrs: dict[str, Any] = {
            "tree_roots": list(range(0, len(mode), 7)),
            "nodes_modes": mode,
            "nodes_splits": column["nodes_values"].astype(np.float32),
            "membership_values": np.tile(np.array([1, 2, 5, np.nan], np.float32), len(mode) // 7),
            "leaf_weights": normal(rng, [len(leaves)]),
            "leaf_targetids": rng.integers(0, 2, len(leaves)).tolist(),
            **{name: column[name].tolist() for name in ("nodes_featureids", "nodes_missing_value_tracks_true")},
        }
        for side in ("true", "false"):
            child, tree = column[f"nodes_{side}nodeids"], column["nodes_treeids"]
            attrs[f"nodes_{side}leafs"] = (child >= 7).astype(int).tolist()
            attrs[f"nodes_{side}nodeids"] = np.where(child >= 7, 8 * tree + child - 7, 7 * tree + child).tolist()
        attrs |= {"n_targets": 2, "aggregate_function": aggregate, "post_transform": transform}
        yield Case([x], attrs, domain_opset=5)


@operator("TreeEnsemble", domain=ML, cases=_ensemble_cases)
def tree_ensemble(call: Call) -> list[Result]:
    def results(forest: Forest) -> list[Result]:
        raw = _raw_scores(call, forest, call.node.attrs["n_targets"], _AGGREGATES[call.attr("aggregate_function", 1)])
        return [scores_result(raw, TRANSFORMS[call.attr("post_transform", 0)], declared(call, 0))]

    return _both_readings(call, results)
