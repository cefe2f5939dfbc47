"""Every use of wgpu's private C interface, which is why the package's minor version is bound.

The public calls cannot turn off the compiler's bounds checks, wait on a helper thread, and take several times as long
to record a dispatch.
"""

from __future__ import annotations

import copy
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

from ulpine.numerics.formats import Array

Handle = Any  # one of wgpu's objects
Step = tuple[Any, Any, int, int]  # a dispatch: the raw pipeline and bind group, and the workgroups in x and y
Copy = tuple[Handle, Handle, int]  # from, to, bytes
Move = tuple[Handle, Handle, int, int, int]  # a copy, and its offsets in the two buffers
_mapping_failures: list[int] = []
_loss = threading.local()


def _hasten_type_names() -> None:
    """For each type name that it meets, cffi parses all of wgpu's 400 typedefs again: 0.7 s before a first result.

    This shows its parser only those that the name mentions. A cffi that is built otherwise is left as it is.
    """
    parser: Any = getattr(ffi, "_parser", None)
    if not hasattr(parser, "_declarations") or not hasattr(parser, "parse_type"):
        return

    def parse_type(name: str) -> Any:
        words, narrow = set(re.findall(r"\w+", name)), copy.copy(parser)
        narrow._declarations = {key: entry for key, entry in parser._declarations.items() if key.split()[-1] in words}
        return type(parser).parse_type(narrow, name)

    parser.parse_type = parse_type


def _watch_for_loss() -> None:
    """wgpu raises nothing for a lost device. It only logs that, on the thread whose call met the loss."""
    log = _api.error_handler.log_error

    def log_error(message: str) -> None:
        if message.startswith("The WGPU device was lost"):
            _loss.reported = True
        log(message)

    _api.error_handler.log_error = log_error


_hasten_type_names()
_watch_for_loss()


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")  # type: ignore[untyped-decorator]
def _mapped(status: int, *_: object) -> None:
    if status != lib.WGPUMapAsyncStatus_Success:
        _mapping_failures.append(status)


_ON_MAPPED = ffi.new(
    "WGPUBufferMapCallbackInfo *", {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": _mapped}
)


@contextmanager
def _errors() -> Iterator[None]:
    """Raises what the raw calls inside report through the device's callback."""
    _api.error_handler.capture("ulpine")
    try:
        yield
    finally:
        failure = _api.error_handler.release("ulpine")
    if failure:
        raise wgpu.GPUError(failure[1])


def unchecked_module(device: Handle, source: str) -> Handle:
    """A shader without bounds checks or loop counters; with them, if this build of wgpu cannot leave them out."""
    if not hasattr(lib, "wgpuDeviceCreateShaderModuleTrusted"):
        return device.create_shader_module(code=source)
    text = ffi.new("char[]", source.encode())
    code = {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": {"data": text, "length": len(text) - 1}}
    wgsl = ffi.new("WGPUShaderSourceWGSL *", code)
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.cast("WGPUChainedStruct *", wgsl)})
    with _errors():
        return _api.GPUShaderModule(
            "", lib.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0), device
        )


def bind_group(device: Handle, layout: Handle, ranges: Sequence[tuple[Handle, int, int]]) -> Handle:
    """Binds (buffer, offset, size) for each number in turn."""
    listed = [
        {"binding": n, "buffer": b._internal, "offset": at, "size": size} for n, (b, at, size) in enumerate(ranges)
    ]
    entries = ffi.new("WGPUBindGroupEntry[]", listed)
    fields = {"layout": layout._internal, "entryCount": len(ranges), "entries": entries}
    with _errors():
        made = lib.wgpuDeviceCreateBindGroup(device._internal, ffi.new("WGPUBindGroupDescriptor *", fields))
    return _api.GPUBindGroup("", made, device)


def step(pipeline: Handle, group: Handle, workgroups: tuple[int, int]) -> Step:
    """The caller keeps the pipeline and the bind group alive."""
    return pipeline._internal, group._internal, *workgroups


def record(
    device: Handle,
    steps: Sequence[Step] = (),
    before: Sequence[Copy | Move] = (),
    after: Sequence[Copy | Move] = (),
    clock: Handle = None,
) -> Handle:
    """A command buffer, good for one submission. With a query set as `clock`, each step's start and end are stamped."""
    null = ffi.NULL
    set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    with _errors():
        encoder = lib.wgpuDeviceCreateCommandEncoder(device._internal, null)
        _copy(encoder, before)
        for number, part in enumerate([steps] if clock is None else [[one] for one in steps]):
            descriptor = ffi.new("WGPUComputePassDescriptor *")
            if clock is not None:
                stamps = ffi.new("WGPUPassTimestampWrites *", [null, clock._internal, 2 * number, 2 * number + 1])
                descriptor.timestampWrites = stamps
            compute = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
            for pipeline, group, x, y in part:
                set_pipeline(compute, pipeline)
                set_group(compute, 0, group, 0, null)
                dispatch(compute, x, y, 1)
            lib.wgpuComputePassEncoderEnd(compute)
            lib.wgpuComputePassEncoderRelease(compute)
        _copy(encoder, after)
        commands = _api.GPUCommandBuffer("", lib.wgpuCommandEncoderFinish(encoder, null), device)
        lib.wgpuCommandEncoderRelease(encoder)
    return commands


def _copy(encoder: Any, copies: Sequence[Copy | Move]) -> None:
    for source, sink, nbytes, *offsets in copies:
        start, place = offsets or (0, 0)
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source._internal, start, sink._internal, place, nbytes)


def require_alive(device: Handle) -> None:
    """Making an encoder on a lost device reports the loss, where submitting, waiting or mapping aborts the process."""
    _loss.reported = False
    lib.wgpuCommandEncoderRelease(lib.wgpuDeviceCreateCommandEncoder(device._internal, ffi.NULL))
    if _loss.reported:
        raise wgpu.GPUError("the device was lost; start the process again")


def submit(device: Handle, commands: Handle) -> None:
    require_alive(device)
    with _errors():
        lib.wgpuQueueSubmit(device.queue._internal, 1, [commands._internal])


def map_all(device: Handle, writable: Sequence[Handle] = (), readable: Sequence[Handle] = ()) -> None:
    """Waits for the work that was submitted, and maps the buffers."""
    with _errors():
        for mode, buffers in ((lib.WGPUMapMode_Write, writable), (lib.WGPUMapMode_Read, readable)):
            for buffer in buffers:
                lib.wgpuBufferMapAsync(buffer._internal, mode, 0, buffer.size, _ON_MAPPED[0])
        lib.wgpuDevicePoll(device._internal, True, ffi.NULL)
    if _mapping_failures:
        _mapping_failures.clear()
        raise wgpu.GPUError("the device was lost")
    require_alive(device)  # a loss that the wait has brought to light has destroyed the buffers


def mapped(buffer: Handle) -> Array:
    """The bytes of a mapped buffer. The array must not be touched once the buffer is unmapped."""
    pointer = lib.wgpuBufferGetMappedRange(buffer._internal, 0, buffer.size)
    return np.frombuffer(ffi.buffer(pointer, buffer.size), np.uint8)


def unmap(buffer: Handle) -> None:
    with _errors():
        lib.wgpuBufferUnmap(buffer._internal)


def seconds_per_tick(device: Handle) -> float:
    return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal)) * 1e-9
