"""Adapters, and what a process keeps on each device: compiled kernels and weights."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any
from weakref import WeakSet, WeakValueDictionary, finalize

import numpy as np
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from ulpine.engine.gpu import native
from ulpine.engine.gpu.native import Handle
from ulpine.engine.plan import ALIGNMENT, PADDING, Binding, Buffer, Dispatch, Target, fill, naming
from ulpine.errors import BackendError, UsageError
from ulpine.numerics.formats import Array

WORKING = "STORAGE|COPY_SRC|COPY_DST"
# wgpu takes memory from the driver in blocks: first 128 MiB for the device and 64 MiB for staging, then larger ones.
# A buffer beyond those sizes gets exactly what it needs.
_FIRST_ARENA = 100 << 20
_STAGED = 24 << 20
_KEPT_KERNELS = 512  # for later plans; a plan holds its own. A software driver takes megabytes for each.
_PREFERENCE = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_FEATURES = ("shader-f16", "shader-int64", "timestamp-query")
# WebGPU does not tell how large a GPU is. These are the sizes of a large one of each class.
_CORES = {"DiscreteGPU": 128, "IntegratedGPU": 16, "CPU": 4}


@dataclass(frozen=True)
class AdapterInfo:
    index: int
    name: str
    driver: str
    api: str
    software: bool


@cache
def _adapters() -> list[Handle]:
    if not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        os.environ.setdefault("NODEVICE_SELECT", "1")  # or Mesa looks for a display, and complains on the terminal
    # OpenGL is left out: it lacks features that the engine needs, and probing it is slow and prints errors.
    with suppress(RuntimeError):  # the program has used wgpu already
        set_instance_extras(backends=["Vulkan", "Metal", "DX12"], flags=["Empty"])
    found = [adapter for adapter in wgpu.gpu.enumerate_adapters_sync() if adapter.info["backend_type"] != "OpenGL"]
    return sorted(found, key=lambda adapter: _PREFERENCE.index(adapter.info["adapter_type"]))


def adapters() -> list[AdapterInfo]:
    """The best first: hardware before software."""
    infos = (adapter.info for adapter in _adapters())
    return [
        AdapterInfo(index, info["device"], info["description"], info["backend_type"], info["adapter_type"] == "CPU")
        for index, info in enumerate(infos)
    ]


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Turns wgpu's failures into an error that names `subject`."""
    try:
        yield
    except (wgpu.GPUError, MemoryError) as error:
        raise BackendError(f"{subject}: {str(error).strip()}") from error


class Allocations:
    """Buffers that are destroyed when this is dropped. Commands recorded and never submitted would keep them."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def buffer(self, nbytes: int, usage: str, mapped: bool = False) -> Handle:
        made = self._device.buffer(nbytes, usage, mapped)
        finalize(self, made.destroy).atexit = False
        return made


class Working:
    """A buffer for tensors that live no longer than a run."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self._owner = Allocations(device)
        self.buffer, self.nbytes = self._owner.buffer(nbytes, WORKING), nbytes


