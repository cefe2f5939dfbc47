"""Runs the commands on Windows' Python under Wine, and on Arm's under QEMU.

    python -m scripts.emulated [windows] [arm] [--show]

It needs micromamba, and Debian's wine, wine64, qemu-user, libc6-arm64-cross and libstdc++6-arm64-cross.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from scripts.installs import ANYWHERE, RUNTIMES, Place, Step, main, uv, wheel

PYTHON = "3.11"  # later ones ask Windows for its version in a way that Wine 8 lacks
STEPS = (
    *ANYWHERE[1:],
    Step("ulpine check fusion.onnx --on onnxruntime,optimize=basic --json report.json", 0, "sound"),
    Step("ulpine check fusion.onnx --on openvino:cpu,precision=f32", 0, "sound"),
    Step(
        "ulpine check fusion.onnx --on openvino --allow float16 --allow float16-accumulation --allow bf16", 0, "judged"
    ),
    Step("ulpine check . --on onnxruntime,optimize=off --fresh", 0, "sound"),
    Step("ulpine run fusion.onnx --on onnxruntime --outputs outputs.npz", 0, "scores"),
    Step("ulpine expose fusion.onnx exposed.onnx", 0, "exposed.onnx"),
    Step("ulpine compare fusion.onnx fusion.onnx --on onnxruntime,optimize=off", 0, "sound"),
    Step("ulpine doctor --only layers --on onnxruntime", 0, "17 of 17"),
    Step(
        "ulpine check hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --on onnxruntime --shape input_ids=1x8", 0, "sound"
    ),
)
# QEMU 7 shows the host's processors, on which the runtimes' detection fails. A file under its -L folder goes first.
PROCESSOR = """processor\t: {}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1

"""


class Emulated(Place):
    """A foreign Python, and a script that starts it. Arm's also starts its workers by that script."""

    @property
    def python(self):
        return self.folder / "python" / "bin" / "emulated"

    def command(self, program):
        return [self.python, *(["-m", program] if program != "python" else [])]

    def set_up(self, conda_platform, wheel_platform, packages, *launch):
        prefix = self.folder / "python"
        create = ["micromamba", "create", "-q", "-y", "-p", prefix, "--platform", conda_platform, "-c", "conda-forge"]
        subprocess.run([*create, f"python={PYTHON}"], check=True)
        target = f"--python-version={PYTHON}", f"--python-platform={wheel_platform}", f"--target={prefix / packages}"
        uv("pip", "install", *target, f"ulpine[{RUNTIMES}] @ {wheel(self.folder.parent).as_uri()}")
        self.python.parent.mkdir(exist_ok=True)
        self.python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, launch))} "$@"\n', encoding="utf-8")
        self.python.chmod(0o755)


def try_windows(place):
    # Wine's own C runtime lacks complex numbers, so that of the conda package is taken.
    libraries = "ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1,concrt140=n,b"
    wine = ["env", f"WINEPREFIX={place.folder / 'wine'}", "WINEDEBUG=-all", f"WINEDLLOVERRIDES={libraries}", "wine"]
    subprocess.run([*wine, "reg", "add", r"HKCU\Software\Wine", "/v", "Version", "/d", "win10", "/f"], check=True)
    place.set_up("win-64", "x86_64-pc-windows-msvc", "Lib/site-packages", *wine, place.folder / "python/python.exe")
    place.fill()
    # Wine says that it made a symbolic link, and makes none.
    return place.failures(*STEPS, HF_HUB_ETAG_TIMEOUT="60", HF_HUB_DISABLE_SYMLINKS="1")


def try_arm(place):
    root = place.folder / "root"
    (root / "proc").mkdir(parents=True)
    (root / "lib").symlink_to(Path("/usr/aarch64-linux-gnu/lib"))
    (root / "proc" / "cpuinfo").write_text("".join(map(PROCESSOR.format, range(os.cpu_count()))), encoding="utf-8")
    qemu = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", root, "-0", place.python]
    packages = f"lib/python{PYTHON}/site-packages"
    place.set_up("linux-aarch64", "aarch64-manylinux_2_35", packages, *qemu, place.python.with_name("python"))
    # That folder also hides the list of processes, unless its path is spelled otherwise.
    (place.folder / "python" / packages / "proc.pth").write_text(
        "import psutil; psutil.PROCFS_PATH = '/../proc'", "utf-8"
    )
    place.fill()
    return place.failures(*STEPS, HF_HUB_ETAG_TIMEOUT="60")


if __name__ == "__main__":
    sys.exit(main({"windows": try_windows, "arm": try_arm}, __doc__, Emulated))
