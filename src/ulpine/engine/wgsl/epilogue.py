"""What a product's kernel does with each finished sum: the later stages of its group, then the stores."""

from __future__ import annotations

from dataclasses import dataclass

from ulpine.engine.groups import Group
from ulpine.engine.ir.index import Index, Point, variable
from ulpine.engine.ir.scalar import inside
from ulpine.engine.ir.tensor import Tensor
from ulpine.engine.wgsl.code import Value
from ulpine.engine.wgsl.writer import LANE, Writer


def run_stages(w: Writer, group: Group, at: Point, product: Value) -> dict[Tensor, Value]:
    """Computes and stores the group's stages, given the product at the coordinates `at`. Returns their values."""
    held = w.held = {group.root: product}
    for stage in group.stages:
        if stage.tensor is not group.root:
            w.compute(stage, group.coordinates, at)
        w.store(stage, group.coordinates, at)
    w.held = {}
    return held


@dataclass(frozen=True)
class Epilogue:
    """A WGSL function. It takes four columns at a time if a row is a whole number of those, and else one.

    With `parts`, it only stores each sum there, and the batch counts through the splits as well.
    """

    w: Writer
    group: Group
    parts: Tensor | None = None
    name: str = "finish"

    @property
    def wide(self) -> bool:
        return self.group.root.shape[2] % 4 == 0

    def define(self) -> None:
        w, root = self.w, self.group.root
        batches, rows, columns = (self.parts or root).shape
        column = variable("column", columns // 4) * 4 + LANE if self.wide else variable("column", columns)
        at = (variable("batch", batches), variable("row", rows), column)
        with w.block(f"fn {self.name}(batch: u32, row: u32, column: u32, sum: {w.type_of(root.kind, self.wide)})"):
            if self.parts is None:
                run_stages(w, self.group, at, Value("sum", self.wide))
            else:
                w.write(self.parts, w.address(self.parts, at), Value("sum", self.wide))
        w.line()

    def call(self, batch: Index, row: Index, quad: Index, sums: Value) -> None:
        """Finishes those of four columns that exist."""
        w = self.w
        _, rows, columns = self.group.root.shape
        for lane in range(1 if self.wide else 4):
            column, count = (quad, columns // 4) if self.wide else (quad * 4 + lane, columns)
            place = ", ".join(w.inline(index) for index in (batch, row, column))
            with w.only_if(inside(row, rows) & inside(column, count)):
                w.line(f"{self.name}({place}, {sums.text if self.wide else sums.lane(lane)});")
