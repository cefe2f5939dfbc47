"""Operator records. Every module here registers a family of them; `compute` applies the right one to a node."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import is_float
from ulpine.ops.node import Node
from ulpine.ops.record import RECORDS, Call, Record, Result
from ulpine.ops.signature import check_operands


@cache
def records() -> dict[tuple[str, str], Record]:
    """All records, by domain and operator."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        if not module.name.startswith(f"{__name__}.aten."):  # those need PyTorch, and come with their nodes
            importlib.import_module(module.name)
    return RECORDS


def prepare(nodes: Iterable[Node]) -> None:
    """Makes the slow imports that these nodes' records will need, for a caller that has to wait anyway."""
    records()
    if any("Erf" in node.op or "Gelu" in node.op for node in nodes):
        importlib.import_module("scipy.special")


def record_of(node: Node) -> Record | None:
    """The node's native record; None if `compute` will fall back to `onnx.reference`."""
    return node.record or records().get((node.domain, node.op))


def has_products(node: Node) -> bool:
    """Whether the node is a sum of products, such as a MatMul or a Conv."""
    record = record_of(node)
    return record is not None and record.products


def compute(call: Call) -> list[Result]:
    """The exact results of a node, one for each of its outputs, each with its declared type."""
    node = call.node
    if record := record_of(node):
        reference = record.reference
    else:
        from ulpine.ops.fallback import fallback as reference
    try:
        check_operands(call)
        with np.errstate(all="ignore"):
            results = reference(call)
    except (ValueError, LookupError, TypeError, ZeroDivisionError, OverflowError) as error:
        raise NoReferenceError(f"{node.op} does not accept its operands: {error}") from error
    listed = [results] if isinstance(results, Result) else list(results)
    if any(node.outputs[len(listed) :]):
        raise NoReferenceError(f"{node.op} with {len(node.outputs)} outputs is not known")
    return [_typed(result, call) for result in listed[: len(node.outputs)]]


def _typed(result: Result, call: Call) -> Result:
    value = np.asarray(result.value) if np.isscalar(result.value) else result.value
    dtype = result.dtype
    if dtype is None and not isinstance(value, np.ndarray):
        dtype = call.dtypes[0] if call.dtypes else None
    elif dtype is None:
        floats = (declared for declared in call.dtypes if declared is not None and is_float(declared))
        dtype = next(floats, value.dtype) if is_float(value.dtype) else value.dtype
    return replace(result, value=value, dtype=dtype)
