"""Where in the user's program a call was made."""

from __future__ import annotations

import os
import re
import site
import sys
import sysconfig
import traceback
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_REMEMBERED = 2**20  # forward calls whose gradients may be still to come


@dataclass(frozen=True)
class Site:
    source: str = ""  # file:line
    module: str = ""
    is_gradient: bool = False


class Sites:
    def __init__(self) -> None:
        self._paths: WeakKeyDictionary[Any, dict[int, str]] = WeakKeyDictionary()
        self._forward: deque[tuple[int, Site]] = deque(maxlen=_REMEMBERED)  # by the number of their autograd nodes

    def here(self) -> Site:
        """For a gradient, the site of the forward call."""
        node = torch._C._current_autograd_node()
        if node is not None and not torch.is_grad_enabled():
            return self.of_gradient(node)
        frames = callers()
        # Autograd is on in a backward pass that builds a graph, and where a checkpoint runs its forward calls again.
        if node is not None and all(frame.f_globals.get("__name__") != "torch.utils.checkpoint" for frame in frames):
            return self.noted(self.of_gradient(node))
        lines = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
        modules = [frame.f_locals["self"] for frame in frames if frame.f_code is torch.nn.Module._call_impl.__code__]
        return self.noted(Site(_users_line(lines), self._path(modules) if modules else ""))

    def noted(self, site: Site) -> Site:
        """Autograd has just made the node of this call, if it needs one."""
        number = torch._C._autograd._get_sequence_nr() - 1
        if not self._forward or self._forward[-1][0] < number:
            self._forward.append((number, site))
        return site

    def of_gradient(self, node: Any) -> Site:
        at = bisect_left(self._forward, node._sequence_nr(), key=lambda entry: entry[0])
        site = (
            self._forward[at][1]
            if at < len(self._forward) and (at or self._forward[0][0] == node._sequence_nr())
            else Site()
        )
        return Site(site.source, site.module, is_gradient=True)

    def _path(self, modules: list[Any]) -> str:
        """From the outermost module that holds the innermost one. The former goes by its class."""
        for outer in (module for module in reversed(modules) if type(module).__hash__ is not None):
            if outer not in self._paths:
                self._paths[outer] = {id(inner): path for path, inner in outer.named_modules()}
            if (path := self._paths[outer].get(id(modules[0]))) is not None:
                return path or type(outer).__name__
        return type(modules[0]).__name__


def traced_site(meta: Mapping[str, Any]) -> Site:
    """That of a node of a graph that `torch.compile` has traced."""
    lines = [(file, int(line)) for file, line in _FRAME.findall(meta.get("stack_trace") or "")]
    paths = [path for path, _ in (meta.get("nn_module_stack") or {}).values()]
    path = re.sub(r"\._modules|^[LG]\['\w+'\]|\]|'", "", paths[-1]).replace("[", ".") if paths else ""
    return Site(_users_line(reversed(lines)), path.strip(".").removeprefix("fn.").removeprefix("_orig_mod."))


def callers() -> list[FrameType]:
    """From the innermost. The asking frame is left out: holding itself, it would keep the program's tensors alive."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]


def _users_line(lines: Iterable[tuple[str, int]]) -> str:
    """The innermost line that is not in an installed package; else the innermost that is not PyTorch's."""
    library = ""
    for file, line in lines:
        kind, shown = _kind_of(file)
        if kind == "user":
            return f"{shown}:{line}"
        library = library or (f"{shown}:{line}" if kind == "library" else "")
    return library


@cache
def _kind_of(file: str) -> tuple[str, str]:
    path, start = Path(os.path.abspath(file)), Path.cwd()  # noqa: PTH100 (links stay as the user wrote them)
    own = Path(torch.__file__).parent, Path(__file__).parents[2]
    if file.startswith(("<frozen", "<eval_with_key")) or any(map(path.is_relative_to, own)):
        return "hidden", file
    if (
        any(map(path.is_relative_to, (*site.getsitepackages(), site.getusersitepackages())))
        or "site-packages" in path.parts
    ):
        return "library", file
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return "hidden", file
    return "user", str(path.relative_to(start)) if path.is_relative_to(start) else file
