"""The words that name a backend: `NAME[@VERSION][:DEVICE][,KEY=VALUE]...`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from ulpine.errors import UsageError

_FORM = re.compile(r"(?P<name>[^@:,]*)(@(?P<version>[^:,]*))?(:(?P<device>.*)|,(?P<options>.*))?", re.DOTALL)
_VERSION = re.compile(r"[0-9][0-9a-z.+]*")
_OPTION_REMEDY = "write KEY=VALUE, or give each backend an --on of its own"


@dataclass(frozen=True)
class Spec:
    name: str
    version: str = ""
    device: str = ""  # for `command`, the whole command line
    options: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        version = f"@{self.version}" if self.version else ""
        device = f":{self.device}" if self.device else ""
        return self.name + version + device + "".join(f",{key}={value}" for key, value in self.options.items())

    def option(self, key: str) -> str | None:
        """The value of one of Ulpine's own options, whose key may be written in any case."""
        return next((value for given, value in self.options.items() if given.lower() == key.lower()), None)

    def choice(self, key: str, choices: Collection[str]) -> str | None:
        value = self.option(key)
        if value is not None and value.lower() not in choices:
            raise UsageError(f"{self.name} does not know {key}={value}; choose from {', '.join(choices)}.")
        return value and value.lower()

    def others(self, *keys: str) -> dict[str, str]:
        """The options apart from `keys`."""
        return {key: value for key, value in self.options.items() if key.lower() not in keys}

    def allow_only(self, *keys: str) -> None:
        for key in self.others(*keys):
            remedy = f"choose from {', '.join(keys)}" if keys else "leave it out"
            raise UsageError(f"{self.name} has no option {key!r}; {remedy}.")

    def having(self, key: str, value: str) -> Spec:
        return replace(self, options={**self.others(key.lower()), key: value})


def parse(text: str) -> Spec:
    if not isinstance(text, str) or "\0" in text:
        raise UsageError(f"{text!r:.80} is not a backend; name one, such as onnxruntime.")
    parts = _FORM.fullmatch(text.strip())
    assert parts is not None  # every part of the form is optional
    name, version = parts["name"].strip().lower(), parts["version"]
    if version is not None and not _VERSION.fullmatch(version):
        raise UsageError(f"{version!r} is not a version; write one such as onnxruntime@1.20.1.")
    if name == "command" and parts["device"]:
        return Spec(name, version or "", parts["device"].strip())
    device, *pairs = (parts["device"] or f",{parts['options'] or ''}").split(",")
    options = {}
    for pair in filter(str.strip, pairs):
        key, _, value = (part.strip() for part in pair.partition("="))
        if not key or not value:
            raise UsageError(f"{pair!r} in the backend {text!r} is not an option; {_OPTION_REMEDY}.")
        options[key] = value
    return Spec(name, version or "", device.strip().lower(), options)
