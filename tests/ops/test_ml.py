"""The operators of ai.onnx.ml. Their seeded cases run on ONNX Runtime in test_exact_on_runtimes.py."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

from tests.support.allowances import call_in, on_onnxruntime, rounding_for, score, single
from tests.support.calls import accepts, f32, i64, results
from ulpine.errors import NoReferenceError
from ulpine.graph.cases import case_graphs
from ulpine.graph.cut import cut, port_of
from ulpine.graph.evaluate import stored, typed
from ulpine.numerics.compare import distance
from ulpine.ops import compute, records

ML = {"domain": "ai.onnx.ml"}
MODELS = [record for record in records().values() if record.op.startswith(("Tree", "SVM", "LinearC", "LinearR"))]
X = f32(-1, 0, 1)[:, None]


def stump(weights, mode="BRANCH_LEQ", **attrs):
    """A classifier of two classes with one split at 0, as converters write it: one weight a leaf, under class 0."""
    nodes = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [0] * 3, "modes": [mode, "LEAF", "LEAF"]}
    nodes |= {"values": [0.0] * 3, "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": weights}
    named = {f"nodes_{k}": v for k, v in nodes.items()} | {f"class_{k}": v for k, v in leaves.items()}
    return {**ML, **named, "classlabels_int64s": [5, 7], **attrs}


def test_a_binary_forest_gives_probabilities():
    forest = stump([0.25, 0.75])
    right = f32(0.75, 0.25, 0.75, 0.25, 0.25, 0.75).reshape(3, 2)
    assert accepts([i64(5, 5, 7), right], "TreeEnsembleClassifier", X, **forest)
    assert not accepts([i64(7, 7, 7), right], "TreeEnsembleClassifier", X, **forest)
    assert not accepts([i64(5, 5, 7), right - f32(1, 0)], "TreeEnsembleClassifier", X, **forest)
    assert not any(result.doubt for result in results("TreeEnsembleClassifier", X, outputs=2, **forest))


def test_a_label_is_open_only_in_a_row_with_a_near_tie():
    forest = stump([0.5, 0.75])
    scores = f32(0.5, 0.5, 0.5, 0.5, 0.25, 0.75).reshape(3, 2)
    assert accepts([i64(5, 7, 7), scores], "TreeEnsembleClassifier", X, **forest)
    assert not accepts([i64(5, 7, 5), scores], "TreeEnsembleClassifier", X, **forest)


def test_an_error_moves_only_the_rows_that_it_can_carry_over_a_split():
    labels, scores = results("TreeEnsembleClassifier", X, outputs=2, **stump([0.25, 0.75]))
    errors = [np.full(X.shape, 0.01)]
    assert (labels.spread(errors) > 0).tolist() == [False, True, False]
    assert (scores.spread(errors)[:, 1] >= 0.5).tolist() == [False, True, False]


def test_a_nan_at_an_unequal_split_has_two_readings():
    model = single("TreeEnsembleClassifier", f32(np.nan)[None], outputs=2, **stump([0.25, 0.75], "BRANCH_NEQ"))
    labels, _ = compute(call_in(*model))
    assert labels.value.tolist() == [7]
    assert labels.other([]).tolist() == on_onnxruntime(*model)[0].tolist() == [5]


@pytest.mark.parametrize(
    ("attrs", "reason"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "form a cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "a node that its tree lacks"),
        ({"class_ids": [0, 4]}, "target 4"),
        ({"post_transform": "SOFTMAX"}, "two scores out of one"),
    ],
)
def test_a_tree_that_makes_no_sense_is_refused(attrs, reason):
    with pytest.raises(NoReferenceError, match=reason):
        results("TreeEnsembleClassifier", X, outputs=2, **stump([0.25, 0.75], **attrs))


def test_tree_ensemble_matches_members_exactly_and_numbers_its_transforms_as_specified():
    tensors = {"nodes_modes": np.uint8([6]), "nodes_splits": f32(0), "membership_values": f32(0, 40, np.nan)}
    attrs = {name: numpy_helper.from_array(x) for name, x in {**tensors, "leaf_weights": f32(1, 0)}.items()}
    attrs |= {f"nodes_{name}": [1] for name in ("trueleafs", "falseleafs", "falsenodeids")}
    attrs |= {name: [0] for name in ("tree_roots", "nodes_featureids", "nodes_truenodeids")}
    (result,) = results(
        "TreeEnsemble", f32(0, 40, 40.5)[:, None], n_targets=1, leaf_targetids=[0, 0], post_transform=2, **attrs, **ML
    )
    np.testing.assert_allclose(result.value.ravel(), 1 / (1 + np.exp([-1, -1, 0])))


def test_probit_admits_the_usual_approximation():
    x = np.linspace(1e-4, 1 - 1e-4, 999, dtype=np.float32)[:, None]
    model = single("LinearRegressor", x, coefficients=[1.0], intercepts=[0.0], post_transform="PROBIT", **ML)
    (got,) = on_onnxruntime(*model)
    assert score(*model, [got]) <= 1 < score(*model, [got * np.float32(1.01)])


@pytest.mark.parametrize("record", MODELS, ids=lambda record: record.op)
def test_allowances_are_sharp_and_spread_covers_errors_in_the_features(record):
    rng = np.random.default_rng(0)
    cases = [case for seed in range(3) for case in case_graphs(record, seed)]
    assert cases
    for graph, feed in cases:
        call = call_in(graph, feed)
        found, error = compute(call), np.full(call[0].shape, 1e-4)
        moved = compute(replace(call, values=[call[0] + error * rng.uniform(-1, 1, error.shape)]))
        for result, other in zip(found, moved, strict=True):
            assert (distance(other.value, result.value) <= result.spread([error]) * 1.001 + 1e-12).all()
            allowance = result.allowance(rounding_for(call, result))
            assert np.median(allowance) <= (1e-4 * np.abs(result.value).max() if result is found[-1] else 0)


@pytest.mark.parametrize("labels", [{"classlabels_strings": ["b", "a"]}, {"classlabels_int64s": [7, 5]}])
def test_maps_are_typed_stored_and_cut(labels):
    graph, feed = single("ZipMap", f32(0.1, 0.9)[None], **labels, **ML)
    (keys,) = labels.values()
    (wide,) = compute(replace(call_in(graph, feed), values=[np.array([[0.1, 0.9]])]))
    assert wide.value == [dict(zip(keys, [0.1, 0.9], strict=True))]
    maps = stored(wide.value, wide.dtype)
    assert typed(maps)[1] == wide.dtype
    assert on_onnxruntime(replace(graph, outputs=(port_of("y0", maps),)), feed) == [maps]
    piece = cut(graph, graph.nodes, {"x0": typed(feed["x0"]), "y0": typed(maps)}, ())
    assert on_onnxruntime(piece.graph, piece.feed) == [maps]
