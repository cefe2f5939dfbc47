"""The files of an exported folder: the model, the player, and the page that checks them on a visitor's GPU."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from ulpine.numerics.formats import Array
from ulpine.web import STATIC
from ulpine.web.bundle import FORMAT, MANIFEST, Block, as_json, bundle, named_by_contents, port
from ulpine.web.plans import Compiled

_CHECK = "check.json"
_COPIED = ("index.html", "check.js", "page.css", "player.js", "player.d.ts")
FIXED_NAMES = (*_COPIED, _CHECK, MANIFEST)
DATA_FILES = (_CHECK, MANIFEST, "*.bin")  # an edit of these is damage, which a new export repairs
_SCRIPTS = ("check.js", "player.js")


@dataclass(frozen=True)
class Reference:
    """What a right device computes from the stored inputs."""

    expected: Mapping[str, Array]
    allowances: Mapping[str, Array]  # float32, for each element of `expected`
    if_within: str = ""  # why outputs within the allowances would prove nothing
    if_beyond: str = ""  # why outputs beyond them would accuse no one


def files_of(name: str, compiled: Compiled, reference: Reference) -> dict[str, bytes]:
    """By name. The manifests come after the files that they name."""
    inputs = [port(given, value.shape, value.dtype) for given, value in compiled.feed.items()]
    # Git may have changed the ends of lines, here or on the way to the host. The page ignores that too.
    copies = {copied: (STATIC / copied).read_bytes().replace(b"\r", b"") for copied in _COPIED}
    tensors = Block()
    check = {
        "format": FORMAT,
        "inputs": tensors.add(compiled.feed),
        "expected": tensors.add(reference.expected),
        "allowances": tensors.add(reference.allowances),
        "ifWithin": reference.if_within,
        "ifBeyond": reference.if_beyond,
        "scripts": {script: hashlib.sha256(copies[script]).hexdigest() for script in _SCRIPTS},
    }
    data = bytes(tensors.data)
    file = named_by_contents("check", data)
    return {
        **copies,
        file: data,
        **bundle(name, inputs, compiled.plans, file),
        _CHECK: as_json({**check, "file": file}),
    }
