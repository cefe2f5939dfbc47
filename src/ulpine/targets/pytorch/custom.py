"""The references that users give their own operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ulpine.errors import UsageError
from ulpine.ops.aten.reference import REGISTERED


def register(op: Any, reference: Callable[..., Any]) -> None:
    names = op, *(getattr(op, attribute, None) for attribute in ("_qualname", "_qualified_op_name", "_name"))
    name = next((name for name in names if isinstance(name, str)), "").replace("::", ".")
    if "." not in name or not callable(reference):
        raise UsageError(f'{op!r} is no operator; give it or its name, such as "mylib::blend", and a function.')
    REGISTERED[".".join(name.split(".")[:2])] = reference
