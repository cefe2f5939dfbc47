"""A `torch.nn.Module` as a model to check: its export, and what the module itself computes, to hold that to."""

from __future__ import annotations

import copy
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpine.backends.adapters.pytorch import array_of
from ulpine.errors import UsageError
from ulpine.graph.files import first_line
from ulpine.graph.load import load_model
from ulpine.graph.model import Graph
from ulpine.numerics.formats import Array


class Export(NamedTuple):
    graph: Graph
    inputs: dict[str, Array]
    expected: dict[str, Array]  # the module's own outputs, computed on the CPU
    notes: tuple[str, ...]


def export(module: Any, example: Any) -> Export:
    """`example` is the one argument of `forward`, a tuple or list of its arguments, or a dict of them by keyword.

    Only copies are run, so the module, the example and PyTorch's generator stay as they were.
    """
    name = type(module).__name__
    if example is None:
        raise UsageError(f"{name} cannot be exported without example inputs; pass them as `inputs`.")
    arguments = _mapped(example, _as_tensor)
    inputs = _named(arguments, "input")
    if not inputs:
        raise UsageError(f"The example inputs hold no tensor; pass what {name}'s forward takes as `inputs`.")

    def fresh() -> tuple[_Flat, tuple[Any, ...]]:
        """A module may change its buffers and its inputs as it runs."""
        return _Flat(_copy_for_inference(module), arguments).eval(), tuple(x.clone() for x in inputs.values())

    with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
        flat, tensors = fresh()
        try:
            outputs = _named(flat.whole_result(*tensors), "output")
        except Exception as error:
            raise UsageError(f"{name} fails on the CPU with these inputs ({_reason(error)}); pass others.") from error
        if not outputs:
            raise UsageError(f"{name} returns no tensor; wrap it in a module that returns those to check.")
        graph, how = _exported(name, fresh, list(inputs), list(outputs))

    notes = [f"Exported by {how}, and held to the module's own outputs on the CPU."]
    if any(part.training for part in module.modules()):
        notes.append("The module is in training mode. A copy of it was checked in evaluation mode.")
    used = {port.name: _as_in_graph(inputs[port.name]) for port in graph.inputs}
    expected = {port.name: _as_in_graph(value) for port, value in zip(graph.outputs, outputs.values(), strict=True)}
    return Export(replace(graph, name=name), used, expected, tuple(notes))


def _as_in_graph(tensor: Any) -> Any:
    """The exporter writes a complex number as a last axis of two real ones."""
    return array_of(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """The module with nothing but tensors going in and coming out, as in an ONNX graph."""

    def __init__(self, module: Any, arguments: Any) -> None:
        super().__init__()
        self.module = module
        self._arguments = _mapped(arguments, lambda leaf: _SLOT if isinstance(leaf, torch.Tensor) else leaf)

    def whole_result(self, *tensors: Any) -> Any:
        waiting = iter(tensors)
        given = _mapped(self._arguments, lambda leaf: next(waiting) if leaf is _SLOT else leaf)
        if isinstance(given, Mapping):
            return self.module(**given)
        return self.module(*given) if type(given) in (list, tuple) else self.module(given)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(tensor for _, tensor in _tensors(self.whole_result(*tensors), ""))


_SLOT = object()  # where a tensor goes


def _exported(
    name: str, fresh: Callable[[], tuple[_Flat, tuple[Any, ...]]], inputs: list[str], outputs: list[str]
) -> tuple[Graph, str]:
    """By PyTorch's default exporter, or else by its older one, which follows a branch on a tensor's value."""
    names = {"input_names": inputs, "output_names": outputs}
    with _quietly():
        try:
            model = torch.onnx.export(*fresh(), dynamo=True, verbose=False, **names).model_proto
            how = "torch.onnx.export"
        except Exception as error:
            first, file = _reason(error), io.BytesIO()
            try:
                flat, tensors = fresh()
                if any(isinstance(part, torch.jit.ScriptModule) for part in flat.modules()):
                    flat = torch.jit.trace(flat, tensors, check_trace=False)  # the exporter cannot enter one by itself
                torch.onnx.export(flat, tensors, file, dynamo=False, **names)
            except Exception as second:
                raise UsageError(
                    f"PyTorch cannot export {name} ({first}; with dynamo=False: {_reason(second)}); "
                    "check a part of it that can be exported."
                ) from error
            model, how = file.getvalue(), f"torch.onnx.export with dynamo=False, since the default failed ({first})"
    return load_model(model), how


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn, log and print at length about what the check is going to settle."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _copy_for_inference(module: Any) -> Any:
    # A tensor that is computed from parameters, as weight_norm leaves one, refuses to be copied.
    held = (value for part in module.modules() for value in vars(part).values() if isinstance(value, torch.Tensor))
    copies = {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in held if not tensor.is_leaf}
    try:
        return copy.deepcopy(module, copies).cpu().eval()
    except Exception as error:
        raise UsageError(
            f"{type(module).__name__} cannot be copied to the CPU ({_reason(error)}); export it, and check the file."
        ) from error


def _as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf.copy())
    return leaf.detach().cpu() if isinstance(leaf, torch.Tensor) else leaf


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """The same nest of containers, with the function applied to what they hold."""
    if isinstance(value, Mapping):
        return {key: _mapped(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_mapped(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _mapped(getattr(value, f.name), function) for f in fields(value) if f.init})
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


def _named(value: Any, root: str) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for path, tensor in _tensors(value, root):
        while path in named:  # keys with dots in them can spell one path twice
            path += "'"
        named[path] = tensor
    return named


def _reason(error: Exception) -> str:
    """The first line of the deepest cause: the exporter wraps it in a page of advice."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return first_line(error)
