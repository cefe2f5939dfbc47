"""Small GGUF models of many architectures, with seeded weights and no tokenizer."""

from pathlib import Path

import gguf
import numpy as np

from ulpine.ops.ggml.blocks import dtype_of
from ulpine.targets.ggml.replay import quantised

WIDTH, HEADS, GROUPS, HEAD, HIDDEN, VOCABULARY, EXPERTS, LAYERS = 256, 4, 2, 64, 512, 320, 8, 2
INNER, STATE = 2 * WIDTH, 128


def linear(name, rows, columns, bias=False):
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})


def norms(*names, size=WIDTH, bias=False):
    return {f"{name}.{part}": (size,) for name in names for part in ("weight", "bias")[: 1 + bias]}


def attention(bias=False, groups=GROUPS, queries=WIDTH):
    keys = linear("attn_k", groups * HEAD, WIDTH, bias) | linear("attn_v", groups * HEAD, WIDTH, bias)
    return linear("attn_q", queries, WIDTH, bias) | keys | linear("attn_output", WIDTH, WIDTH)


def experts(bias=False):
    shapes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    tensors = {f"ffn_{name}_exps.weight": (EXPERTS, *shape) for name, shape in shapes.items()}
    biases = {f"ffn_{name}_exps.bias": (EXPERTS, shape[0]) for name, shape in shapes.items() if bias}
    return tensors | biases | linear("ffn_gate_inp", EXPERTS, WIDTH, bias)


GATED = linear("ffn_gate", HIDDEN, WIDTH) | linear("ffn_up", HIDDEN, WIDTH) | linear("ffn_down", WIDTH, HIDDEN)
PLAIN = linear("ffn_up", HIDDEN, WIDTH, True) | linear("ffn_down", WIDTH, HIDDEN, True)
JOINT = linear("attn_qkv", 3 * WIDTH, WIDTH, True) | linear("attn_output", WIDTH, WIDTH, True)
BOTH, PER_HEAD = norms("attn_norm", "ffn_norm"), norms("attn_q_norm", "attn_k_norm", size=HEAD)
CLASSIC = JOINT | PLAIN | norms("attn_norm", "ffn_norm", bias=True)
OUTPUT_BIAS = {"attn_output.bias": (WIDTH,)}
ALL_HEADS = {"attention.head_count_kv": HEADS}
MIXTURE = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": HIDDEN}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 64}
RECURRENT = {"attention.head_count": 0, "attention.head_count_kv": 0, "ssm.conv_kernel": 4, "ssm.inner_size": INNER}
MAMBA = norms("attn_norm") | linear("ssm_out", WIDTH, INNER)
LORAS = ("w", "a", "v", "g")
RWKV = (
    norms("attn_norm", "attn_norm_2", "time_mix_ln", bias=True)
    | {f"time_mix_{name}.weight": (WIDTH,) for name in ("w0", "a0", "v0", "k_k", "k_a", "r_k")}
    | {f"time_mix_{name}{n}.weight": shape for name in LORAS for n, shape in ((1, (32, WIDTH)), (2, (WIDTH, 32)))}
    | {f"time_mix_{name}.weight": (WIDTH, WIDTH) for name in ("key", "value", "receptance", "output")}
    | {"time_mix_lerp_fused.weight": (6, 1, 1, WIDTH), "channel_mix_lerp_k.weight": (WIDTH,)}
    | linear("channel_mix_key", HIDDEN, WIDTH)
    | linear("channel_mix_value", WIDTH, HIDDEN)
)
DELTA = (
    linear("attn_qkv", 2 * GROUPS * HEAD + WIDTH, WIDTH)
    | linear("attn_gate", WIDTH, WIDTH)
    | linear("ssm_conv1d", 2 * GROUPS * HEAD + WIDTH, 4)
    | {"ssm_dt.bias": (HEADS,), "ssm_a": (HEADS,), "ssm_norm.weight": (HEAD,)}
    | linear("ssm_beta", HEADS, WIDTH)
    | linear("ssm_alpha", HEADS, WIDTH)
    | linear("ssm_out", WIDTH, WIDTH)
)
SHORT = linear("shortconv.conv", WIDTH, 3) | linear("shortconv.in_proj", 3 * WIDTH, WIDTH)
HEAD_OF = norms("output_norm")
CLASSIC_HEAD = norms("output_norm", bias=True) | linear("output", VOCABULARY, WIDTH)
EMBEDDING_NORM = norms("token_embd_norm", bias=True)

