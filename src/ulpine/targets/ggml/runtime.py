"""`ggml[:DEVICE][,lib=PREFIX][,flash-attn=on|off][,GGML_SWITCH=VALUE]...`: the user's llama.cpp, in a worker."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from ulpine.backends import DEFAULT_TIMEOUT
from ulpine.backends.process import THIS_PYTHON, Scratch, Worker
from ulpine.backends.protocol import Identity, Remedy
from ulpine.backends.spec import Spec, parse
from ulpine.backends.wire import decode, encode
from ulpine.errors import BackendError, UlpineError, UsageError
from ulpine.paths import user_path
from ulpine.targets.ggml.binding import libraries_in
from ulpine.targets.ggml.launch import LIBRARY_FILE

JOB = "ulpine.targets.ggml.launch:serve"
_SWITCH = re.compile("(GGML|LLAMA)_[A-Z0-9_]+")
_PROGRAMS = ("llama-cli", "llama-server", "llama-completion")
_ALIASES = {"metal": "mtl", "hip": "rocm"}
# ggml passes over a Vulkan device that is a software renderer, unless it is told to look at it.
_VISIBLE = "GGML_VK_VISIBLE_DEVICES"
# By backend, the least drastic first.
_CURES = {
    "CPU": ("GGML_CPU_DISABLE_FUSION",),
    "CUDA": ("GGML_CUDA_DISABLE_FUSION", "GGML_CUDA_FORCE_CUBLAS_COMPUTE_32F"),
    "MTL": ("GGML_METAL_FUSION_DISABLE", "GGML_METAL_TENSOR_DISABLE"),
    "Vulkan": (
        "GGML_VK_DISABLE_FUSION",
        "GGML_VK_DISABLE_MMVQ",
        "GGML_VK_DISABLE_INTEGER_DOT_PRODUCT",
        "GGML_VK_DISABLE_COOPMAT2",
        "GGML_VK_DISABLE_F16",
        "GGML_VK_DISABLE_COOPMAT2 GGML_VK_DISABLE_COOPMAT",
        "GGML_VK_DISABLE_COOPMAT2 GGML_VK_DISABLE_COOPMAT GGML_VK_DISABLE_F16",
    ),
}
# Those for faults that show only in the whole model.
_SCHEDULES = {
    "CPU": ("GGML_CPU_DISABLE_FUSION",),
    "CUDA": ("GGML_CUDA_DISABLE_FUSION", "GGML_CUDA_DISABLE_GRAPHS"),
    "MTL": ("GGML_METAL_FUSION_DISABLE", "GGML_METAL_CONCURRENCY_DISABLE"),
    "Vulkan": ("GGML_VK_DISABLE_FUSION", "GGML_VK_DISABLE_GRAPH_OPTIMIZE GGML_VK_DISABLE_ASYNC"),
}
_TWINS = {"ROCm": "CUDA", "Metal": "MTL"}


def find_library(prefix: str | None) -> Path:
    if prefix and user_path(prefix).is_file():
        return user_path(prefix).absolute()
    for place in [user_path(prefix)] if prefix else _usual_places():
        for folder in (place / "lib", place, *(place / name for name in ("lib64", "bin", "build/bin", "Library/bin"))):
            if found := libraries_in(folder, "llama"):
                return found[0].absolute()
    if prefix:
        raise UsageError(f"There is no libllama in {prefix}; lib= names the folder that holds it, or lib/libllama.")
    raise UsageError(
        "No libllama was found beside llama-cli or in llama-cpp-python; name its folder, as in --on ggml,lib=PREFIX. "
        "A static build of llama.cpp has none."
    )


def _usual_places() -> Iterator[Path]:
    for program in filter(None, map(shutil.which, _PROGRAMS)):
        yield from Path(program).resolve().parents[:2]
    if (package := find_spec("llama_cpp")) and package.origin:
        yield Path(package.origin).parent


class Runtime:
    """One device of one build. After a crash, the next request starts a new worker."""

    def __init__(self, spec: str, timeout: float | None = None) -> None:
        self._spec, self._timeout = parse(spec), timeout or DEFAULT_TIMEOUT
        if self._spec.version:
            raise UsageError("ggml has no releases to choose from; name a build with lib=PREFIX.")
        self._switches = {key: value for key, value in self._spec.options.items() if _SWITCH.fullmatch(key)}
        for key in self._spec.others("lib", "flash-attn").keys() - self._switches.keys():
            raise UsageError(f"ggml has no option {key!r}; choose from lib, flash-attn and switches such as GGML_X=1.")
        self._spec.choice("flash-attn", ("on", "off"))
        self.library = find_library(self._spec.option("lib"))
        self._scratch = Scratch()
        (self._scratch.folder / LIBRARY_FILE).write_bytes(bytes(self.library))
        self._worker: Worker | None = None
        self._devices: dict[str, tuple[str, Identity]] = {}
        self.device, self.workers, self._files = "", 0, count()

    @property
    def spec(self) -> str:
        return str(self._spec)

    @property
    def is_running(self) -> bool:
        return self._worker is not None and not self._worker.stopped

    def new_file(self) -> Path:
        return self._scratch.folder / f"trace-{next(self._files)}.bin"

    @property
    def switches(self) -> dict[str, str]:
        """All that are in force, the user's environment included."""
        return {**{key: value for key, value in os.environ.items() if key.startswith("GGML_")}, **self._switches}

    def identity(self) -> Identity:
        """Without a device in the spec, the one that llama.cpp would take."""
        if not self._devices:
            self._start()
        identity, build = self._devices[self.device][1], _build_of(self.library)
        settings = [f"{key}={value}" for key, value in self.switches.items()]
        settings += [f"flash attention {flash}" for flash in [self._spec.option("flash-attn")] if flash]
        version = f"{build} {identity.version}".strip()
        return replace(identity, version=version, driver=str(self.library), settings=tuple(settings))

    def device_specs(self) -> dict[str, str]:
        """Each device of this build, the processor first, with what it is."""
        self.identity()
        names = sorted(self._devices, key="CPU".__ne__)
        return {str(replace(self._spec, device=name.lower())): self._devices[name][1].device for name in names}

    def beside(self, spec: str) -> closing[Runtime]:
        return closing(Runtime(spec, self._timeout))

    def remedies(self, *, of_schedule: bool = False) -> list[Remedy]:
        remedies, backend = [], self._devices[self.device][0]
        for switches in map(str.split, (_SCHEDULES if of_schedule else _CURES).get(_TWINS.get(backend, backend), ())):
            spec = replace(self._spec, options={**self._spec.options, **dict.fromkeys(switches, "1")})
            remedies.append(Remedy("set " + " ".join(f"{switch}=1" for switch in switches), str(spec)))
        return remedies

    def without_flash_attention(self) -> Remedy:
        return Remedy("turn flash attention off, with -fa off", str(self._spec.having("flash-attn", "off")))

    def ask(self, method: str, *arguments: Any, hear: Callable[[Any], None] = lambda _: None) -> Any:
        """Raises `BackendError` if the worker fails, crashes or hangs. `hear` is told what it reports meanwhile."""
        if not self.is_running:
            self._start()
        return self._request(method, arguments, hear)

    def _request(self, method: str, arguments: tuple[Any, ...], hear: Callable[[Any], None] = lambda _: None) -> Any:
        assert self._worker
        self._worker.send(encode((method, *arguments), self._scratch.folder))
        while not isinstance(reply := decode(self._worker.receive(self._timeout)), UlpineError):
            if reply[0] == "done":
                return reply[1]
            hear(reply[1])
        raise type(reply)(self._worker.with_log(str(reply))) if type(reply) is BackendError else reply

    def _start(self) -> None:
        self._launch()
        wanted = self._spec.device
        if wanted.startswith("vulkan") and not self._matching(wanted) and _VISIBLE not in self.switches:
            devices, self._switches[_VISIBLE] = self._devices, "0"
            try:
                self._launch()
            except BackendError:  # there is not even a software renderer
                self._devices = devices
        if not (names := self._matching(wanted)):
            choices, self._devices = ", ".join(name.lower() for name in self._devices), {}
            raise UsageError(f"{self.library} has no device {wanted or 'at all'}; it has {choices or 'none'}.")
        self.device = names[0]

    def _launch(self) -> None:
        self.rest()
        self.workers += 1
        spec = Spec("ggml", options=self._spec.others("lib"))
        self._worker = Worker(THIS_PYTHON, JOB, spec, self._scratch)
        self._devices = self._request("start", (str(self.library), self._switches))

    def _matching(self, wanted: str) -> list[str]:
        def fits(name: str) -> bool:
            known = {name.lower(), self._devices[name][0].lower(), "gpu" if name != "CPU" else ""}
            return not wanted or not known.isdisjoint({wanted, _ALIASES.get(wanted, wanted)})

        return sorted(filter(fits, self._devices), key="CPU".__eq__)

    def rest(self) -> None:
        """Ends the worker, which frees the device's memory for another."""
        if self._worker:
            self._worker.kill()

    def close(self) -> None:
        self._scratch.close()


def _build_of(library: Path) -> str:
    """libllama does not know its own number. A conda environment does."""
    records = (library.parents[1] / "conda-meta").glob("llama.cpp-*.json")
    return next((f"b{record.name.split('-')[1]}" for record in records), "")
