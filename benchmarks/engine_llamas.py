"""Llamas with seeded weights, in the form that ONNX Runtime's model builder writes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

FORMS = ("float32", "float16", "int4")
_BLOCK = 32
_MICROSOFT = ("GroupQueryAttention", "MatMulNBits", "GatherBlockQuantized", "SkipSimplifiedLayerNormalization")


@dataclass(frozen=True)
class Sizes:
    layers: int
    heads: int
    kv_heads: int
    inner: int
    vocabulary: int
    width: int = 64  # of a head
    positions: int = 4096


LLAMAS = {"135M": Sizes(30, 9, 3, 1536, 49152), "1B": Sizes(16, 32, 8, 8192, 128256)}


def caches(sizes: Sizes) -> dict[str, str]:
    """Each output that is fed back, with its input."""
    names = [f"{layer}.{part}" for layer in range(sizes.layers) for part in ("key", "value")]
    return {f"present.{name}": f"past_key_values.{name}" for name in names}


def empty_cache(sizes: Sizes, form: str, batch: int = 1) -> dict[str, np.ndarray]:
    return dict.fromkeys(caches(sizes).values(), np.zeros((batch, sizes.kv_heads, 0, sizes.width), _real(form)))


def _real(form: str) -> np.dtype:
    return np.dtype(np.float16 if form == "float16" else np.float32)


def llama(sizes: Sizes, form: str) -> onnx.ModelProto:
    rng, real, hidden = np.random.default_rng(0), _real(form), sizes.heads * sizes.width
    model = helper.make_model(
        onnx.GraphProto(name="llama"),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
    )
    graph = model.graph

    def weight(value: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(value, f"w{len(graph.initializer)}"))
        return graph.initializer[-1].name

    def node(op: str, *inputs: str, name: str = "", more: tuple[str, ...] = (), **attrs: object) -> str:
        name, domain = name or f"t{len(graph.node)}", "com.microsoft" * (op in _MICROSOFT)
        graph.node.append(helper.make_node(op, inputs, [name, *more], name, domain=domain, **attrs))
        return name

    def uniform(rows: int, columns: int, deviation: float) -> str:
        return weight(((rng.random((rows, columns), np.float32) - 0.5) * (deviation * 12**0.5)).astype(real))

    def quantised(shape: tuple[int, ...], rows: int, deviation: float) -> list[str]:
        """Codes from 1 to 15, which lie evenly about their zero, and their scales."""
        codes = rng.integers(1, 16, shape, np.uint8) * 16 + rng.integers(1, 16, shape, np.uint8)
        scales = rng.uniform(0.2, 0.26, (rows, 2 * codes.size // (rows * _BLOCK))) * deviation
        return [weight(codes), weight(scales.astype(real))]

    def linear(x: str, depth: int, columns: int, name: str = "") -> str:
        if form != "int4":
            return node("MatMul", x, uniform(depth, columns, depth**-0.5), name=name)
        packed = quantised((columns, depth // _BLOCK, _BLOCK // 2), columns, depth**-0.5)
        return node("MatMulNBits", x, *packed, name=name, K=depth, N=columns, bits=4, block_size=_BLOCK)

    def add_and_norm(x: str, residual: str) -> tuple[str, str]:
        total = f"sum{len(graph.node)}"
        return node("SkipSimplifiedLayerNormalization", x, residual, gain, more=("", "", total), epsilon=1e-5), total

    angles = np.outer(np.arange(sizes.positions), 1e4 ** -np.linspace(0, 1, sizes.width // 2, endpoint=False))
    tables, gain = [weight(turn(angles).astype(real)) for turn in (np.cos, np.sin)], weight(np.ones(hidden, real))
    one, int32 = weight(np.int64([1])), onnx.TensorProto.INT32
    last = node("Cast", node("Sub", node("ReduceSum", "attention_mask", one, keepdims=0), one), to=int32)
    total = node("Cast", node("Gather", node("Shape", "attention_mask"), weight(np.array(1, np.int64))), to=int32)
    if form == "int4":
        codes, scales = quantised((sizes.vocabulary, hidden // 2), sizes.vocabulary, 1)
        residual = node("GatherBlockQuantized", codes, "input_ids", scales, bits=4, block_size=_BLOCK)
    else:
        residual = node("Gather", uniform(sizes.vocabulary, hidden, 1), "input_ids")
    x = node("SimplifiedLayerNormalization", residual, gain, axis=-1, epsilon=1e-5)
    fed_back, heads = list(caches(sizes).items()), {"num_heads": sizes.heads, "kv_num_heads": sizes.kv_heads}
    for layer in range(sizes.layers):
        present, past = zip(*fed_back[2 * layer : 2 * layer + 2], strict=True)
        qkv = linear(x, hidden, (sizes.heads + 2 * sizes.kv_heads) * sizes.width)
        x = node("GroupQueryAttention", qkv, "", "", *past, last, total, *tables, more=present, do_rotary=1, **heads)
        x, residual = add_and_norm(linear(x, hidden, hidden), residual)
        gate, up = linear(x, hidden, sizes.inner), linear(x, hidden, sizes.inner)
        x = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        x, residual = add_and_norm(linear(x, sizes.inner, hidden), residual)
    linear(x, hidden, sizes.vocabulary, "logits")

    port, code, int64 = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(real), onnx.TensorProto.INT64
    graph.input.extend([port("input_ids", int64, ["batch", "new"]), port("attention_mask", int64, ["batch", "all"])])
    graph.output.append(port("logits", code, ["batch", "new", sizes.vocabulary]))
    for output, input_ in fed_back:
        graph.input.append(port(input_, code, ["batch", sizes.kv_heads, "past", sizes.width]))
        graph.output.append(port(output, code, ["batch", sizes.kv_heads, "all", sizes.width]))
    return model
