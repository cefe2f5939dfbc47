"""Seeded random models of 8 to 60 nodes: on tables, sequences and images, in float32, float16 or int8."""

from __future__ import annotations

import itertools
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import numpy as np
import onnx

from benchmarks.random_graphs import blocks
from benchmarks.random_graphs.kernels import Array
from benchmarks.random_graphs.sketch import Sketch

FEWEST_NODES, MOST_NODES = 8, 60
WORDS = 50
MASK = "attention_mask"

# "float16-range" is a float32 model whose values all fit float16.
Form = Literal["float32", "float16-range", "float16", "qdq", "dynamic"]


@dataclass(frozen=True)
class Model:
    proto: onnx.ModelProto
    sizes: Mapping[str, int]  # small ones for the open axes, none a multiple of 8
    patterns: tuple[tuple[str, ...], ...]  # the nodes of each spelled-out norm, Gelu and attention
    is_small_by_default: bool  # whether the sizes that Ulpine would choose are small too

    def feed(self, seed: int, sizes: Mapping[str, int] | None = None) -> dict[str, Array]:
        rng, feed = np.random.default_rng(seed), {}
        for port in self.proto.graph.input:
            tensor = port.type.tensor_type
            shape = [axis.dim_value or (sizes or self.sizes)[axis.dim_param] for axis in tensor.shape.dim]
            feed[port.name] = _example(rng, port.name, shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        return feed


@lru_cache(maxsize=4)
def random_model(seed: int, form: Form = "float32") -> Model:
    dtype = np.float16 if form == "float16" else np.float32
    longest = {"qdq": 30, "dynamic": 36}.get(form, MOST_NODES - 4)  # a quantiser adds nodes
    for attempt in itertools.count():
        sketch = Sketch(np.random.default_rng([seed, attempt]), dtype, half_range=form.startswith("float16"))
        model = _Drawing(sketch, int(sketch.rng.integers(FEWEST_NODES - 3, longest))).model()
        if form in ("qdq", "dynamic"):
            model = _quantised(model, form, sketch)
        if FEWEST_NODES <= len(model.proto.graph.node) <= MOST_NODES:
            return model


def _example(rng: np.random.Generator, name: str, shape: Sequence[int], dtype: np.dtype) -> Array:
    if name == MASK:
        return (np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (shape[0], 1))).astype(dtype)
    return rng.integers(0, WORDS, shape, dtype) if dtype.kind == "i" else rng.standard_normal(shape).astype(dtype)


