"""The user's own operators and Triton kernels, and the references that the user gives them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ulpine.errors import UsageError
from ulpine.ops.aten.reference import REGISTERED
from ulpine.ops.aten.schema import Tensor
from ulpine.targets.pytorch.watch import current_watch

_NAMESPACE = "triton_kernel"


def register(op: Any, reference: Callable[..., Any]) -> None:
    names = op, *(getattr(op, attribute, None) for attribute in ("_qualname", "_qualified_op_name", "_name"))
    name = next((name for name in names if isinstance(name, str)), "").replace("::", ".")
    if not callable(reference) or not ("." in name or hasattr(op, "arg_names")):
        raise UsageError(f'{op!r} is no operator; give it or its name, such as "mylib::blend", and a function.')
    if hasattr(op, "arg_names"):
        REGISTERED[f"{_NAMESPACE}.{_name_of(op)}"] = lambda tensors, launch: launch.call(reference, tensors)
    else:
        REGISTERED[".".join(name.split(".")[:2])] = reference


def _name_of(kernel: Any) -> str:
    """An autotuner holds a kernel, which holds the function."""
    return _name_of(kernel.fn) if hasattr(kernel, "fn") else str(kernel.__name__)


@dataclass(frozen=True, eq=False)
class _Launch:
    """A launch's arguments, with `_HOLE` in place of each tensor."""

    kernel: Callable[..., Any]
    names: Sequence[str]  # of the kernel's parameters; other keywords, such as num_warps, are the launch's own
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def call(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        fresh = iter(tensors)
        args = [next(fresh) if value is _HOLE else value for value in self.args]
        kwargs = {name: next(fresh) if value is _HOLE else value for name, value in self.kwargs.items()}
        return function(*args, **{k: v for k, v in kwargs.items() if function is self.kernel or k in self.names})


_HOLE = object()


class _Kernel:
    """A Triton kernel in the shape of an operator that may overwrite all of its tensors."""

    namespace, tags, is_view = _NAMESPACE, (), False

    def __init__(self, name: str) -> None:
        self.overloadpacket = SimpleNamespace(__name__=name)
        self._schema = torch._C.parse_schema(f"{_NAMESPACE}::kernel(Tensor(a!)[] tensors, Any launch) -> ()")

    def __call__(self, tensors: Sequence[Tensor], launch: _Launch) -> Any:
        return launch.call(launch.kernel, tensors)


_kernel_named = cache(_Kernel)


@contextmanager
def launches_caught() -> Iterator[None]:
    """Triton's launches pass by PyTorch's dispatcher. Dynamo has imported Triton if it is installed."""
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        yield
        return
    launcher = jit.KernelInterface.__getitem__
    jit.KernelInterface.__getitem__ = lambda kernel, grid: partial(_launch, kernel, launcher(kernel, grid))
    try:
        yield
    finally:
        jit.KernelInterface.__getitem__ = launcher


@torch._dynamo.disable  # type: ignore[untyped-decorator]
def _launch(kernel: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (watch := current_watch()) is None:
        return run(*args, **kwargs)

    def held(value: Any) -> Any:
        return _HOLE if isinstance(value, torch.Tensor) else value

    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    launch = _Launch(run, kernel.arg_names, list(map(held, args)), {name: held(x) for name, x in kwargs.items()})
    with _disable_current_modes():
        return watch.handle(_kernel_named(_name_of(kernel)), (tensors, launch), {})
