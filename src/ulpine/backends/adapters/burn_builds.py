"""Building Burn's importer and its programs with the user's cargo. What is built is kept in the user's cache."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ulpine.backends.adapters.base import release_of
from ulpine.backends.adapters.burn_project import main_source, manifest
from ulpine.errors import BackendError, UnsupportedError, UsageError

OLDEST = 21  # the first series whose importer is burn-onnx
_KEPT_PROGRAMS = 64
_ERROR_LINES = 6
_EXECUTABLE = ".exe" if os.name == "nt" else ""
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PANIC = re.compile(r"panicked at [^\n]*\n(.*?)(\nstack backtrace|\nnote: |$)", re.DOTALL)
IMPORTER = """fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    burn_onnx::ModelGen::new().input(&arguments[1]).out_dir(&arguments[2]).run_from_cli();
}
"""
# By backend: its type up to 0.21, and its device from 0.22 on.
BACKENDS = {
    "flex": ("Flex", "flex()"),
    "ndarray": ("NdArray", "ndarray()"),
    "wgpu": ("Wgpu", "wgpu(Default::default())"),
    "vulkan": ("Vulkan", "vulkan(Default::default())"),
    "metal": ("Metal", "metal(Default::default())"),
    "cuda": ("Cuda", "cuda(0usize)"),
}


def cargo() -> str:
    if program := shutil.which("cargo") or shutil.which("cargo", path=Path.home() / ".cargo" / "bin"):
        return program
    raise UsageError("Burn's models are built with cargo, which is not installed; install Rust with rustup.")


def releases() -> list[str]:
    """Cargo tells only the newest release of a series, so those before it are counted."""
    found: list[str] = []
    for series in range(OLDEST, OLDEST + 100):
        told = subprocess.run([cargo(), "info", f"burn@0.{series}"], capture_output=True, text=True, check=False).stdout
        if not (newest := re.search(rf"^version: 0\.{series}\.(\d+)(\s|$)", _COLOUR.sub("", told), re.MULTILINE)):
            break
        found += [f"0.{series}.{patch}" for patch in range(int(newest[1]) + 1)]
    if not found:
        raise UsageError("The releases of Burn cannot be listed; check your network.")
    return found


@dataclass(frozen=True)
class Workshop:
    """For one release and backend."""

    version: str
    backend: str

    @property
    def _series(self) -> int:
        return release_of(self.version)[1]

    @property
    def _home(self) -> Path:
        from platformdirs import user_cache_path

        return user_cache_path("ulpine") / "burn" / f"0.{self._series}"

    @property
    def _importer(self) -> Path:
        return self._home / f"importer{_EXECUTABLE}"

    @property
    def _ready(self) -> Path:
        """The project whose dependencies were built. Later ones take its lock file."""
        return self._home / f"{self.version}-{self.backend}"

    @property
    def importer_dependencies(self) -> list[str]:
        return [f'burn-onnx = "0.{self._series}"']

    @property
    def prelude(self) -> str:
        kind, device = BACKENDS[self.backend]
        if self._series > OLDEST:
            lines = ["use model::Model;", "type Array<const D: usize, K> = Tensor<D, K>;", "type Place = Device;"]
            return "\n".join([*lines, f"fn device() -> Place {{ Device::{device} }}"])
        lines = [f"type B = burn::backend::{kind};", "type Model = model::Model<B>;", "type Place = Device<B>;"]
        lines += ["type Array<const D: usize, K> = Tensor<B, D, K>;", "fn device() -> Place { Default::default() }"]
        return "\n".join(lines)

    def dependencies(self) -> list[str]:
        return (self._ready / "dependencies.txt").read_text(encoding="utf-8").splitlines()

    def prepare(self) -> None:
        """The first use builds the dependencies, with cargo's own progress on the terminal."""
        cargo()
        if self._importer.exists() and (self._ready / "dependencies.txt").exists():
            return
        print(
            f"Building Burn {self.version} for {self.backend}. This takes minutes, once.", file=sys.stderr, flush=True
        )
        self._ready.mkdir(parents=True, exist_ok=True)
        try:
            if not self._importer.exists():
                with tempfile.TemporaryDirectory() as folder:
                    _lay_out(Path(folder), manifest("importer", self.importer_dependencies, False), {"main": IMPORTER})
                    self._cargo(Path(folder), "build", shown=True)
                self._keep("importer", self._importer)
            dependencies = self._pinned()
            self._cargo(self._ready, "build", shown=True)
        except subprocess.CalledProcessError:
            raise UsageError(
                f"cargo could not build Burn {self.version} for {self.backend}; it says why above."
            ) from None
        (self._ready / "dependencies.txt").write_text("\n".join(dependencies), encoding="utf-8")

    def _pinned(self) -> list[str]:
        """Burn's crates accept each other's later patches. Naming them as optional holds them to the release."""
        features = ", ".join(f'"{name}"' for name in (self.backend, *("linalg", "signal") * (self._series > OLDEST)))
        named = [
            f'burn = {{ version = "={self.version}", features = [{features}] }}',
            f'burn-store = "={self.version}"',
        ]
        _lay_out(self._ready, manifest("runner", named, True), {"main": "fn main() {}\n"})
        self._cargo(self._ready, "generate-lockfile", shown=True)
        for package in tomllib.loads((self._ready / "Cargo.lock").read_text(encoding="utf-8"))["package"]:
            release = release_of(package["version"])
            if package["name"].startswith("burn-") and release_of(self.version) < release < (0, self._series + 1):
                named.append(f'{package["name"]} = {{ version = "={self.version}", optional = true }}')
        if named[2:]:
            _lay_out(self._ready, manifest("runner", named, True), {})
            self._cargo(self._ready, "generate-lockfile", shown=True)
        return named

    def program(self, model: Path, folder: Path, inputs: int, outputs: int) -> Path:
        """Imports the model into `folder`. Its weights are read at run time, so its code alone names the program."""
        ran = subprocess.run([self._importer, model, "."], cwd=folder, capture_output=True, text=True, check=False)
        if ran.returncode:
            panic = _PANIC.search(told := _COLOUR.sub("", ran.stderr))
            raise UnsupportedError(f"Burn cannot import the model: {panic[1].strip() if panic else told[-500:]}")
        for suffix in (".rs", ".bpk"):
            for made in folder.glob(f"*{suffix}"):
                made.replace(folder / f"model{suffix}")
        # The file's name stands in a comment and in a constructor that is not used.
        generated = re.sub(r'"[^"\n]*\.(onnx|bpk)"', r'"model.\1"', (folder / "model.rs").read_text(encoding="utf-8"))
        sources = {"model": generated, "main": main_source(generated, self.prelude, inputs, outputs)}
        name = "model-" + hashlib.sha256(repr((self, sources)).encode()).hexdigest()[:16]
        program = self._home / "programs" / f"{name}{_EXECUTABLE}"
        if not program.exists():
            self._compile(name, sources, folder / "project", program)
        program.touch()
        return program

    def _compile(self, name: str, sources: Mapping[str, str], project: Path, program: Path) -> None:
        package = f"{name}-{secrets.token_hex(4)}"  # another thread or process may be building the same
        _lay_out(project, manifest(package, self.dependencies(), True), sources)
        shutil.copy(self._ready / "Cargo.lock", project)
        try:
            self._cargo(project, "build", "--offline", "--message-format=short")
            self._keep(package, program)
        except subprocess.CalledProcessError as error:
            lines = [line for line in error.stderr.splitlines() if "error" in line][:_ERROR_LINES]
            raise BackendError("\n".join(["the code that Burn's importer wrote does not compile", *lines])) from None
        finally:
            self._cargo(project, "clean", "--offline", "--package", package, check=False)
        for old in sorted(program.parent.iterdir(), key=lambda path: -path.stat().st_mtime)[_KEPT_PROGRAMS:]:
            old.unlink(missing_ok=True)

    def _keep(self, package: str, place: Path) -> None:
        place.parent.mkdir(exist_ok=True)
        (self._home / "target" / "debug" / f"{package}{_EXECUTABLE}").replace(place)

    def _cargo(self, project: Path, *words: str, shown: bool = False, check: bool = True) -> None:
        subprocess.run(
            [cargo(), *words],
            cwd=project,
            env={**os.environ, "CARGO_TARGET_DIR": str(self._home / "target")},
            stdout=subprocess.DEVNULL,
            stderr=None if shown else subprocess.PIPE,
            text=True,
            check=check,
        )


def _lay_out(project: Path, text: str, sources: Mapping[str, str]) -> None:
    (project / "src").mkdir(parents=True, exist_ok=True)
    (project / "Cargo.toml").write_text(text, encoding="utf-8")
    for name, source in sources.items():
        (project / "src" / f"{name}.rs").write_text(source, encoding="utf-8")
