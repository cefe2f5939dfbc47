"""What is asked of any file that the user names, before it is parsed."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path

from ulpine import limits
from ulpine.errors import UsageError

_EXPORT = "export the model to ONNX first"
_DOWNLOAD = "download the file itself"
_TEXT = rb"[^\x00-\x08\x0e-\x1f]"
# What people name by mistake: how it begins, what it is, and what to do. The first that fits counts.
_MISTAKES = (
    (rb"PK\x03\x04|\x80[\x02-\x05]", "an archive or a PyTorch checkpoint", "unpack it, or export it to ONNX first"),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar", "an archive", "unpack it first"),
    (rb".{4}\0{4}\{", "a safetensors file", f"it holds only weights, so {_EXPORT}"),
    (rb"\x93NUMPY", "a NumPy array", "give it as --inputs"),
    (rb"GGUF", "a GGUF file", _EXPORT),
    (rb".{4}TFL3", "a TensorFlow Lite model", _EXPORT),
    (rb"\x89HDF", "an HDF5 file", _EXPORT),
    (rb".{4}ORTM", "in ONNX Runtime's own .ort format", "name the .onnx file that it was made from"),
    (rb"(?i)\W*<(!doctype html|html)", "a web page", _DOWNLOAD),
    (rb"\0+\Z", "all zeros at its start", "copy or download it again"),
    (rb"\W*ir_version|\W*\"ir_?[vV]ersion", "a model written as text", "save it with onnx.save(model, 'model.onnx')"),
)
OPENING_BYTES = 512


def require_file(path: Path) -> None:
    """Raises `UsageError` unless the path is a readable file with content of its own."""
    try:
        if path.is_dir():
            raise UsageError(f"{path} is a folder; name a file in it.")
        if not path.exists():
            raise UsageError(_absence(path))
        if not path.is_file():
            raise UsageError(f"{path} is a pipe or a device; save its content as a file first.")
        if not path.stat().st_size:
            raise UsageError(f"{path} is empty; save or download it again.")
        if is_lfs_pointer(path):
            raise UsageError(f"{path} is only a Git LFS pointer; fetch the real file with `git lfs pull`.")
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}); check the path and its permissions.") from error


def _absence(path: Path) -> str:
    if path.is_symlink():
        return f"{path} is a link to {path.readlink()}, which is missing; fetch or copy the real file."
    if path.parts[0].lower() in ("http:", "https:"):
        return "Ulpine does not fetch web addresses; download the file, or write hf://OWNER/REPOSITORY/PATH."
    return f"There is no file {path}; check the path."


def require_modest(path: Path, shape: Sequence[int]) -> None:
    """For the shape that a tensor file claims, before anything of that size is made."""
    if math.prod(abs(size) or 1 for size in shape) > limits.MOST_GIVEN_ELEMENTS:
        fact = f"{path} holds a tensor of shape {list(shape)}"
        raise limits.past_limit(fact, limits.MOST_GIVEN_ELEMENTS, "elements", "use less data")


def not_a_model(subject: str, opening: bytes) -> UsageError:
    """Says what a file with these first bytes is instead."""
    for pattern, what, remedy in _MISTAKES:
        if re.match(pattern, opening, re.DOTALL):
            return UsageError(f"{subject} is {what}, not an ONNX model; {remedy}.")
    if re.fullmatch(_TEXT + b"+", opening):  # such as a server's answer to a download that failed
        words = " ".join(opening.decode(errors="replace").split())[:60]
        return UsageError(f"{subject} is text that begins {words!r}, not an ONNX model; name or download a .onnx file.")
    return UsageError(f"{subject} is not an ONNX model; name the .onnx file that the exporter wrote.")


def is_lfs_pointer(path: Path) -> bool:
    return starts_with(path, b"version https://git-lfs")


def starts_with(path: Path, prefix: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix


def first_line(error: Exception) -> str:
    """A library's words, to stand in brackets in one of Ulpine's sentences."""
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
