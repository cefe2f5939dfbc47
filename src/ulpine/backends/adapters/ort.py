"""`onnxruntime`: ONNX Runtime on any of its providers, plugins included."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ulpine.backends.adapters.base import Adapter, Built, Operator, release_of, script_of
from ulpine.backends.adapters.devices import Device, cuda_device, webgpu_device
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
_BUILT_IN_GPUS = ("cuda", "rocm", "migraphx", "dml", "coreml")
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


def open_session(ort: Any, path: str, settings: Any, device: str, options: dict[str, str]) -> Any:
    provider = next(name for name in ort.get_available_providers() if name.lower() == f"{device}executionprovider")
    session = ort.InferenceSession(path, settings, providers=[(provider, options)], enable_fallback=False)
    session.disable_fallback()
    if provider not in session.get_providers():  # ONNX Runtime only warns of this, and goes on with the CPU
        raise RuntimeError(f"{provider} did not start")
    return session


def open_plugin_session(ort: Any, path: str, settings: Any, device: str, options: dict[str, str]) -> Any:
    import importlib

    plugin = importlib.import_module(f"onnxruntime_ep_{device}")
    if all(found.ep_name != plugin.get_ep_name() for found in ort.get_ep_devices()):
        ort.register_execution_provider_library(device, plugin.get_library_path())
    devices = [found for found in ort.get_ep_devices() if found.ep_name == plugin.get_ep_name()]
    settings.add_provider_for_devices(devices[:1], options)
    return ort.InferenceSession(path, settings, enable_fallback=False)


class OnnxRuntime(Adapter):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._device = spec.device.removesuffix("executionprovider") or "cpu"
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
        self._plugin = (self._device == "webgpu") if spec.version else _is_plugin(self._device)
        self._open = open_plugin_session if self._plugin else open_session
        self.fragile = self._device != "cpu"

    def packages(self) -> tuple[str, ...]:
        if self._plugin:
            return (f"onnxruntime-ep-{self._device}", "onnxruntime")
        return ("onnxruntime-gpu",) if self.spec.version and self._device in _NVIDIA else ("onnxruntime",)

    def companions(self) -> list[str]:
        if self._plugin:
            return [*super().companions(), "wgpu"]  # names the adapter
        # These releases were built against NumPy 1, and most of them do not say so.
        return [*super().companions(), *(["numpy<2"] if release_of(self.spec.version) < (1, 19) else [])]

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
        in_force = self._probe.get_provider_options().get(provider, {})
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

        session = self._session(model)
        on_cpu = []
        if self._device != "cpu" and hasattr(session, "get_provider_graph_assignment_info"):
            parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == _CPU]
            on_cpu = [(node.name, node.op_type) for part in parts for node in part.get_nodes()]
        return Built(runner(session), lambda: on_cpu)

    def remedies(self) -> list[Remedy]:
        spec, changes = self.spec, []
        if self._device == "cuda":
            changes.append(("turn TF32 off", "use_tf32", "0"))
        if self._device == "webgpu":
            changes.append(("accumulate matrix products in float32", "enableMatmulFp32Accumulation", "1"))
        if self._level != _LEVELS["off"]:
            changes.append(("keep the graph optimiser to its basic level", "optimize", "basic"))
            changes.append(("turn the graph optimiser off", "optimize", "off"))
        remedies = [
            Remedy(words, str(spec.having(key, value))) for words, key, value in changes if spec.option(key) != value
        ]
        for words, key in _QUANTISED_REMEDIES if self._device == "cpu" else ():
            if spec.option(key) != "1":
                remedies.insert(0, Remedy(words, str(spec.having(key, "1")), quantised_only=True))
        if self._device != "cpu":
            version = "" if self._plugin else spec.version
            on_cpu = replace(spec, version=version, device="", options=spec.others(*map(str.lower, self._options)))
            remedies.append(Remedy("run on the CPU", str(on_cpu)))
        return remedies

    def script(self) -> str:
        opening = f"{self._open.__name__}(ort, str(model_path), settings, {self._device!r}, {self._options!r})"
        return script_of(
            [import_onnxruntime, session_options, self._open],
            [
                "ort = import_onnxruntime()",
                f"settings = session_options(ort, {self._level!r}, {self._config!r})",
                f"session = {opening}",
                "names = [port.name for port in session.get_outputs()]",
                "return dict(zip(names, session.run(names, dict(feed))))",
            ],
        )

    def _session(self, path: str) -> Any:
        config = _NO_SPINNING if self._device == "cpu" else {_RECORD_ASSIGNMENT: "1"}
        settings = session_options(self._ort, self._level, {**config, **self._config})
        settings.log_severity_level = 4  # an error is raised as well as logged, and should be told once
        return self._open(self._ort, path, settings, self._device, self._options)

    def _providers(self) -> list[str]:
        built_in = [name.removesuffix("ExecutionProvider").lower() for name in self._ort.get_available_providers()]
        plugins = [device for device in {self._device, "webgpu"} if find_spec(f"onnxruntime_ep_{device}")]
        return sorted({*built_in, *plugins} - {"azure"})  # Azure's provider computes nothing here: it calls a service

    def _open_probe(self) -> Any:
        """A provider can be listed and still lack its libraries or its device. Only a session tells."""
        if self._device not in self._providers():
            raise UsageError(
                f"This onnxruntime has no provider {self._device!r}; "
                f"choose from {', '.join(self._providers())}, or install a build that has it."
            )
        if self._device in _NVIDIA and hasattr(self._ort, "preload_dlls"):
            self._ort.preload_dlls()  # finds CUDA and cuDNN where pip puts them
        try:
            return self._session(import_module("onnxruntime.datasets").get_example("sigmoid.onnx"))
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


def _is_plugin(device: str) -> bool:
    """Whether the provider comes as a package of its own. WebGPU does, except in the build onnxruntime-webgpu."""
    if find_spec(f"onnxruntime_ep_{device}"):
        return True
    if device != "webgpu":
        return False
    from importlib.metadata import distributions

    return not any(distributions(name="onnxruntime-webgpu"))
