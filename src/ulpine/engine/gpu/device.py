"""Adapters, and the one device that a process opens on each, with its compiled kernels."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from ulpine.engine.gpu import native
from ulpine.engine.gpu.native import Handle
from ulpine.engine.plan import Binding, Dispatch, Target
from ulpine.errors import BackendError, UsageError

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


_first_user = cache(os.getpid)


def require_unforked() -> None:
    """A forked child inherits the driver's locks and none of its threads, so its first call would wait for ever."""
    if _first_user() != os.getpid():
        raise BackendError(
            "wgpu cannot be used in a process that was forked after its parent had used it; "
            'start the process with multiprocessing.get_context("spawn")'
        )


def _adapters() -> list[Handle]:
    require_unforked()
    return _enumerate()


@cache
def _enumerate() -> list[Handle]:
    if not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        os.environ.setdefault("NODEVICE_SELECT", "1")  # or Mesa looks for a display, and complains on the terminal
    # OpenGL is left out: it lacks features that the engine needs, and probing it is slow and prints errors.
    with suppress(RuntimeError):  # the program has used wgpu already
        # "Undefined" leaves DirectX 12's shader compiler to wgpu. Its Python binding would insist on the old FXC.
        set_instance_extras(backends=["Vulkan", "Metal", "DX12"], flags=["Empty"], dx12_compiler="Undefined")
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

    @cached_property
    def handle(self) -> Handle:
        try:
            return self._opening.result()
        except RuntimeError as error:
            raise BackendError(f"{self.info.name} could not be opened: {error}") from error

    @contextmanager
    def using(self, subject: str) -> Iterator[None]:
        """Brackets work that submits, waits or maps. On a lost device those calls abort the process."""
        require_unforked()
        with self.lock, blaming(subject):
            native.require_alive(self.handle)
            yield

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
        if len(self._pipelines) > _KEPT_KERNELS:
            self._pipelines.pop(list(self._pipelines)[0], None)  # noqa: RUF015 (another thread may be adding one)
        return future

    def finish_compiling(self) -> None:
        wait(list(self._pipelines.values()))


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
