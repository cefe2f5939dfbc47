"""The audit on healthy architectures of timm and transformers, with random weights: each should be `sound`.

    python -m benchmarks.audit_models [--device cuda] [--compile] [--modes forward train] [--casts off on] [NAME ...]
    python -m benchmarks.audit_models --speed

The models are narrow and shallow, so that a run is quick; their operators are those of the full ones.
"""

import argparse
import time
import warnings
from functools import partial

import torch

import ulpine

_TEXT = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "vocab_size": 500,
}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
IMAGES = {
    "resnet18": {"channels": (8, 16, 32, 64)},
    "mobilenetv3_small_050": {},
    "test_efficientnet": {},
    "convnext_atto": {"depths": (1, 1, 1, 1), "dims": (16, 32, 48, 64)},
    "regnety_002": {},
    "densenet121": {"block_config": (2, 2, 2, 2), "growth_rate": 8},
    "vit_tiny_patch16_224": {"img_size": 64, "depth": 2},
    "swin_tiny_patch4_window7_224": {
        "img_size": 64,
        "embed_dim": 24,
        "depths": (2, 2),
        "num_heads": (3, 6),
        "window_size": 4,
    },
    "levit_128s": {"img_size": 64, "embed_dim": (32, 48, 64), "num_heads": (2, 3, 4), "depth": (1, 1, 1)},
    "xcit_nano_12_p16_224": {"depth": 2},
}
TEXTS = {
    "bert": ("MaskedLM", _TEXT),
    "deberta-v2": ("MaskedLM", {**_TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "gpt2": ("CausalLM", {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 500}),
    "llama": ("CausalLM", _DECODER),
    "qwen3": ("CausalLM", _DECODER),
    "gemma2": ("CausalLM", _DECODER),
    "mixtral": ("CausalLM", {**_DECODER, "num_local_experts": 4}),
    "mamba": ("CausalLM", {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 500}),
    "t5": (
        "Seq2SeqLM",
        {
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 128,
            "num_layers": 2,
            "num_heads": 4,
            "vocab_size": 500,
            "decoder_start_token_id": 0,
        },
    ),
    "bloom": ("CausalLM", {"hidden_size": 64, "n_layer": 2, "n_head": 4, "vocab_size": 500}),
}
ALLOWED = ("tf32",)  # cuDNN's convolutions use it unless told otherwise


def image_model(name, device, size=64, **settings):
    import timm

    model = timm.create_model(name, **settings).to(device)
    images, labels = torch.randn(2, 3, size, size, device=device), torch.tensor([1, 7], device=device)
    return model, lambda call: torch.nn.functional.cross_entropy(call(images), labels)


def text_model(name, device, has_dropout):
    import transformers

    head, settings = TEXTS[name]
    config = transformers.AutoConfig.for_model(name, **settings)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float) and not has_dropout:
            setattr(config, key, 0.0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).to(device)
    tokens, mask = torch.randint(3, 500, (2, 12), device=device), torch.ones(2, 12, dtype=torch.long, device=device)
    mask[1, 9:] = 0
    return model, lambda call: call(input_ids=tokens, attention_mask=mask, labels=tokens).loss


def step(model, loss_of, call, trains, autocast):
    model.train(trains)
    with torch.set_grad_enabled(trains), autocast:
        loss = loss_of(call)
    if trains:
        loss.backward()
        torch.optim.AdamW(model.parameters()).step()


def survey(options):
    runs = passed = 0
    for name in options.names or [*IMAGES, *TEXTS]:
        for mode, cast in ((mode, cast) for mode in options.modes for cast in options.casts):
            torch.manual_seed(0)
            if name in IMAGES:
                model, loss_of = image_model(name, options.device, num_classes=10, **IMAGES[name])
            else:
                model, loss_of = text_model(name, options.device, has_dropout=not options.compile)
            autocast, start = torch.autocast(options.device, torch.bfloat16, cast == "on"), time.process_time()
            with ulpine.audit(allow=ALLOWED) as audit:
                step(model, loss_of, torch.compile(model) if options.compile else model, mode == "train", autocast)
            (result,) = audit.report.results
            runs, passed = runs + 1, passed + (result.exit_code == 0)
            print(
                f"{name} {mode} autocast={cast}: {result.verdict}, {result.judged} of {len(result.nodes)} nodes, ",
                end="",
            )
            print(f"sensitivity {result.sensitivity}, {time.process_time() - start:.1f} CPU s", flush=True)
            for finding in (finding for finding in result.findings if not finding.allowed):
                print(f"    {finding.verdict} {finding.places[:1]}: {finding.cause} {finding.evidence[:2]}")
            for note in result.notes if options.notes else ():
                print(f"    {note}")
    print(f"torch {torch.__version__} on {options.device}: {passed} of {runs} runs exit 0")


def timed(title, work):
    def seconds(work):
        start = time.process_time(), time.perf_counter()
        work()
        torch.cuda.synchronize() if torch.cuda.is_initialized() else None
        return time.process_time() - start[0], time.perf_counter() - start[1]

    def audited():
        with ulpine.audit(allow=ALLOWED) as audit:
            work()
        verdicts.append(audit.report.verdict)

    verdicts = []
    work()
    plain, watched = seconds(work), seconds(audited)
    plain, watched = (f"{cpu:.2f} CPU s in {wall:.2f} s" for cpu, wall in (plain, watched))
    print(f"{title}: {verdicts[0]}; plain {plain}; audited {watched}")


def speed(device):
    with ulpine.audit():  # imports are not timed
        torch.ones(2).mul(2).softmax(0)
    if device == "cpu":
        model, _ = image_model("resnet18", device)
        timed("ResNet-18 forward on 1×3×224×224", torch.no_grad()(partial(model.eval(), torch.randn(1, 3, 224, 224))))
        model, loss_of = image_model("resnet18", device, size=96)
        timed(
            "ResNet-18 AdamW step on 2×3×96×96",
            partial(step, model, loss_of, model, True, torch.autocast(device, enabled=False)),
        )
        return
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device(device):
        model, tokens = transformers.LlamaForCausalLM(config).bfloat16().eval(), torch.randint(128256, (1, 128))
    timed("a 1.2B Llama in bf16 on 128 tokens", torch.no_grad()(partial(model, tokens)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--modes", nargs="+", choices=["forward", "train"], default=["forward", "train"])
    parser.add_argument("--casts", nargs="+", choices=["off", "on"], default=["off", "on"])
    for flag in ("--compile", "--speed", "--notes"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    speed(options.device) if options.speed else survey(options)


if __name__ == "__main__":
    main()
