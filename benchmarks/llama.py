"""A decoder of Llama's shape with seeded 4-bit weights, in the form that ONNX Runtime's model builder writes.

It needs only NumPy and onnx, and its weights go straight to disk, so a billion of them take seconds.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BLOCK = 32  # weights to a scale
POSITIONS = 2048
_CODE_SPREAD = 4.6  # of a uniform 4-bit code
_MICROSOFT = "com.microsoft"
_CACHES = ("past_key_values", "present")


@dataclass(frozen=True)
class Size:
    """By default Llama 3.2's of 1B parameters."""

    layers: int = 16
    width: int = 2048
    hidden: int = 8192
    heads: int = 32
    kv_heads: int = 8
    words: int = 128_256


def sizes(tokens: int, past: int) -> dict[str, int]:
    """Of the model's open axes."""
    lengths = {"sequence_length": tokens, "past_sequence_length": past, "total_sequence_length": past + tokens}
    return {"batch_size": 1, **lengths}


def write(path: Path, size: Size) -> Path:
    """The weights go beside `path`, which is written last."""
    data = path.with_suffix(".data")
    with data.open("wb") as file:
        graph = _Writer(size, file, data.name).graph()
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


class _Writer:
    def __init__(self, size: Size, file: BinaryIO, location: str) -> None:
        self.size, self.file, self.location = size, file, location
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def graph(self) -> onnx.GraphProto:
        size, port = self.size, helper.make_tensor_value_info
        head = size.width // size.heads
        inputs = [
            port("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
            port("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]),
        ]
        outputs = [port("logits", TensorProto.FLOAT, ["batch_size", "sequence_length", size.words])]
        last = self.node("Sub", self.node("ReduceSum", "attention_mask", self.small([1]), keepdims=0), self.small(1))
        total = self.node("Gather", self.node("Shape", "attention_mask"), self.small(1))
        lengths = [self.node("Cast", length, to=TensorProto.INT32) for length in (last, total)]
        angles = np.outer(np.arange(POSITIONS), 500_000.0 ** -np.arange(0, 1, 2 / head))
        rotation = [self.large(curve(angles).astype(np.float32)) for curve in (np.cos, np.sin)]

        table = self.rng.random((size.words, size.width), np.float32)
        table -= 0.5
        stream = self.node("Gather", self.large(table), "input_ids")
        x = self.node("SimplifiedLayerNormalization", stream, self.gain(), axis=-1, epsilon=1e-5, stash_type=1)
        for layer in range(size.layers):
            past, present = ([f"{kind}.{layer}.{part}" for part in ("key", "value")] for kind in _CACHES)
            for ports, names, length in ((inputs, past, "past"), (outputs, present, "total")):
                shape = ["batch_size", size.kv_heads, f"{length}_sequence_length", head]
                ports += [port(name, TensorProto.FLOAT, shape) for name in names]
            kv = size.kv_heads * head
            operands = [*(self.product(x, size.width, n) for n in (size.width, kv, kv)), *past, *lengths, *rotation]
            heads = {"num_heads": size.heads, "kv_num_heads": size.kv_heads}
            y = self.node("GroupQueryAttention", *operands, more=present, domain=_MICROSOFT, do_rotary=1, **heads)
            x, stream = self.added_and_normed(stream, self.product(y, size.width, size.width))
            gate, up = (self.product(x, size.width, size.hidden) for _ in range(2))
            y = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
            x, stream = self.added_and_normed(stream, self.product(y, size.hidden, size.width))
        self.product(x, size.width, size.words)
        self.nodes[-1].output[0] = "logits"
        return helper.make_graph(self.nodes, "llama", inputs, outputs, self.weights)

    def node(self, op: str, *inputs: str, more: list[str] | None = None, **attributes: object) -> str:
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [f"{name}_output", *(more or [])], name, **attributes))
        return f"{name}_output"

    def product(self, x: str, depth: int, width: int) -> str:
        blocks = depth // BLOCK
        codes = np.frombuffer(self.rng.bytes(width * depth // 2), np.uint8).reshape(width, blocks, BLOCK // 2)
        # Scales have either sign, as a symmetric quantiser's do. That also cancels the codes' mean of −0.5.
        scales = self.rng.standard_normal(width * blocks, np.float32) / np.float32(_CODE_SPREAD * depth**0.5)
        form = {"K": depth, "N": width, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        return self.node("MatMulNBits", x, self.large(codes), self.large(scales), domain=_MICROSOFT, **form)

    def added_and_normed(self, stream: str, branch: str) -> tuple[str, str]:
        total = f"stream_{len(self.nodes)}"
        op, more = "SkipSimplifiedLayerNormalization", ["", "", total]
        return self.node(op, stream, branch, self.gain(), more=more, domain=_MICROSOFT, epsilon=1e-5), total

    def gain(self) -> str:
        return self.large(self.rng.normal(1, 0.1, self.size.width).astype(np.float32))

    def small(self, integers: int | list[int]) -> str:
        self.weights.append(numpy_helper.from_array(np.array(integers, np.int64), f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def large(self, values: np.ndarray) -> str:
        element = helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor = TensorProto(name=f"weight_{len(self.weights)}", dims=values.shape, data_type=element)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": self.location, "offset": self.file.tell(), "length": values.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.file.write(values.data)
        self.weights.append(tensor)
        return tensor.name
