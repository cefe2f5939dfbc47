"""The kernels of GPUs, repeated in NumPy: their arithmetic is named, and a fault inside it is not excused."""

import numpy as np
import pytest

from ulpine.checkup.ggml.sketch import Case, Weights, step, subgraph_of
from ulpine.errors import NoReferenceError
from ulpine.judge.context import lone_call
from ulpine.judge.precision.arithmetic import Precision
from ulpine.ops import compute
from ulpine.ops.ggml.blocks import unpacked
from ulpine.ops.ggml.table import attributes_of, kernel_of, node_of, under
from ulpine.ops.record import Call
from ulpine.targets.ggml.precision import fit, kind_of
from ulpine.targets.ggml.replay import quantised


def in_float16_sums(w, x):
    total = np.zeros((len(x), len(w)), np.float16)
    for column, row in zip(x.astype(np.float16).T, w.astype(np.float16).T, strict=True):
        total += np.outer(column, row)
    return total


def in_float16(w, x):
    return x.astype(np.float16).astype(np.float32) @ w.astype(np.float16).astype(np.float32).T


def with_one_scale_for_128(w, x):
    blocks = x.reshape(-1, 128)
    scale = np.abs(blocks).max(1, keepdims=True) / 127
    return (np.rint(blocks / scale) * scale).reshape(x.shape) @ w.T


KERNELS = [(in_float16_sums, "float16-accumulation"), (in_float16, "float16"), (with_one_scale_for_128, "int8")]


def product(runtime, kernel, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((9, 512)) * np.where(rng.random(512) < 0.01, 8, 1)
    case = Case("", "", step("MUL_MAT", Weights(rng.standard_normal((64, 512)) / 23, ("q4_K", "q8_0")[seed % 2]), x))
    call, _ = lone_call(subgraph_of(case, "CPU", lambda values, format: quantised(values, format, runtime)), {})
    return call, kernel(unpacked(call.values[0])[0, 0], call.values[1][0, 0]).astype(np.float32)[None, None]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("kernel", "kind"), KERNELS)
def test_narrow_arithmetic_is_named(runtime, kernel, kind, seed):
    call, got = product(runtime, kernel, seed)
    found = fit(call, got, Precision())
    assert found.comparison.passes
    assert kind_of(kernel_of(under(call, found.arithmetic)), call.values[0]) == kind


@pytest.mark.parametrize("kernel", [kernel for kernel, _ in KERNELS])
def test_a_block_that_is_left_out_is_no_arithmetic(runtime, kernel):
    call, got = product(runtime, lambda w, x: kernel(np.where(np.arange(512) < 480, w, 0), x), 0)
    assert not fit(call, got, Precision()).comparison.passes


@pytest.mark.parametrize(
    ("op", "words", "sources"), [("SCALE", [1, 0, 7], 1), ("SCALE", [1], 2), ("NEW_OPERATOR", [], 1)]
)
def test_what_a_newer_build_adds_has_no_reference(op, words, sources):
    params, x = np.array(words, np.int32).tobytes().ljust(64, b"\0"), np.ones((1, 1, 1, 4), np.float32)
    node = node_of(op, "y", "y", ["x"] * sources, attributes_of(op, params))
    with pytest.raises(NoReferenceError, match=op):
        compute(Call(node, [x] * sources, [x.dtype] * sources))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    ("sum_of", "block_type", "kinds"),
    [("codes", np.float32, {""}), ("codes", np.float16, {"", "float16"}), ("values", np.float32, {"int8"})],
)
def test_integer_kernels_that_take_the_offset_apart_are_explained(runtime, sum_of, block_type, kinds, tokens, seed):
    """Q4_0 as d·(Σ code·q·step − 8·sum), with the sum in float16: Vulkan takes it of the codes, CUDA of the values."""
    rng = np.random.default_rng(seed)
    case = Case(
        "", "", step("MUL_MAT", Weights(rng.standard_normal((96, 1024)), "q4_0"), rng.standard_normal((tokens, 1024)))
    )
    call, _ = lone_call(subgraph_of(case, "CPU", lambda values, format: quantised(values, format, runtime)), {})
    scales = call.values[0].view(np.float16).reshape(96, 32, 9)[..., 0].astype(np.float32)
    codes, x = unpacked(call.values[0]).reshape(96, 32, 32) / scales[..., None] + 8, call.values[1].reshape(-1, 32, 32)
    steps = np.abs(x).max(2) / 127
    q = np.rint(x / steps[..., None])
    sums = (q.sum(2) * steps if sum_of == "codes" else x.sum(2)).astype(np.float16)[:, None].astype(np.float32)
    blocks = scales * (np.einsum("tbk,nbk->tnb", q, codes) * steps.astype(np.float16)[:, None] - 8 * sums)
    found = fit(call, blocks.astype(block_type).sum(2, np.float32)[None, None], Precision())
    assert found.comparison.passes
    assert kind_of(kernel_of(under(call, found.arithmetic)), call.values[0]) in kinds
