"""Providers of ONNX Runtime that need other hardware, on a stand-in that records what it is asked."""

import subprocess
import sys

import pytest

from ulpine.backends.adapters import adapter_for
from ulpine.backends.spec import parse

# Like the real one, it lists CUDA whether or not it can load it, and then goes on without it.
STAND_IN = """
import os
from types import SimpleNamespace as Thing

loaded, devices = [], []
disable_telemetry_events = lambda: None
get_available_providers = lambda: [f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU")]
get_ep_devices = lambda: devices
preload_dlls = lambda: "NO_GPU" in os.environ or loaded.append(True)

def register_execution_provider_library(name, path):
    if "NO_GPU" not in os.environ:
        devices.extend(Thing(ep_name=name, device=Thing(type=Thing(name=kind))) for kind in ("CPU", "NPU"))

class SessionOptions:
    plugins = ()

    def add_provider_for_devices(self, found, options):
        self.plugins = [(found[0].ep_name, found[0].device.type.name)]

class InferenceSession:
    def __init__(self, path, settings, providers=(), enable_fallback=True):
        self.providers = settings.plugins or (providers if loaded else [])
    disable_fallback = lambda self: None
    get_providers = lambda self: [name for name, _ in self.providers]
    get_outputs = lambda self: [Thing(name="y")]
    run = lambda self, names, feed: [self.providers]
"""


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Runs a backend's repro script."""
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime" / "__init__.py").write_text(STAND_IN)
    (tmp_path / "onnxruntime" / "datasets.py").write_text("get_example = str")
    for module, name in {"onnxruntime_qnn": "QNN", "onnxruntime_ep_nv_tensorrt_rtx": "RTX"}.items():
        (tmp_path / f"{module}.py").write_text(f"get_ep_name = get_library_path = lambda: {name!r}")
    monkeypatch.syspath_prepend(tmp_path)

    def run(spec):
        script = adapter_for(parse(spec)).script() + "\nprint(run('model.onnx', {})['y'])"
        return subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("device", "providers"),
    [
        ("cuda", [("CUDAExecutionProvider", {})]),
        (
            "tensorrt,device_id=1,trt_fp16_enable=True,use_tf32=0",
            [
                ("TensorrtExecutionProvider", {"device_id": "1", "trt_fp16_enable": "True"}),
                ("CUDAExecutionProvider", {"device_id": "1", "use_tf32": "0"}),
            ],
        ),
        ("qnn", [("QNN", "NPU")]),
        ("nv_tensorrt_rtx", [("RTX", "NPU")]),
        ("NvTensorRTRTXExecutionProvider", [("RTX", "NPU")]),
    ],
)
def test_a_script_starts_its_provider_or_says_that_it_tested_nothing(scripted, monkeypatch, device, providers):
    assert scripted(f"onnxruntime:{device}").stdout.strip() == str(providers)
    monkeypatch.setenv("NO_GPU", "1")
    failed = scripted(f"onnxruntime:{device}")
    assert (failed.returncode, "nothing was tested" in failed.stdout) == (2, True)


@pytest.mark.parametrize(
    ("release", "requirements"),
    [
        ("1.22.0:cuda", ["onnxruntime-gpu", "onnxruntime-gpu[cuda,cudnn]"]),
        ("1.18.1:tensorrt", ["onnxruntime-gpu", "numpy<2"]),
        ("1.22.0:dml", ["onnxruntime-directml"]),
        ("1.22.0:openvino", ["onnxruntime-openvino"]),
        ("1.22.0:qnn", ["onnxruntime-qnn"]),
        ("2.1.0:qnn", ["onnxruntime-qnn", "onnxruntime"]),
        ("0.5.0:nvtensorrtrtx", ["onnxruntime-ep-nv-tensorrt-rtx", "onnxruntime"]),
        ("1.22.0:coreml", ["onnxruntime"]),
    ],
)
def test_a_release_is_one_of_the_package_that_has_the_provider(release, requirements):
    adapter = adapter_for(parse(f"onnxruntime@{release}"))
    assert [*adapter.packages(), *adapter.companions()[2:]] == requirements


@pytest.mark.parametrize(
    ("device", "first"),
    [
        ("coreml", "coreml,ModelFormat=MLProgram"),
        ("coreml,ModelFormat=MLProgram", "coreml,ModelFormat=MLProgram,MLComputeUnits=CPUOnly"),
        ("tensorrt,trt_fp16_enable=True", "tensorrt,trt_fp16_enable=False"),
        ("tensorrt,trt_fp16_enable=False", "tensorrt,trt_fp16_enable=False,use_tf32=0"),
    ],
)
def test_the_first_remedy_restores_precision(device, first):
    assert adapter_for(parse(f"onnxruntime:{device}")).remedies()[0].spec == f"onnxruntime:{first}"