class Pool:
    """Working memory that plans share. They run one at a time, and leave nothing in it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: WeakSet[Working] = WeakSet()  # each lives as long as some plan holds it

    def take(self, needs: Sequence[Buffer]) -> dict[Buffer, Working]:
        """A buffer of its own for each need."""
        free, taken = set(self._buffers), {}
        is_growing = bool(free)  # then sizes are rounded up, to serve the next shapes as well
        for need in sorted(needs, key=lambda need: -need.nbytes):
            fitting = [working for working in free if working.nbytes >= need.nbytes]
            taken[need] = min(fitting, key=lambda working: working.nbytes) if fitting else self._add(need, is_growing)
            free.discard(taken[need])
        return taken

    def _add(self, need: Buffer, generously: bool) -> Working:
        rounded = min(1 << (need.nbytes - 1).bit_length(), self._device.target.binding_bytes // PADDING * PADDING)
        nbytes = max(rounded, need.nbytes) if generously else need.nbytes
        with blaming(f"{naming([need.node])}: {nbytes:,} bytes could not be allocated"):
            working = Working(self._device, nbytes)
        self._buffers.add(working)
        return working


@dataclass(eq=False)
class Resident:
    """A constant on the device, for as long as some plan holds this."""

    source: Buffer  # keeps the array alive, and with it the address by which it is found
    buffer: Handle = None
    offset: int = 0
    arena: Allocations | None = None  # shared with the other constants in its buffer


class Device:
    def __init__(self, index: int) -> None:
        adapter = _adapters()[index]
        self.info = adapters()[index]
        self.features = [feature for feature in _FEATURES if feature in adapter.features]
        limits = adapter.limits
        self.target = Target(
            storage_buffers=min(limits["max-storage-buffers-per-shader-stage"], 24),
            binding_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]),
            shared_bytes=limits["max-compute-workgroup-storage-size"],
            workgroups=min(limits["max-compute-workgroups-per-dimension"], Target.workgroups),
            float16="shader-f16" in self.features,
            int64="shader-int64" in self.features,
            component_stores=self.info.api == "Vulkan",
            software=self.info.software,
            cores=_CORES.get(adapter.info["adapter_type"], Target.cores),
        )
        self.lock = threading.RLock()  # for running: buffers are mapped for a whole device at once
        self.workers = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "ulpine")  # wgpu and NumPy release the GIL
        # Opening a device takes a driver about as long as it takes to write a model's kernels.
        self._opening = self.workers.submit(adapter.request_device_sync, required_features=self.features)
        self._layouts: dict[tuple[str, ...], tuple[Handle, Handle]] = {}
        self._pipelines: dict[tuple[str, bool], Future[Handle]] = {}
        self._residents: WeakValueDictionary[tuple[Any, ...], Resident] = WeakValueDictionary()

    @cached_property
    def handle(self) -> Handle:
        try:
            return self._opening.result()
        except RuntimeError as error:
            raise BackendError(f"{self.info.name} could not be opened: {error}") from error

    def buffer(self, nbytes: int, usage: str, mapped: bool = False) -> Handle:
        return self.handle.create_buffer(size=nbytes, usage=usage, mapped_at_creation=mapped)

    def layout(self, bindings: Sequence[Binding]) -> tuple[Handle, Handle]:
        """The layouts of the bind group and of the pipeline."""
        kinds = tuple(binding.kind for binding in bindings)
        if kinds not in self._layouts:
            entries = [{"binding": n, "visibility": "COMPUTE", "buffer": {"type": k}} for n, k in enumerate(kinds)]
            group = self.handle.create_bind_group_layout(entries=entries)
            self._layouts.setdefault(kinds, (group, self.handle.create_pipeline_layout(bind_group_layouts=[group])))
        return self._layouts[kinds]

    def pipeline(self, dispatch: Dispatch, checked: bool) -> Future[Handle]:
        """Starts compiling the kernel, unless that has been done."""

        def compile_() -> Handle:
            layout = self.layout(dispatch.bindings)[1]
            if checked:
                module = self.handle.create_shader_module(code=dispatch.source)
            else:
                module = native.unchecked_module(self.handle, dispatch.source)
            return self.handle.create_compute_pipeline(layout=layout, compute={"module": module, "entry_point": "main"})

        key = dispatch.source, checked
        future = self._pipelines.pop(key, None) or self.workers.submit(compile_)
        self._pipelines[key] = future  # now the most recently used
        for stale in list(self._pipelines)[:-_KEPT_KERNELS] if len(self._pipelines) > _KEPT_KERNELS else ():
            self._pipelines.pop(stale, None)
        return future

    def finish_compiling(self) -> None:
        wait(list(self._pipelines.values()))

    def upload(self, constants: Sequence[Buffer]) -> list[Resident]:
        """Puts the constants on the device. An array that is there already, for any plan, is shared."""
        residents = []
        fresh: dict[tuple[Any, ...], Resident] = {}
        for constant in constants:
            value = constant.contents
            assert value is not None
            key = (value.ctypes.data, value.shape, value.strides, value.dtype, constant.stored)
            residents.append(self._residents.get(key) or fresh.setdefault(key, Resident(constant)))
        if fresh:
            self._place(list(fresh.values()))
            self._write(list(fresh.values()))
            self._residents.update(fresh)
        return residents

    def _place(self, residents: Sequence[Resident]) -> None:
        """Puts the constants side by side in a few buffers, because each buffer costs time in every submission."""
        arenas: list[list[Resident]] = []
        used = room = 0
        for resident in residents:
            if used + resident.source.nbytes > room:
                used, room = 0, self.target.binding_bytes if arenas else _FIRST_ARENA
                arenas.append([])
            resident.offset = used
            used += -(-resident.source.nbytes // ALIGNMENT) * ALIGNMENT
            arenas[-1].append(resident)
        for arena in arenas:
            nbytes = arena[-1].offset + arena[-1].source.nbytes
            with blaming(f"{naming([arena[0].source.node])}: {nbytes:,} bytes for weights could not be allocated"):
                owner = Allocations(self)
                buffer = owner.buffer(nbytes, "STORAGE|COPY_DST")
            for resident in arena:
                resident.buffer, resident.arena = buffer, owner

    def _write(self, residents: Sequence[Resident]) -> None:
        staged = 0
        for resident, data in zip(residents, self.workers.map(_bytes_of, residents), strict=True):
            with blaming(f"{naming([resident.source.node])}: its weights could not be stored"):
                for start in range(0, data.size, _STAGED):
                    piece = data[start : start + _STAGED]
                    if staged + piece.size > _STAGED:
                        self._flush()
                        staged = 0
                    self.handle.queue.write_buffer(resident.buffer, resident.offset + start, piece)
                    staged += piece.size

    def _flush(self) -> None:
        """Waits for all writes, which frees the memory in which they were staged."""
        with self.lock:
            native.submit(self.handle, native.record(self.handle))
            native.map_all(self.handle)


def _bytes_of(resident: Resident) -> Array:
    value, stored = resident.source.contents, resident.source.stored
    assert value is not None and stored is not None
    if value.dtype == stored and value.flags.c_contiguous and value.nbytes % 4 == 0:
        return value.reshape(-1).view(np.uint8)
    data = np.zeros(resident.source.nbytes, np.uint8)
    fill(data, value, stored, naming([resident.source.node]))
    return data


@cache
def _open(index: int) -> Device:
    return Device(index)


def device(index: int | None) -> Device:
    """The process's one device on an adapter; by default on the best."""
    count = len(_adapters())
    if not count:
        raise UsageError(
            "wgpu found no Vulkan, Metal or DirectX 12 adapter: install a GPU driver, "
            "or a software one such as Debian's mesa-vulkan-drivers."
        )
    if index is not None and not 0 <= index < count:
        choices = ", ".join(f"{info.index} ({info.name})" for info in adapters())
        raise UsageError(f"There is no wgpu adapter {index}: choose from {choices}.")
    return _open(index or 0)
