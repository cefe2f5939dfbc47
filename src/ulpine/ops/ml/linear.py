"""Linear classifiers and regressors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ulpine.ops.ml.scores import (
    ML,
    as_float,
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
from ulpine.ops.summation import matmul
from ulpine.ops.term import Term, constant


def _raw_scores(call: Call) -> Term:
    x = as_rows(as_float(call))
    weights = np.reshape(call.node.attrs["coefficients"], (-1, x.value.shape[1]))
    return matmul(x, constant(weights.T), constant(call.attr("intercepts") or 0.0))


def _some_model(rng: Rng, targets: int, dtype: type = np.float32) -> tuple[list[Any], dict[str, Any]]:
    features = size(rng, 3, 30)
    weights = {"coefficients": normal(rng, [targets * features], scale=0.2), "intercepts": normal(rng, [targets])}
    return [normal(rng, [size(rng, 9, 20), features], dtype)], {k: v.tolist() for k, v in weights.items()}


def _classifier_cases(rng: Rng) -> Iterator[Case]:
    for scores, transform in ((1, "LOGISTIC"), (2, "NONE"), (3, "LOGISTIC"), (9, "SOFTMAX")):
        inputs, attrs = _some_model(rng, scores, pick(rng, (np.float32, np.float32, np.float64, np.int64)))
        yield Case(inputs, {**attrs, **some_labels(rng, max(scores, 2)), "post_transform": transform}, outputs=2)


@operator("LinearClassifier", domain=ML, cases=_classifier_cases)
def linear_classifier(call: Call) -> list[Result]:
    raw = _raw_scores(call)
    if (raw.value.shape[1], len(class_labels(call))) != (1, 2):
        return classified(call, raw)
    by_margin = classified(call, two_sided(call, raw, is_probability=False))
    if call.attr("post_transform", "NONE") != "NONE":
        return by_margin
    doubt = "with one score s for two classes, ONNX Runtime gives the first 1 − s, and onnx.reference −s"
    _, scores = classified(call, two_sided(call, raw, is_probability=True))
    return [by_margin[0], *with_other_reading([scores], doubt, lambda: by_margin[1:])]


def _regressor_cases(rng: Rng) -> Iterator[Case]:
    for targets, transform in ((1, "NONE"), (3, "NONE"), (4, pick(rng, ("LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")))):
        inputs, attrs = _some_model(rng, targets)
        yield Case(inputs, {**attrs, "targets": targets, "post_transform": transform})


@operator("LinearRegressor", domain=ML, cases=_regressor_cases)
def linear_regressor(call: Call) -> Result:
    raw = _raw_scores(call)
    if raw.value.shape[1] != call.attr("targets", 1):
        raise ValueError(f"the coefficients are those of {raw.value.shape[1]} targets, not {call.attr('targets', 1)}")
    return scores_result(raw, call.attr("post_transform", "NONE"))
