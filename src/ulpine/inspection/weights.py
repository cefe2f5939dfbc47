"""The tensors of a file, each with what the file says of its purpose."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ulpine.errors import UsageError
from ulpine.graph.model import Graph
from ulpine.graph.tensors import SAFETENSORS_TYPES
from ulpine.inspection.operators import with_bodies
from ulpine.numerics.formats import Array

_HEADER_START = 8  # a safetensors file begins with the length of its JSON header
_VARIANCE_WORDS = ("var", "exp_avg_sq")
_VARIANCE_OPERAND = 4  # of BatchNormalization


@dataclass(frozen=True)
class Weight:
    name: str
    dtype: str
    shape: tuple[int, ...]
    values: Array | None  # None for a type that cannot be read
    is_literal: bool = False  # a number in a formula, such as a limit of Clip or the fill of Where: it may be anything
    is_variance: bool = False


def weights_of_graph(graph: Graph) -> Iterator[Weight]:
    """The initialisers, and the values of Constant nodes, where some exporters keep the weights."""
    for part in with_bodies(graph):
        constants = {
            node.outputs[0]: value
            for node in part.nodes
            for value in node.attrs.values()
            if node.op == "Constant" and isinstance(value, np.ndarray)
        }
        norms = [node for node in part.nodes if node.op == "BatchNormalization"]
        variances = {name for node in norms for name in node.inputs[_VARIANCE_OPERAND:]}
        for name, value in {**part.weights, **constants}.items():
            is_chosen = all(node.op == "Where" for node in part.consumers.get(name, ()))
            is_literal = value.size == 1 and (name in constants or is_chosen or not _is_nan(value.item()))
            is_variance = _is_variance(name) or name in variances
            yield Weight(name, value.dtype.name, value.shape, value, is_literal, is_variance)


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_HEADER_START + 1)
    # No header is 4 GiB long, so the upper half of its length is zero.
    return path.suffix.lower() == ".safetensors" or start[4:] == b"\0\0\0\0{"


def weights_of_safetensors(path: Path) -> Iterator[Weight]:
    """Mapped, not read. The library validates the file, but would copy each tensor, and knows no narrow floats."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise UsageError(f"{path} is truncated or damaged ({error}); save or download it again.") from error
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    end = _HEADER_START + int.from_bytes(content[:_HEADER_START].tobytes(), "little")
    header = json.loads(content[_HEADER_START:end].tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        dtype, shape = SAFETENSORS_TYPES.get(entry["dtype"]), tuple(entry["shape"])
        values = content[end:][slice(*entry["data_offsets"])].view(dtype).reshape(shape) if dtype else None
        yield Weight(name, dtype or entry["dtype"], shape, values, is_variance=_is_variance(name))


def _is_variance(name: str) -> bool:
    return any(word in name.lower() for word in _VARIANCE_WORDS)
