"""libllama through ctypes. Its parameter structs change every few weeks, so fields are found by their defaults."""

from __future__ import annotations

import codecs
import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ulpine.errors import BackendError, UsageError
from ulpine.targets.ggml.binding import Library
from ulpine.targets.ggml.capture import BATCH, Answer, Script
from ulpine.threads import CORES

_CELLS = 256  # a cache is padded to a multiple of this
_GPU_LAYERS = 4  # the word of `llama_model_params` after its two pointers
_ALL_LAYERS = 999
# Runs of default words in `llama_context_params`, and where in each the field lies.
_THREADS = (4, 4), 0
_FLASH_ATTENTION = (-1, -1, -1, -1), 3  # after the kinds of scaling, pooling and attention
_CALLBACK = (0, 0, 0, 0, 1, 1), 0  # two null pointers, and then float16 for keys and for values


class _Struct(ctypes.Structure):
    """Any large struct. Those travel in memory on every platform, so that room to spare does no harm."""

    _fields_ = (("words", c_int32 * 128),)

    def find(self, field: tuple[tuple[int, ...], int]) -> int:
        words, (run, offset) = list(self.words), field
        found = next((at for at in range(64) if tuple(words[at : at + len(run)]) == run), None)
        if found is None:
            raise LookupError("its llama_context_params has another layout")
        return found + offset

    def point(self, word: int, target: Any) -> None:
        c_void_p.from_buffer(self, 4 * word).value = ctypes.cast(target, c_void_p).value


def require_layout(library: Library) -> None:
    """Raises `LookupError` unless the fields that Ulpine sets can be found."""
    model = list(library("llama_model_default_params", _Struct).words)
    if model[:_GPU_LAYERS] != [0] * _GPU_LAYERS or model[_GPU_LAYERS] not in (-1, 0, _ALL_LAYERS) or model[5] != 1:
        raise LookupError("its llama_model_params has another layout")
    context = library("llama_context_default_params", _Struct)
    if context.find(_CALLBACK) % 2 or context.find(_THREADS) > context.find(_CALLBACK) or context.words[2] != BATCH:
        raise LookupError("its llama_context_params has another layout")


