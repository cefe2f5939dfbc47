"""Generating text, unjudged, as `ulpine run --prompt` does."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ulpine.api.session import Session
from ulpine.graph.data.generating import Side, generate
from ulpine.graph.data.reader import Reader


def stream_text(model: str, on: str, prompt: str, count: int, tokenizer: str | None = None) -> Iterator[str]:
    """The text, piece by piece. It runs in this process, so that wgpu can keep the cache on the GPU."""
    session = Session(model, on)
    reader = Reader(session.graph, model, tokenizer=tokenizer)
    words, ids = reader.tokenizer, reader.tokenizer.encode(prompt).ids
    side = Side(reader.text_model, partial(session.run, keep=reader.text_model.carried))
    tokens, shown = [], 0
    for token in generate(side.start(ids), count, words.stops):
        tokens.append(token)
        # A character may take several tokens, and is a replacement mark until it is whole.
        text = words.continuation(ids, tokens).rstrip("\N{REPLACEMENT CHARACTER}")
        yield text[shown:]
        shown = max(shown, len(text))
    yield words.continuation(ids, tokens)[shown:]
