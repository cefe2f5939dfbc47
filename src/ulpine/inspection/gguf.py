"""The weights of a GGUF file."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ulpine.errors import NoReferenceError
from ulpine.inspection.weights import Weight
from ulpine.numerics.formats import Array
from ulpine.ops.ggml.blocks import block_length, dtype_of, unpacked
from ulpine.targets.ggml.file import File, Length

_SETTINGS = {
    "block_count": "layers",
    "embedding_length": "width",
    "attention.head_count": "heads",
    "expert_count": "experts",
    "context_length": "context",
}
_BLOCKS = 2**12  # that are unpacked at once


def settings_of(file: File) -> dict[str, str]:
    found = {"architecture": file.architecture} | {word: file.setting(key) for key, word in _SETTINGS.items()}
    found |= {"tokenizer": file.metadata.get("tokenizer.ggml.model"), "parts": file.metadata.get("split.count")}
    return {word: str(value) for word, value in found.items() if value and not isinstance(value, Length)}


def weights_of_gguf(file: File) -> Iterator[Weight]:
    for name, stored in file.tensors.items():
        values = None
        if stored.raw is not None:
            blocks = stored.raw.view(dtype_of(stored.type.lower()))
            values = _values(blocks) if blocks.dtype.names else blocks
        # Factors of rotary frequencies are a table, and may be one number throughout or beyond all reason.
        yield Weight(
            name,
            stored.type,
            stored.shape,
            None if values is None else values.reshape(stored.shape),
            is_literal=name.startswith("rope_"),
        )


def _values(blocks: Array) -> Array | None:
    """One tensor at a time is unpacked, which the caller drops before it takes the next."""
    values = np.empty((len(blocks), block_length(blocks.dtype)), np.float32)
    try:
        with np.errstate(all="ignore"):
            for first in range(0, len(blocks), _BLOCKS):
                values[first : first + _BLOCKS] = unpacked(blocks[first : first + _BLOCKS, None])
    except NoReferenceError:
        return None
    return values