class Model:
    def __init__(self, library: Library, path: Path, device: str, flash_attention: bool | None, embeds: bool) -> None:
        self._library, self._flash_attention, self._embeds = library, flash_attention, embeds
        library("llama_backend_init", None)
        params = library("llama_model_default_params", _Struct)
        self._devices = (c_void_p * 2)(None if device == "CPU" else library.devices[device], None)
        params.point(0, self._devices)
        params.words[_GPU_LAYERS] = 0 if device == "CPU" else _ALL_LAYERS
        self._model = library.pointer("llama_model_load_from_file", bytes(path), params)
        if not self._model:
            raise BackendError("llama.cpp could not load the model")
        self._vocabulary = library.pointer("llama_model_get_vocab", self._model)
        self.vocabulary_size: int = library("llama_vocab_n_tokens", c_int32, self._vocabulary)
        self.has_tokenizer = bool(library("llama_vocab_type", c_int, self._vocabulary))

    def close(self) -> None:
        self._library("llama_model_free", None, self._model)

    def tokenize(self, prompt: str) -> tuple[list[int], bool]:
        """The tokens, and whether they are in the model's chat template."""
        chat = self._as_chat(text := prompt.encode(errors="replace"))
        text = chat or text
        ids = (c_int32 * (2 * len(text) + 16))()
        count = self._library("llama_tokenize", c_int32, self._vocabulary, text, len(text), ids, len(ids), True, True)
        return list(ids[: max(count, 0)]), bool(chat)

    def _as_chat(self, text: bytes) -> bytes:
        """Empty if the model has no template, or none that libllama knows."""
        template = self._library("llama_model_chat_template", c_char_p, self._model, None)
        message, out = (c_char_p * 2)(b"user", text), ctypes.create_string_buffer(len(text) + 2**14)
        arguments = template, message, c_size_t(1), True, out, len(out)
        length = self._library("llama_chat_apply_template", c_int32, *arguments) if template else 0
        return out.raw[:length] if 0 < length <= len(out) else b""

    def run(self, script: Script, callback: Any, next_batch: Callable[[], None]) -> Answer:
        """`next_batch` is called after each batch, and may raise what the callback could not."""
        outputs, tokens = [], list[int]()
        with self._context(len(script.prompt) + script.steps, callback) as context:

            def feed(ids: Sequence[int], function: str = "llama_decode") -> None:
                array = (c_int32 * len(ids))(*ids)
                status = self._library(
                    function, c_int32, context, self._library("llama_batch_get_one", _Struct, array, len(ids))
                )
                self._library("llama_synchronize", None, context)
                next_batch()
                if status:
                    raise BackendError(f"{function} failed with status {status}")

            batches = self._feed_prompt(script.prompt, feed)
            outputs.append(self._output(context))
            for step in range(0 if self._embeds else script.steps if script.tokens is None else len(script.tokens)):
                tokens.append(int(np.nan_to_num(outputs[-1], nan=-np.inf).argmax()))
                feed([tokens[-1] if script.tokens is None else script.tokens[step]])
                outputs.append(self._output(context))
                if script.tokens is None and self._ends(tokens[-1]):
                    break
        return Answer(outputs, tokens, not self._embeds, batches)

    def _feed_prompt(self, prompt: Sequence[int], feed: Callable[..., None]) -> int:
        """Gives the number of batches that it took."""
        if not self._embeds and not self._library("llama_model_has_encoder", c_bool, self._model):
            for first in range(0, len(prompt), BATCH):
                feed(prompt[first : first + BATCH])
            return -(-len(prompt) // BATCH)
        if len(prompt) > BATCH:
            raise UsageError(f"The prompt has {len(prompt):,} tokens, and this model takes {BATCH}; shorten it.")
        if self._embeds:
            feed(prompt)
            return 1
        feed(prompt, "llama_encode")
        feed([max(self._library("llama_model_decoder_start_token", c_int32, self._model), 0)])
        return 2

    @contextmanager
    def _context(self, tokens: int, callback: Any) -> Iterator[c_void_p]:
        params = self._library("llama_context_default_params", _Struct)
        threads, hook = params.find(_THREADS), params.find(_CALLBACK)
        if self._flash_attention is not None:
            try:
                params.words[params.find(_FLASH_ATTENTION)] = self._flash_attention
            except LookupError:
                raise UsageError("This build is too old for flash-attn=; leave it out.") from None
        params.words[0] = -(-tokens // _CELLS) * _CELLS
        params.words[threads] = params.words[threads + 1] = min(psutil.cpu_count(logical=False) or 1, CORES)
        if callback is not None:
            params.point(hook, callback)
        context = self._library.pointer("llama_init_from_model", self._model, params)
        if not context:
            raise BackendError("llama.cpp could not make a context for the model")
        try:
            if self._embeds:
                self._library("llama_set_embeddings", None, context, True)
            yield context
        finally:
            self._library("llama_free", None, context)

    def _output(self, context: c_void_p) -> np.ndarray[Any, Any]:
        floats = ctypes.POINTER(ctypes.c_float)
        if self._embeds:
            is_ranked = self._library("llama_pooling_type", c_int, context) == 4  # its output is one score
            size = 1 if is_ranked else self._library("llama_model_n_embd", c_int32, self._model)
            pooled = self._library("llama_get_embeddings_seq", floats, context, 0)
            values = pooled or self._library("llama_get_embeddings_ith", floats, context, -1)
        else:
            size, values = self.vocabulary_size, self._library("llama_get_logits_ith", floats, context, -1)
        if not values:
            raise BackendError("llama.cpp gave neither logits nor an embedding")
        return np.ctypeslib.as_array(values, (size,)).copy()

    def _ends(self, token: int) -> bool:
        return self.has_tokenizer and bool(self._library("llama_vocab_is_eog", c_bool, self._vocabulary, token))

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """A character whose bytes lie in several tokens goes with the last of them."""
        if not self.has_tokenizer:
            return [f"<{token}>" for token in tokens]
        decoder, out = codecs.getincrementaldecoder("utf-8")("replace"), ctypes.create_string_buffer(1024)
        pieces = []
        for token in tokens:
            length = self._library("llama_token_to_piece", c_int32, self._vocabulary, token, out, len(out), 0, True)
            pieces.append(decoder.decode(out.raw[: max(length, 0)]))
        return pieces
