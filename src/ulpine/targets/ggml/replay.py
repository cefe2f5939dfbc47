"""Running a few nodes by themselves, with the strides, the buffers and the device that they had in the model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpine.errors import BackendError, NoReferenceError, UnsupportedError
from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import Typed, declared_step, evaluate
from ulpine.judge.comparison import Tensors
from ulpine.numerics.formats import Array, DType
from ulpine.ops.ggml.blocks import block_length, dtype_of, name_of, number_of, shape_of
from ulpine.ops.ggml.table import Kernel, params_of
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Value
from ulpine.targets.ggml.runtime import Runtime


@dataclass(frozen=True)
class Program:
    """A graph as `Library.run` takes it."""

    device: str
    tensors: list[dict[str, Any]]
    data: dict[int, Array]

    def outputs(self, raws: Mapping[int, Array]) -> dict[str, Array]:
        entries = ((self.tensors[index], raw) for index, raw in raws.items())
        return {e["name"]: np.ndarray(e["ne"][::-1], dtype_of(e["type"]), raw, 0, e["nb"][::-1]) for e, raw in entries}


def kernels(subgraph: Subgraph) -> list[Kernel]:
    return [node for node in subgraph.graph.nodes if isinstance(node, Kernel)]


def program_of(subgraph: Subgraph) -> Program:
    nodes, shapes = kernels(subgraph), _result_shapes(subgraph)
    buffers = {node.inputs[0]: node.buffer for node in nodes if node.buffer}
    outputs = {port.name for port in subgraph.graph.outputs}
    tensors, data = list[dict[str, Any]](), {}
    for name, x in subgraph.operands.items():
        data[len(tensors)], strides = _laid_out(x)
        tensors.append(_entry(name, x.dtype, shape_of(x), strides) | {"buffer": buffers.get(name, "")})
    index = {entry["name"]: number for number, entry in enumerate(tensors)}
    for node in nodes:
        index[node.label] = len(tensors)
        sources = [index[name] if name else None for name in node.inputs]
        entry = _entry(node.label, node.dtype, shapes[node.label])
        entry |= {"op": node.op, "family": node.family, "src": sources, "output": node.label in outputs}
        entry |= {"params": np.frombuffer(params_of(node), np.int32).tolist()}
        tensors.append(entry | _aliasing(node, entry, tensors))
    return Program(nodes[-1].device, tensors, data)


def _entry(name: str, dtype: DType, shape: Sequence[int], strides: Sequence[int] | None = None) -> dict[str, Any]:
    blocks = (*shape[:3], shape[3] // block_length(dtype))
    strides = strides or [math.prod(blocks[axis + 1 :]) * dtype.itemsize for axis in range(4)]
    layout = {
        "type": name_of(dtype),
        "type_number": number_of(dtype),
        "ne": list(shape)[::-1],
        "nb": list(strides)[::-1],
    }
    return {"name": name, **layout, "buffer": "", "op": "", "view": None, "output": False}


def _laid_out(x: Array) -> tuple[Array, Sequence[int] | None]:
    """An array's bytes, with the gaps that its strides leave."""
    if x.flags.c_contiguous or min(x.strides) <= 0:
        return np.ascontiguousarray(x).reshape(-1).view(np.uint8), None
    raw = np.zeros(sum((size - 1) * step for size, step in zip(x.shape, x.strides, strict=True)) + x.itemsize, np.uint8)
    np.ndarray(x.shape, x.dtype, raw, 0, x.strides)[...] = x
    return raw, x.strides


def _aliasing(node: Kernel, entry: Mapping[str, Any], tensors: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The fields of a node whose result lies in the memory of a source, or is a source itself."""

    def within(slot: int, start: int = 0) -> list[int]:
        root, offset = tensors[entry["src"][slot]]["view"] or (entry["src"][slot], 0)
        return [root, offset + start]

    if node.op == "CPY":
        return {"src": [*entry["src"], len(tensors)]}
    if node.op == "SET_ROWS":
        return {"view": within(2), "nb": tensors[entry["src"][2]]["nb"]}
    if node.op == "CLAMP" or node.attrs.get("inplace"):
        return {"view": within(0), "nb": tensors[entry["src"][0]]["nb"]}
    if node.op != "VIEW":
        return {}
    strides = [step * node.dtype.itemsize for step in node.attrs["strides"]][::-1]
    is_whole = strides == entry["nb"] and math.prod(entry["ne"]) == math.prod(tensors[entry["src"][0]]["ne"])
    start = node.attrs["start"] * node.dtype.itemsize
    return {"view": within(0, start), "nb": strides, "op": "RESHAPE" if is_whole else "VIEW"}


def _result_shapes(subgraph: Subgraph) -> dict[str, tuple[int, ...]]:
    """Those of the model, unless the reducer has cut the operands."""
    nodes, operands = kernels(subgraph), subgraph.operands
    shapes = {node.label: node.shape for node in nodes}
    given = ((name, shape) for node in nodes for name, shape in zip(node.inputs, node.shapes, strict=True))

    def step(call: Call) -> list[Typed]:
        results = declared_step(call)
        shapes[call.node.label] = results[0][0].shape
        return results

    if any(name in operands and shape_of(operands[name]) != shape for name, shape in given):
        evaluate(subgraph.graph, subgraph.feed, step)
    return shapes


class Replayer:
    """The judge's `Target`. Its trace is made apart, since a language model's is too large for the judge's own run."""

    is_live, warmed = True, False

    def __init__(self, runtime: Runtime, model: Subgraph) -> None:
        self._runtime, self.model, self.shader = runtime, model, runtime.identity().shader

    def replay(self, subgraph: Subgraph, repeat: int = 1) -> Sequence[Tensors] | BackendError:
        try:
            program = program_of(subgraph)
            request = "replay", program.device, program.tensors, program.data
            return [program.outputs(self._runtime.ask(*request)) for _ in range(repeat)]
        except NoReferenceError as error:
            return UnsupportedError(str(error))
        except BackendError as error:
            return error

    def replay_all(self, subgraphs: Sequence[Subgraph]) -> list[Tensors | None]:
        return [None if isinstance(runs, BackendError) else runs[0] for runs in map(self.replay, subgraphs)]

    def record(self) -> Iterator[tuple[Node, list[Value]]]:
        raise UnsupportedError("llama.cpp is traced as it generates")

    def untouched(self) -> Sequence[Tensors] | BackendError:
        return self.replay(self.model)

    def rerun(self, exposed: Sequence[str], repeat: int, *, warm: bool) -> Sequence[Tensors] | BackendError:
        return UnsupportedError("llama.cpp builds its graph itself")


def quantised(x: Array, format: str, runtime: Runtime) -> Array:
    """By the library's own quantiser. Whatever blocks that makes, their values are what the gguf package reads."""
    dtype = dtype_of(format)
    if not runtime.ask("has_format", number_of(dtype), format):
        raise UnsupportedError(f"this build has no format {format}")
    shape = (*x.shape[:-1], x.shape[-1] // block_length(dtype))
    raw = runtime.ask(
        "quantise", np.ascontiguousarray(x, np.float32), number_of(dtype), math.prod(shape) * dtype.itemsize
    )
    return np.ndarray(shape, dtype, raw)