# By architecture: its settings, the tensors of its layers in turn, and those outside them.
ARCHITECTURES = {
    "llama": ({}, [BOTH | attention() | GATED], HEAD_OF),
    "qwen3": ({}, [BOTH | PER_HEAD | attention() | GATED], HEAD_OF),
    "gemma2": (
        {"attention.sliding_window": 8, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        [BOTH | norms("post_attention_norm", "post_ffw_norm") | attention() | GATED],
        HEAD_OF,
    ),
    "gpt2": (ALL_HEADS, [CLASSIC], CLASSIC_HEAD | linear("position_embd", 2048, WIDTH)),
    "bloom": (ALL_HEADS, [CLASSIC], CLASSIC_HEAD | EMBEDDING_NORM),
    "phi2": (
        ALL_HEADS | {"rope.dimension_count": 32},
        [JOINT | PLAIN | norms("attn_norm", bias=True)],
        CLASSIC_HEAD | {"output.bias": (VOCABULARY,)},
    ),
    "qwen3moe": (MIXTURE, [BOTH | PER_HEAD | attention() | experts()], HEAD_OF),
    "gpt-oss": (
        MIXTURE | YARN | {"attention.sliding_window": 8},
        [
            norms("attn_norm", "post_attention_norm")
            | attention(True)
            | OUTPUT_BIAS
            | {"attn_sinks.weight": (HEADS,)}
            | experts(True)
        ],
        HEAD_OF | linear("output", VOCABULARY, WIDTH),
    ),
    "mamba": (
        RECURRENT | {"ssm.state_size": 16, "ssm.time_step_rank": 32},
        [
            MAMBA
            | linear("ssm_in", 2 * INNER, WIDTH)
            | linear("ssm_conv1d", INNER, 4, True)
            | linear("ssm_x", 64, INNER)
            | linear("ssm_dt", INNER, 32, True)
            | {"ssm_a": (INNER, 16), "ssm_d": (INNER,)}
        ],
        HEAD_OF,
    ),
    "mamba2": (
        RECURRENT | {"ssm.state_size": STATE, "ssm.time_step_rank": 8, "attention.head_count": 8, "ssm.group_count": 1},
        [
            MAMBA
            | linear("ssm_in", 2 * INNER + 2 * STATE + 8, WIDTH)
            | linear("ssm_conv1d", INNER + 2 * STATE, 4, True)
            | {"ssm_dt.bias": (8,), "ssm_a": (8, 1), "ssm_d": (8, 1), "ssm_norm.weight": (1, INNER)}
        ],
        HEAD_OF,
    ),
    "rwkv7": (
        {"attention.head_count": 0, "attention.head_count_kv": 0, "wkv.head_size": HEAD}
        | {f"attention.{name}_lora_rank": 32 for name in ("decay", "iclr", "value_residual_mix", "gate")},
        [RWKV],
        CLASSIC_HEAD | EMBEDDING_NORM,
    ),
    "lfm2": (
        {"shortconv.l_cache": 3, "attention.head_count_kv": [0, GROUPS]},
        [BOTH | GATED | SHORT | linear("shortconv.out_proj", WIDTH, WIDTH), BOTH | GATED | PER_HEAD | attention()],
        norms("token_embd_norm"),
    ),
    "qwen35": (
        {"ssm.conv_kernel": 4, "ssm.inner_size": WIDTH, "ssm.state_size": HEAD, "ssm.time_step_rank": HEADS}
        | {"ssm.group_count": GROUPS, "full_attention_interval": 2, "rope.dimension_sections": [11, 11, 10, 0]},
        [
            norms("attn_norm", "post_attention_norm") | GATED | layer
            for layer in (DELTA, attention(queries=2 * WIDTH) | PER_HEAD)
        ],
        HEAD_OF,
    ),
    "bert": (
        ALL_HEADS | {"attention.causal": False, "pooling_type": 1, "tokenizer.ggml.token_type_count": 2},
        [attention(True, HEADS) | OUTPUT_BIAS | PLAIN | norms("attn_output_norm", "layer_output_norm", bias=True)],
        EMBEDDING_NORM | linear("position_embd", 2048, WIDTH) | linear("token_types", 2, WIDTH),
    ),
}
_COMMON = {
    "context_length": 2048,
    "embedding_length": WIDTH,
    "feed_forward_length": HIDDEN,
    "vocab_size": VOCABULARY,
    "attention.head_count": HEADS,
    "attention.head_count_kv": GROUPS,
    "attention.layer_norm_epsilon": 1e-5,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
_KEPT_IN_FLOAT32 = ("bias", "position_embd", "token_types", "gate_inp", "lerp", "ssm_norm", "ssm_a", "conv")


def drawn(rng, name, shape):
    """Of a trained model's sizes, with a few channels far louder than the rest, as trained models have."""
    x = rng.standard_normal(shape, np.float32)
    if name.endswith("ssm_a"):
        return -np.exp(x)
    if "norm.weight" in name:
        return (1 + x / 4) * np.where(rng.random(shape) < 0.01, 6, 1).astype(np.float32)
    return x / np.float32(shape[-1] ** 0.5 if len(shape) > 1 and "bias" not in name else 2)


def write(path: Path, architecture: str, formats, runtime=None, seed=0, layers=LAYERS, edit=None, **writer_options):
    """The matrices take the `formats` in turn. `runtime` quantises them; `edit` may change any tensor before that."""
    settings, inner, outer = ARCHITECTURES[architecture]
    writer, rng = gguf.GGUFWriter(path, architecture, **writer_options), np.random.default_rng(seed)
    for key, value in (_COMMON | {"block_count": layers} | settings).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, bool: writer.add_bool}
        add.get(type(value), writer.add_array)(key if key.startswith("tokenizer") else f"{architecture}.{key}", value)
    writer.add_tokenizer_model("none")
    shapes = linear("token_embd", VOCABULARY, WIDTH) | outer
    shapes |= {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in inner[n % len(inner)].items()}
    for index, (name, shape) in enumerate(shapes.items()):
        x, format = drawn(rng, name, shape), formats[index % len(formats)]
        x = edit(name, x) if edit else x
        if len(shape) < 2 or shape[-1] % WIDTH or any(word in name for word in _KEPT_IN_FLOAT32):
            format = "f32"
        blocks = quantised(x, format, runtime) if dtype_of(format).names else x.astype(dtype_of(format))
        writer.add_tensor(name, blocks.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType[format.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
