"""Faults planted in a real run are traced to their nodes: `python -m benchmarks.ggml.faults SPEC [OP]`."""

import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

from benchmarks.ggml.models import write
from benchmarks.ggml.planting import planted
from ulpine.api import llamas
from ulpine.judge.options import Options
from ulpine.targets.ggml.runtime import Runtime

FAULTS = [
    ("llama", "GET_ROWS", "embd", "×1.0005", "always"),
    ("llama", "RMS_NORM", "norm-1", "×1.0005", "always"),
    ("llama", "MUL", "ffn_norm-0", "tail", "always"),
    ("llama", "MUL", "attn_norm-1", "×1.01", "fused"),
    ("llama", "MUL_MAT", "Qcur-0", "×1.01", "always"),
    ("llama", "MUL_MAT", "Vcur-1", "×0.99", "in the model"),
    ("llama", "MUL_MAT", "ffn_gate-0", "one element", "always"),
    ("llama", "MUL_MAT", "ffn_out-0", "noise", "always"),
    ("llama", "MUL_MAT", "ffn_up-0", "offset", "in the model"),
    ("llama", "MUL_MAT", "result_output", "shifted", "always"),
    ("llama", "ROPE", "Kcur-1", "×1.01", "always"),
    ("llama", "FLASH_ATTN_EXT", "__fattn__-0", "×0.99", "always"),
    ("llama", "FLASH_ATTN_EXT", "__fattn__-1", "noise", "in the model"),
    ("llama", "SWIGLU", "ffn_swiglu-0", "nan", "always"),
    ("llama", "ADD", "ffn_inp-0", "one element", "afterwards"),
    ("llama", "ADD", "l_out-0", "offset", "fused"),
    ("llama", "ROPE", "Qcur-1", "crash", "always"),
    ("gemma2", "GEGLU", "ffn_geglu-1", "×1.01", "always"),
    ("gpt2", "NORM", "norm-0", "offset", "always"),
    ("gpt2", "GELU", "ffn_gelu-0", "noise", "always"),
    ("qwen3moe", "MUL_MAT_ID", "ffn_moe_down-0", "×1.01", "always"),
    ("qwen3moe", "ARGSORT", "ffn_moe_argsort-0", "reversed", "always"),
    ("qwen3moe", "SOFT_MAX", "ffn_moe_probs-1", "×1.0005", "always"),
    ("qwen35", "GATED_DELTA_NET", "__fgdn_ch__-0", "×1.01", "always"),
    ("qwen35", "SSM_CONV", "conv_output_raw-0", "tail", "in the model"),
]


def main(spec, only=""):
    traced, chosen = 0, [fault for fault in FAULTS if only in ("", fault[1])]
    with tempfile.TemporaryDirectory() as scratch, closing(Runtime(spec)) as runtime:
        for architecture, op, name, damage, when in chosen:
            path = Path(scratch, f"{architecture}.gguf")
            if not path.exists():
                write(path, architecture, ["q4_K", "q8_0", "q6_K", "q4_0", "f16"], runtime)
            # No switch cures a planted fault, and trying each would take most of the time.
            with planted(op, name, damage, when), mock.patch.object(Runtime, "remedies", return_value=[]):
                report = llamas.check([path], [spec], [], 1, Options(repeat=1), None, {})
            faults = [f for f in report.findings if f.verdict == ("undecided" if damage == "crash" else "wrong")]
            is_traced = bool(faults) and all(f.places and (f.places[0].op, f.nodes[0]) == (op, name) for f in faults)
            traced += is_traced
            told = [(f.verdict, f.nodes[:1], f.cause) for f in report.findings if f.verdict != "imprecise"]
            print("traced" if is_traced else "MISSED", op, name, damage, when, told[:2], flush=True)
    print(f"{traced} of {len(chosen)} were traced to their nodes")


if __name__ == "__main__":
    main(*sys.argv[1:])
