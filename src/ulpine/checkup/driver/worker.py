"""The job of the process that touches the driver, so that the doctor survives its crashes."""

from __future__ import annotations

from pathlib import Path
from typing import IO, Any

from ulpine.backends.endings import as_ulpine_error
from ulpine.backends.frames import read_frames, write_frame
from ulpine.backends.spec import parse
from ulpine.backends.wire import decode, encode
from ulpine.engine.gpu.device import adapters, device
from ulpine.errors import BackendError


def list_adapters(spec: str, scratch: Path, requests: IO[bytes], replies: IO[bytes]) -> None:
    """Replies with plain dictionaries, so that the other side need not import wgpu to read them."""
    write_frame(replies, encode([vars(adapter) for adapter in adapters()], scratch))


def serve(spec: str, scratch: Path, requests: IO[bytes], replies: IO[bytes]) -> None:
    """Replies to each kernel with what it left in its buffer, or with the error."""
    for request in read_frames(requests):
        features, *kernel = decode(request)
        try:
            reply = run_kernel(_device_with(int(parse(spec).device or 0), features), *kernel)
        except Exception as error:
            reply = as_ulpine_error(error)
        write_frame(replies, encode(reply, scratch))


def _device_with(index: int, features: list[str]) -> Any:
    handle = device(index).handle
    if lacking := set(features) - handle.adapter.features:
        raise BackendError(f"the feature {', '.join(lacking)} is not supported")
    return handle.adapter.request_device_sync(required_features=features) if features else handle


def run_kernel(device: Any, source: str, data: Any, workgroups: int) -> Any:
    """Runs `main` on one buffer, with the compiler's bounds checks."""
    import numpy as np

    stage = {"module": device.create_shader_module(code=source), "entry_point": "main"}
    pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
    buffer = device.create_buffer_with_data(data=data, usage="STORAGE|COPY_SRC")
    entries = [{"binding": 0, "resource": {"buffer": buffer}}]
    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries))
    compute.dispatch_workgroups(workgroups)
    compute.end()
    device.queue.submit([encoder.finish()])
    return np.frombuffer(device.queue.read_buffer(buffer), data.dtype)
