"""The axes that `dynamic_shapes` declares open, and inputs of other sizes along them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch

from ulpine.changes.exports.wrapping import by_path
from ulpine.errors import UsageError
from ulpine.graph.model import Graph

_LEAST = 2  # PyTorch exports for sizes from 2 on


def open_axes(module: Any, arguments: Any, declared: Any) -> list[dict[int, Any]]:
    """For each tensor among the arguments, its open axes with what was declared of each."""
    if declared is None:
        return [{} for _ in by_path(arguments, "")]
    is_keyword = isinstance(arguments, Mapping)
    positional = () if is_keyword else tuple(arguments) if type(arguments) in (list, tuple) else (arguments,)
    if hasattr(declared, "dynamic_shapes"):  # a ShapesCollection goes by the identity of the tensors
        declared = declared.dynamic_shapes(module, positional, arguments if is_keyword else None)
    if isinstance(arguments, torch.Tensor) and isinstance(declared, Mapping) and all(type(k) is int for k in declared):
        declared = (declared,)
    try:
        if isinstance(declared, Mapping) and not is_keyword:
            bound = inspect.signature(module.forward).bind(*positional).arguments
            return list(_of_nest(dict(bound), declared))
        if is_keyword and not isinstance(declared, Mapping):
            declared = dict(zip(arguments, declared, strict=True))
        return list(_of_nest(arguments if is_keyword else positional, declared))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"`dynamic_shapes` does not fit the inputs ({error}); give it as torch.export takes it."
        ) from error


def _of_nest(value: Any, declared: Any) -> Iterator[dict[int, Any]]:
    if isinstance(value, torch.Tensor):
        axes = dict(declared if isinstance(declared, Mapping) else enumerate(declared or ()))
        if wrong := [axis for axis in axes if not isinstance(axis, int) or not -value.ndim <= axis < value.ndim]:
            raise ValueError(f"a tensor of rank {value.ndim} has no axis {wrong[0]!r}")
        yield {axis % value.ndim: dim for axis, dim in axes.items() if _hint(dim) != "STATIC"}
    elif declared is None:
        yield from ({} for _ in by_path(value, ""))
    elif isinstance(value, Mapping):
        if strangers := [key for key in declared if key not in value]:
            raise ValueError(f"there is no input {strangers[0]!r}")
        for key, item in value.items():
            yield from _of_nest(item, declared.get(key))
    elif isinstance(value, list | tuple) or is_dataclass(value):
        items = value if isinstance(value, list | tuple) else [getattr(value, field.name) for field in fields(value)]
        for item, own in zip(items, declared, strict=True):
            yield from _of_nest(item, own)


def _hint(dim: Any) -> str:
    """AUTO, DYNAMIC or STATIC; nothing for an axis with a name."""
    if dim is None or isinstance(dim, int):
        return "STATIC"
    return str(getattr(getattr(dim, "type", dim), "name", ""))


def name_of(dim: Any) -> str:
    return dim if isinstance(dim, str) else str(getattr(dim, "__name__", ""))


@dataclass(frozen=True)
class Axis:
    """The places among the inputs that have one size, or sizes that follow from one."""

    name: str
    places: Sequence[tuple[int, int, Any]]  # the tensor, its axis, and what was declared
    may_be_fixed: bool  # the user left it to the exporter

    def resized(self, tensors: Sequence[Any]) -> Iterator[Iterator[tuple[int, list[Any]]]]:
        """For a larger and for a smaller size, the inputs to try until the module takes one."""
        tensor, axis, dim = self.places[0]
        root, derive = getattr(dim, "root", dim), getattr(dim, "fn", lambda size: size)
        size = next(
            n for n in range(2 * tensors[tensor].shape[axis] + 2**12) if derive(n) >= tensors[tensor].shape[axis]
        )
        least, most = getattr(root, "min", None) or 0, getattr(root, "max", None) or 2**62
        larger = [size + 5, size + 1, size + 32, 2 * size] if size > 32 else [2 * size + 1, 2 * size, size + 1]
        for sizes in (larger, [size - 1, size // 2]):
            usable = dict.fromkeys(n for n in sizes if max(least, _LEAST) <= n <= most and n != size)
            yield ((n, self._at(tensors, n)) for n in usable)

    def _at(self, tensors: Sequence[Any], size: int) -> list[Any]:
        """Slices of the example, drawn at random, so that every value is one that the module takes."""
        resized = list(tensors)
        for tensor, axis, dim in self.places:
            length, now = getattr(dim, "fn", lambda n: n)(size), resized[tensor].shape[axis]
            drawn = torch.randint(now, (length,), generator=torch.Generator().manual_seed(size))
            resized[tensor] = resized[tensor].index_select(axis, torch.cat([torch.arange(now), drawn])[:length])
        return resized


def axes_of(declared: Sequence[Mapping[int, Any]], names: Sequence[str], graph: Graph) -> list[Axis]:
    """Axes without a name go together where the exporter found that they must."""
    shapes = {port.name: port.shape or () for port in graph.inputs}
    groups: dict[str, list[tuple[int, int, Any]]] = {}
    labels: dict[str, str] = {}
    for tensor, (name, axes) in enumerate(zip(names, declared, strict=True)):
        for axis, dim in axes.items():
            own, found = name_of(getattr(dim, "root", dim)), (*shapes.get(name, ())[axis : axis + 1], None)[0]
            key = own or (found if isinstance(found, str) else f"{name} {axis}")
            groups.setdefault(key, []).append((tensor, axis, dim))
            labels.setdefault(key, own or f"axis {axis} of {name}")
    return [
        Axis(labels[key], places, all(_hint(dim) == "AUTO" for *_, dim in places)) for key, places in groups.items()
    ]
