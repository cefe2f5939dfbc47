"""Finding an installed Chromium, and how to start it. Ulpine never downloads a browser."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ulpine.errors import UsageError
from ulpine.paths import user_path

SETTING = "ULPINE_CHROMIUM"
_COMMANDS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome", "microsoft-edge")
_MAC_APPS = ("Chromium", "Google Chrome", "Microsoft Edge")
_WINDOWS_PROGRAMS = (
    "Chromium/Application/chrome.exe",
    "Google/Chrome/Application/chrome.exe",
    "Microsoft/Edge/Application/msedge.exe",
)
_FLAGS = (
    # The page is on loopback, and the browser has no business anywhere else.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--enable-unsafe-webgpu",  # offers SwiftShader where there is no GPU
    "--enable-webgpu-developer-features",  # names the adapter and its driver
    "--disable-gpu-watchdog",  # SwiftShader can take longer than it allows, and Ulpine has a time limit of its own
)
_GPU_FLAGS = ("--enable-gpu",)  # headless, it would otherwise leave the hardware alone
# On Linux, WebGPU reaches the hardware only if the whole browser draws with Vulkan, which software drivers do badly.
_LINUX_GPU_FLAGS = (*_GPU_FLAGS, "--enable-features=Vulkan", "--use-angle=vulkan")
_LINUX_GPUS = ("dri/renderD*", "nvidia[0-9]*")


def find_chromium(environment: Mapping[str, str] = os.environ) -> str:
    path = environment.get("PATH", "")
    if given := environment.get(SETTING):
        if found := shutil.which(str(user_path(given)), path=path):
            return found
        raise UsageError(f"{SETTING} names {given!r}, which is not a program; set it to a Chromium, Chrome or Edge.")
    applications = (Path("/Applications"), Path(environment.get("HOME", "/"), "Applications"))
    roots = filter(None, map(environment.get, ("LOCALAPPDATA", "PROGRAMFILES", "PROGRAMFILES(X86)")))
    candidates = [
        *_COMMANDS,
        *(str(folder / f"{app}.app/Contents/MacOS/{app}") for app in _MAC_APPS for folder in applications),
        *(str(Path(root, program)) for root in roots for program in _WINDOWS_PROGRAMS),
    ]
    for candidate in candidates:
        if found := shutil.which(candidate, path=path):
            return found
    raise UsageError(f"No Chromium, Chrome or Edge was found; install one, or set {SETTING} to its path.")


def flags() -> list[str]:
    if sys.platform != "linux":
        return [*_FLAGS, *_GPU_FLAGS]
    has_gpu = any(any(Path("/dev").glob(pattern)) for pattern in _LINUX_GPUS)
    return [*_FLAGS, *(_LINUX_GPU_FLAGS if has_gpu else ())]


def launch_options() -> dict[str, Any]:
    """For Playwright's `chromium.launch`."""
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # for whom the sandbox refuses to start
    return {"executable_path": find_chromium(), "args": flags(), "chromium_sandbox": not is_root}
