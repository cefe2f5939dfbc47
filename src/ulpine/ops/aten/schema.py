"""What an operator's schema says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401 (gives NumPy the names of the narrow floats)
import numpy as np
import torch

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import DType

Op: TypeAlias = Any  # an overload, such as `torch.ops.aten.add.Tensor`
Tensor: TypeAlias = Any

# They say where and how a result is stored, and nothing of its values.
PLACEMENT = frozenset({"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator", "dtype"})


@cache
def numpy_type(dtype: Any) -> DType:
    with suppress(TypeError):
        if (known := np.dtype(str(dtype).removeprefix("torch."))).isbuiltin == 1 or dtype.is_floating_point:
            return known
    raise NoReferenceError(f"tensors of {dtype} are not known")


def torch_type(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


@cache
def formals(op: Op) -> tuple[Any, ...]:
    return tuple(op._schema.arguments)


@cache
def name_of(op: Op) -> str:
    """Such as `aten.add_`."""
    return f"{op.namespace}.{op.overloadpacket.__name__}"


@cache
def base_name(op: Op) -> str:
    """The name of an aten operator's functional form; for any other, its whole name."""
    name: str = op.overloadpacket.__name__
    if op.namespace != "aten":
        return name_of(op)
    if name.endswith("__"):
        return name.replace("__i", "__") if op._schema.is_mutable else name
    return name.removesuffix("_")


@cache
def outs_of(op: Op) -> tuple[str, ...]:
    """The arguments that only receive results."""
    return tuple(formal.name for formal in formals(op) if formal.is_out and op.namespace == "aten")


@cache
def declared_writes(op: Op) -> tuple[str, ...]:
    return tuple(formal.name for formal in formals(op) if formal.alias_info and formal.alias_info.is_write)


def writes_of(op: Op, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """The arguments that a call overwrites. Some batch norms do not declare their statistics."""
    is_hidden = base_name(op).endswith("batch_norm") and arguments.get("training")
    return (*declared_writes(op), *("running_mean", "running_var") * bool(is_hidden))


@cache
def functional(op: Op) -> Op:
    """The overload that returns what this one writes in place or to `out`; itself if there is none."""

    def signature(overload: Op) -> list[str]:
        return [str(formal.type) for formal in formals(overload) if not formal.is_out and formal.name not in PLACEMENT]

    packet = getattr(torch.ops.aten, base_name(op), None) if op.namespace == "aten" else None
    if packet is None or (packet is op.overloadpacket and not outs_of(op)):
        return op
    others = (getattr(packet, name) for name in packet.overloads())
    return next((other for other in others if not outs_of(other) and signature(other) == signature(op)), op)


@cache
def is_in_place(op: Op) -> bool:
    return bool(op.namespace == "aten" and base_name(op) != op.overloadpacket.__name__)


@cache
def is_view(op: Op) -> bool:
    """Whether it changes only how a storage is read."""
    return bool(op.is_view or torch.Tag.inplace_view in op.tags or base_name(op) in _VIEWS)


_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set", "resize", "resize_as", "record_stream")


@cache
def may_draw(op: Op) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def draws(op: Op, arguments: Mapping[str, Any]) -> bool:
    """Attention and recurrent layers carry the tag even without dropout."""
    given = defaults_of(op) | dict(arguments)
    return may_draw(op) and all(given.get(name) != 0 for name in ("dropout_p", "dropout", "train", "training"))


def by_name(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**{formal.name: value for formal, value in zip(formals(op), args, strict=False)}, **kwargs}


@cache
def defaults_of(op: Op) -> dict[str, Any]:
    return {f.name: None if f.name in PLACEMENT else f.default_value for f in formals(op) if f.has_default_value()}


def by_position(op: Op, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments as the operator takes them."""
    positional = [formal.name for formal in formals(op) if not formal.kwarg_only]
    given = defaults_of(op) | dict(arguments)
    return [given[name] for name in positional], {k: v for k, v in arguments.items() if k not in positional}


def listed(value: Any) -> list[Any]:
    """The leaves of nested lists and tuples."""
    return [leaf for part in value for leaf in listed(part)] if isinstance(value, list | tuple) else [value]


def mapped(value: Any, kind: Any, change: Any) -> Any:
    """Nested lists, tuples and dicts, with each leaf of that kind changed."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(item, kind, change) for key, item in value.items()}
    return [mapped(item, kind, change) for item in value] if isinstance(value, list | tuple) else value
