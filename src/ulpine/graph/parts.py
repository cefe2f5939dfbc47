"""The tensors of a model's message, wherever in it they lie."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import Message

from ulpine import limits
from ulpine.errors import UsageError

_HOLDERS = frozenset(
    {"GraphProto", "NodeProto", "AttributeProto", "FunctionProto", "TrainingInfoProto", "SparseTensorProto"}
)


def inner_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """Every tensor but the dense weights of the main graph. Refuses nesting and sparse tensors past their limits."""
    roots = (*model.graph.node, *model.graph.sparse_initializer, *model.functions, *model.training_info)
    parts = [part for root in roots for part in _below(root, 0)]
    described = sum(abs(math.prod(part.dims)) for part in parts if isinstance(part, onnx.SparseTensorProto))
    require_few_sparse_elements(described)
    return [part for part in parts if isinstance(part, onnx.TensorProto)]


def require_few_sparse_elements(count: int) -> None:
    if count > limits.MOST_GIVEN_ELEMENTS:
        fact = f"The model's sparse tensors stand for {count:,} elements"
        raise limits.past_limit(fact, limits.MOST_GIVEN_ELEMENTS, "elements", "check a smaller model")


def too_deep() -> UsageError:
    return UsageError(
        f"The model's subgraphs and functions lie deeper in one another than Ulpine's limit of {limits.MOST_DEPTH}; "
        "check a part of it."
    )


def _below(message: Any, depth: int) -> Iterator[Any]:
    """The dense and sparse tensors. Fields are found by their type, so none is missed when ONNX adds one."""
    depth += isinstance(message, onnx.GraphProto)
    if depth > limits.MOST_DEPTH:
        raise too_deep()
    if isinstance(message, onnx.SparseTensorProto):
        yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            members = [value] if isinstance(value, Message) else value
            if field.message_type.name == "TensorProto":
                yield from members
            elif field.message_type.name in _HOLDERS:
                for member in members:
                    yield from _below(member, depth)
