"""Generated models for timing: one architecture, small, heavy in weights, or deep in nodes."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import safetensors.numpy
from onnx import helper, numpy_helper

ROWS = 16


@dataclass(frozen=True)
class Size:
    blocks: int  # of ten nodes each
    width: int


SIZES = {"small": Size(1, 32), "heavy": Size(2, 1536), "deep": Size(300, 16)}


def network(size: Size) -> onnx.ModelProto:
    """Residual blocks, each a layer norm and a gated feed-forward layer."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def weight(*shape: int, spread: float, mean: float = 0) -> str:
        values = mean + spread * rng.standard_normal(shape, np.float32)
        weights.append(numpy_helper.from_array(values, f"weight{len(weights)}"))
        return weights[-1].name

    def node(op: str, *inputs: str) -> str:
        name = f"/blocks.{len(nodes) // 10}/{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], name))
        return name

    def linear(x: str, reads: int, writes: int) -> str:
        return node("Add", node("MatMul", x, weight(reads, writes, spread=reads**-0.5)), weight(writes, spread=0.1))

    x, width = "x", size.width
    for _ in range(size.blocks):
        normal = node("LayerNormalization", x, weight(width, spread=0.1, mean=1), weight(width, spread=0.1))
        inner = linear(normal, width, 4 * width)
        change = linear(node("Mul", inner, node("Sigmoid", inner)), 4 * width, width)
        x = node("Add", x, node("Mul", node("Tanh", change), weight(width, spread=0.1)))
    nodes[-1].output[0] = "y"
    ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [ROWS, width])] for name in "xy"]
    graph = helper.make_graph(nodes, "blocks", *ports, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def padded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with a tail that ONNX Runtime computes wrongly from 1.20.0 on: a Pad of zeros before a MaxPool."""
    tail = onnx.parser.parse_graph("""tail (float[] y) => (float[1, 1, rows, columns] pooled)
        <int64[2] axes = {0, 1}, int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
        image = Unsqueeze(y, axes)
        size = Abs(image)
        below = Neg(size)
        framed = Pad(below, pads)
        pooled = MaxPool<kernel_shape = [2, 2]>(framed)
    }""")
    longer = copy.deepcopy(model)
    longer.graph.node.extend(tail.node)
    longer.graph.initializer.extend(tail.initializer)
    longer.graph.output[0].CopyFrom(tail.output[0])
    return longer


def write(size: Size, folder: Path) -> None:
    """The model with its inputs, its outputs and its weights, and a folder that holds it four times."""
    model, path = network(size), folder / "model.onnx"
    onnx.save(model, path)
    onnx.save(padded(model), folder / "padded.onnx")
    onnx.save(padded(network(SIZES["small"])), folder / "tiny.onnx")  # for filling the cache of releases
    x = np.random.default_rng(1).standard_normal((ROWS, size.width), np.float32)
    (y,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})
    np.savez(folder / "inputs.npz", x=x)
    np.savez(folder / "expected.npz", y=y)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    safetensors.numpy.save_file(weights, folder / "weights.safetensors")
    (folder / "four").mkdir()
    for number in range(4):
        (folder / "four" / f"{number}.onnx").hardlink_to(path)
