"""Installs Ulpine outside the checkout in the ways that users do, and tries every command there.

    python -m scripts.installs [TRIAL]... [--python PROGRAM] [--show]

It needs Linux, git, a Vulkan driver and the package index. `git` installs the last commit, the others what is on disk.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from urllib.parse import quote

from uv import find_uv_bin

ROOT = Path(__file__).parent.parent
PLATFORMS = ("aarch64-apple-darwin", "x86_64-pc-windows-msvc", "x86_64-manylinux_2_35", "aarch64-manylinux_2_35")
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
EXTRAS = ("onnxruntime", "webgpu", "openvino", "browser", "torch", "dask")
RUNTIMES = "onnxruntime,openvino"


@dataclass(frozen=True)
class Step:
    line: str
    code: int
    words: str  # that it must print


ANYWHERE = (
    Step("ulpine", 2, "Start with: ulpine check"),
    Step("ulpine check --help", 0, "--on BACKEND"),
    Step("ulpine check fusion.onnx --on numpy --gradients --html report.html", 0, "sound: fusion.onnx on numpy"),
    Step("ulpine inspect fusion.onnx", 0, "MatMul"),
    Step("ulpine export-web fusion.onnx site", 0, "site"),
)
WITHOUT_EXTRAS = (
    Step("ulpine check fusion.onnx", 0, "sound: fusion.onnx on"),
    Step("ulpine check fusion.onnx --on onnxruntime", 2, "pip install onnxruntime"),
    Step("ulpine check fusion.onnx --on browser", 2, "pip install playwright"),
    Step("ulpine doctor --only devices,layers", 0, "pip install openvino"),
)
WITH_RUNTIMES = (
    Step("ulpine check fusion.onnx --on onnxruntime,optimize=basic", 0, "sound"),
    Step("ulpine check . --on openvino:cpu,precision=f32 --fresh", 0, "sound"),
    Step("ulpine run fusion.onnx --on onnxruntime --outputs outputs.npz", 0, "scores"),
    Step("ulpine doctor --only layers --allow bf16", 0, "17 of 17"),
)
FETCHING = (
    Step("ulpine inspect hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx", 0, "healthy"),
    Step("ulpine check fusion.onnx --on onnxruntime@1.20.1 --out old", 1, "wrong at turn"),
    Step("python old/fusion-onnxruntime-turn/repro.py", 1, "are wrong"),
    Step("ulpine bisect fusion.onnx --on onnxruntime --good 1.19.2 --bad 1.20.1", 2, "1.19.2"),
)
WITH_A_DRIVER = (
    Step("ulpine check fusion.onnx --on wgpu", 0, "sound: fusion.onnx on wgpu"),
    Step("ulpine run fusion.onnx --profile", 0, "scores"),
)
WITHOUT_A_DRIVER = (
    Step("ulpine check fusion.onnx", 0, "only Ulpine's own reference ran"),
    Step("ulpine check fusion.onnx --on wgpu", 2, "driver"),
    Step("ulpine run fusion.onnx", 2, "driver"),
    Step("ulpine doctor --only devices", 0, "WebGPU finds no adapter"),
    Step("ulpine export-web fusion.onnx site", 0, "site"),
)


def uv(*arguments, **variables):
    subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], check=True, env=os.environ | variables)


@cache
def wheel(folder):
    """Built from a copy, since setuptools would also pack whatever an earlier build left in the checkout."""
    source = folder / "source"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    uv("build", "--wheel", "--out-dir", folder / "dist", source)
    return next((folder / "dist").glob("*.whl"))


@dataclass(frozen=True)
class Place:
    """A new virtual environment, and a folder to work in that holds the README's model."""

    folder: Path
    base: str = sys.executable  # the Python that the environment is made from
    show: bool = False

    @property
    def python(self):
        return self.folder / "venv" / "bin" / "python"

    def command(self, program):
        return [self.python.with_name(program)]

    def install(self, *arguments):
        uv("venv", "--python", self.base, self.folder / "venv")
        uv("pip", "install", "--python", self.python, *arguments)
        self.fill()

    def fill(self):
        (self.folder / "work").mkdir()
        subprocess.run(
            [*self.command("python"), ROOT / "examples" / "faulty_fusion.py"],
            cwd=self.folder / "work",
            input=b"",
            capture_output=True,
            check=True,
        )

    def failures(self, *steps, **variables):
        return [failure for step in steps if (failure := self._failure(step, variables))]

    def _failure(self, step, variables):
        program, *arguments = shlex.split(step.line)
        # With an empty cache, releases and models are really fetched.
        own = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "", "XDG_CACHE_HOME": str(self.folder / "cache")}
        done = subprocess.run(
            [*self.command(program), *arguments],
            cwd=self.folder / "work",
            env=os.environ | own | variables,
            input="",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",  # Windows writes into a pipe in its own code page
        )
        transcript = f"$ {step.line}\n{done.stdout}[exit {done.returncode}]"
        if self.show:
            print(transcript, flush=True)
        is_right = done.returncode == step.code and step.words in " ".join(done.stdout.split())
        return (
            "" if is_right and "Traceback" not in done.stdout else f"{transcript}, for {step.code} and {step.words!r}"
        )


