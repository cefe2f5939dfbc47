"""Plans in the form that the player reads: a manifest, and files of weights. docs/web.md describes the format."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ulpine.engine.plan import ALIGNMENT, FAULTS, SIZES, Binding, Dispatch, Plan, Target, fill, naming, stored_as
from ulpine.numerics.formats import Array, DType

FORMAT = 1
MANIFEST = "model.json"
_FILE_BYTES = 16 << 20  # static hosts limit a file's size, and a browser fetches several files at once
_WORD = 4

Json: TypeAlias = dict[str, Any]
Range: TypeAlias = tuple[str, int, int, int]  # "weights" or "working", the buffer's number there, offset and bytes


def as_json(document: Json) -> bytes:
    """Its last key holds the SHA-256 of all the bytes before that key. `sealed` tells that there must be one."""
    body = json.dumps({"sealed": True, **document}, separators=(",", ":"), allow_nan=False).encode()[:-1]
    return body + f',"sha256":"{hashlib.sha256(body).hexdigest()}"}}'.encode()


def named_by_contents(stem: str, data: bytes) -> str:
    """A browser's cache can then never pair one export's plan with another's numbers."""
    return f"{stem}-{hashlib.sha256(data).hexdigest()[:12]}.bin"


def held_as(dtype: DType) -> DType:
    return stored_as(dtype, Target())


def port(name: str, shape: Sequence[int], dtype: DType) -> Json:
    array = f"{held_as(dtype).kind}32"
    return {"name": name, "shape": list(shape), "size": math.prod(shape), "dtype": dtype.name, "array": array}


def _bytes_of(value: Array, subject: str) -> bytes:
    sink = np.empty(value.size * _WORD, np.uint8)
    fill(sink, value, held_as(value.dtype), subject)
    return sink.tobytes()


@dataclass
class Block:
    """Tensors one after another, as the player's `tensorsIn` reads them."""

    data: bytearray = field(default_factory=bytearray)

    def add(self, tensors: Mapping[str, Array]) -> list[Json]:
        entries = []
        for name, value in tensors.items():
            entries.append({**port(name, value.shape, value.dtype), "offset": len(self.data)})
            self.data += _bytes_of(value, f"tensor {name}")
        return entries


def bundle(name: str, inputs: Iterable[Json], plans: Mapping[Target, Plan], check: str = "") -> dict[str, bytes]:
    """The files, by name, of plans that compute the same outputs. A plan need not read all the `inputs`.

    `check` names the file of the outputs that were stored for these plans.
    """
    weights = _Weights()
    encoded = [{"software": target.software, **_encode(plan, weights)} for target, plan in plans.items()]
    files = [(named_by_contents("weights", data), data) for data in map(bytes, weights.files)]
    manifest = {
        "format": FORMAT,
        "name": name,
        "inputs": list(inputs),
        "outputs": [port(out.name, out.shape, out.dtype) for out in next(iter(plans.values())).outputs],
        "weights": [{"file": file, "bytes": len(data)} for file, data in files],
        "check": check,
        "plans": encoded,
    }
    return {**dict(files), MANIFEST: as_json(manifest)}


@dataclass
class _Weights:
    """Each file becomes one buffer on the GPU. Equal constants are stored once."""

    files: list[bytearray] = field(default_factory=list)
    _ranges: dict[bytes, Range] = field(default_factory=dict)

    def place(self, value: Array, nbytes: int) -> Range:
        data = value.tobytes().ljust(nbytes, b"\0")
        digest = hashlib.sha256(data).digest()
        if digest not in self._ranges:
            number = next((n for n, file in enumerate(self.files) if len(file) + nbytes <= _FILE_BYTES), None)
            if number is None:
                number = len(self.files)
                self.files.append(bytearray())
            file = self.files[number]
            file += bytes(-len(file) % ALIGNMENT)
            self._ranges[digest] = "weights", number, len(file), nbytes
            file += data
        return self._ranges[digest]


def _encode(plan: Plan, weights: _Weights) -> Json:
    working: list[int] = []

    def allocate(nbytes: int) -> Range:
        working.append(nbytes)
        return "working", len(working) - 1, 0, nbytes

    ranges = {
        number: allocate(buffer.nbytes) if buffer.contents is None else weights.place(buffer.data(), buffer.nbytes)
        for number, buffer in enumerate(plan.buffers)
    }
    ranges[FAULTS] = allocate(_WORD)

    def bound(dispatch: Dispatch, binding: Binding) -> Range:
        if binding.buffer != SIZES:
            return ranges[binding.buffer]
        vectors = -(-len(dispatch.sizes) // 4)
        return weights.place(np.array(dispatch.sizes, np.uint32), vectors * 4 * _WORD)

    kernels: dict[str, Json] = {}
    numbers: dict[str, int] = {}
    dispatches = []
    for dispatch in plan.dispatches:
        kernels.setdefault(dispatch.source, _kernel(dispatch))
        dispatches.append(
            {
                "kernel": numbers.setdefault(dispatch.source, len(numbers)),
                "ranges": [bound(dispatch, binding) for binding in dispatch.bindings],
                "workgroups": dispatch.workgroups,
            }
        )
    return {
        "working": [{"bytes": nbytes} for nbytes in working],
        "kernels": list(kernels.values()),
        "dispatches": dispatches,
        "inputs": [{"name": given.name, "range": ranges[given.buffer]} for given in plan.inputs],
        # An output is at the start of a buffer that may be far larger.
        "outputs": [
            {"name": out.name, "range": (*ranges[out.buffer][:3], max(math.prod(out.shape), 1) * _WORD)}
            for out in plan.outputs
        ],
        "faults": {"range": ranges[FAULTS], "messages": plan.faults} if plan.faults else None,
    }


def _kernel(dispatch: Dispatch) -> Json:
    bindings = [binding.kind for binding in dispatch.bindings]
    return {"name": dispatch.kernel, "subject": naming(dispatch.nodes), "source": dispatch.source, "bindings": bindings}
