"""`wgpu`: Ulpine's own engine."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ulpine.backends.adapters.base import Built, GraphAdapter, Operator
from ulpine.backends.protocol import Identity, Remedy
from ulpine.backends.spec import Spec
from ulpine.errors import UsageError
from ulpine.paths import user_path

if TYPE_CHECKING:
    from ulpine.graph.model import Graph

_SWITCH = ("on", "off")
_LAUNCHES = ("checked", "unchecked", "validate")


class Wgpu(GraphAdapter):
    fragile = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        spec.allow_only("fuse", "launch", "tune", "pad", "dump")
        if spec.device and not spec.device.isdecimal():
            raise UsageError(f"wgpu has no device {spec.device!r}; give an adapter's number, such as wgpu:0.")
        self._index = int(spec.device) if spec.device else None
        self._settings: dict[str, Any] = {}  # only those that the user gave: the engine has the defaults
        for key in ("fuse", "tune", "pad"):
            if switch := spec.choice(key, _SWITCH):
                self._settings[key] = switch == "on"
        if launch := spec.choice("launch", _LAUNCHES):
            self._settings["launch"] = launch
        if dump := spec.option("dump"):
            self._settings["dump"] = user_path(dump)

    def packages(self) -> tuple[str, ...]:
        return ("wgpu",)

    def companions(self) -> list[str]:
        from importlib.metadata import requires

        return [line for line in requires("ulpine") or () if not re.match(r"wgpu\b|.*\bextra\b", line)]

    def gpus(self) -> list[str]:
        from ulpine.engine import adapters

        # A GPU is listed once for each graphics API that reaches it, the best first.
        hardware = [adapter for adapter in adapters() if not adapter.software]
        return [str(adapter.index) for adapter in hardware if adapter.api == hardware[0].api]

    def lacking(self, operators: Sequence[Operator]) -> list[Operator]:
        """These run on the host."""
        from ulpine.engine.lowering import rules

        return [o for o in operators if (o.domain, o.op) not in rules() and not o.is_function and o.name != "Constant"]

    def start(self) -> Identity:
        import wgpu

        from ulpine.engine import Engine, adapters
        from ulpine.engine.gpu.device import device

        self._engine = Engine  # imported now, while Ulpine is still loading the model
        found = adapters()
        if not found:
            raise UsageError("wgpu finds no adapter; install your GPU's Vulkan driver, or Mesa's software one.")
        chosen = next((adapter for adapter in found if self._index in (None, adapter.index)), None)
        if chosen is None:
            listed = ", ".join(f"wgpu:{adapter.index} ({adapter.name})" for adapter in found)
            raise UsageError(f"wgpu has no adapter {self._index}; choose from {listed}.")
        self._index = chosen.index
        device(chosen.index)  # opens in the background
        settings = tuple(f"{key}={value}" for key, value in self.spec.others("dump").items())
        driver = ", ".join(filter(None, (chosen.api, chosen.driver)))
        return Identity("wgpu", wgpu.__version__, chosen.name, driver, chosen.software, shader=True, settings=settings)

    def build(self, model: Graph) -> Built:
        engine = self._engine(model, self._index, **self._settings)
        return Built(
            engine.run,
            lambda: [(label, "") for label in engine.on_host],
            engine.profile,
            loop=engine.loop,
            run_keeping=engine.run,
        )

    def remedies(self) -> list[Remedy]:
        remedies = []
        if self._settings.get("tune"):
            remedies.append(Remedy("turn tuning off", str(self.spec.having("tune", "off"))))
        if self._settings.get("launch", "unchecked") == "unchecked":
            remedies.append(Remedy("keep the compiler's bounds checks", str(self.spec.having("launch", "checked"))))
        if self._settings.get("fuse", True):
            remedies.append(Remedy("turn fusion off", str(self.spec.having("fuse", "off"))))
        return remedies
