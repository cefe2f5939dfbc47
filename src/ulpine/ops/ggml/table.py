"""The table of ggml's operators, by the names that `ggml_op_desc` gives, with the meaning of their `op_params`."""

from __future__ import annotations

import importlib
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from onnx import NodeProto

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import DType
from ulpine.ops.ggml.arithmetic import EXACT, Arithmetic
from ulpine.ops.node import Node
from ulpine.ops.record import Call, Record, Reference, Result
from ulpine.ops.traits import Trait

DOMAIN = "ggml"
_FAMILIES = ("attention", "movement", "pointwise", "products", "recurrent", "rope", "rows")
_WORDS = 16
_UNKNOWN = "op_params"  # the attribute with the words that have no name here
_NO_TRAITS = Trait(0)
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class Kernel(Node):
    """A node of ggml. Its `attrs` are its `op_params`."""

    shape: tuple[int, ...] = ()  # of its result, for operands of these `shapes`
    shapes: tuple[tuple[int, ...] | None, ...] = ()
    dtype: DType = _FLOAT32
    family: str = ""  # UNARY or GLU, for those that are one operator to ggml
    device: str = "CPU"
    buffer: str = ""  # in which its first operand lies, if that is a weight: the processor may have repacked it
    arithmetic: Arithmetic = EXACT


def kernel_of(call: Call) -> Kernel:
    assert isinstance(call.node, Kernel)
    return call.node


def under(call: Call, arithmetic: Arithmetic) -> Call:
    return replace(call, node=replace(kernel_of(call), arithmetic=arithmetic))


@dataclass(frozen=True)
class _Entry:
    record: Record
    parameters: tuple[tuple[str, str], ...]  # a name and a `struct` code for each word; "_" is a word to skip


_ENTRIES: dict[str, _Entry] = {}


def operator(
    *ops: str, sources: int = 1, parameters: str = "", traits: Trait = _NO_TRAITS, products: bool = False
) -> Callable[[Reference], Reference]:
    """Registers a reference. `parameters` names the words of `op_params` in order, as in "scale:f mode:i"."""
    words = tuple((word[:-2], word[-1]) for word in parameters.split())

    def register(reference: Reference) -> Reference:
        for op in ops:
            guarded = partial(_if_known, reference, sources)
            _ENTRIES[op] = _Entry(Record(op, DOMAIN, guarded, None, products, None, traits), words)
        return reference

    return register


def _if_known(reference: Reference, sources: int, call: Call) -> Result | Sequence[Result]:
    """ggml's operators gain sources and parameters between builds. A reference must not ignore one."""
    if any(map(call.has, range(sources, len(call.values)))) or _UNKNOWN in call.node.attrs:
        raise NoReferenceError(f"this build's {call.node.op} has a source or a parameter that Ulpine does not know")
    return reference(call)


def _no_reference(call: Call) -> Result:
    raise NoReferenceError(f"Ulpine has no reference for ggml's {call.node.op}")


@cache
def operators() -> Mapping[str, _Entry]:
    for family in _FAMILIES:
        importlib.import_module(f"{__package__}.{family}")
    return _ENTRIES


def _entry(op: str) -> _Entry:
    return operators().get(op) or _Entry(Record(op, DOMAIN, _no_reference, None, False, None, _NO_TRAITS), ())


def node_of(op: str, name: str, label: str, inputs: Sequence[str], attrs: Mapping[str, Any], **fields: Any) -> Kernel:
    """A node whose one result goes by its label."""
    return Kernel(
        name, label, op, DOMAIN, 1, tuple(inputs), (label,), attrs, (), NodeProto(), _entry(op).record, **fields
    )


def attributes_of(op: str, params: bytes) -> dict[str, Any]:
    """An integer that is 0 is left out."""
    words = _entry(op).parameters
    values = struct.unpack_from("".join(code for _, code in words), params)
    attrs = {
        name: value for (name, code), value in zip(words, values, strict=True) if name != "_" and (value or code == "f")
    }
    rest = params[4 * len(words) :]
    return attrs | {_UNKNOWN: rest} if any(rest) else attrs


def params_of(node: Node) -> bytes:
    """The node's `op_params`. The first word of a unary or gated operator, its number, is the library's to fill in."""
    known = b"".join(struct.pack(code, node.attrs.get(name, 0)) for name, code in _entry(node.op).parameters)
    return bytes(known + node.attrs.get(_UNKNOWN, b"")).ljust(4 * _WORDS, b"\0")
