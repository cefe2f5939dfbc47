"""Healthy devices of low precision, emulated: they compute in float32, fuse, and round what they store."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import helper

from benchmarks.random_graphs import kernels
from benchmarks.random_graphs.kernels import PRODUCTS, Array
from ulpine.backends.protocol import Identity, Run
from ulpine.errors import BackendError, UnsupportedError
from ulpine.graph.model import Graph
from ulpine.ops.node import Node

Rounding = Callable[[Array], Array]
_FUSABLE = {*kernels.ELEMENTWISE, *kernels.REDUCTIONS}


def unrounded(x: Array) -> Array:
    return x


def float16(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return x.astype(np.float16).astype(np.float32)


def bf16(x: Array) -> Array:
    """Finite values saturate, as in OpenVINO, so that a mask of the lowest float32 stays finite."""
    largest = float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
    return np.where(np.isinf(x), x, np.clip(x, -largest, largest)).astype(ml_dtypes.bfloat16).astype(np.float32)


def tf32(x: Array) -> Array:
    """To the nearest with ties away from zero, as CUDA's conversion does."""
    return tf32_truncated(np.asarray(x.view(np.uint32) + np.uint32(0x1000)).view(np.float32))


def tf32_truncated(x: Array) -> Array:
    """What tensor cores read of an operand that nobody converted."""
    return np.asarray(x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


@dataclass(frozen=True)
class Tampering:
    """Multiplies a node's result, or its first operand, by `factor(its shape, its shape in the first run)`."""

    node: Node
    on_operand: bool
    factor: Callable[[tuple[int, ...], tuple[int, ...]], Array]


@dataclass(frozen=True)
class Emulator:
    """A `Backend`. Its roundings apply to float32 tensors; one that is declared float16 is stored as that."""

    spec: str
    loads: Rounding = unrounded  # of inputs and weights
    stores: Rounding = unrounded  # of results that leave a kernel
    multiplies: Rounding = unrounded  # of the operands of products
    fuses: bool = True
    wide_ends: bool = False  # outputs, and all that follows the last product, stay float32
    plain_depthwise: bool = False  # a depthwise Conv does not use the matrix unit
    half_sums: int = 0  # if set, products are summed in float16, this many to a rounding

    def identity(self) -> Identity:
        return Identity("emulator", "1", "cpu")

    def run(self, graph: Graph, feed: Mapping[str, Array], repeat: int = 1, tampering: Tampering | None = None) -> Run:
        built, earlier = _Built(self, graph, tampering), 0
        for other in getattr(feed, "earlier", ()):
            with suppress(BackendError):
                built.run(other)
                earlier += 1
        return Run([built.run(feed)] * repeat, earlier=earlier)

    def remedies(self) -> tuple[()]:
        return ()

    def script(self, graph: Graph | None = None) -> str:
        return "def run(model_path, feed):\n    raise RuntimeError('This device exists only in Ulpine\\'s benchmarks.')"

    def close(self) -> None:
        pass

    def product(self, a: Array, b: Array) -> Array:
        if not self.half_sums:
            return a @ b
        total = np.zeros((), np.float32)
        for start in range(0, a.shape[-1], self.half_sums):
            terms = slice(start, start + self.half_sums)
            total = float16(total + a[..., terms] @ (b[..., terms, :] if b.ndim > 1 else b[terms]))
        return total


def fused_away(graph: Graph) -> set[str]:
    """The tensors that never leave a kernel: no output, and read only by the elementwise steps and reductions of one.

    So a product takes in its bias and activation, and a spelled-out norm or Gelu is one kernel.
    """
    outputs = {port.name for port in graph.outputs}
    inner: set[str] = set()
    kernel: dict[Node, Node] = {}  # each node's kernel, by its last node
    for node in reversed(graph.nodes):
        name = node.outputs[0]
        readers = graph.consumers.get(name, [])
        if name not in outputs and len({kernel[r] for r in readers}) == 1 and all(r.op in _FUSABLE for r in readers):
            inner.add(name)
        kernel[node] = kernel[readers[0]] if name in inner else node
    return inner


def _ends(graph: Graph) -> set[str]:
    """The outputs, and the tensors on which no product depends."""
    needed: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op in PRODUCTS or node.outputs[0] in needed:
            needed.update(node.inputs)
    return {port.name for port in graph.outputs} | (set(graph.producers) - needed)


class _Built:
    def __init__(self, device: Emulator, graph: Graph, tampering: Tampering | None) -> None:
        if unknown := {node.op for node in graph.nodes} - kernels.OPERATORS:
            raise UnsupportedError(f"The emulator has no kernel for {', '.join(sorted(unknown))}.")
        self.device, self.graph, self.tampering = device, graph, tampering
        self.wide = (fused_away(graph) if device.fuses else set()) | (_ends(graph) if device.wide_ends else set())
        self.first_shape: tuple[int, ...] | None = None

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        given = {**self.graph.weights, **feed}
        types = {name: x.dtype for name, x in given.items()}
        values = {n: self.device.loads(x) if x.dtype == np.float32 else kernels.widened(x) for n, x in given.items()}
        for node in self.graph.nodes:
            try:
                y = self._compute(node, [values[name] if name else None for name in node.inputs])
            except (ValueError, IndexError) as error:  # shapes that do not fit
                raise BackendError(f"{node.label}: {error}") from error
            name = node.outputs[0]
            types[name] = _declared_type(node, y, types)
            if name not in self.wide and y.dtype == np.float32:
                y = float16(y) if types[name] == np.float16 else self.device.stores(y)
            values[name] = y
        return {port.name: np.array(values[port.name], types[port.name], order="C") for port in self.graph.outputs}

    def _compute(self, node: Node, operands: list[Array | None]) -> Array:
        device, tampering = self.device, self.tampering
        is_victim = tampering is not None and tampering.node is node
        if is_victim and tampering.on_operand:
            operands[0] = self._tampered(operands[0])
        is_depthwise = node.attrs.get("group", 1) > 1 and operands[1].shape[1] == 1
        if node.op in PRODUCTS and not (is_depthwise and device.plain_depthwise):
            operands[:2] = map(device.multiplies, operands[:2])
        y = kernels.compute(node.op, operands, dict(node.attrs), device.product)
        return self._tampered(y) if is_victim and not tampering.on_operand else y

    def _tampered(self, x: Array) -> Array:
        if self.first_shape is None:
            self.first_shape = x.shape
        with np.errstate(all="ignore"):
            return np.asarray(x * self.tampering.factor(x.shape, self.first_shape))


def _declared_type(node: Node, y: Array, types: Mapping[str, np.dtype]) -> np.dtype:
    if node.op == "Cast":
        return helper.tensor_dtype_to_np_dtype(node.attrs["to"])
    if y.dtype != np.float32:
        return y.dtype
    return next(types[name] for name in node.inputs if name and types[name].kind == "f")
