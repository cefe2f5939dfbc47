"""The trained model as a file, which says of itself all that the user's did."""

from __future__ import annotations

import io
import os

import onnx

from ulpine.graph.load import ModelSource, model_path
from ulpine.graph.model import Graph
from ulpine.graph.proto import to_proto
from ulpine.graph.skim import skim

_OF_MODEL = ("producer_name", "producer_version", "domain", "model_version", "doc_string", "metadata_props")
_OF_GRAPH = ("name", "doc_string", "metadata_props")


def metadata_of(source: ModelSource) -> onnx.ModelProto:
    """A model with nothing but the metadata, such as the names of the classes, of one that is known to load."""
    if not isinstance(source, onnx.ModelProto):
        with io.BytesIO(source) if isinstance(source, bytes) else model_path(os.fspath(source)).open("rb") as file:
            source = skim(file).model
    graph = onnx.GraphProto(**{field.name: own for field, own in source.graph.ListFields() if field.name in _OF_GRAPH})
    return onnx.ModelProto(
        graph=graph, **{field.name: own for field, own in source.ListFields() if field.name in _OF_MODEL}
    )


def serialised(graph: Graph, metadata: onnx.ModelProto) -> bytes:
    model = to_proto(graph)
    model.MergeFrom(metadata)
    content: bytes = model.SerializeToString()
    return content
