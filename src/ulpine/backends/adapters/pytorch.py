"""`torch`: ONNX graphs on PyTorch's own kernels, on any of its devices."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ulpine.backends.adapters.base import Adapter, Built, Operator, qualified, release_of
from ulpine.backends.protocol import Identity, Remedy
from ulpine.backends.spec import Spec
from ulpine.errors import UsageError

if TYPE_CHECKING:
    from ulpine.graph.model import Graph

_GPUS = ("cuda", "mps", "xpu")
# For each kind of device, its options, and the flags under `torch.backends` that each one sets.
_OPTIONS = {
    "cpu": {"mkldnn": ["mkldnn.enabled"]},
    "cuda": {
        "tf32": ["cudnn.allow_tf32", "cuda.matmul.allow_tf32"],
        "benchmark": ["cudnn.benchmark"],
        "half_sums": [f"cuda.matmul.allow_{half}_reduced_precision_reduction" for half in ("fp16", "bf16")],
        "cudnn": ["cudnn.enabled"],
    },
}
_REMEDIES = {
    "tf32": "turn TF32 off",
    "benchmark": "turn cuDNN's autotuning off",
    "half_sums": "add up 16-bit matrix products in float32",
    "cudnn": "turn cuDNN off",
    "mkldnn": "turn oneDNN off",
}
# These change what is computed, or where, behind the flags' backs.
_VARIABLES = {
    "cuda": ["NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"],
    "mps": ["PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_FAST_MATH"],
}

_RUN = """

def run(model_path, feed):
    outputs = Interpreter(model_path, {device!r}, {flags!r}).run(feed)
    return {{name: (y.float() if y.dtype == torch.bfloat16 else y).numpy() for name, y in outputs.items()}}
"""


class Torch(Adapter):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        parts = re.fullmatch(r"([a-z]+)(?:[:.]?([0-9]{1,2}))?", spec.device or "cpu")
        if not parts or parts[1] not in ("cpu", *_GPUS):
            raise UsageError(f"torch has no device {spec.device!r}; choose from cpu, cuda, cuda:1, mps or xpu.")
        self._kind, self._index = parts[1], int(parts[2] or 0)
        self._device = f"{self._kind}:{self._index}" if self._index else self._kind
        self._options = _OPTIONS.get(self._kind, {})
        replace(spec, name=f"torch:{self._kind}").allow_only(*self._options)
        self._flags = {
            flag: choice == "on"
            for option, flags in self._options.items()
            if (choice := spec.choice(option, ("on", "off")))
            for flag in flags
        }
        self.fragile = self._kind != "cpu"

    def packages(self) -> tuple[str, ...]:
        return ("torch",)

    def companions(self) -> list[str]:
        return [*super().companions(), *(["numpy<2"] if release_of(self.spec.version) < (2, 3) else [])]

    def gpus(self) -> list[str]:
        from importlib.metadata import version

        if version("torch").endswith("+cpu"):  # which spares the seconds that importing it takes
            return []
        import torch

        return [f"{kind}:{index}" if index else kind for kind in _GPUS for index in range(_count(torch, kind))]

    def lacking(self, operators: Sequence[Operator]) -> list[Operator]:
        from ulpine.backends.on_torch.source import families

        return [operator for operator in operators if all(operator.name not in ops for ops in families().values())]

    def start(self) -> Identity:
        import torch

        from ulpine.backends.on_torch.interpreter import flags_set
        from ulpine.backends.on_torch.source import families

        if self._index >= _count(torch, self._kind):
            raise UsageError(
                f"torch {torch.__version__} finds no device {self._device}; "
                "install a build of PyTorch for your GPU, and its driver, or choose another device."
            )
        for module in families():
            import_module(module)
        with flags_set(self._flags):
            settings = [self._setting(option) for option in self._options]
        settings += [f"{name}={os.environ[name]}" for name in _VARIABLES.get(self._kind, ()) if name in os.environ]
        return Identity("torch", str(torch.__version__), *self._hardware(torch), settings=tuple(settings))

    def build(self, model: str) -> Built:
        from ulpine.backends.on_torch.interpreter import Interpreter

        interpreter = Interpreter(model, self._device, self._flags)
        # An output may be a view of a weight.
        return Built(lambda feed: {name: array_of(y) for name, y in interpreter.run(feed).items()}, reuses_memory=True)

    def remedies(self) -> list[Remedy]:
        is_on = {option: self._flags.get(flags[0], option != "benchmark") for option, flags in self._options.items()}
        remedies = [Remedy(_REMEDIES[key], str(self.spec.having(key, "off"))) for key in is_on if is_on[key]]
        if self._kind != "cpu":
            remedies.append(Remedy("run on the CPU", str(replace(self.spec, device="", options={}))))
        return remedies

    def script(self) -> str:
        return self._script(None)

    def script_for(self, graph: Graph) -> str:
        from ulpine.graph.functions import nested_nodes

        nodes = nested_nodes([node.proto for node in graph.nodes])
        return self._script({qualified(node.domain, node.op_type) for node in nodes})

    def _script(self, operators: Collection[str] | None) -> str:
        from ulpine.backends.on_torch.source import joined

        return joined(operators) + _RUN.format(device=self._device, flags=self._flags)

    def _setting(self, option: str) -> str:
        from ulpine.backends.on_torch.interpreter import is_set

        states = [is_set(flag) for flag in self._options[option]]
        if option == "tf32" and states[0] != states[1]:  # as PyTorch has it by default
            return f"tf32 in {'convolutions' if states[0] else 'matrix products'} only"
        return f"{option}={'on' if any(states) else 'off'}"

    def _hardware(self, torch: Any) -> tuple[str, str]:
        """The device and its driver."""
        if self._kind == "cuda":
            platform = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
            return torch.cuda.get_device_name(self._index), f"{platform}, cuDNN {torch.backends.cudnn.version()}"
        if self._kind == "xpu":
            return torch.xpu.get_device_name(self._index), ""
        return ("Apple GPU", "Metal Performance Shaders") if self._kind == "mps" else ("CPU", "")


def array_of(value: Any) -> Any:
    """A tensor, or a list of them, for NumPy. On the CPU the two share their memory."""
    import torch

    from ulpine.numerics.narrow import narrow_type

    if isinstance(value, list):
        return [array_of(element) for element in value]
    value = value.detach().cpu()
    return (
        value.view(torch.int16).numpy().view(narrow_type("bfloat16"))
        if value.dtype == torch.bfloat16
        else value.numpy()
    )


def _count(torch: Any, kind: str) -> int:
    if kind in ("cpu", "mps"):
        return int(kind == "cpu" or torch.backends.mps.is_available())
    return int(getattr(torch, kind).device_count()) if hasattr(torch, kind) else 0
