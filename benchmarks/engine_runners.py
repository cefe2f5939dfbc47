"""The contestants of the engine's benchmark. Each is a function from NumPy arrays to a NumPy array."""

from __future__ import annotations

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Feed = dict[str, np.ndarray]
Run = Callable[[Feed], np.ndarray]
_WARM_UP_SECONDS = 0.7  # an idle GPU takes a moment to raise its clock
_RUNS = 30


def milliseconds(run: Run, feed: Feed) -> float:
    """The median time of a run."""
    started = time.perf_counter()
    while time.perf_counter() - started < _WARM_UP_SECONDS:
        run(feed)
    times = []
    for _ in range(_RUNS):
        started = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def error(got: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, as a share of the largest element."""
    return float(np.abs(got - expected).max() / np.abs(expected).max())


def gpu_mebibytes() -> int | None:
    """The memory in use on the first NVIDIA GPU; None on other hardware."""
    try:
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return int(subprocess.check_output(query))
    except FileNotFoundError:
        return None


def engine_opener() -> Callable[..., Run]:
    import ulpine.engine.session  # noqa: F401  # imports are not timed, here or for the peer
    from ulpine import Session

    def open_(path: Path, tune: bool = False) -> Run:
        session = Session(path, on="wgpu,tune=on" if tune else "wgpu")

        def run(feed: Feed) -> np.ndarray:
            output = session.run(feed)["output"]
            if session.on_cpu:
                raise RuntimeError(f"{session.on_cpu} ran on the host")
            return output

        return run

    return open_


@cache
def _peer_device() -> object:
    """This starts the GPU's driver, as the engine's first session does, so it counts towards the first result."""
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as plugin

    ort.set_default_logger_severity(3)
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next(device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name())


def peer_session(path: Path, options: dict[str, str]) -> object:
    import onnxruntime as ort

    settings = ort.SessionOptions()
    settings.add_provider_for_devices([_peer_device()], options)
    return ort.InferenceSession(path, settings, enable_fallback=False)


def peer_opener() -> Callable[..., Run]:
    import onnxruntime as ort
    import onnxruntime_ep_webgpu  # noqa: F401

    def open_(path: Path, captured: np.ndarray | None = None) -> Run:
        """With an array like the output as `captured`, the graph is captured and validation is turned off."""
        capturing = {"enableGraphCapture": "1", "validationMode": "disabled", "enableInt64": "1"}
        session = peer_session(path, {} if captured is None else capturing)
        if captured is None:
            return lambda feed: session.run(None, feed)[0]
        binding, on_device = session.io_binding(), {}

        def allocate(like: np.ndarray) -> ort.OrtValue:
            return ort.OrtValue.ortvalue_from_shape_and_type(like.shape, like.dtype.type, "webgpu", 0)

        binding.bind_ortvalue_output("output", allocate(captured))

        def run(feed: Feed) -> np.ndarray:
            for name, value in feed.items():
                if name not in on_device:
                    on_device[name] = allocate(value)
                    binding.bind_ortvalue_input(name, on_device[name])
                on_device[name].update_inplace(value)
            session.run_with_iobinding(binding)
            return binding.copy_outputs_to_cpu()[0]

        return run

    return open_


def torch_runner(module: Callable[..., object]) -> Run:
    """Eager PyTorch on CUDA, with TF32 off and cuDNN's own tuning on."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    module = module.eval().cuda()

    @torch.inference_mode()
    def run(feed: Feed) -> np.ndarray:
        return module(*(torch.from_numpy(value).cuda() for value in feed.values())).cpu().numpy()

    return run
