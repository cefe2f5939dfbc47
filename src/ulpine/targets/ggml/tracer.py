"""The callback by which llama.cpp's scheduler asks whether to stop after a node, and then shows it."""

from __future__ import annotations

import ctypes
import hashlib
import re
from collections.abc import Callable, Mapping
from ctypes import c_bool, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ulpine.targets.ggml.binding import Library, TensorPointer
from ulpine.targets.ggml.capture import Operation, Script, Snapshot, Written

_CALLBACK = ctypes.CFUNCTYPE(c_bool, TensorPointer, c_bool, c_void_p)
_VIEWS = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_COMPUTE = 16  # a flag of the nodes that run, in builds that can leave out a branch
_ALIGNMENT = 64
_COPY = re.compile(r"[^#]+#(.+)#\d+")


def _original_of(name: str) -> str:
    """The name of the tensor that the scheduler has copied to another device under this one; empty if none."""
    return found[1] if (found := _COPY.fullmatch(name)) else ""


class Store:
    """The trace's file."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b")  # after a crash, the next worker goes on with it
        self._places: dict[bytes, int] = {}

    def put(self, raw: np.ndarray[Any, Any]) -> int:
        digest = hashlib.sha1(raw.data, usedforsecurity=False).digest()
        if digest not in self._places:
            self._places[digest] = self._file.seek(0, 2)
            self._file.write(raw.data)
            self._file.write(bytes(-raw.size % _ALIGNMENT))
            self._file.flush()  # the next node may crash
        return self._places[digest]

    def get(self, at: int, size: int) -> np.ndarray[Any, Any]:
        self._file.seek(at)
        return np.frombuffer(self._file.read(size), np.uint8)

    def close(self) -> None:
        self._file.close()


class Tracer:
    """For one run. `weights` gives the size in bytes of each tensor in the model's file."""

    def __init__(
        self, library: Library, script: Script, store: Store, weights: Mapping[str, int], tell: Callable[[Any], None]
    ) -> None:
        self._library, self._script, self._store, self._weights, self._tell = library, script, store, weights, tell
        self._needed = _COMPUTE if library.has("ggml_build_forward_select") else 0
        self._step, self._turn = 0, -1
        self._wanted = {one.turn for results in (script.stops or {}).values() for one in results}
        self._tensors: dict[int, Any] = {}
        self._named: dict[str, list[Any]] = {}  # the tensors of this batch so far
        self._error: Exception | None = None
        self._type = cache(self._type_of)
        self.callback = _CALLBACK(self._visit) if script.traced or script.stops is not None else None

    def next_batch(self) -> None:
        if self._error:
            raise self._error
        self._step += 1
        self._named.clear()

    def _visit(self, tensor: Any, is_asking: bool, _: Any) -> bool:
        """No exception can pass through the library."""
        self._turn += is_asking
        try:
            if not self._error:
                return (self._trace if self._script.traced else self._stop)(tensor, is_asking)
        except Exception as error:
            self._error = error
        return not is_asking

    def _trace(self, tensor: Any, is_asking: bool) -> bool:
        if not is_asking:
            self._tell(Written(self._turn, self._store.put(self._library.read(tensor))))
            return True
        fields, op = tensor[0], self._library.text("ggml_op_desc", tensor)
        self._named.setdefault(fields.name.decode(errors="replace"), []).append(tensor)
        if op in _VIEWS or 0 in fields.ne or fields.flags & self._needed != self._needed:
            return False
        # Read now, since the node may overwrite them. A copy's second source is only its destination.
        links = [fields.src[0]] if op == "CPY" else [*fields.src[:2], tensor] if op == "SET_ROWS" else list(fields.src)
        while links and not links[-1]:
            links.pop()
        sources = tuple(self._read(link) if link else None for link in links)
        family = self._library.text("ggml_op_name", fields.op)
        family, params = family if family != op else "", bytes(fields.op_params)
        self._tell(Operation(op, family, params, sources, self._snapshot(tensor), self._step, self._turn))
        return True

    def _stop(self, tensor: Any, is_asking: bool) -> bool:
        assert self._script.stops is not None
        if is_asking:
            if self._turn in self._wanted:
                self._tensors[self._turn] = tensor
            return self._turn in self._script.stops
        changed = []
        for traced in self._script.stops[self._turn]:
            raw = self._library.read(result := self._tensors.pop(traced.turn))
            if not np.array_equal(raw, before := self._store.get(traced.at, raw.size)):
                self._tell(Written(traced.turn, self._store.put(raw)))
                changed.append((result, before))
        for result, raw in changed:
            self._library.write(result, raw)
        return True

    def _read(self, tensor: Any) -> Snapshot:
        """A weight is taken from the file: that is what it should be, and a repacked one cannot be read back."""
        snapshot = self._snapshot(tensor)
        if snapshot.weight:
            return snapshot
        raw = self._library.read(tensor)
        return self._as_original(snapshot, raw)._replace(at=self._store.put(raw))

    def _as_original(self, copy: Snapshot, raw: np.ndarray[Any, Any]) -> Snapshot:
        """A copy from another device stands for its original. It bears only that one's name, which others may share."""
        named = [(self._snapshot(tensor), tensor) for tensor in self._named.get(_original_of(copy.name), ())]
        alike = [(one, tensor) for one, tensor in named if (one.type, one.ne, one.nb) == (copy.type, copy.ne, copy.nb)]
        if len(alike) > 1:
            alike = [(one, tensor) for one, tensor in alike if np.array_equal(self._library.read(tensor), raw)]
        return alike[-1][0] if alike else copy

    def _snapshot(self, tensor: Any) -> Snapshot:
        fields = tensor[0]
        root = fields.view_src or tensor
        name, lasts = root[0].name.decode(errors="replace"), not root[0].op
        weight = _original_of(name) or name
        is_weight = lasts and self._weights.get(weight) == self._library("ggml_nbytes", c_size_t, root)
        return Snapshot(
            fields.name.decode(errors="replace"),
            *self._type(fields.type),
            tuple(fields.ne),
            tuple(fields.nb),
            (-1 if lasts and not _original_of(name) else self._step, ctypes.addressof(root[0]), name),
            fields.view_offs if fields.view_src else 0,
            self._library("ggml_nbytes", c_size_t, tensor),
            lasts,
            self._library.text("ggml_backend_buffer_name", c_void_p(root[0].buffer)),
            weight if is_weight else "",
        )

    def _type_of(self, number: int) -> tuple[str, tuple[int, int]]:
        block = self._library("ggml_blck_size", c_int64, number), self._library("ggml_type_size", c_size_t, number)
        return self._library.text("ggml_type_name", number), block
