"""Anything that runs ONNX graphs, behind one protocol.

Importing this is quick, so that a worker can load its runtime while Ulpine loads the model.
"""

from __future__ import annotations

from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ulpine.backends.adapters import adapter_for, missing_packages, require_installed
from ulpine.backends.adapters.base import Adapter, Built, script_of
from ulpine.backends.isolated import IsolatedBackend
from ulpine.backends.process import THIS_PYTHON, Scratch, Worker
from ulpine.backends.protocol import Backend, Feed, Identity, Program, Remedy, Run
from ulpine.backends.spec import Spec, parse
from ulpine.errors import BackendError, UsageError

if TYPE_CHECKING:
    from concurrent.futures import Future

    from ulpine.graph.model import Graph

__all__ = [
    "Adapter",
    "Backend",
    "Built",
    "Feed",
    "Identity",
    "Program",
    "Remedy",
    "Run",
    "default_specs",
    "open_backend",
    "open_program",
    "published_versions",
    "script_of",
]

DEFAULT_TIMEOUT = 600.0  # seconds for building a model and running it once
_SCOUT_TIMEOUT = 30.0
_WITH_A_CPU = ("onnxruntime", "openvino", "torch")


def open_backend(spec: str, *, timeout: float | None = None) -> Backend:
    """Starts the backend's worker and returns without waiting for it. Close the backend when you are done.

    The first use of a `NAME@VERSION` does wait, for that release to be installed.
    """
    timeout = DEFAULT_TIMEOUT if timeout is None else timeout
    if not timeout > 0:
        raise UsageError(f"A time limit of {timeout:g} s leaves no time; give a positive number of seconds.")
    adapter = adapter_for(parse(spec))
    if adapter.spec.version and not adapter.fetches_releases:
        from ulpine.backends.environments import python_of

        # -I also ignores PYTHONPATH, where another release may lie.
        return IsolatedBackend(adapter, [str(python_of(adapter)), "-I"], timeout)
    require_installed(adapter)
    adapter.prepare()
    return IsolatedBackend(adapter, THIS_PYTHON, timeout)


def open_program(spec: str, graph: Graph | Future[Graph]) -> Program:
    """Builds the graph in this process. The runtime starts up while a graph that is still to come is loaded."""
    from ulpine.backends.local import LocalProgram

    adapter = adapter_for(parse(spec))
    if adapter.spec.version and not adapter.fetches_releases:
        raise UsageError(f"{spec} cannot be loaded into this process; leave out @VERSION, or use `ulpine check`.")
    require_installed(adapter)
    adapter.prepare()
    return LocalProgram(adapter, graph)


def default_specs() -> list[str]:
    """Every installed runtime's default device, and every hardware GPU; with none of them, `numpy`."""
    installed = [name for name in (*_WITH_A_CPU, "wgpu") if not missing_packages(adapter_for(Spec(name)))]
    specs = [name for name in installed if name in _WITH_A_CPU]
    with ExitStack() as stack:
        # Workers look for the GPUs, since a broken driver can crash whoever asks it.
        scouts = {
            name: Worker(THIS_PYTHON, "scout", Spec(name), stack.enter_context(closing(Scratch())))
            for name in installed
        }
        for name, scout in scouts.items():
            with suppress(BackendError):
                specs += [f"{name}:{gpu}" for gpu in scout.receive(_SCOUT_TIMEOUT).decode().split()]
            scout.kill(family=False)
    return specs or ["numpy"]


def published_versions(name: str, between: tuple[str, str] | None = None) -> list[str]:
    """What `@VERSION` can be on this machine, the oldest first. For `onnxruntime:webgpu` these are the plugin's.

    `between` is an older and a newer release. Those that do not lie between them may be left out, which is quicker.
    """
    return adapter_for(replace(parse(name), version="0")).releases(between)
