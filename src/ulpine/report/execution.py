"""The report of one unjudged run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ulpine.backends.protocol import Identity
from ulpine.report.page import Page, abridged, counted, tensor_text
from ulpine.report.setting import identity_fields, put_fields, put_inputs

if TYPE_CHECKING:
    from ulpine.engine import KernelTime
    from ulpine.numerics.formats import Array
    from ulpine.ops.record import Value

_MOST_KERNELS = 15


@dataclass(frozen=True)
class Execution:
    model: str
    backend: str
    identity: Identity
    on_cpu: tuple[str, ...]
    inputs: tuple[str, ...]  # a phrase for each
    outputs: Mapping[str, Value]
    kernels: Sequence[KernelTime] = ()

    def arrays(self) -> dict[str, Array]:
        """The outputs, with the elements of a sequence as NAME.0, NAME.1 and so on."""
        return {name: array for entry in self.outputs.items() for name, array in _flattened(*entry).items()}

    def text(self, *, width: int, colour: bool) -> str:
        page = Page(width, colour)
        page.say(f"ran: {self.model} on {self.backend}", style="bold", wrap=False)
        put_fields(page, identity_fields(self.identity, self.on_cpu))
        put_inputs(page, self.inputs)
        page.gap()
        rows = [(f"{name} {tensor_text(a.dtype.name, a.shape)}", *_figures(a)) for name, a in self.arrays().items()]
        page.table(("output", "range", "NaN/inf/finite"), rows)
        if self.kernels:
            _put_kernels(page, self.kernels)
        return str(page)


def _flattened(name: str, value: Value) -> dict[str, Array]:
    import numpy as np

    if value is None:
        return {}
    if isinstance(value, list | dict):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {label: array for key, part in parts for label, array in _flattened(f"{name}.{key}", part).items()}
    return {name: np.asarray(value)}


def _figures(array: Array) -> tuple[str, str]:
    import numpy as np

    from ulpine.graph.tensors import portable

    array = portable(array)
    if array.dtype.kind not in "biuf":
        return "-", "-"
    finite = array[np.isfinite(array)]
    span = f"{float(finite.min()):.4g} to {float(finite.max()):.4g}" if finite.size else "-"
    return span, f"{np.isnan(array).sum()}/{np.isinf(array).sum()}/{finite.size}"


def _put_kernels(page: Page, kernels: Sequence[KernelTime]) -> None:
    total = sum(kernel.seconds for kernel in kernels)
    slowest = sorted(kernels, key=lambda kernel: kernel.seconds, reverse=True)[:_MOST_KERNELS]
    page.gap()
    page.say(f"{counted(len(kernels), 'kernel')} took {total * 1e3:.3f} ms; the slowest first", style="bold")
    rows = [
        (
            f"{kernel.seconds * 1e3:.3f}",
            f"{kernel.seconds / total:.1%}" if total else "-",
            kernel.kernel,
            abridged(kernel.nodes, most=1),
        )
        for kernel in slowest
    ]
    page.table(("ms", "share", "kernel", "nodes"), rows)
