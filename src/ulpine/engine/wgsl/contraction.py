"""The kernel for matrix products and convolutions.

Operands are read through their views, so a convolution's windows are gathered as the tiles are loaded, and the group's
later stages run on each sum before it is stored.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ulpine.engine.groups import Group
from ulpine.engine.ir.build import total
from ulpine.engine.ir.index import ZERO, Index, confine, ravel, unravel
from ulpine.engine.ir.scalar import inside
from ulpine.engine.ir.tensor import FLOAT, Contraction, Tensor
from ulpine.engine.tiling import Tiling
from ulpine.engine.wgsl.code import Value
from ulpine.engine.wgsl.elementwise import each
from ulpine.engine.wgsl.epilogue import Epilogue, run_stages
from ulpine.engine.wgsl.panels import Panel, Seat, Shares, Sums, Tile, operands
from ulpine.engine.wgsl.writer import LANE, Kernel, Setting, Writer


def contraction(group: Group, setting: Setting, tiling: Tiling) -> list[Kernel]:
    root = group.root
    if tiling.splits == 1:
        w = Writer(setting)
        others = [Epilogue(w, sibling, name=f"finish{n}") for n, sibling in enumerate(group.siblings, 1)]
        return [_products([Epilogue(w, group), *others], tiling)]
    batches, rows, columns = root.shape
    parts = Tensor((tiling.splits * batches, rows, columns), FLOAT if root.kind == "f32" else root.dtype)
    setting.schedule.layouts.place(parts)
    w = Writer(setting)
    with each(w, root.size, wide=columns % 4 == 0) as element:
        batch, row, column = at = unravel(element, root.shape)
        whole = total(parts[split * batches + batch, row, column] for split in range(tiling.splits))
        run_stages(w, group, at, w.value(whole))
    return [_products([Epilogue(Writer(setting), group, parts)], tiling), w.kernel("sum_of_splits")]


def _products(epilogues: Sequence[Epilogue], tiling: Tiling) -> Kernel:
    """Products of one size, each on its own share of the workgroups."""
    w, products = epilogues[0].w, [_Product(epilogue, tiling) for epilogue in epilogues]
    for epilogue in epilogues:
        epilogue.define()
    share = math.prod(products[0].grid)
    with w.main(tiling.threads, len(products) * share) as (workgroup, thread):
        for number, product in enumerate(products):
            with w.only_if(inside(workgroup // share - number, 1)):
                product.write(workgroup % share, thread)
    return w.kernel(f"product_{tiling}", products[0].tile.declarations(tiling.shared_floats))


class _Product:
    def __init__(self, epilogue: Epilogue, tiling: Tiling) -> None:
        root = epilogue.group.root
        assert isinstance(root, Contraction)
        self.root, self.epilogue, self.tiling, self.w = root, epilogue, tiling, epilogue.w
        self.tile = Tile(self.w, root.kind)
        self.steps = -(-root.left.shape[2] // (tiling.depth * tiling.splits))
        batches, rows, columns = root.shape
        self.grid = (tiling.splits, batches, -(-rows // tiling.rows), -(-columns // tiling.columns))

    def write(self, workgroup: Index, thread: Index) -> None:
        w, t = self.w, self.tiling
        w.node, self.thread = self.root.node, thread
        names = ("split", "batch", "tile_row", "tile_column")
        self.split, self.batch, tile_row, tile_column = map(w.name, names, unravel(workgroup, self.grid))
        self.corner = tile_row * t.rows, tile_column * t.columns
        across, down = t.columns // t.thread_columns, t.rows // t.thread_rows
        self.seat = Seat.take(w, thread % t.team, across, down, paired=t.staged)
        self.slice = w.name("slice", thread // t.team)
        self.sums = Sums.declare(w, self.root.kind, "sum", t.thread_rows, t.thread_columns)
        if t.staged:
            self._multiply_staged()
        else:
            self._multiply_directly()
        self._deliver()

    def _row(self, number: int) -> Index:
        """Where in the tile the thread's row of this number is."""
        return self.seat.row(number) if self.tiling.staged else self.seat.row_quad(number)

    def _in_product(self, axis: int, index: Index) -> Index:
        """A row (axis 0) or a column (axis 1) of the tile, as one of the whole product."""
        tile = (self.tiling.rows, self.tiling.columns)[axis]
        return self.w.ragged(self.corner[axis] + index, self.root.shape[1 + axis], tile)

    def _multiply_staged(self) -> None:
        w, t, tile = self.w, self.tiling, self.tile
        first, second = operands(self.root, self.batch)
        left = Panel.of(tile, first, t.rows, t.depth, 0)
        right = Panel.of(tile, second, t.columns, t.depth, left.end)

        def fetch(step: Index) -> tuple[Shares, Shares]:
            k = (self.split * self.steps + step) * t.depth
            return left.fetch(self.thread, self.corner[0], k), right.fetch(self.thread, self.corner[1], k)

        def deposit(fetched: tuple[Shares, Shares]) -> None:
            left.deposit(fetched[0])
            right.deposit(fetched[1])
            tile.barrier()

        def multiply() -> None:
            share = t.depth // t.slices
            for k in range(share):
                self.sums.add_staged(left, right, self.seat, self.slice * share + k)
            tile.barrier()

        deposit(fetch(ZERO))
        if self.steps == 1:
            multiply()
            return
        with w.loop("step", self.steps) as step:
            # The next tile arrives while this one is multiplied. After the last it is fetched in vain, which is
            # faster than a branch.
            fetched = fetch(confine(step + 1, self.steps))
            multiply()
            deposit(fetched)

    def _multiply_directly(self) -> None:
        w, t = self.w, self.tiling
        left, right = operands(self.root, self.batch)
        rows = [self._in_product(0, self._row(number)) for number in range(t.thread_rows)]
        columns = [self._in_product(1, self.seat.column_quad(n) * 4 + LANE) for n in range(t.thread_columns // 4)]
        with w.loop("step", self.steps) as step:
            for turn in range(t.depth // (4 * t.slices)):
                k = (self.split * self.steps + step) * t.depth + (self.slice + turn * t.slices) * 4
                k = w.ragged(k + LANE, left.depth, t.depth) - LANE
                factors = [w.value(left.at(row, k + LANE)) for row in rows]
                for lane in range(4):
                    quads = [w.value(right.at(column, k + lane)) for column in columns]
                    self.sums.add([factor.lane(lane) for factor in factors], quads)

    def _deliver(self) -> None:
        w, t = self.w, self.tiling
        held = [
            (self._row(row), self.seat.column_quad(quad), name)
            for row, names in enumerate(self.sums.names)
            for quad, name in enumerate(names)
        ]
        if t.slices == 1:
            for row, quad, name in held:
                self._finish(row, quad, Value(name, True))
            return
        quads = t.columns // 4
        for row, quad, name in held:
            self.tile.store(ravel((self.slice, row, quad), (t.slices, t.rows, quads)), name)
        self.tile.barrier()
        count = t.rows * quads
        for item in (self.thread + turn * t.threads for turn in range(-(-count // t.threads))):
            with w.only_if(inside(item, count)):
                parts = [self.tile.load(item + number * count).text for number in range(t.slices)]
                self._finish(item // quads, item % quads, w.snapshot(" + ".join(parts), True))

    def _finish(self, row: Index, quad: Index, sums: Value) -> None:
        batch = self.split * self.root.shape[0] + self.batch
        self.epilogue.call(batch, self._in_product(0, row), self._in_product(1, quad * 4 + LANE) // 4, sums)