class _Drawing:
    def __init__(self, sketch: Sketch, nodes: int) -> None:
        self.s, self.nodes = sketch, nodes
        self.is_open = sketch.chance(0.85)
        odd = [5, 6, 7, 9, 10, 11, 12, 13]
        self.sizes = {"batch": sketch.pick([1, 2, 3])} | {a: sketch.pick(odd) for a in ("length", "height", "width")}
        self.open_sizes: dict[str, int] = {}
        self.is_small = True
        self.stages: list[str] = []  # the results of the blocks

    def model(self) -> Model:
        s = self.s
        families = [self._table, self._image, self._image, self._sequence]
        y = s.pick([*families, self._sequence, self._sequence, self._patches] if self.nodes > 15 else families)()
        outputs = [y, s.pick(self.stages)] if self.stages and s.chance(0.2) else [y]
        return Model(s.model(list(dict.fromkeys(outputs))), self.open_sizes, tuple(s.patterns), self.is_small)

    def _input(self, name: str, *axes: int | str, dtype: type | None = None) -> str:
        shape = [self.sizes.get(axis, axis) for axis in axes]
        if self.is_open:
            self.open_sizes |= {axis: self.sizes[axis] for axis in axes if isinstance(axis, str)}
        example = _example(self.s.rng, name, shape, np.dtype(dtype or self.s.dtype))
        return self.s.input(name, example, axes if self.is_open else shape)

    def _grown(self, x: str, choices: Sequence[blocks.Block], nodes: int) -> str:
        while len(self.s.nodes) < nodes:
            x = self.s.pick(choices)(self.s, x)
            self.stages.append(x)
        return x

    def _width(self) -> int:
        return self.s.pick([12, 16, 20, 24, 32, 48, 64])

    def _head(self, x: str) -> str:
        y = blocks.dense(self.s, x, int(self.s.rng.integers(2, 12)), gain=2)
        op = self.s.pick([None, None, "Softmax", "LogSoftmax", "Sigmoid"])
        return self.s.add(op, y) if op else y

    def _table(self) -> str:
        x = blocks.dense(self.s, self._input("x", "batch", int(self.s.rng.integers(5, 130))), self._width())
        return self._head(self._grown(x, blocks.ON_FEATURES, self.nodes - 2))

    def _pixels(self) -> str:
        channels = self.s.pick([3, 4, 5, 8])
        self.is_small = channels != 3 or not self.is_open  # Ulpine gives a colour image a side of 224
        return self._input("x", "batch", channels, "height", "width")

    def _image(self) -> str:
        s = self.s
        x = blocks.conv(s, self._pixels(), s.pick([6, 8, 12, 16]), stride=s.pick([1, 2, 2]))
        x = self._grown(x, blocks.ON_IMAGES, self.nodes)
        return self._head(s.add("Flatten", s.add("GlobalAveragePool", x))) if s.chance(0.5) else x

    def _patches(self) -> str:
        s, width = self.s, self._width()
        x = blocks.conv(s, self._pixels(), width, stride=4)
        return self._encoded(s.add("Transpose", s.add("Reshape", x, [0, width, -1]), perm=[0, 2, 1]), None)

    def _sequence(self) -> str:
        s = self.s
        if s.chance(0.3):
            x = s.add("Gather", s.normal(WORDS, self._width()), self._input("ids", "batch", "length", dtype=np.int64))
        else:
            x = blocks.dense(s, self._input("x", "batch", "length", int(s.rng.integers(5, 70))), self._width())
        if self.nodes <= 15:
            return self._grown(x, blocks.ON_FEATURES, self.nodes)
        return self._encoded(x, self._input(MASK, "batch", "length", dtype=np.int64) if s.chance(0.6) else None)

    def _encoded(self, x: str, padding: str | None) -> str:
        s = self.s
        attention = blocks.attention(s, x, padding)
        x = attention(s, self._grown(x, blocks.ON_FEATURES, int(s.rng.integers(max(self.nodes - 18, 1)))))
        x = self._grown(x, (*blocks.ON_FEATURES, blocks.norm, attention, attention), self.nodes)
        if s.chance(0.6):
            return x
        if not padding:
            return self._head(s.add(s.pick(["ReduceMean", "ReduceMax"]), x, [1], keepdims=0))
        kept = s.to_float(s.add("Unsqueeze", padding, [2]))
        total, count = (s.add("ReduceSum", y, [1], keepdims=0) for y in (s.add("Mul", x, kept), kept))
        return s.add("Div", total, s.add("Max", count, 1.0))


def _quantised(model: Model, form: Form, s: Sketch) -> Model:
    """By ONNX Runtime's own tools. Signed weights get 7 bits, since 8 really do saturate on a CPU without VNNI."""
    from onnxruntime import quantization

    ops = {node.op_type for node in s.nodes}
    kinds = quantization.QuantType
    is_signed = s.chance(0.7) and not (form == "dynamic" and "Conv" in ops)
    settings = {
        "weight_type": kinds.QInt8 if is_signed else kinds.QUInt8,
        "reduce_range": is_signed,
        "per_channel": is_signed and s.chance(0.5),
    }
    source = onnx.ModelProto.FromString(model.proto.SerializeToString())  # the tools edit what they are given
    logging.disable(logging.WARNING)  # they advise preprocessing, on the root logger
    try:
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "model.onnx")
            if form == "dynamic":
                quantization.quantize_dynamic(source, target, **settings)
            else:
                feeds = map(model.feed, range(4))
                reader = SimpleNamespace(get_next=lambda: next(feeds, None))
                # A quantised mask would leave nothing of the scores.
                has_mask = any(np.abs(x).max() >= 1e4 for x in s.values.values())
                chosen = None if not has_mask and s.chance(0.5) else ["Conv", "MatMul", "Gemm"]
                quantization.quantize_static(
                    source, target, reader, activation_type=kinds.QUInt8, op_types_to_quantize=chosen, **settings
                )
            return Model(onnx.load(target), model.sizes, model.patterns, model.is_small_by_default)
    finally:
        logging.disable(logging.NOTSET)
