"""A tiny language model with a cache, and its tokenizer."""

import json

import numpy as np
import onnx

from tests.support.graphs import model, normal

WORDS = ["<end>", "<user>", "<bot>", "<unknown>", *(f"w{index}" for index in range(28))]
TEMPLATE = "{% for m in messages %}<user> {{ m.content }} {% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
DECODER = """g (int64[batch,seq] input_ids, int64[batch,seq] position_ids, float[batch,past,16] past_key)
    => (float[batch,seq,32] logits, float[batch,total,16] present_key) {
    words = Gather(table, input_ids)  places = Gather(positions, position_ids)  x = Add(words, places)
    key = MatMul(x, wk)  present_key = Concat<axis=1>(past_key, key)
    turned = Transpose<perm=[0,2,1]>(present_key)  scores = MatMul(x, turned)  weights = Softmax(scores)
    mixed = MatMul(weights, present_key)  h = Add(mixed, x)  raw = MatMul(h, head)  logits = Add(raw, bias)
}"""


def weights():
    bias = np.where(np.arange(32) < 4, -50, 0).astype(np.float32)  # no special token is generated
    sizes = {"table": (32, 16), "positions": (64, 16), "wk": (16, 16), "head": (16, 32)}
    return {"bias": bias, **{name: normal(*size, seed=seed) / 2 for seed, (name, size) in enumerate(sizes.items())}}


def write_tokenizer(folder, template=None, **changes):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": word, "special": True, **flags} for i, word in enumerate(WORDS[:3])],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "<unknown>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec | changes))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": template}))


def write_decoder(folder, template=None, **changes):
    write_tokenizer(folder, template)
    onnx.save(model(DECODER, **(weights() | changes)), folder / "decoder.onnx")
    return folder / "decoder.onnx"


def greedy(ids, count):
    """The same model in plain NumPy."""
    w, keys, tokens = weights(), np.zeros((0, 16)), []
    for _ in range(count):
        x = w["table"][ids].astype(float) + w["positions"][len(keys) : len(keys) + len(ids)]
        keys = np.concatenate([keys, x @ w["wk"]])
        shares = np.exp(keys @ x[-1])
        ids = [int(np.argmax((shares @ keys / shares.sum() + x[-1]) @ w["head"] + w["bias"]))]
        tokens += ids
    return tokens
