"""`onnxruntime`: ONNX Runtime on any of its providers, plugins included."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from ulpine.backends.adapters.base import Adapter, Built, Operator, release_of, script_of
from ulpine.backends.adapters.devices import Device, cuda_device, webgpu_device
from ulpine.backends.adapters.ort_providers import BUILDS, PLUGINS, chain_of, module_of, plugin_of, precision_changes
from ulpine.backends.protocol import Identity, Remedy
from ulpine.backends.spec import Spec
from ulpine.errors import UsageError

_LEVELS = {
    "off": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_CPU = "CPUExecutionProvider"
_BUILT_IN_GPUS = ("cuda", "rocm", "migraphx", "dml", "coreml", "nvtensorrtrtx")
_NVIDIA = ("cuda", "tensorrt", "nvtensorrtrtx")
_QUANTISED_REMEDIES = (
    ("keep the activations in float32", "session.qdq_matmulnbits_accuracy_level"),
    ("keep 8-bit products from saturating", "session.x64quantprecision"),
)
_RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
_NO_SPINNING = {"session.intra_op.allow_spinning": "0"}  # the judge works on the same cores meanwhile


def import_onnxruntime() -> Any:
    import os

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def session_options(ort: Any, level: str | None, config: dict[str, str]) -> Any:
    settings = ort.SessionOptions()
    if level:
        settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    for key, value in config.items():
        settings.add_session_config_entry(key, value)
    return settings


def open_session(ort: Any, path: str, settings: Any, chain: dict[str, dict[str, str]]) -> Any:
    """`chain` has the options of each provider, in the order in which they are offered the nodes."""
    available = {name.lower().removesuffix("executionprovider"): name for name in ort.get_available_providers()}
    providers = [(available[device], options) for device, options in chain.items()]
    session = ort.InferenceSession(path, settings, providers=providers, enable_fallback=False)
    session.disable_fallback()
    for provider, _ in providers:
        if provider not in session.get_providers():  # ONNX Runtime only warns of this, and goes on with the CPU
            raise RuntimeError(f"{provider} did not start")
    return session


def open_plugin_session(ort: Any, path: str, settings: Any, chain: dict[str, dict[str, str]]) -> Any:
    """`chain` has the options of one plugin, by the name of its module."""
    import importlib

    ((module, options),) = chain.items()
    plugin = importlib.import_module(module)
    provider = plugin.get_ep_name()
    if all(found.ep_name != provider for found in ort.get_ep_devices()):
        ort.register_execution_provider_library(provider, plugin.get_library_path())
    devices = [found for found in ort.get_ep_devices() if found.ep_name == provider]
    if not devices:
        raise RuntimeError(f"{provider} finds no device")
    settings.add_provider_for_devices([min(devices, key=lambda found: found.device.type.name == "CPU")], options)
    session = ort.InferenceSession(path, settings, enable_fallback=False)
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start")
    return session


def open_probe(ort: Any, opener: Any, settings: Any, chain: dict[str, dict[str, str]]) -> Any:
    """A provider can be listed and still lack its libraries or its device. Only a session tells."""
    from onnxruntime.datasets import get_example

    if chain.keys() & {"cuda", "nvtensorrtrtx"} and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()  # finds CUDA and cuDNN where pip puts them
    return opener(ort, get_example("sigmoid.onnx"), settings, chain)


class OnnxRuntime(Adapter):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._device = re.sub("[_-]", "", spec.device).removesuffix("executionprovider") or "cpu"
        self._level = _LEVELS.get(spec.choice("optimize", _LEVELS) or "")
        others = spec.others("optimize")
        self._config = {key: value for key, value in others.items() if "." in key}
        self._options = {key: value for key, value in others.items() if "." not in key}
        for key in self._options:
            # Providers ignore options that they do not know, so a slip of the pen would go unnoticed.
            if self._device == "cpu" or difflib.get_close_matches(key.lower(), ["optimize"], cutoff=0.8):
                raise UsageError(
                    f"onnxruntime:{self._device} has no option {key!r}; "
                    "use optimize, or a session setting such as session.disable_prepacking=1."
                )
        if not self._device.isalnum():
            raise UsageError(f"onnxruntime has no provider {spec.device!r}; name one such as cpu, cuda or webgpu.")
        self._plugin = plugin_of(self._device, spec.version)
        self._open = open_plugin_session if self._plugin else open_session
        self._chain = {self._plugin: self._options} if self._plugin else chain_of(self._device, self._options)
        self.fragile = self._device != "cpu"

    def packages(self) -> tuple[str, ...]:
        if self._plugin:
            return (self._plugin.replace("_", "-"), "onnxruntime")
        return (BUILDS.get(self._device, "onnxruntime") if self.spec.version else "onnxruntime",)

    def companions(self) -> list[str]:
        companions, release = super().companions(), release_of(self.spec.version)
        if self._plugin:
            return [*companions, "wgpu"] if self._device == "webgpu" else companions  # wgpu names the adapter
        if self.packages() == ("onnxruntime-gpu",) and release >= (1, 21):  # older ones need the system's CUDA
            companions.append("onnxruntime-gpu[cuda,cudnn]")
        # These releases were built against NumPy 1, and most of them do not say so.
        return [*companions, "numpy<2"] if release < (1, 19) else companions

    def gpus(self) -> list[str]:
        self._ort = import_onnxruntime()
        gpus = []
        for device in self._providers():
            if device in _BUILT_IN_GPUS or (device == "webgpu" and not webgpu_device({}).software):
                with suppress(UsageError):  # a build lists its providers whether or not their hardware is there
                    OnnxRuntime(replace(self.spec, device=device)).start()
                    gpus.append(device)
        return gpus

    def lacking(self, operators: Sequence[Operator]) -> list[Operator]:
        kernels = import_onnxruntime().capi.onnxruntime_pybind11_state.get_all_opkernel_def()
        known = [(k.domain, k.op_name, *k.version_range) for k in kernels if k.provider == _CPU]

        def has(wanted: Operator) -> bool:
            ranges = (versions for domain, op, *versions in known if (domain, op) == (wanted.domain, wanted.op))
            is_rewritten = wanted.is_function or wanted.name == "Constant"
            return is_rewritten or any(first <= wanted.opset <= last for first, last in ranges)

        return [operator for operator in operators if not has(operator)]

    def start(self) -> Identity:
        self._ort = import_onnxruntime()
        settings = [f"{key}={value}" for key, value in self.spec.options.items()]
        if self._device == "cpu":
            return Identity("onnxruntime", self._ort.__version__, "CPU", settings=tuple(settings))
        self._probe = self._open_probe()  # kept, because a provider gives up its device with its last session
        provider = self._probe.get_providers()[0]
        in_force = self._probe.get_provider_options().get("CUDAExecutionProvider", {})
        if self._device == "tensorrt":
            settings.append("CUDA runs the nodes that TensorRT does not take")
        if self._device == "coreml" and "ModelFormat" not in self._options:
            settings.append("ModelFormat=NeuralNetwork, in which Core ML may compute in float16")
        if "use_tf32" in in_force and "use_tf32" not in self._options:
            settings.append(f"use_tf32={in_force['use_tf32']}")
        if not hasattr(self._probe, "get_provider_graph_assignment_info"):
            settings.append("this release does not say which nodes it leaves to the CPU")
        version = self._ort.__version__
        if self._plugin:
            from importlib.metadata import version as version_of

            version += f" with plugin {version_of(self.packages()[0])}"
        device = self._describe(provider)
        shader = self._device == "webgpu"
        return Identity("onnxruntime", version, device.name, device.driver, device.software, shader, tuple(settings))

    def build(self, model: str) -> Built:
        from ulpine.backends.adapters.ort_values import runner

        session = self._open(self._ort, model, self._settings(), self._chain)
        on_cpu = []
        if self._device != "cpu" and hasattr(session, "get_provider_graph_assignment_info"):
            parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == _CPU]
            on_cpu = [(node.name, node.op_type) for part in parts for node in part.get_nodes()]
        return Built(runner(session), lambda: on_cpu)

    def remedies(self) -> list[Remedy]:
        spec, changes = self.spec, precision_changes(self._device, self._options)
        if self._level != _LEVELS["off"]:
            changes.append(("keep the graph optimiser to its basic level", "optimize", "basic"))
            changes.append(("turn the graph optimiser off", "optimize", "off"))
        remedies = [
            Remedy(words, str(spec.having(key, value))) for words, key, value in changes if spec.option(key) != value
        ]
        for words, key in _QUANTISED_REMEDIES if self._device == "cpu" else ():
            if spec.option(key) != "1":
                remedies.insert(0, Remedy(words, str(spec.having(key, "1")), quantised_only=True))
        if self._device == "tensorrt":
            own = [key.lower() for key in self._options if key not in self._chain["cuda"]]
            remedies.append(Remedy("run on CUDA", str(replace(spec, device="cuda", options=spec.others(*own)))))
        if self._device != "cpu":
            version = "" if self._plugin else spec.version
            on_cpu = replace(spec, version=version, device="", options=spec.others(*map(str.lower, self._options)))
            remedies.append(Remedy("run on the CPU", str(on_cpu)))
        return remedies

    def script(self) -> str:
        functions: list[Callable[..., Any]] = [import_onnxruntime, session_options, self._open]
        settings = f"session_options(ort, {self._level!r}, {self._config!r})"
        starting = ["ort = import_onnxruntime()"]
        if self._device != "cpu":
            functions.append(open_probe)
            starting.append(f"probe = open_probe(ort, {self._open.__name__}, {settings}, {self._chain!r})")
        running = [
            f"session = {self._open.__name__}(ort, str(model_path), {settings}, {self._chain!r})",
            "names = [port.name for port in session.get_outputs()]",
            "return dict(zip(names, session.run(names, dict(feed))))",
        ]
        return script_of(functions, running, starting)

    def _settings(self) -> Any:
        config = _NO_SPINNING if self._device == "cpu" else {_RECORD_ASSIGNMENT: "1"}
        settings = session_options(self._ort, self._level, {**config, **self._config})
        settings.log_severity_level = 4  # an error is raised as well as logged, and should be told once
        return settings

    def _providers(self) -> list[str]:
        built_in = [name.removesuffix("ExecutionProvider").lower() for name in self._ort.get_available_providers()]
        plugins = [device for device in {self._device, *PLUGINS} if find_spec(module_of(device))]
        return sorted({*built_in, *plugins} - {"azure"})  # Azure's provider computes nothing here: it calls a service

    def _open_probe(self) -> Any:
        if self._device not in self._providers():
            package = module_of(self._device).replace("_", "-") if self._device in PLUGINS else BUILDS.get(self._device)
            raise UsageError(
                f"This onnxruntime has no provider {self._device!r}; "
                f"choose from {', '.join(self._providers())}, or install {package or 'a build that has it'}."
            )
        try:
            return open_probe(self._ort, self._open, self._settings(), self._chain)
        except Exception as error:
            reason = " ".join(str(error).split())[-200:].rstrip(".")
            remedy = "check its options, its libraries and your GPU's driver"
            if "adapter" in reason.lower():
                reason, remedy = "it finds no adapter", "install your GPU's driver, or SwiftShader to run without a GPU"
            raise UsageError(f"onnxruntime:{self._device} cannot start ({reason}); {remedy}.") from None

    def _describe(self, provider: str) -> Device:
        if self._device == "webgpu":
            return webgpu_device(self._options)
        if self._device in _NVIDIA:
            return cuda_device(int(self._options.get("device_id", 0)))
        return Device(provider.removesuffix("ExecutionProvider"))
