"""Feeds for a graph at any sizes: what the user gave, and seeded values that are valid for the rest."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import ml_dtypes
import numpy as np
from onnx import TypeProto, helper

from ulpine import limits
from ulpine.errors import UsageError
from ulpine.graph.given import Fitted, shape_text
from ulpine.graph.model import Graph, Port
from ulpine.graph.sizes import Axis, Shape, Shapes, choose_shapes, new_tokens, past_tokens
from ulpine.graph.uses import Use, is_length, table_rows, uses_of
from ulpine.numerics.formats import Array, DType, is_float
from ulpine.ops.record import Value

# Operands on which values of any sign would make a right model give NaN, with a range that is safe.
_POSITIVE = (0.5, 1.5)
_DOMAINS = {
    **dict.fromkeys([("Log", 0), ("Sqrt", 0), ("Pow", 0), ("Reciprocal", 0), ("ReduceLogSum", 0)], _POSITIVE),
    **dict.fromkeys([("Div", 1), ("BatchNormalization", 4), ("QuantizeLinear", 1)], _POSITIVE),
    **dict.fromkeys([("Asin", 0), ("Acos", 0), ("Atanh", 0)], (-0.9, 0.9)),
    ("Acosh", 0): (1.1, 3.0),
    ("Bernoulli", 0): (0.05, 0.95),
}
# Operands that hold a shape or axes, which random numbers almost never suit.
STRUCTURAL = {("Reshape", 1), ("Squeeze", 1), ("Unsqueeze", 1), ("Split", 1), ("Slice", 3), ("CumSum", 1)}
_WORDS = ("red", "green", "blue", "fox", "river", "stone")


Sizes: TypeAlias = Mapping[Axis, int]


@dataclass(frozen=True, eq=False)
class Recipe:
    """Its methods raise `UsageError` for inputs that cannot be made, or would be past a limit."""

    graph: Graph
    given: Mapping[str, Fitted] = field(default_factory=dict)
    asked: Shapes = field(default_factory=dict)
    seed: int = 0

    @cached_property
    def usual(self) -> Sizes:
        """Every open axis, with its usual size."""
        sizes: dict[Axis, int] = {}
        choose_shapes(self.graph, self._known, self.asked, lambda axis: sizes.setdefault(axis, axis.usual))
        return sizes

    def shapes(self, sizes: Sizes) -> dict[str, Shape]:
        return choose_shapes(self.graph, self._known, self.asked, sizes.__getitem__)

    def make(self, sizes: Sizes) -> tuple[dict[str, Value], tuple[str, ...]]:
        """A value for every input, and for each a phrase that says where it came from."""
        shapes = self.shapes(sizes)
        _require_modest({name: shape for name, shape in shapes.items() if name not in self.given})
        feed, phrases = {}, []
        # Each input has a stream of its own, so that giving one leaves the others as they were.
        streams = np.random.default_rng(self.seed).spawn(len(self.graph.inputs))
        for port, rng in zip(self.graph.inputs, streams, strict=True):
            if port.name in self.given:
                value, story = self.given[port.name].value, ", ".join(self.given[port.name].story)
            else:
                value, how = _make(self.graph, port, shapes, rng)
                story = f"made up ({how}), seed {self.seed}"
            form = f" {value.dtype.name}{shape_text(value.shape)}" if isinstance(value, np.ndarray) else ""
            feed[port.name] = value
            phrases.append(f"{port.name}{form}: {story}")
        return feed, tuple(phrases)

    def words(self, sizes: Sizes) -> str:
        return " ".join(self.requests(sizes))

    def requests(self, sizes: Sizes) -> list[str]:
        """The sizes as `--shape` takes them, such as "batch=3" and "x=3x37"."""
        shapes = self.shapes(sizes)
        whole = {axis.input: "x".join(map(str, shapes[axis.input])) for axis in sizes if not axis.symbol.isidentifier()}
        named = {axis.symbol: size for axis, size in sizes.items() if axis.input not in whole}
        return [f"{name}={size}" for name, size in (whole | named).items()]

    @property
    def _known(self) -> dict[str, Shape]:
        tensors = (port.name for port in self.graph.inputs if port.container is None)
        return {name: self.given[name].value.shape for name in tensors if name in self.given}


def _make(graph: Graph, port: Port, shapes: Mapping[str, Shape], rng: np.random.Generator) -> tuple[Value, str]:
    if port.container is not None:
        return _make_container(port.name, port.container, rng)
    if port.dtype is None:
        raise UsageError(f"The model does not give the type of its input {port.name!r}; pass it with --inputs.")
    shape = shapes[port.name]
    uses = uses_of(graph, port.name, reshaped=True)
    name = port.name.lower()
    rows = table_rows(uses)
    if port.dtype.kind == "O":
        values, how = rng.choice(_WORDS, shape), "words"
    elif "mask" in name and shape and rows is None:
        values, how = _mask(shape, is_padded=not past_tokens(shapes))
    elif rows is None and (is_float(port.dtype) or port.dtype.kind == "c"):
        values, how = _floats(name, shape, uses, rng)
    elif port.dtype.kind == "b":
        values, how = (rng.random(shape) < 0.5, "true or false") if math.prod(shape) > 1 else (np.ones(shape), "true")
    elif any((use.node.op, use.position) in STRUCTURAL for use in uses):
        raise UsageError(f"The input {port.name!r} holds a shape or axes, which cannot be guessed; pass --inputs.")
    else:
        values, how = _integers(name, port.dtype, shape, rows, shapes, rng)
    return np.asarray(values).astype(port.dtype, order="C"), how


def _require_modest(shapes: Mapping[str, Shape]) -> None:
    """The inputs to make, which count together."""
    total = 0
    for name, shape in shapes.items():
        if len(shape) > limits.MOST_AXES:
            raise UsageError(
                f"The input {name!r} has {len(shape)} axes, past Ulpine's limit of {limits.MOST_AXES}; use fewer."
            )
        total += math.prod(size or 1 for size in shape)
        if total > limits.MOST_GIVEN_ELEMENTS:
            fact = f"The input {name!r} of shape {shape_text(shape)} makes the inputs too large"
            raise limits.past_limit(fact, limits.MOST_GIVEN_ELEMENTS, "elements", "use a smaller one")


def _mask(shape: Shape, is_padded: bool) -> tuple[Array, str]:
    """Some padding lets the masking do work, and leaves something to attend to whichever value means "hidden"."""
    padding = shape[-1] // 8 if is_padded else 0
    mask = np.ones(shape)
    mask[..., shape[-1] - padding :] = 0
    return mask, f"ones, {padding} padded" if padding else "ones"


def _floats(name: str, shape: Shape, uses: list[Use], rng: np.random.Generator) -> tuple[Array, str]:
    domains = [_DOMAINS[key] for use in uses if (key := (use.node.op, use.position)) in _DOMAINS]
    if re.search("scale|speed|temperature|sigma", name):
        domains.append(_POSITIVE)
    if not domains:
        return rng.standard_normal(shape), "standard normal"
    low, high = max(low for low, _ in domains), min(high for _, high in domains)
    low, high = (low, high) if low < high else domains[0]
    return rng.uniform(low, high, shape), f"uniform from {low} to {high}"


def _integers(
    name: str, dtype: DType, shape: Shape, rows: int | None, shapes: Mapping[str, Shape], rng: np.random.Generator
) -> tuple[Array, str]:
    steps = np.broadcast_to(np.arange(shape[-1]), shape) if shape else np.zeros((), int)
    if re.search("position|pos_id", name):
        start = past_tokens(shapes)
        return (start + steps) % rows if rows else start + steps, f"positions from {start}"
    if re.search("type_id|segment", name):
        if rows is None or rows < 2 or not shape:
            return np.zeros(shape), "zeros"
        return 2 * steps >= shape[-1], "two segments"
    if rows is not None:
        limit = rows if is_float(dtype) else min(rows, int(ml_dtypes.iinfo(dtype).max) + 1)
        return rng.integers(0, limit, shape), f"ids below {limit}"
    if is_length(name):
        length = past_tokens(shapes) if "past" in name else new_tokens(shapes)
        return np.full(shape, length), f"the length {length}"
    if re.fullmatch("sr|sampl(e|ing)_rate", name):
        return np.full(shape, 16_000), "16 kHz"
    # Bytes are pixels or quantised values. Wider integers are counts, and may be divisors.
    info = ml_dtypes.iinfo(dtype)
    low, high = (int(info.min), int(info.max)) if dtype.itemsize == 1 else (1, 9)
    return rng.integers(low, high, shape, endpoint=True), f"integers from {low} to {high}"


def _make_container(name: str, kind: TypeProto, rng: np.random.Generator) -> tuple[Value, str]:
    match kind.WhichOneof("value"):
        case "optional_type":
            return _make_container(name, kind.optional_type.elem_type, rng)
        case "sequence_type" if kind.sequence_type.elem_type.HasField("tensor_type"):
            elements = [_make_container(name, kind.sequence_type.elem_type, rng)[0] for _ in range(3)]
            return elements, "a sequence of 3"
        case "tensor_type" if kind.tensor_type.elem_type in helper.get_all_tensor_dtypes():
            shape = tuple(max(axis.dim_value, 0) or 2 for axis in kind.tensor_type.shape.dim)
            _require_modest({name: shape})
            dtype = helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
            return rng.uniform(1, 9, shape).astype(dtype), "from 1 to 9"
    raise UsageError(f"Ulpine cannot make a value of the type of the input {name!r}; pass one to ulpine.check.")
