"""The kernel for an operator that needs loops or scattered stores: scans, sorts, scatters."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ulpine.engine.groups import Group
from ulpine.engine.ir.index import Index, Point, unravel
from ulpine.engine.ir.scalar import Named, Scalar
from ulpine.engine.ir.tensor import Procedure
from ulpine.engine.ir.types import Kind
from ulpine.engine.wgsl.elementwise import each
from ulpine.engine.wgsl.writer import Kernel, Setting, Writer


@dataclass(frozen=True)
class _Cell:
    writer: Writer
    name: str
    kind: Kind

    def get(self) -> Scalar:
        return Named(self.kind, self.writer.snapshot(self.name).text)

    def set(self, value: Scalar) -> None:
        self.writer.line(f"{self.name} = {self.writer.value(value).text};")


@dataclass(frozen=True)
class _Thread:
    """A `Thread` that writes each call as WGSL."""

    writer: Writer
    output: Procedure
    number: Index

    def cell(self, initial: Scalar) -> _Cell:
        name = self.writer.fresh("cell")
        self.writer.line(f"var {name} = {self.writer.value(initial).text};")
        return _Cell(self.writer, name, initial.kind)

    @contextmanager
    def loop(self, count: int) -> Iterator[Index]:
        with self.writer.loop(self.writer.fresh("step"), count) as step:
            yield step

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        with self.writer.only_if(condition):
            yield

    def load(self, point: Point) -> Scalar:
        self.writer.slot(self.output, writable=True)
        return Named(self.output.kind, self.writer.read(self.output, self.writer.address(self.output, point)).text)

    def store(self, point: Point, value: Scalar) -> None:
        self.writer.write(self.output, self.writer.address(self.output, point), self.writer.value(value))


def procedure(group: Group, setting: Setting) -> list[Kernel]:
    root = group.root
    assert isinstance(root, Procedure)
    kernels = []
    if root.initial is not None:
        w = Writer(setting)
        with each(w, root.size, wide=False) as element:
            point = unravel(element, root.shape)
            _Thread(w, root, element).store(point, root.initial.at(point))
        kernels.append(w.kernel("copy"))
    if root.threads:
        w = Writer(setting)
        w.node = root.node
        with each(w, root.threads, wide=False) as number:
            root.body(_Thread(w, root, number))
        kernels.append(w.kernel("procedure", fills=root.initial is None))
    return kernels
