"""Nodes to which ONNX gives no meaning, and which runtimes therefore read in different ways, none of them wrong.

A breach of the standard that leaves the meaning plain, such as a shape in int32, passes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache

from onnx import TensorProto, defs, helper

from ulpine.errors import UsageError
from ulpine.graph.model import Graph, Port
from ulpine.numerics.formats import DType
from ulpine.ops.node import Node

# Attributes that are 0 or 1. Of any other number, one runtime asks whether it is 1 and the next whether it is 0.
_SWITCHES = frozenset(
    {"keepdims", "noop_with_empty_axes", "select_last_index", "largest", "sorted", "exclusive", "reverse", "upper"}
    | {"ceil_mode", "count_include_pad", "storage_order", "align_corners", "antialias", "exclude_outside"}
    | {"allowzero", "fmod", "saturate", "detect_negative", "detect_positive", "center_point_box"}
    | {"input_forget", "layout", "training_mode", "inverse", "onesided", "periodic", "is_causal", "interleaved"}
)
_PLAIN_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)


def require_meaning(graph: Graph, ports: Mapping[str, Port]) -> None:
    """`ports` are the graph's tensors whose type is known."""
    for node in graph.nodes:
        for body in node.attrs.values():
            if isinstance(body, Graph):
                require_meaning(body, {})
        if not node.domain and (flaw := next(_flaws(node, ports), None)):
            raise UsageError(f"Node {node.label!r} ({node.op}) {flaw}.")


def _flaws(node: Node, ports: Mapping[str, Port]) -> Iterator[str]:
    for name, value in node.attrs.items():
        if _is_of_another_opset(node.op, node.opset, name):
            yield (
                f"has the attribute {name}, which it does not take in opset {node.opset}; "
                "change a model's opset only with onnx.version_converter, or export it again"
            )
        if name in _SWITCHES and isinstance(value, int) and value not in (0, 1):
            yield f"has {name}={value}, where ONNX allows 0 or 1; export the model again"
    for position, name in enumerate(node.inputs):
        dtype = ports[name].dtype if name in ports else None
        if dtype is not None and _is_too_coarse(node.op, node.opset, position, dtype):
            yield f"is not defined for {dtype.name}; cast its operand {name!r} to float"


def _schemas(op: str, opset: int) -> list[defs.OpSchema]:
    """The operator's definitions in this opset and in the newest, if it is ONNX's."""
    return [defs.get_schema(op, opset), defs.get_schema(op)] if defs.has(op, opset) else []


@cache
def _is_of_another_opset(op: str, opset: int, attribute: str) -> bool:
    """Whether it comes only later, or has become an operand."""
    if not (schemas := _schemas(op, opset)):
        return False
    own, newest = schemas
    operands = [formal.name.lower() for formal in own.inputs]
    return attribute not in own.attributes and attribute in (*newest.attributes, *operands)


@cache
def _is_too_coarse(op: str, opset: int, position: int, dtype: DType) -> bool:
    """Nothing says how a function of real numbers rounds to integers, or to eight bits."""
    formals = [schema.inputs[position] for schema in _schemas(op, opset) if position < len(schema.inputs)]
    allowed = {kind for formal in formals for kind in formal.types}
    if "tensor(float)" not in allowed or any("int" in kind for kind in allowed):
        return False
    number = helper.np_dtype_to_tensor_dtype(dtype)
    return number not in _PLAIN_FLOATS and f"tensor({TensorProto.DataType.Name(number).lower()})" not in allowed
