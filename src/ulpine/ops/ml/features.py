"""The steps of a pipeline that prepare features for a model, and ZipMap, which names its scores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import Array, is_float, widen
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import bounded, in_range
from ulpine.ops.curves import SQRT
from ulpine.ops.ml.scores import FLOAT, ML, as_float, class_labels, some_labels
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import normal, pick, size, sizes
from ulpine.ops.specimens import Rng
from ulpine.ops.summation import total
from ulpine.ops.term import Term, both, constant, underflow
from ulpine.ops.undefined import open_where

_WORDS = ("red", "green", "blue", "", "grün")


def _tables(rng: Rng, dtypes: Sequence[type] = (np.float32, np.float64, np.int64)) -> Iterator[Array]:
    return (normal(rng, sizes(rng, 2, 3, 12), dtype) for dtype in dtypes)


def _some_words(rng: Rng) -> Array:
    return np.array(_WORDS, object)[rng.integers(0, len(_WORDS), sizes(rng, 2, 3, 6))]


def _scaler_cases(rng: Rng) -> Iterator[Case]:
    for x in _tables(rng):
        count = pick(rng, (1, x.shape[1], x.shape[1]))
        yield Case([x], {name: normal(rng, [count]).tolist() for name in ("offset", "scale")})


@operator("Scaler", domain=ML, cases=_scaler_cases)
def scaler(call: Call) -> Result:
    x = as_float(call)
    # The features are the second axis, or the only one.
    shape = (-1, *[1] * (x.value.ndim - 2))
    offset, scale = (constant(np.reshape(call.node.attrs[name], shape)) for name in ("offset", "scale"))
    return ((x - offset) * scale).result(FLOAT)


def _normalizer_cases(rng: Rng) -> Iterator[Case]:
    for x, norm in zip(_tables(rng, [np.float32] * 3), ("MAX", "L1", "L2"), strict=True):
        x[0] = 0
        yield Case([x], {"norm": norm})


@operator("Normalizer", domain=ML, cases=_normalizer_cases)
def normalizer(call: Call) -> Result:
    x, norm = as_float(call), call.attr("norm", "MAX")
    if x.value.ndim not in (1, 2) or norm not in ("MAX", "L1", "L2"):
        raise ValueError(f"the norm {norm!r} of a tensor with {x.value.ndim} axes is not defined")
    if norm == "MAX":
        divisor = x.moved(lambda values: values.max(-1, keepdims=True))  # no maximum moves more than the largest error
    else:
        divisor = total(x.moved(np.abs), (-1,)) if norm == "L1" else SQRT(total(x * x, (x.value.ndim - 1,)))
    divisor = divisor.where(divisor.value != 0, 1)
    y = x / divisor

    def lost_squares(r: Rounding) -> Array:
        """ONNX Runtime takes the root of x²/Σx², and a small x has no square."""
        return np.asarray(np.sqrt(underflow(r)) * (1 + 1 / divisor.value) * r.lenient)

    result = (Term(y.value, (y,), both, lost_squares) if norm == "L2" else y).result(FLOAT)
    return open_where(result, np.isnan(y.value)) if norm == "MAX" else result  # a maximum may pass over a NaN


@operator("Binarizer", domain=ML, cases=lambda rng: [Case([x], {"threshold": 0.3}) for x in _tables(rng, [np.float32])])
def binarizer(call: Call) -> Result:
    x = call[0]
    return Result((x > call.attr("threshold", 0.0)).astype(x.dtype))


def _imputer_cases(rng: Rng) -> Iterator[Case]:
    floats, integers = _tables(rng, (np.float32, np.int64))
    for missing in (np.nan, -1.0):
        imputed = normal(rng, [pick(rng, (1, floats.shape[1]))]).tolist()
        attrs = {"replaced_value_float": missing, "imputed_value_floats": imputed}
        yield Case([np.where(floats > 0.5, missing, floats)], attrs)
    yield Case([integers // 8], {"replaced_value_int64": -1, "imputed_value_int64s": list(range(integers.shape[1]))})


@operator("Imputer", domain=ML, cases=_imputer_cases)
def imputer(call: Call) -> Result:
    x = call[0]
    kind = "float" if is_float(x.dtype) else "int64"
    missing, imputed = call.attr(f"replaced_value_{kind}", 0), call.node.attrs[f"imputed_value_{kind}s"]
    return Result(np.where(x == missing if missing == missing else x != x, np.array(imputed, x.dtype), x))


def _places(x: Array, keys: Sequence[Any]) -> Array:
    """Where each element stands among `keys`, or −1. A NaN matches a NaN, and of equal keys the last counts."""
    table = {key if key == key else None: place for place, key in enumerate(keys)}
    found = (table.get(item if item == item else None, -1) for item in widen(x).ravel().tolist())
    return np.fromiter(found, np.intp, x.size).reshape(x.shape)


def _one_hot_cases(rng: Rng) -> Iterator[Case]:
    yield Case([_some_words(rng)], {"cats_strings": list(_WORDS[1:])})
    for x in _tables(rng, (np.float32, np.int64)):
        yield Case([x], {"cats_int64s": [3, -1, 0, 1, 7]})


@operator("OneHotEncoder", domain=ML, cases=_one_hot_cases)
def one_hot_encoder(call: Call) -> Result:
    x = call[0]
    categories = call.node.attrs["cats_strings" if x.dtype.kind in "OU" else "cats_int64s"]
    bounded([*x.shape, len(categories)])
    places = _places(np.trunc(x) if is_float(x.dtype) else x, categories)
    if not call.attr("zeros", 1) and (places < 0).any():
        raise NoReferenceError("an input is none of the categories, which `zeros=0` makes an error")
    return Result((places[..., None] == np.arange(len(categories))).astype(FLOAT), dtype=FLOAT)


# What a list of keys or of values may be called, with its type and its default value.
_KINDS = {"string": (object, "_Unused"), "int64": (np.int64, -1), "float": (np.float32, -0.0)}


def _listed(call: Call, role: str) -> Array:
    for kind, (dtype, _) in _KINDS.items():
        if given := call.attr(f"{role}_{kind}s"):
            return np.array(given, dtype)
    return np.asarray(call.node.attrs[f"{role}_tensor"]).ravel()


def _mapped(call: Call, keys: Array, values: Array) -> Result:
    if len(keys) != len(values):
        raise ValueError(f"there are {len(keys)} keys and {len(values)} values")
    kind = "float" if is_float(values.dtype) else "string" if values.dtype.kind in "OU" else "int64"
    default = np.ravel(call.attr("default_tensor", call.attr(f"default_{kind}", _KINDS[kind][1]))).astype(values.dtype)
    places = _places(call[0], keys.tolist())
    return Result(np.concatenate([values, default])[places.ravel()].reshape(places.shape), dtype=values.dtype)


def _between_texts_and_numbers(call: Call, texts: Sequence[str], numbers: Sequence[int]) -> Result:
    sides = np.array(texts, object), np.array(numbers, np.int64)
    return _mapped(call, *(sides if call[0].dtype.kind in "OU" else sides[::-1]))


def _label_cases(rng: Rng) -> Iterator[Case]:
    words, numbers = list(_WORDS[:3]), [4, -2, 0]
    yield Case([_some_words(rng)], {"classes_strings": words})
    yield Case([_some_words(rng)], {"keys_strings": words, "values_int64s": numbers}, domain_opset=2)
    yield Case([normal(rng, [20], np.int64) // 4], {"keys_int64s": numbers, "values_strings": words}, domain_opset=2)
    floats = np.rint(normal(rng, [20]))
    attrs = {"keys_floats": [1.0, np.nan, 0.0], "values_floats": normal(rng, [3]).tolist(), "default_float": 0.5}
    yield Case([np.where(floats < 0, np.nan, floats)], attrs, domain_opset=4)


@operator("LabelEncoder", domain=ML, cases=_label_cases)
def label_encoder(call: Call) -> Result:
    if call.opset < 2:
        classes = call.node.attrs["classes_strings"]
        return _between_texts_and_numbers(call, classes, range(len(classes)))
    return _mapped(call, _listed(call, "keys"), _listed(call, "values"))


def _category_cases(rng: Rng) -> Iterator[Case]:
    for x in (_some_words(rng), normal(rng, [20], np.int64) // 4):
        yield Case([x], {"cats_strings": list(_WORDS[:3]), "cats_int64s": [4, -2, 0]})


@operator("CategoryMapper", domain=ML, cases=_category_cases)
def category_mapper(call: Call) -> Result:
    return _between_texts_and_numbers(call, call.node.attrs["cats_strings"], call.node.attrs["cats_int64s"])


def _extractor_cases(rng: Rng) -> Iterator[Case]:
    for x in (*_tables(rng, (np.float32, np.int64)), normal(rng, [9])):
        yield Case([x, rng.integers(0, x.shape[-1], pick(rng, ([2], [3, 1])))], constant=(1,))


@operator("ArrayFeatureExtractor", domain=ML, cases=_extractor_cases)
def array_feature_extractor(call: Call) -> Result:
    x = call.tensor(0)
    # A vector gives one row, in ONNX Runtime and in onnx.reference, and converters count on that.
    return Result(np.atleast_2d(x.take(in_range(call[1].ravel(), x.shape[-1]), -1)))


def _vectorizer_cases(rng: Rng) -> Iterator[Case]:
    for dtype in (np.float32, np.int64):
        rows, widths = size(rng, 2, 9), sizes(rng, 3, 2, 6)
        wanted = [width + size(rng, -1, 1) for width in widths]
        yield Case([normal(rng, [rows, width], dtype) for width in widths], {"inputdimensions": wanted})


@operator("FeatureVectorizer", domain=ML, cases=_vectorizer_cases)
def feature_vectorizer(call: Call) -> Result:
    parts = []
    for x, width in zip(call.values, call.node.attrs["inputdimensions"], strict=True):
        rows = np.atleast_2d(x)
        rows = rows.reshape(len(rows), np.prod(rows.shape[1:], dtype=int))[:, :width]
        parts.append(np.zeros(bounded([len(rows), width])))
        parts[-1][:, : rows.shape[1]] = rows
    return Result(np.concatenate(parts, 1), lambda _: 0.0, dtype=FLOAT)  # rounded once, as it is stored


def _zip_cases(rng: Rng) -> Iterator[Case]:
    for x in _tables(rng, [np.float32] * 2):
        yield Case([x], some_labels(rng, x.shape[1], "classlabels_int64s"))


@operator("ZipMap", domain=ML, cases=_zip_cases)
def zip_map(call: Call) -> Result:
    """A sequence with one map for each row."""
    rows, keys = np.atleast_2d(call[0]), class_labels(call).tolist()
    if rows.shape[1:] != (len(keys),):
        raise ValueError(f"scores of shape {list(rows.shape)} do not fit {len(keys)} labels")
    return Result([dict(zip(keys, row, strict=True)) for row in rows.tolist()], dtype=FLOAT)
