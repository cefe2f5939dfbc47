"""`onnxruntime-web`: ONNX Runtime Web in headless Chromium, on WebGPU or WebAssembly."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulpine.backends.adapters.base import Adapter, Built, release_of, script_of
from ulpine.backends.protocol import Identity, Remedy
from ulpine.backends.spec import Spec
from ulpine.errors import BackendError, UsageError

if TYPE_CHECKING:
    from ulpine.graph.model import Graph
    from ulpine.graph.save import WeightStore
    from ulpine.ops.record import Value

RELEASE = "1.31.1"  # that the tests last passed with
_OLDEST = (1, 19)  # the first to come as ES modules under today's names
_DRIVER = "drive-ort.js"
_PROVIDERS = ("webgpu", "wasm")
_LEVELS = {"off": "disabled", "basic": "basic", "extended": "extended", "all": "all"}
_PLACEMENT = re.compile(r"VerifyEachNodeIsAssignedToAnEp\] +(.*?)(?:\x1b\[m)?$")
_PROBE = '<ir_version: 8, opset_import: ["": 17]> probe (float[1] x) => (float[1] y) { y = Relu(x) }'


def pack(feed: dict[str, Any]) -> tuple[list[dict[str, Any]], bytes]:
    entries, data = [], bytearray()
    for name, value in feed.items():
        entry = {"name": name, "type": value.dtype.name, "shape": list(value.shape)}
        if value.dtype.kind in "OU":
            entries.append({**entry, "type": "string", "strings": value.ravel().tolist()})
        else:
            entries.append({**entry, "start": len(data), "stop": len(data) + value.nbytes})
            data += value.tobytes()
    return entries, bytes(data)


def unpack(entries: list[dict[str, Any]], data: bytes) -> dict[str, Any]:
    import numpy as np

    outputs, start = {}, 0
    for entry in entries:
        if "strings" in entry:
            outputs[entry["name"]] = np.array(entry["strings"], object).reshape(entry["shape"])
            continue
        stop = start + entry["bytes"]
        if entry["type"] not in ("int4", "uint4"):  # which NumPy lacks: such a tensor counts as not delivered
            outputs[entry["name"]] = np.frombuffer(data[start:stop], entry["type"]).reshape(entry["shape"])
        start = stop
    return outputs


def run_on_page(
    path: str, feed: dict[str, Any], release: str, driver: str, opening: list[Any], flags: list[str]
) -> Any:
    """Needs Playwright for Python, npm and a Chromium, on the PATH or named by ULPINE_CHROMIUM. It starts no server."""
    import os
    import shutil
    import subprocess
    from pathlib import Path

    from playwright.sync_api import sync_playwright

    here = Path(path).resolve().parent
    built = here / "node_modules" / "onnxruntime-web" / "dist"
    if not built.exists():
        install = ["install", "--prefix", ".", "--no-save", "--ignore-scripts", f"onnxruntime-web@{release}"]
        subprocess.run([shutil.which("npm") or "npm", *install], cwd=here, check=True)
    entries, data = pack(feed)
    files = {
        "": b"<!doctype html>",
        "driver.mjs": driver.encode(),
        "model.onnx": Path(path).read_bytes(),
        "feed.bin": data,
    }
    files.update({file.name: file.read_bytes() for file in built.glob("ort*") if file.suffix in (".mjs", ".wasm")})
    kinds = {"": "text/html", ".mjs": "text/javascript", ".wasm": "application/wasm"}

    def answer(route: Any) -> None:
        name = route.request.url.rpartition("/")[2]
        if route.request.method == "PUT":
            files[name] = route.request.post_data_buffer or b""
        route.fulfill(body=files.get(name, b""), content_type=kinds.get(Path(name).suffix))

    program = os.environ.get("ULPINE_CHROMIUM") or shutil.which("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, channel=None if program else "chrome", args=flags)
        page = browser.new_page()
        page.route("**/*", answer)
        page.goto("http://127.0.0.1/")
        call = "async ([name, given]) => (await import('./driver.mjs'))[name](...given)"
        page.evaluate(call, ["open", opening])
        return unpack(page.evaluate(call, ["run", [entries]]), files["reply.bin"])


class OnnxRuntimeWeb(Adapter):
    npm_package = "onnxruntime-web"
    fetches_releases = True
    starts_programs = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        spec.allow_only("optimize")
        self._provider = spec.device or "wasm"  # as in ONNX Runtime Web itself
        if self._provider not in _PROVIDERS:
            raise UsageError(f"onnxruntime-web has no provider {spec.device!r}; choose from {', '.join(_PROVIDERS)}.")
        self._release = spec.version or RELEASE
        self._level = spec.choice("optimize", _LEVELS)
        self._options = {"graphOptimizationLevel": _LEVELS[self._level]} if self._level else {}

    def packages(self) -> tuple[str, ...]:
        return ("playwright",)

    def stage(self, graph: Graph, store: WeightStore) -> Path:
        return store.whole_file_of(graph)

    def releases(self, between: tuple[str, str] | None) -> list[str]:
        from ulpine.backends.npm import releases_on_npm

        return releases_on_npm(self.npm_package, between)

    def start(self) -> Identity:
        from onnx.parser import parse_model

        from ulpine.backends.npm import built_files
        from ulpine.web.tab import Tab

        if release_of(self._release) < _OLDEST:
            raise UsageError(f"onnxruntime-web {self._release} is too old; choose 1.19 or later.")
        self._tab = Tab(_DRIVER, built_files(self.npm_package, self._release))
        try:
            self._open(parse_model(_PROBE).SerializeToString())
        except BackendError as error:
            raise UsageError(f"onnxruntime-web:{self._provider} cannot start ({error}); try a newer browser.") from None
        version = f"{self._release} in Chromium {self._tab.version}"
        settings = tuple(f"{key}={value}" for key, value in self.spec.options.items())
        if self._provider == "wasm":
            return Identity("onnxruntime-web", version, "CPU (WebAssembly)", settings=settings)
        gpu, _ = self._tab.call("adapter")
        return Identity("onnxruntime-web", version, gpu["name"], gpu["driver"], gpu["software"], True, settings)

    def build(self, model: Path) -> Built:
        if self._tab.failed:
            self._tab.reopen()
        on_cpu = left_to_the_cpu(self._open(model.read_bytes()))
        return Built(self._run, lambda: on_cpu)

    def remedies(self) -> list[Remedy]:
        levels = {"basic": "keep the graph optimiser to its basic level", "off": "turn the graph optimiser off"}
        remedies = [
            Remedy(words, str(self.spec.having("optimize", level)))
            for level, words in levels.items()
            if self._level not in (level, "off")
        ]
        if self._provider == "webgpu":
            remedies.append(Remedy("run on WebAssembly", str(replace(self.spec, device="wasm"))))
        return remedies

    def script(self) -> str:
        from ulpine.web import STATIC
        from ulpine.web.chromium import flags

        driver = (STATIC / _DRIVER).read_text(encoding="utf-8")
        opening = [self._provider, self._options]
        call = f"return run_on_page(model_path, feed, {self._release!r}, DRIVER, {opening!r}, {flags()!r})"
        return f"{script_of([pack, unpack, run_on_page], [call])}\n\nDRIVER = r'''\n{driver}'''\n"

    def _open(self, model: bytes) -> list[str]:
        verbose = {"logSeverityLevel": 0} if self._provider == "webgpu" else {}
        log: list[str] = self._tab.call("open", self._provider, self._options | verbose, parcels={"model.onnx": model})[
            0
        ]
        return log

    def _run(self, feed: Mapping[str, Value]) -> dict[str, Value]:
        for name in (name for name, value in feed.items() if not hasattr(value, "dtype")):
            raise BackendError(f"ONNX Runtime Web takes only tensors, and the input {name!r} is not one")
        entries, data = pack(dict(feed))
        return unpack(*self._tab.call("run", entries, parcels={"feed.bin": data}))


def left_to_the_cpu(log: Sequence[str]) -> list[tuple[str, str]]:
    """The name and the operator of each node that a verbose log lists under the CPU's provider."""
    nodes, on_cpu = [], False
    for said in (found[1] for found in map(_PLACEMENT.search, log) if found):
        if said.startswith("All nodes placed on [CPU"):
            return [("", "every node")]
        if "placed on [" in said:
            on_cpu = "[CPUExecutionProvider]" in said
        elif on_cpu:
            op, _, name = said.partition(" (")
            nodes.append((name.removesuffix(")"), op))
    return nodes
