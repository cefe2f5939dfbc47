"""One file for each runtime. Adding a runtime is a subclass of `Adapter` and a line in `ADAPTERS`."""

from __future__ import annotations

from importlib.util import find_spec
from inspect import isabstract

from ulpine.backends.adapters.base import Adapter
from ulpine.backends.adapters.browser import Browser
from ulpine.backends.adapters.burn import Burn
from ulpine.backends.adapters.command import Command
from ulpine.backends.adapters.engine import Wgpu
from ulpine.backends.adapters.ort import OnnxRuntime
from ulpine.backends.adapters.ort_web import OnnxRuntimeWeb
from ulpine.backends.adapters.ov import OpenVino
from ulpine.backends.adapters.pytorch import Torch
from ulpine.backends.adapters.reference import Numpy
from ulpine.backends.spec import Spec
from ulpine.errors import UsageError

ADAPTERS: dict[str, type[Adapter]] = {
    "numpy": Numpy,
    "wgpu": Wgpu,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "torch": Torch,
    "browser": Browser,
    "onnxruntime-web": OnnxRuntimeWeb,
    "burn": Burn,
    "command": Command,
}
_THROUGH_A_RUNTIME = (
    "a device is reached through a runtime, as in wgpu, onnxruntime:cuda or torch:mps, "
    "and `ulpine doctor --only devices` lists yours"
)
# What people type first, and what to tell them.
_MISNOMERS = {
    **dict.fromkeys(("cpu", "gpu", "cuda", "metal", "mps", "vulkan", "webgpu", "rocm"), _THROUGH_A_RUNTIME),
    **dict.fromkeys(("ort", "onnx"), "write onnxruntime"),
    "pytorch": "write torch",
    "ggml": "ggml runs GGUF models in `check`, and has its own cases in `doctor`",
    **dict.fromkeys(("llama.cpp", "llamacpp", "llama"), "write ggml"),
}


def adapter_for(spec: Spec) -> Adapter:
    """Checks all that can be checked without importing the runtime."""
    adapter = (ADAPTERS.get(spec.name) or _added_by_a_package(spec.name))(spec)
    # The environment of a release would lack the package that holds an added adapter.
    if spec.version and not (spec.name in ADAPTERS and (adapter.packages() or adapter.fetches_releases)):
        raise UsageError(
            f"{spec.name} has no releases to choose from; name onnxruntime, onnxruntime-web, openvino, torch, "
            "wgpu or burn."
        )
    return adapter


def _added_by_a_package(name: str) -> type[Adapter]:
    """Other packages are looked at only for a name that is not Ulpine's, so they can neither slow nor replace one."""
    from importlib.metadata import entry_points

    entries = {entry.name.lower(): entry for entry in entry_points(group="ulpine.backends")}
    if name not in entries:
        remedy = _MISNOMERS.get(name) or f"choose from {', '.join([*ADAPTERS, *entries])}"
        raise UsageError(f"There is no backend called {name!r}; {remedy}.")
    try:
        adapter = entries[name].load()
    except Exception as error:
        raise UsageError(f"The backend {name} cannot be loaded ({error!r}); install its package again.") from error
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)) or isabstract(adapter):
        raise UsageError(
            f"{entries[name].value} cannot be the backend {name}; "
            "name a subclass of ulpine.backends.Adapter that has start, build and script."
        )
    return adapter


def missing_packages(adapter: Adapter) -> list[str]:
    return [package for package in adapter.packages() if find_spec(package.replace("-", "_")) is None]


def require_installed(adapter: Adapter) -> None:
    if missing := missing_packages(adapter):
        raise UsageError(f"{missing[0]} is not installed; run `pip install {' '.join(missing)}`.")
