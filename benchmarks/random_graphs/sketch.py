"""A model under construction. Each node runs as it is added, so that weights can be scaled to what they will meet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.random_graphs import kernels
from benchmarks.random_graphs.kernels import Array

OPSET = 20
T = TypeVar("T")


class Sketch:
    def __init__(self, rng: np.random.Generator, dtype: type, half_range: bool) -> None:
        self.rng, self.dtype = rng, np.dtype(dtype)
        self.half_range = half_range  # every finite value must fit float16
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.values: dict[str, Array] = {}
        self.patterns: list[tuple[str, ...]] = []  # the nodes of each spelled-out norm, Gelu and attention

    def pick(self, options: Sequence[T]) -> T:
        return options[self.rng.integers(len(options))]

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def shape(self, x: str) -> tuple[int, ...]:
        return self.values[x].shape

    def level(self, x: str) -> float:
        """The root mean square, but not so small that dividing by it could overflow on other inputs."""
        return max(float(np.sqrt(np.square(self.values[x]).mean())), 0.2)

    def normal(self, *shape: int, spread: float = 1.0, mean: float = 0.0) -> Array:
        return self.rng.normal(mean, spread, shape)

    def input(self, name: str, example: Array, axes: Sequence[int | str]) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), axes))
        self.values[name] = kernels.widened(example)
        return name

    def add(self, op: str, *operands: object, **attributes: object) -> str:
        """An operand that is not a tensor's name becomes a weight: of the model's type, or int64."""
        names = [x if isinstance(x, str) else self._weight(np.asarray(x)) for x in operands]
        label = f"{op}_{len(self.nodes)}"
        result = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [result], label, **attributes))
        self.values[result] = kernels.compute(op, [self.values[name] for name in names], attributes)
        return result

    def to_float(self, x: str) -> str:
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(self.dtype))

    @contextmanager
    def pattern(self) -> Iterator[None]:
        start = len(self.nodes)
        yield
        self.patterns.append(tuple(node.name for node in self.nodes[start:]))

    def model(self, outputs: Sequence[str]) -> onnx.ModelProto:
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        ports = [helper.make_tensor_value_info(y, element, [None] * self.values[y].ndim) for y in outputs]
        graph = helper.make_graph(self.nodes, "random", self.inputs, ports, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=9)

    def _weight(self, value: Array) -> str:
        name = f"w{len(self.weights)}"
        value = value.astype(self.dtype if value.dtype.kind == "f" else np.int64)
        self.weights.append(numpy_helper.from_array(value, name))
        self.values[name] = kernels.widened(value)
        return name
