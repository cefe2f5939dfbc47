"""Writing a graph as an ONNX file."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ulpine.graph.model import Graph
from ulpine.graph.proto import from_proto, to_proto, with_value_info
from ulpine.numerics.formats import Array

_LARGEST_FILE = 2**31 - 2**24  # a protocol buffer ends at 2 GiB; the rest is room for names and shapes
_LARGEST_INLINE = 4096  # bytes: shape inference reads shapes, axes and scales, but never from external data
_ALIGNMENT = 64  # runtimes map external data and read it with vector loads


def save(graph: Graph, path: Path) -> None:
    """Writes one self-contained file. Beyond 2 GB the weights go beside it, into `NAME.data`."""
    size = sum(weight.nbytes for weight in graph.weights.values()) + sum(node.proto.ByteSize() for node in graph.nodes)
    if size < _LARGEST_FILE:
        model = to_proto(graph)
    else:
        model = _referring(graph, _write_weights(_large_weights(graph), path.with_name(f"{path.name}.data")))
    path.write_bytes(with_value_info(model, graph).SerializeToString())


def inferred(graph: Graph) -> onnx.ModelProto:
    """The graph with what shape inference finds of its tensors, but with no outputs and no data of large weights."""
    nowhere = {id(weight): _Place("", 0, 0) for weight in _large_weights(graph)}
    return onnx.shape_inference.infer_shapes(_referring(replace(graph, outputs=()), nowhere), data_prop=True)


def with_typed_outputs(graph: Graph) -> Graph:
    """The graph with the types and shapes that its outputs lack, as far as shape inference finds them."""
    if all(port.dtype is not None or port.container is not None for port in graph.outputs):
        return graph
    types = inferred(graph).graph.value_info
    known = {
        **graph.annotated,
        **from_proto(helper.make_model(helper.make_graph([], "types", [], [], value_info=types))).annotated,
        **{port.name: port for port in graph.inputs},
    }
    outputs = []
    for port in graph.outputs:
        if port.dtype is not None or port.container is not None:
            outputs.append(port)
        elif port.name in graph.weights:
            outputs.append(port.like(port.name, graph.weights[port.name]))
        else:
            outputs.append(known.get(port.name, port))
    return replace(graph, outputs=tuple(outputs), source=None)


@dataclass(frozen=True)
class _Place:
    file: str
    offset: int
    length: int


class WeightStore:
    """Writes many variants of a model into one folder, and each large weight only once.

    Weights are recognised by identity. A data file is removed once none of its arrays is alive.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._places: dict[int, _Place] = {}
        self._arrays: dict[str, list[tuple[int, weakref.ref[Array]]]] = {}  # by data file
        self._numbers = itertools.count()

    def file_of(self, graph: Graph) -> Path:
        """A file that holds the graph until the next call: its source, if it has one."""
        if graph.source is not None:
            return graph.source.absolute()
        self._forget_the_dead()
        if new := [weight for weight in _large_weights(graph) if id(weight) not in self._places]:
            data = self.folder / f"weights{next(self._numbers)}.data"
            self._places.update(_write_weights(new, data))
            self._arrays[data.name] = [(id(weight), weakref.ref(weight)) for weight in new]
        path = self.folder / "model.onnx"
        # Some file systems flush a file that is overwritten, which takes far longer than making a new one.
        path.unlink(missing_ok=True)
        path.write_bytes(with_value_info(_referring(graph, self._places), graph).SerializeToString())
        return path

    def whole_file_of(self, graph: Graph) -> Path:
        """Likewise, for a runtime that reads no external data."""
        path = self.folder / "whole.onnx"
        path.unlink(missing_ok=True)
        save(graph, path)
        return path

    def _forget_the_dead(self) -> None:
        """Python reuses the identity of a dead array, so this comes before every look-up."""
        for file, arrays in list(self._arrays.items()):
            self._arrays[file] = []
            for key, array in arrays:
                if array() is None:
                    del self._places[key]
                else:
                    self._arrays[file].append((key, array))
            if not self._arrays[file]:
                del self._arrays[file]
                with suppress(OSError):  # Windows keeps a file that a runtime still maps
                    (self.folder / file).unlink()


def _large_weights(graph: Graph) -> list[Array]:
    """Each array once, though it may have several names. Strings cannot be external data."""
    large = (w for w in graph.weights.values() if w.nbytes > _LARGEST_INLINE and w.dtype.kind not in "OSU")
    return list({id(weight): weight for weight in large}.values())


def _write_weights(weights: Iterable[Array], path: Path) -> dict[int, _Place]:
    places = {}
    with path.open("wb") as file:
        for weight in weights:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            if weight.dtype.isbuiltin == 1:
                file.write(np.ascontiguousarray(weight).data)
            else:  # the narrow types of ml_dtypes, some of which ONNX packs several to a byte
                file.write(numpy_helper.from_array(weight).raw_data)
            places[id(weight)] = _Place(path.name, offset, file.tell() - offset)
    return places


def _referring(graph: Graph, places: dict[int, _Place]) -> onnx.ModelProto:
    """The model, with a reference instead of the data for every weight that has a place."""

    def tensor(weight: Array, name: str) -> onnx.TensorProto:
        place = places.get(id(weight))
        if place is None:
            return numpy_helper.from_array(weight, name)
        proto = onnx.TensorProto(name=name, dims=weight.shape, data_location=onnx.TensorProto.EXTERNAL)
        proto.data_type = helper.np_dtype_to_tensor_dtype(weight.dtype)
        for key, value in {"location": place.file, "offset": place.offset, "length": place.length}.items():
            proto.external_data.add(key=key, value=str(value))
        return proto

    return to_proto(graph, tensor)
