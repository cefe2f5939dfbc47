"""Runs a graph node by node, as PyTorch runs a module in eager mode."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ulpine.backends.on_torch.reader import Body, Node, read_model, torch_type
from ulpine.backends.on_torch.rule import RULES, require


class Interpreter:
    """`flags` are settings under `torch.backends`, which hold only during a run."""

    def __init__(self, path: str, device: str, flags: Mapping[str, bool]) -> None:
        self._body = read_model(Path(path), device)
        self._device, self._flags = device, flags
        missing = sorted({node.op for node in _all_nodes(self._body)} - RULES.keys())
        require(not missing, f"the torch backend has no rule for {', '.join(missing)}")

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Outputs on the CPU: tensors, or lists of them."""
        with torch.no_grad(), flags_set(self._flags):
            scope = {name: self._tensor(value, self._body.inputs.get(name, 0)) for name, value in feed.items()}
            return dict(zip(self._body.outputs, map(_on_cpu, _run_body(self._body, scope, {})), strict=True))

    def _tensor(self, value: Any, declared: int) -> Any:
        if isinstance(value, list):
            return [self._tensor(element, 0) for element in value]
        value = np.asarray(value)
        require(value.dtype.kind not in "OSU", "inputs that are not numbers")
        if value.dtype.name == "bfloat16":
            return torch.from_numpy(value.astype(np.float32)).bfloat16().to(self._device)
        require(value.dtype.isbuiltin != 2, f"tensors of {value.dtype.name}")
        return torch.from_numpy(value.copy()).to(self._device, torch_type(declared) if declared else None)


@contextmanager
def flags_set(flags: Mapping[str, bool]) -> Iterator[None]:
    with ExitStack() as restore:
        for path, value in flags.items():
            for holder, name, setting in _settings(path, value):
                if (earlier := getattr(holder, name)) != setting:
                    restore.callback(_restore, holder, name, earlier)
                    setattr(holder, name, setting)
        yield


def is_set(path: str) -> bool:
    return any(getattr(holder, name, False) == setting for holder, name, setting in _settings(path, True))


def _settings(path: str, value: bool) -> list[tuple[Any, str, Any]]:
    """From PyTorch 2.9 on, `allow_tf32` raises once a program has set `fp32_precision`, so that takes its place."""
    *parents, name = path.split(".")
    holder = reduce(getattr, parents, torch.backends)
    if name != "allow_tf32" or not hasattr(torch.backends, "fp32_precision"):
        return [(holder, name, value)]
    holders = [holder.conv, holder.rnn] if parents == ["cudnn"] else [holder]
    return [(each, "fp32_precision", "tf32" if value else "ieee") for each in holders]


def _restore(holder: Any, name: str, earlier: Any) -> None:
    if name == "fp32_precision":  # it reads as its parent's while it is "none", and should then go on following that
        holder.fp32_precision = "none"
    if getattr(holder, name) != earlier:
        setattr(holder, name, earlier)


def _run_body(body: Body, own: dict[str, Any], outer: Mapping[str, Any]) -> list[Any]:
    """Each tensor is dropped after its last use."""
    scope = ChainMap(own, body.weights, dict(outer))
    last_reader = {name: node for node in body.nodes for inner in _with_inner(node) for name in inner.inputs}
    kept = {*body.outputs, *(name for node in _all_nodes(body) for inner in _bodies(node) for name in inner.outputs)}
    for node in body.nodes:
        own.update(zip(node.outputs, _apply(node, scope), strict=False))
        for name in node.inputs:
            if last_reader[name] is node and name not in kept:
                own.pop(name, None)
    return [scope[name] for name in body.outputs]


def _apply(node: Node, scope: Mapping[str, Any]) -> tuple[Any, ...]:
    """A rule is handed each body as a function from its inputs to its outputs."""

    def call(body: Body, *inputs: Any) -> list[Any]:
        return _run_body(body, dict(zip(body.inputs, inputs, strict=False)), scope)

    bodies = {name: partial(call, value) for name, value in node.attrs.items() if isinstance(value, Body)}
    operands = [scope[name] if name else None for name in node.inputs]
    subject = f"{node.op} (node {node.name or node.outputs[0]})"
    try:
        result = RULES[node.op](replace(node, attrs=node.attrs | bodies), *operands)
        results = result if isinstance(result, tuple) else (result,)
        require(not any(node.outputs[len(results) :]), f"{len(node.outputs)} outputs")
    except Exception as error:
        # Older releases of PyTorch tell of a missing kernel in words alone.
        is_missing = isinstance(error, NotImplementedError) or "not implemented for" in str(error)
        raise (NotImplementedError if is_missing else RuntimeError)(f"{subject}: {error}") from error
    return results


def _bodies(node: Node) -> list[Body]:
    return [value for value in node.attrs.values() if isinstance(value, Body)]


def _with_inner(node: Node) -> list[Node]:
    return [node, *(inner for body in _bodies(node) for inner in _all_nodes(body))]


def _all_nodes(body: Body) -> list[Node]:
    return [inner for node in body.nodes for inner in _with_inner(node)]


def _on_cpu(value: Any) -> Any:
    return [_on_cpu(element) for element in value] if isinstance(value, list) else value.cpu().contiguous()
