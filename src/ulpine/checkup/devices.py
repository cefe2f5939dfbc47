"""Every runtime and WebGPU adapter on this machine: which are tested, why, and what is wrong with the choice."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from ulpine.backends import Identity
from ulpine.backends.adapters import ADAPTERS, adapter_for, missing_packages
from ulpine.backends.spec import Spec, parse
from ulpine.checkup.driver.session import list_adapters
from ulpine.checkup.outcomes import Device
from ulpine.errors import BackendError, UsageError

_NO_RUNTIME = "No runtime and no GPU were found, so only Ulpine's own reference ran. Run `pip install onnxruntime`."
_UNNAMED = "name it with --on"
_DRIVER_REMEDIES = {
    "linux": "install its Vulkan driver (NVIDIA's own, or Mesa's for AMD and Intel) and join the `render` group; "
    "in a container pass /dev/dri, or for NVIDIA set NVIDIA_DRIVER_CAPABILITIES=all; unset VK_ICD_FILENAMES",
    "win32": "install its maker's driver; a virtual machine or a remote desktop may hide the GPU",
    "darwin": "run outside a virtual machine or container, where Metal cannot be reached",
}


def survey(tested: Mapping[str, Identity | None], named: bool, gpus: Sequence[str], timeout: float) -> list[Device]:
    """`tested` holds None for a backend that did not start. `gpus` are further backends known to be there."""
    try:
        adapters, trouble = list_adapters(timeout), ""
    except BackendError as error:
        adapters, trouble = [], f"Listing the adapters failed: {str(error).splitlines()[0]}."
    remedy = f"If this machine has a GPU, {_DRIVER_REMEDIES.get(sys.platform, _DRIVER_REMEDIES['linux'])}."
    if hardware := next((adapter for adapter in adapters if not adapter["software"]), None):
        remedy = f"{hardware['name']} is a real GPU: choose it, as with --on wgpu:{hardware['index']}."
    devices = [_tested(spec, identity, named, remedy) for spec, identity in tested.items()]
    taken = {_plain(spec) for spec in tested}
    others = [*_adapters(adapters, named), *_runtimes(), *(Device(s, "a GPU", False, _UNNAMED) for s in gpus)]
    for device in others:
        if _plain(device.backend) not in taken:
            taken.add(_plain(device.backend))
            devices.append(device)
    if not hardware and not named:
        found = "only a software renderer" if adapters else "no adapter"
        devices.append(Device("wgpu", "", False, "no GPU was found", f"{trouble or f'WebGPU finds {found}.'} {remedy}"))
    return devices


def _plain(spec: str) -> tuple[str, str]:
    """The runtime and the device, without the many ways to name the default one."""
    parsed = parse(spec)
    return parsed.name, "" if parsed.device in ("cpu", "0") else parsed.device


def _tested(spec: str, identity: Identity | None, named: bool, remedy: str) -> Device:
    parsed = parse(spec)
    reason = "named" if named else "a hardware GPU" if parsed.device else "the runtime's default device"
    if parsed.name == "wgpu" and not parsed.device:
        reason = "the best adapter: discrete, then integrated, then software"
    if identity is None:
        return Device(spec, "did not start", True, reason)
    warning = f"{spec} runs on a software renderer, so no GPU was tested. {remedy}" if identity.software else ""
    if parsed.name == "numpy" and not named:
        reason, warning = "there is nothing else", _NO_RUNTIME
    return Device(spec, ", ".join(filter(None, (identity.device, identity.driver))), True, reason, warning)


def _adapters(adapters: Sequence[Mapping[str, Any]], named: bool) -> Iterator[Device]:
    for adapter in adapters:
        description = ", ".join(filter(None, (adapter["name"], adapter["api"], adapter["driver"])))
        reason = "a software renderer" if adapter["software"] else _UNNAMED if named else "a GPU's second interface"
        yield Device(f"wgpu:{adapter['index']}", description, False, reason)


def _runtimes() -> Iterator[Device]:
    for spec in (*(Spec(name) for name in ADAPTERS if name != "wgpu"), Spec("onnxruntime", device="webgpu")):
        try:
            adapter = adapter_for(spec)
        except UsageError:  # it stands for nothing without more words, as `command` does
            continue
        if missing := missing_packages(adapter):
            yield Device(str(spec), "", False, f"not installed: pip install {' '.join(missing)}")
        elif adapter.packages():
            yield Device(str(spec), _release(adapter.packages()[0]), False, _UNNAMED)


def _release(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:  # a build under another name, such as onnxruntime-gpu
        return package
