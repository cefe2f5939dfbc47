"""Time and memory on a seeded Llama-7B of 4 GB: `python -m benchmarks.ggml.large SPEC FILE`."""

import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import psutil

from ulpine.api import llamas
from ulpine.judge.options import Options
from ulpine.targets.ggml.replay import quantised
from ulpine.targets.ggml.runtime import Runtime

WIDTH, HIDDEN, VOCABULARY, LAYERS, HEADS = 4096, 11008, 32000, 32, 32


def write(path, runtime, layers=LAYERS):
    """Each matrix is drawn from a pool of blocks, since quantising 7 billion weights would take minutes."""
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    sizes = {"block_count": layers, "context_length": 4096, "embedding_length": WIDTH, "vocab_size": VOCABULARY}
    for key, value in (sizes | {"feed_forward_length": HIDDEN, "attention.head_count": HEADS}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    pools = {
        name: quantised(rng.standard_normal((4096, 256)) / 64, name, runtime).view(np.uint8)
        for name in ("q4_K", "q6_K")
    }
    layer = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")} | {"ffn_down": (WIDTH, HIDDEN)}
    layer |= {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    shapes = {"token_embd": (VOCABULARY, WIDTH), "output": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
    for name, shape in (shapes | {f"blk.{n}.{key}": layer[key] for n in range(layers) for key in layer}).items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", 1 + rng.standard_normal(shape, np.float32) / 4)
            continue
        format = "q6_K" if name.endswith(("ffn_down", "attn_v")) or name == "output" else "q4_K"
        blocks = pools[format][rng.integers(4096, size=(shape[0], shape[1] // 256))].reshape(shape[0], -1)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[format.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(spec, file, layers=LAYERS):
    path, peak, stages = Path(file), [0], {}
    if not path.exists():
        with closing(Runtime(spec)) as runtime:
            write(path, runtime, int(layers))

    def watch():
        while not time.sleep(0.2):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            sizes = [one.as_dict(["memory_info"])["memory_info"] for one in family if one.is_running()]
            peak[0] = max(peak[0], sum(size.rss - size.shared for size in sizes if size))

    def progress(stage, done, total):
        if stage not in stages:
            print(f"{stages.setdefault(stage, time.perf_counter() - start):6.1f} s: {stage}", flush=True)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    print(llamas.check([path], [spec], [], 2, Options(progress=progress), None, {}))
    print(f"{path.stat().st_size / 1e9:.1f} GB in {time.perf_counter() - start:.0f} s; ", end="")
    print(f"{peak[0] / 2**30:.1f} GiB beside mapped files, in all processes")


if __name__ == "__main__":
    main(*sys.argv[1:])
