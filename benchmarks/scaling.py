"""Generated models that show how a check grows: with the nodes, with the batch, and past 2 GB of weights."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from benchmarks import workloads
from ulpine.graph.load import load_model
from ulpine.graph.model import Port
from ulpine.graph.save import save


def deep(blocks: int, path: Path) -> Path:
    """Ten nodes a block."""
    onnx.save(workloads.network(workloads.Size(blocks, 128)), path)
    return path


def batched(source: Path, batch: int, path: Path) -> Path:
    """A model whose nodes do not mind the batch, with another one declared."""
    graph = load_model(source)
    inputs = tuple(replace(port, shape=(batch, *port.shape[1:])) for port in graph.inputs)
    save(replace(graph, inputs=inputs, outputs=tuple(Port(port.name, port.dtype) for port in graph.outputs)), path)
    return path


def language_model(path: Path, words: int = 150_000, width: int = 1024, layers: int = 32) -> Path:
    """Shaped like a small language model, with 2.3 GB of external weights, of which two tables take 0.6 GB each."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    data = path.with_suffix(".data")

    def weight(rows: int, columns: int, spread: float) -> str:
        values = rng.standard_normal((rows, columns), np.float32)
        values *= spread
        tensor = onnx.TensorProto(name=f"weight{len(weights)}", dims=values.shape, data_type=onnx.TensorProto.FLOAT)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        with data.open("ab") as file:
            for key, value in {"location": data.name, "offset": file.tell(), "length": values.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(values.data)
        weights.append(tensor)
        return tensor.name

    def node(op: str, *inputs: str) -> str:
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], f"{op}{len(nodes)}"))
        return nodes[-1].output[0]

    x = node("Gather", weight(words, width, 1), "tokens")
    for _ in range(layers):
        inner = node("Relu", node("MatMul", x, weight(width, 4 * width, width**-0.5)))
        x = node("Add", x, node("MatMul", inner, weight(4 * width, width, 0.1 * width**-0.5)))
    logits = node("MatMul", x, weight(width, words, width**-0.5))
    tokens = helper.make_tensor_value_info("tokens", onnx.TensorProto.INT64, [1, 16])
    output = helper.make_tensor_value_info(logits, onnx.TensorProto.FLOAT, [1, 16, words])
    graph = helper.make_graph(nodes, "language", [tokens], [output], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
    return path
