"""What a result depends on at the place where it is computed, apart from the backend's own identity."""

from __future__ import annotations

import hashlib
import os
import platform
import sys
from importlib.metadata import distributions

import numpy as np
import onnx

# Variables that steer a runtime, a library of kernels, a driver or the loader start with one of these. Others, such as
# the number of a CI job, change with every run, and would let no sweep resume.
_STEERING = (
    *("ORT_", "ONNX", "MLAS_", "OV_", "OPENVINO_", "TORCH", "PYTORCH_", "ATEN_", "WGPU_", "DAWN_", "GGML_", "BURN_"),
    *("DNNL_", "ONEDNN_", "MKL", "OPENBLAS_", "VECLIB_", "OMP_", "KMP_", "GOMP_", "TBB_", "NPY_", "FBGEMM_"),
    *("CUDA", "CUDNN_", "CUBLAS", "NVIDIA_", "TRT_", "HIP", "HSA_", "ROC", "MIOPEN_", "MIGRAPHX_", "QNN_", "DML_"),
    *("VK_", "MESA_", "LP_", "GALLIUM_", "GALLIVM_", "RADV_", "ACO_", "MTL_", "COREML_", "OCL_", "IGC_", "ZE_"),
    *("SYCL_", "ONEAPI_", "LD_", "DYLD_", "ULPINE_CHROMIUM"),
)


def machine_digest() -> str:
    """A hash, since the values of variables need not travel."""
    # Runtimes choose their kernels by the instruction sets, and most name their device only as "CPU".
    processor = platform.system(), platform.machine(), np.show_config("dicts").get("SIMD Extensions")
    # Any package may hold a runtime's kernels, a plugin's adapter or a part of the reference.
    packages = sorted({f"{package.name}=={package.version}" for package in distributions()})
    variables = sorted((name, value) for name, value in os.environ.items() if name.upper().startswith(_STEERING))
    facts = processor, sys.version, onnx.__version__, np.__version__, packages, variables
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