def try_bare(place):
    """The wheel with no extras: with a GPU driver, with none, and with no Vulkan loader."""
    place.install(wheel(place.folder.parent))
    missing = str(place.folder / "missing.json")
    (place.folder / "libvulkan.so.1").touch()  # found first, and refused
    (place.folder / "libvulkan.so").touch()
    no_driver = {"VK_ICD_FILENAMES": missing, "VK_DRIVER_FILES": missing}
    return [
        *place.failures(*ANYWHERE, *WITHOUT_EXTRAS, *WITH_A_DRIVER),
        *place.failures(*WITHOUT_A_DRIVER, **no_driver),
        *place.failures(*WITHOUT_A_DRIVER, LD_LIBRARY_PATH=str(place.folder)),
    ]


def try_extras(place):
    """The wheel with every extra but PyTorch, which is several GB, and with the example of an added backend."""
    plugin = shutil.copytree(ROOT / "examples" / "ulpine-tract", place.folder / "plugin")
    place.install(f"ulpine[{RUNTIMES},webgpu,browser,dask] @ {wheel(place.folder.parent).as_uri()}", plugin)
    others = [Step(f"ulpine check fusion.onnx --on {backend}", 0, "sound") for backend in ("browser", "tract")]
    return place.failures(*WITH_RUNTIMES, *FETCHING, *others)


def try_git(place):
    """pip itself, from a git URL."""
    subprocess.run([place.base, "-m", "venv", place.folder / "venv"], check=True)
    wanted = f"ulpine[{RUNTIMES}] @ git+file://localhost{quote(str(ROOT))}"  # pip 23 refuses a URL without a host
    subprocess.run([place.python, "-m", "pip", "install", "--quiet", "--no-compile", wanted], check=True)
    place.fill()
    return place.failures(*ANYWHERE, *WITH_RUNTIMES, *WITH_A_DRIVER)


def try_lowest(place):
    """The lowest release of each dependency that pyproject.toml admits. Their wheels are for Python 3.11."""
    built = wheel(place.folder.parent)
    extras = [f"--extra={name}" for name in (*RUNTIMES.split(","), "browser")]
    pins = place.folder / "lowest.txt"
    uv(
        "pip",
        "compile",
        ROOT / "pyproject.toml",
        *extras,
        "--resolution=lowest-direct",
        "--only-binary=:all:",
        "-o",
        pins,
    )
    place.install("--requirements", pins, built)
    browser = Step("ulpine check fusion.onnx --on browser", 0, "sound")
    return place.failures(*ANYWHERE, *WITH_RUNTIMES, *WITH_A_DRIVER, *FETCHING, browser)


def try_platforms(place):
    """Whether wheels of all the dependencies and extras exist for the platforms that are not at hand."""
    failures = []
    for platform, python in product(PLATFORMS, PYTHONS):
        target = f"--python-platform={platform}", f"--python-version={python}", "--only-binary=:all:"
        extras = [f"--extra={name}" for name in EXTRAS]
        pins = place.folder / f"{platform}-{python}.txt"
        try:
            uv("pip", "compile", ROOT / "pyproject.toml", *target, *extras, "-o", pins, MACOSX_DEPLOYMENT_TARGET="14.0")
        except subprocess.CalledProcessError:
            failures.append(f"The dependencies do not resolve for Python {python} on {platform}.")
    return failures


TRIALS = {"bare": try_bare, "extras": try_extras, "git": try_git, "lowest": try_lowest, "platforms": try_platforms}


def main(trials, description, kind=Place):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=f"of {', '.join(trials)}; by default all")
    parser.add_argument("--python", default=sys.executable, metavar="PROGRAM", help="the Python to install for")
    parser.add_argument("--show", action="store_true", help="print what each command prints")
    options = parser.parse_args()
    if unknown := set(options.trials) - trials.keys():
        parser.error(f"there is no trial called {unknown.pop()}")
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for name in options.trials or trials:
            place = kind(Path(folder, name), options.python, options.show)
            place.folder.mkdir()
            failures = trials[name](place)
            print(*failures, f"{name}: {'FAILED' if failures else 'passed'}", sep="\n\n", flush=True)
            failed |= bool(failures)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(TRIALS, __doc__))
