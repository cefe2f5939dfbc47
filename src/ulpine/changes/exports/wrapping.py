"""A module, and the nests of tensors that it takes and gives, in the flat form of an ONNX graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch

from ulpine.backends.adapters.pytorch import array_of
from ulpine.errors import UsageError
from ulpine.graph.files import first_line


def as_in_graph(tensor: Any) -> Any:
    """The exporter writes a complex number as a last axis of two real ones."""
    return array_of(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


class Flat(torch.nn.Module):  # type: ignore[misc]
    """The module with nothing but tensors going in and coming out, as in an ONNX graph."""

    def __init__(self, module: Any, arguments: Any) -> None:
        super().__init__()
        self.module = module
        self._arguments = mapped(arguments, lambda leaf: _SLOT if isinstance(leaf, torch.Tensor) else leaf)

    def whole_result(self, *tensors: Any) -> Any:
        waiting = iter(tensors)
        given = mapped(self._arguments, lambda leaf: next(waiting) if leaf is _SLOT else leaf)
        if isinstance(given, Mapping):
            return self.module(**given)
        return self.module(*given) if type(given) in (list, tuple) else self.module(given)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(tensor for _, tensor in _tensors(self.whole_result(*tensors), ""))


_SLOT = object()  # where a tensor goes


def copy_for_inference(module: Any) -> Any:
    # A tensor that is computed from parameters, as weight_norm leaves one, refuses to be copied.
    held = (value for part in module.modules() for value in vars(part).values() if isinstance(value, torch.Tensor))
    copies = {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in held if not tensor.is_leaf}
    try:
        return copy.deepcopy(module, copies).cpu().eval()
    except Exception as error:
        raise UsageError(
            f"{type(module).__name__} cannot be copied to the CPU ({reason(error)}); export it, and check the file."
        ) from error


def as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf.copy())
    return leaf.detach().cpu() if isinstance(leaf, torch.Tensor) else leaf


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """The same nest of containers, with the function applied to what they hold."""
    if isinstance(value, Mapping):
        return {key: mapped(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [mapped(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: mapped(getattr(value, f.name), function) for f in fields(value) if f.init})
    return function(value)


def _tensors(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each tensor in a nest of containers, with the way to it."""
    items: Any = ()
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif is_dataclass(value) and not isinstance(value, type):
        items = ((field.name, getattr(value, field.name)) for field in fields(value))
    for key, item in items:
        yield from _tensors(item, f"{path}.{key}")


def by_path(value: Any, root: str) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for path, tensor in _tensors(value, root):
        while path in named:  # keys with dots in them can spell one path twice
            path += "'"
        named[path] = tensor
    return named


def reason(error: Exception) -> str:
    """The first line of the deepest cause: the exporter wraps it in a page of advice."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return first_line(error)
