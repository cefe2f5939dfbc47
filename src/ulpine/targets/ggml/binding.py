"""ggml through ctypes. Operators and types are asked for by name, and only the layout of `ggml_tensor` is assumed.

This file is also the start of every repro script, so it imports nothing but NumPy and the standard library.
"""

import ctypes
import re
import sys
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np


class Tensor(ctypes.Structure):
    pass


TensorPointer = ctypes.POINTER(Tensor)
Tensor._fields_ = (
    *(("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4), ("op", c_int)),
    *(("op_params", c_int * 16), ("flags", c_int), ("src", TensorPointer * 10), ("view_src", TensorPointer)),
    *(("view_offs", c_size_t), ("data", c_void_p), ("name", ctypes.c_char * 64), ("extra", c_void_p)),
    ("padding", ctypes.c_char * 8),
)


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_OBJECT_HEADER = 32  # bytes before each tensor in a context
_ACCELERATOR_NAMES = ("BLAS", "ZenDNN")
_OUTPUT, _WEIGHTS = 2, 1  # a tensor's flag, and a buffer's usage
_LOG = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_ERROR = 4  # a level of the log


def _print_error(level: int, text: bytes, _: Any) -> None:
    if level == _ERROR:
        sys.stderr.write(text.decode(errors="replace"))


_log = _LOG(_print_error)


def libraries_in(folder: Path, name: str) -> list[Path]:
    pattern = re.compile(rf"(lib)?{name}(\.\d+)*\.(so|dylib|dll)(\.\d+)*")
    return sorted((path for path in folder.glob("*") if pattern.fullmatch(path.name)), key=lambda path: len(path.name))


class Library:
    def __init__(self, path: Path) -> None:
        """`path` is libllama. Windows looks for no symbol in a library's dependencies, so those are opened too."""
        others = [found for name in ("ggml", "ggml-base") for found in libraries_in(path.parent, name)[:1]]
        self._libraries = [ctypes.CDLL(str(file)) for file in (*reversed(others), path)]
        self._functions: dict[tuple[str, Any], Any] = {}
        self._require_layout()
        self("llama_log_set", None, _log, None)
        if not self("ggml_backend_reg_count", c_size_t):  # its backends are plug-ins
            for folder in (path.parent, path.parent.parent / "bin"):
                self("ggml_backend_load_all_from_path", None, bytes(folder))
        handles = (
            self.pointer("ggml_backend_dev_get", c_size_t(n)) for n in range(self("ggml_backend_dev_count", c_int))
        )
        self.devices = {self.text("ggml_backend_dev_name", handle): handle for handle in handles}
        self._backends: dict[str, c_void_p] = {}

    def has(self, name: str) -> bool:
        return any(hasattr(library, name) for library in self._libraries)

    def __call__(self, name: str, result: Any, *arguments: Any) -> Any:
        if (name, result) not in self._functions:
            library = next((library for library in self._libraries if hasattr(library, name)), None)
            if library is None:
                raise LookupError(f"it has no function {name}")
            function = self._functions[name, result] = library[name]
            function.restype = result
        return self._functions[name, result](*arguments)

    def pointer(self, name: str, *arguments: Any) -> c_void_p:
        return c_void_p(self(name, c_void_p, *arguments))

    def text(self, name: str, *arguments: Any) -> str:
        return str((self(name, c_char_p, *arguments) or b"").decode(errors="replace"))

    def read(self, tensor: Any) -> Any:
        raw = np.empty(self("ggml_nbytes", c_size_t, tensor), np.uint8)
        self("ggml_backend_tensor_get", None, tensor, c_void_p(raw.ctypes.data), c_size_t(0), c_size_t(raw.size))
        return raw

    def write(self, tensor: Any, raw: Any) -> None:
        self("ggml_backend_tensor_set", None, tensor, c_void_p(raw.ctypes.data), c_size_t(0), c_size_t(raw.size))

    def number(self, kind: str, name: str, last: str = "") -> int:
        """Of an `op`, a `unary_op` or a `glu_op`. The table of names must not be read past its `last`."""
        for number in takewhile(lambda n: n < 256, count()):
            found = self.text(f"ggml_{kind}_name", number)
            if found == name:
                return number
            if found == last != "":
                break
        raise NotImplementedError(f"this build has no {name}")

    def _context(self, cleanup: ExitStack, tensors: int) -> c_void_p:
        context = self.pointer("ggml_init", _InitParams(2**20 + 1024 * tensors, None, True))
        cleanup.callback(self, "ggml_free", None, context)
        return context

    def _require_layout(self) -> None:
        """Has the library make a view, and looks whether each field is where it is expected."""
        if self("ggml_tensor_overhead", c_size_t) != ctypes.sizeof(Tensor) + _OBJECT_HEADER:
            raise LookupError("its ggml_tensor has another size")
        with ExitStack() as cleanup:
            context = self._context(cleanup, 2)
            whole = self("ggml_new_tensor", TensorPointer, context, 0, 4, (c_int64 * 4)(2, 3, 5, 7))
            self("ggml_set_name", None, whole, b"whole")
            view = self("ggml_view_1d", TensorPointer, context, whole, c_int64(2), c_size_t(8))[0]
            seen = list(whole[0].ne), list(whole[0].nb), whole[0].name, view.view_offs, view.op_params[0]
            links = {ctypes.cast(link, c_void_p).value for link in (whole, view.view_src, view.src[0])}
            if seen != ([2, 3, 5, 7], [4, 8, 24, 120], b"whole", 8, 8) or len(links) > 1:
                raise LookupError("its ggml_tensor has another layout")

    def _backend(self, name: str) -> c_void_p:
        if name not in self._backends:
            self._backends[name] = self.pointer("ggml_backend_dev_init", self.devices[name], None)
        return self._backends[name]

    def _buffer_type(self, device: str, name: str) -> c_void_p:
        """The device's own, unless the processor has one of this name, in which it repacks weights."""
        registry = self.pointer("ggml_backend_dev_backend_reg", self.devices["CPU"])
        address = self.pointer("ggml_backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
        if address.value:
            listed = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value)(self.devices["CPU"])
            for extra in takewhile(bool, (listed[index] for index in count())) if listed else ():
                if self.text("ggml_backend_buft_name", c_void_p(extra)) == name:
                    return c_void_p(extra)
        return self.pointer("ggml_backend_dev_buffer_type", self.devices[device])

    def _tensor(self, context: c_void_p, entry: dict[str, Any], made: list[Any]) -> Any:
        if self.text("ggml_type_name", entry["type_number"]).lower() != entry["type"].lower():
            raise NotImplementedError(f"this build has no format {entry['type']}")
        tensor = self("ggml_new_tensor", TensorPointer, context, entry["type_number"], 4, (c_int64 * 4)(*entry["ne"]))
        fields = tensor[0]
        fields.nb[:], fields.flags = entry["nb"], _OUTPUT * entry["output"]
        if entry["view"]:
            fields.view_src, fields.view_offs = made[entry["view"][0]], entry["view"][1]
        if entry["op"]:
            fields.op_params[:] = entry["params"]
            for slot, source in enumerate(entry["src"]):
                if source is not None:
                    fields.src[slot] = [*made, tensor][source]
            self._set_operator(fields, entry["op"], entry["family"])
        return tensor

    def _set_operator(self, fields: Any, op: str, family: str) -> None:
        """A build has a unary or gated operator if it has the function that makes it."""
        fields.op = self.number("op", family or op, "GLU")
        if family:
            if not self.has(f"ggml_{op.lower()}"):
                raise NotImplementedError(f"this build has no {op}")
            fields.op_params[0] = self.number(f"{family.lower()}_op", op)

    def run(self, device: str, tensors: list[dict[str, Any]], data: dict[int, Any]) -> dict[int, Any]:
        """Builds a graph of any operators from its tensors' fields, and gives the bytes of its outputs by index.

        The scheduler chooses among the backends, as it does for llama.cpp.
        """
        names = [device] * (device != "CPU") + [name for name in _ACCELERATOR_NAMES if name in self.devices] + ["CPU"]
        with ExitStack() as cleanup:
            contexts = {kind: self._context(cleanup, len(tensors)) for kind in (*(t["buffer"] for t in tensors), "")}
            made: list[Any] = []
            for entry in tensors:
                made.append(self._tensor(contexts[entry["buffer"]], entry, made))
            for kind, context in sorted(contexts.items(), reverse=True):  # weights before their views
                kind_of_buffer = self._buffer_type(device, kind)
                if (buffer := self.pointer("ggml_backend_alloc_ctx_tensors_from_buft", context, kind_of_buffer)).value:
                    cleanup.callback(self, "ggml_backend_buffer_free", None, buffer)
                    self("ggml_backend_buffer_clear", None, buffer, 0)
                    self("ggml_backend_buffer_set_usage", None, buffer, _WEIGHTS if kind else 0)
            # Repacking a tensor that has no such kernel would crash.
            if any(e["buffer"] == "CPU_REPACK" and not t[0].extra for e, t in zip(tensors, made, strict=True)):
                raise NotImplementedError("this build does not repack these weights")
            graph = self.pointer("ggml_new_graph", contexts[""])
            for index, (entry, tensor) in enumerate(zip(tensors, made, strict=True)):
                if not entry["op"]:
                    self.write(tensor, data[index])
                elif self("ggml_backend_dev_supports_op", c_bool, self.devices[device], tensor):
                    self("ggml_build_forward_expand", None, graph, tensor)
                else:
                    raise NotImplementedError(f"{device} does not take {entry['op']} on these operands")
            backends = (c_void_p * len(names))(*map(self._backend, names))
            scheduler = self.pointer("ggml_backend_sched_new", backends, None, len(names), c_size_t(2048), False, False)
            cleanup.callback(self, "ggml_backend_sched_free", None, scheduler)
            if status := self("ggml_backend_sched_graph_compute", c_int, scheduler, graph):
                raise RuntimeError(f"ggml could not compute the graph (status {status})")
            return {index: self.read(made[index]) for index, entry in enumerate(tensors) if entry["output"]}
