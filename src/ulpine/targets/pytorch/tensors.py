"""Between PyTorch's tensors and the judge's arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import Array
from ulpine.ops.aten.interpreter import array_of, storage_of
from ulpine.ops.aten.layout import Layout
from ulpine.ops.aten.schema import Tensor, listed, numpy_type, torch_type


def tensors_in(*values: Any) -> list[Tensor]:
    return [x for x in listed(values) if isinstance(x, torch.Tensor)]


def require_plain(tensors: Iterable[Tensor]) -> None:
    for x in tensors:
        if x.layout != torch.strided or x.is_nested:
            raise NoReferenceError(f"{'nested' if x.is_nested else x.layout} tensors are not known")
        if torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python) or not torch._C._has_storage(x):
            raise NoReferenceError(f"tensors of the class {type(x).__name__} are not known")
        numpy_type(x.dtype)


def copy_of(value: Tensor | bool) -> Array:
    return np.array(array_of(value) if isinstance(value, torch.Tensor) else value)


@dataclass(frozen=True, eq=False)
class Memory:
    """A copy of a storage."""

    values: Array  # flat
    device: Any

    def tensor(self) -> Tensor:
        raw = torch.empty(self.values.nbytes, dtype=torch.uint8, device="cpu")
        raw.numpy()[:] = np.ascontiguousarray(self.values).view(np.uint8)
        dtype = torch_type(self.values.dtype)
        return (raw.view(dtype) if self.values.size else raw.to(dtype)).to(self.device, copy=True)


@dataclass(frozen=True, eq=False)
class Frozen:
    """A tensor as it was. Tensors that shared a storage share a `Memory`."""

    memory: Memory
    layout: Layout

    @classmethod
    def like(cls, x: Array, layout: Layout, device: Any) -> Frozen:
        """These values, which may have another shape, laid out in the manner of `layout`."""
        is_repeated = all(
            stride or not np.any(x != x.take([0], axis)) for axis, stride in enumerate(layout.strides) if x.size
        )
        if not is_repeated or layout.overlaps:
            layout = layout.packed(x.shape)
        elif layout.shape != x.shape:
            layout = layout.resized(x.shape)
        layout = replace(layout, offset=layout.offset % _ALIGNMENT)
        return cls(Memory(np.array(layout.memory(x)), device), layout)


_ALIGNMENT = 64  # elements: an offset is kept up to this, since kernels choose their path by it


def frozen(tensors: Iterable[Tensor]) -> list[Frozen]:
    """Of each storage, only the stretch that the tensors reach is copied."""
    tensors, spans = list(tensors), dict[int, tuple[int, int, Tensor]]()
    require_plain(tensors)
    for x in tensors:
        start, end, first = spans.get(storage_of(x), (x.storage_offset(), 0, x))
        if first.dtype != x.dtype or x.is_conj() or x.is_neg():
            raise NoReferenceError("one storage is read as several types")
        spans[storage_of(x)] = min(start, x.storage_offset()), max(end, Layout.of(x).end), x
    memories = {}
    for key, (start, end, x) in spans.items():
        start -= start % _ALIGNMENT
        flat = x.detach().as_strided([max(end - start, 0)], [1], start if end else 0)
        memories[key] = start, Memory(copy_of(flat), x.device)
    return [
        Frozen(memory, replace(Layout.of(x), offset=x.storage_offset() - start))
        for x in tensors
        for start, memory in [memories[storage_of(x)]]
    ]


def thawed(inputs: Iterable[Frozen]) -> list[Tensor]:
    storages: dict[Memory, Tensor] = {}
    tensors = []
    for one in inputs:
        base = storages[one.memory] = storages[one.memory] if one.memory in storages else one.memory.tensor()
        tensors.append(
            base.new_empty(0).set_(base.untyped_storage(), one.layout.offset, one.layout.shape, one.layout.strides)
        )
    return tensors


def random_streams(devices: Iterable[Any]) -> Callable[[], None]:
    """A function that puts the random streams of the CPU and of these devices back to where they are now."""
    cpu = torch.get_rng_state()
    others = {d: torch.get_device_module(d).get_rng_state(d) for d in map(torch.device, devices) if d.type != "cpu"}

    def restore() -> None:
        torch.set_rng_state(cpu)
        for device, state in others.items():
            torch.get_device_module(device).set_rng_state(state, device)

    return restore


@contextmanager
def random_streams_kept(devices: Iterable[Any]) -> Iterator[None]:
    restore = random_streams(devices)
    try:
        yield
    finally:
        restore()
