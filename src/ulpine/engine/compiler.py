"""From primitives to a plan: fusion, then a kernel for each group."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from ulpine.engine.buffers import assemble
from ulpine.engine.fusion import schedule
from ulpine.engine.groups import Group, Schedule
from ulpine.engine.ir.index import forget
from ulpine.engine.ir.tensor import Constant, Contraction, Map, Procedure, Reduction, Tensor, View
from ulpine.engine.ir.types import UnsupportedError
from ulpine.engine.plan import FAULTS, SIZES, Binding, Dispatch, Plan, Target, naming, stored_as
from ulpine.engine.tiling import Blocking, Division, blockings, problem_of, tilings
from ulpine.engine.wgsl import numbers
from ulpine.engine.wgsl.attention import attention
from ulpine.engine.wgsl.contraction import contraction
from ulpine.engine.wgsl.elementwise import elementwise
from ulpine.engine.wgsl.likeness import likeness
from ulpine.engine.wgsl.procedure import procedure
from ulpine.engine.wgsl.rows import rows
from ulpine.engine.wgsl.writer import Kernel, Setting
from ulpine.errors import BackendError

Divide: TypeAlias = Callable[[Group, Target], Division]
_Written: TypeAlias = dict[Hashable, tuple[list[Kernel], list[Tensor]]]  # by their groups' likeness


def divisions(group: Group, target: Target) -> Sequence[Division]:
    """The ways to share out a product's work, the likeliest to be fastest first."""
    root = group.root
    assert isinstance(root, Contraction)
    if group.attention is None:
        return tilings(problem_of(root, 1 + len(group.siblings)), target)
    first = group.attention.scoring.root
    assert isinstance(first, Contraction)
    return blockings(first, root, target)


def likeliest(group: Group, target: Target) -> Division:
    return divisions(group, target)[0]


@dataclass(frozen=True)
class Compiler:
    target: Target
    fuse: bool = True
    validate: bool = False
    divide: Divide = likeliest
    # For each kernel's nodes and outline: its numbers when it was first written, and which have changed since.
    seen: dict[tuple[tuple[str, ...], str], tuple[list[str], set[int]]] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # so that all plans hold one copy of each

    def compile(self, results: Mapping[str, Tensor], announce: Callable[[Dispatch], object] = lambda _: None) -> Plan:
        """The plan that computes the tensors and delivers each under its name.

        `announce` gets each dispatch as soon as its source is written, before its buffers are known.
        """
        faults: list[str] = []
        work = []
        try:
            order, outputs = self.fused(results)
            setting = Setting(order, self.target, self.validate)
            written: _Written = {}
            for group in order.groups:
                nodes = group.nodes
                for kernel in self._kernels(group, setting, written):
                    dispatch = self._dispatch(nodes, kernel, first_check=len(faults) + 1)
                    announce(dispatch)
                    faults += [f"{naming([node] if node else nodes)}: {words}" for node, words in kernel.complaints]
                    work.append((dispatch, [slot.tensor for slot in kernel.slots]))
        finally:
            forget()
        return assemble(work, outputs, faults, self.target)

    def fused(self, results: Mapping[str, Tensor]) -> tuple[Schedule, dict[str, Tensor]]:
        """The groups that compute the tensors, and the row-major form of each in which it is delivered."""
        outputs = {name: _delivered(tensor) for name, tensor in results.items()}
        exposed = [s for t in results.values() for s in (t.sources if isinstance(t, View) else (t,))]
        return schedule(outputs.values(), exposed, self.target, self.fuse), outputs

    def _kernels(self, group: Group, setting: Setting, written: _Written) -> list[Kernel]:
        division = self.divide(group, self.target) if isinstance(group.root, Contraction) else None
        facts, tensors = likeness(group, setting.schedule) or (None, [])
        if (facts, division) not in written:
            kernels = _write(group, setting, division)
            bound = {slot.tensor for kernel in kernels for slot in kernel.slots}
            pieces = any(isinstance(tensor, Constant) for tensor in bound.difference(tensors))
            if facts and not pieces and not any(node for kernel in kernels for node, _ in kernel.complaints):
                written[facts, division] = kernels, tensors
            return kernels
        kernels, theirs = written[facts, division]
        ours = dict(zip(theirs, tensors, strict=True))
        for slot in (slot for kernel in kernels for slot in kernel.slots if slot.tensor not in ours):
            ours[slot.tensor] = replace(slot.tensor)  # scratch memory between two of the kernels
        return [replace(k, slots=tuple(replace(slot, tensor=ours[slot.tensor]) for slot in k.slots)) for k in kernels]

    def _dispatch(self, nodes: tuple[str, ...], kernel: Kernel, first_check: int) -> Dispatch:
        """Its tensors have no buffers yet."""
        if len(kernel.slots) + bool(kernel.complaints) > self.target.storage_buffers:
            raise BackendError(f"{naming(nodes)} reads more tensors than this device can bind at once")
        bindings = []
        for slot in kernel.slots:
            fills = slot.tensor.size if slot.writable and kernel.fills else 0
            bindings.append(Binding(0, slot.writable, fills, stored_as(slot.tensor.dtype, self.target).itemsize))
        blank, values = kernel.blank, kernel.numbers
        first, varying = self.seen.setdefault((nodes, blank), (values, set()))
        if first != values:
            varying.update(place for place, value in enumerate(values) if value != first[place])
        if kernel.complaints:  # layers that share a kernel tell their checks apart by a uniform
            place = blank[: blank.index("atomicMax(&fault")].count("«»")
            values = [*values[:place], f"{first_check}u", *values[place + 1 :]]
            varying.add(place)
            bindings.append(Binding(FAULTS, writable=True))
        source, sizes = numbers.settle(blank, values, varying)
        if sizes:
            vectors = -(-len(sizes) // 4)
            source += f"\n@group(0) @binding({len(bindings)}) var<uniform> sizes: array<vec4<u32>, {vectors}>;\n"
            bindings.append(Binding(SIZES))
        source = self.sources.setdefault(source, source)
        return Dispatch(kernel.name, nodes, source, tuple(bindings), kernel.workgroups, sizes)


def _write(group: Group, setting: Setting, division: Division | None) -> list[Kernel]:
    try:
        if isinstance(division, Blocking):
            return attention(group, setting, division)
        if division is not None:
            return contraction(group, setting, division)
        if isinstance(group.root, Reduction):
            return rows(group, setting)
        return procedure(group, setting) if isinstance(group.root, Procedure) else elementwise(group, setting)
    except UnsupportedError as error:
        raise BackendError(f"{naming(group.nodes)} cannot run: {error}") from error


def _delivered(tensor: Tensor) -> Tensor:
    """A row-major copy, which usually becomes the last stage of the kernel that makes the tensor."""
    if isinstance(tensor, Procedure):
        return tensor
    copy = Map(tensor.shape, tensor.dtype, tensor.at, row_major=True)
    copy.node = tensor.node
    return copy
