"""The worker process that holds the user's library. A request is a method's name with its arguments."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from ctypes import c_bool, c_int64, c_void_p
from pathlib import Path
from typing import IO, Any

import numpy as np

from ulpine.backends.endings import as_ulpine_error
from ulpine.backends.frames import read_frames, write_frame
from ulpine.backends.protocol import Identity
from ulpine.backends.spec import Spec, parse
from ulpine.backends.wire import decode, encode
from ulpine.errors import UsageError
from ulpine.targets.ggml.binding import Library
from ulpine.targets.ggml.capture import Answer, Script
from ulpine.targets.ggml.llama import Model, require_layout
from ulpine.targets.ggml.tracer import Store, Tracer

_SOFTWARE = re.compile("llvmpipe|lavapipe|swiftshader", re.IGNORECASE)
_NOT_DEVICES = ("BLAS", "ZenDNN")  # they help the processor, and hold no model


def serve(spec: str, scratch: Path, requests: IO[bytes], replies: IO[bytes]) -> None:
    """Each request gets any number of ("event", …), and then one ("done", …) or an error."""

    def reply(message: Any) -> None:
        write_frame(replies, encode(message, scratch))

    session = _Session(parse(spec), lambda event: reply(("event", event)))
    for request in read_frames(requests):
        method, *arguments = decode(request)
        try:
            reply(("done", getattr(session, method)(*arguments)))
        except Exception as error:
            reply(as_ulpine_error(error))


class _Session:
    _library: Library
    _model: Model | None = None
    _store: Store | None = None

    def __init__(self, spec: Spec, tell: Callable[[Any], None]) -> None:
        self._spec, self._tell = spec, tell
        self._weights: Mapping[str, int] = {}

    def start(self, path: str, switches: Mapping[str, str]) -> dict[str, tuple[str, Identity]]:
        """By each device's name, its backend's name and what it is."""
        os.environ.update(switches)
        try:
            library = self._library = Library(Path(path))
            require_layout(library)
        except OSError as error:
            raise UsageError(f"{path} cannot be loaded ({error}); name another build with lib=.") from error
        except LookupError as error:
            raise UsageError(
                f"{path} is a build of llama.cpp that Ulpine cannot read safely, as {error}; name another with lib=."
            ) from error
        version = f"(ggml {library.text('ggml_version')})" if library.has("ggml_version") else ""
        devices = {}
        for name, handle in library.devices.items():
            backend = library.text("ggml_backend_reg_name", library.pointer("ggml_backend_dev_backend_reg", handle))
            words = library.text("ggml_backend_dev_description", handle).strip()
            identity = Identity(
                "llama.cpp", version, f"{name}, {words}", software=bool(_SOFTWARE.search(words)), shader=name != "CPU"
            )
            if name not in _NOT_DEVICES:
                devices[name] = backend, identity
        return devices

    def load(self, path: str, device: str, weights: Mapping[str, int], embeds: bool, trace: str) -> tuple[int, bool]:
        """The size of the vocabulary, and whether there is a tokenizer."""
        if self._model:
            self._model.close()
        if self._store:
            self._store.close()
        self._store = Store(Path(trace))
        self._model, flash = None, self._spec.option("flash-attn")
        self._model = Model(self._library, Path(path), device, flash.lower() == "on" if flash else None, embeds)
        self._weights = weights
        return self._model.vocabulary_size, self._model.has_tokenizer

    def tokenize(self, prompt: str) -> tuple[list[int], bool]:
        assert self._model
        return self._model.tokenize(prompt)

    def pieces(self, tokens: list[int]) -> list[str]:
        assert self._model
        return self._model.pieces(tokens)

    def run(self, script: Script) -> Answer:
        assert self._model and self._store
        tracer = Tracer(self._library, script, self._store, self._weights, self._tell)
        return self._model.run(script, tracer.callback, tracer.next_batch)

    def replay(self, device: str, tensors: list[dict[str, Any]], data: dict[int, Any]) -> dict[int, Any]:
        return self._library.run(device, tensors, data)

    def quantise(self, values: np.ndarray[Any, Any], kind: int, size: int) -> np.ndarray[Any, Any]:
        """Rows of float32 as `size` bytes of blocks, by the library's own quantiser."""
        out, length = np.empty(size, np.uint8), values.shape[-1]
        importance = np.ones(length, np.float32)
        needs_it = self._library("ggml_quantize_requires_imatrix", c_bool, kind)
        self._library(
            "ggml_quantize_chunk",
            None,
            kind,
            *(c_void_p(array.ctypes.data) for array in (values, out)),
            *map(c_int64, (0, values.size // length, length)),
            c_void_p(importance.ctypes.data if needs_it else None),
        )
        return out

    def has_function(self, name: str) -> bool:
        return self._library.has(name)

    def has_format(self, kind: int, name: str) -> bool:
        return self._library.text("ggml_type_name", kind).lower() == name.lower()
