"""The precisions under test, and the healthy backends that stand for each."""

from __future__ import annotations

from dataclasses import dataclass, replace

from benchmarks.random_graphs.emulator import Emulator, bf16, float16, tf32, tf32_truncated
from benchmarks.random_graphs.models import Form


@dataclass(frozen=True)
class Setup:
    backend: str | Emulator  # a real runtime goes by its spec
    form: Form = "float32"
    uses: tuple[str, ...] = ()  # the kinds of `imprecise` that are true of it
    takes_faults: bool = True  # tracing a fault takes many builds, which is too slow on some

    def __str__(self) -> str:
        return f"{getattr(self.backend, 'spec', self.backend)}, {self.form} model"


@dataclass(frozen=True)
class Precision:
    setups: tuple[Setup, ...]  # each is drawn equally often
    ladder: tuple[float, ...]  # the sizes of fusion faults
    required: float  # the size from which they must be seen


_ORT = "onnxruntime"
_OPENVINO = Setup("openvino:cpu,precision=f32", takes_faults=False)

_TF32 = Setup(Emulator("tf32", multiplies=tf32, plain_depthwise=True), uses=("tf32",))
_TF32_TRUNCATED = Setup(Emulator("tf32-truncated", multiplies=tf32_truncated), uses=("tf32",))

# As under autocast or on an NPU, and as in OpenVINO.
_BF16_EVERYWHERE = Setup(Emulator("bf16-every-node", loads=bf16, stores=bf16, fuses=False), uses=("bf16",))
_BF16_INSIDE = Setup(Emulator("bf16-inside", stores=bf16, multiplies=bf16, wide_ends=True), uses=("bf16",))

# ONNX Runtime computes most float16 nodes in float32, and drops the Casts between them.
_HALF_ORT = Setup(_ORT, "float16", ("skipped-rounding",))
_HALF_MODEL = Setup(Emulator("fusing"), "float16")
_HALF_DEVICE = Setup(Emulator("float16-storage", loads=float16, stores=float16), "float16-range", ("float16",))


def _with_half_sums(setup: Setup, terms: int) -> Setup:
    device = replace(setup.backend, spec=f"{setup.backend.spec}-float16-sums", half_sums=terms)
    return Setup(device, setup.form, (*setup.uses, "float16-accumulation"))


# ONNX Runtime merges quantisers that follow each other, and quantises activations that meet quantised weights.
_QDQ = Setup(_ORT, "qdq", ("skipped-rounding", "int8"))

_TEN_BITS, _EIGHT_BITS = (0.005, 0.01, 0.02, 0.05), (0.01, 0.03, 0.05, 0.1)
PRECISIONS = {
    "float32": Precision((*[Setup(_ORT)] * 3, _OPENVINO, Setup(Emulator("fusing"))), (1e-5, 1e-4), 1e-4),
    "tf32": Precision((_TF32, _TF32, _TF32_TRUNCATED), _TEN_BITS, 0.02),
    "bf16": Precision((_BF16_EVERYWHERE, _BF16_INSIDE), _EIGHT_BITS, 0.05),
    "float16": Precision((_HALF_ORT, _HALF_MODEL, _HALF_DEVICE), _TEN_BITS, 0.02),
    "float16-sums": Precision((_with_half_sums(_HALF_MODEL, 1), _with_half_sums(_HALF_DEVICE, 4)), _TEN_BITS, 0.02),
    "int8": Precision((_QDQ, Setup(_ORT, "dynamic")), _EIGHT_BITS, 0.05),
}
