"""The kernel for product, softmax, product, whose scores never leave the workgroup.

A workgroup takes some queries through the keys block by block. Each row keeps the largest score so far, and its sums
are rescaled whenever that rises (Milakov and Gimelshein's online softmax, as FlashAttention uses it). Where the queries
are too few to fill the device, several workgroups share out the keys, and a second kernel merges their sums likewise.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ulpine.engine.groups import Group
from ulpine.engine.ir.build import total
from ulpine.engine.ir.functions import exp, is_nan, opaque
from ulpine.engine.ir.index import ZERO, Index, confine, unravel, variable
from ulpine.engine.ir.scalar import Named, Scalar, apply, inside, where
from ulpine.engine.ir.tensor import FLOAT, Contraction, Tensor
from ulpine.engine.tiling import Blocking
from ulpine.engine.wgsl.code import Value
from ulpine.engine.wgsl.elementwise import each
from ulpine.engine.wgsl.epilogue import Epilogue, run_stages
from ulpine.engine.wgsl.numbers import literal
from ulpine.engine.wgsl.panels import Panel, Seat, Sums, Tile, operands
from ulpine.engine.wgsl.writer import LANE, Kernel, Setting, Writer

_UNROLLED = 8
_LOWEST = float(np.finfo(np.float32).min)  # as the first maximum, where −∞ would make ∞ − ∞ of a masked block


@dataclass(frozen=True)
class _Parts:
    """What each share of the keys leaves for each query. The batch counts through the shares as well."""

    sums: Tensor
    statistics: Tensor  # the largest score, and the sum of the weights


def attention(group: Group, setting: Setting, blocking: Blocking) -> list[Kernel]:
    if blocking.splits == 1:
        return [_Attention(group, setting, blocking).write()]
    batches, queries, width = group.root.shape
    parts = _Parts(*(Tensor((blocking.splits * batches, queries, last), FLOAT) for last in (width, 2)))
    setting.schedule.layouts.place(parts.sums)
    setting.schedule.layouts.place(parts.statistics)
    return [_Attention(group, setting, blocking, parts).write(), _merge(group, setting, parts)]


def _mean(group: Group, weighted: Scalar, weight: Scalar) -> Scalar:
    assert group.attention is not None
    if group.attention.forgiving:
        return where(is_nan(weight), 0, where(weight.equals(0), weighted, weighted / weight))
    return weighted / weight


def _merge(group: Group, setting: Setting, parts: _Parts) -> Kernel:
    w, root = Writer(setting), group.root
    batches, _, width = root.shape
    with each(w, root.size, wide=width % 4 == 0) as element:
        batch, row, column = at = unravel(element, root.shape)
        shares = [batch + first for first in range(0, parts.sums.shape[0], batches)]
        tops = [parts.statistics[share, row, 0] for share in shares]
        top = reduce(lambda a, b: apply("max({}, {})", a, b), tops)
        decays = [(share, exp(own - top)) for share, own in zip(shares, tops, strict=True)]
        weighted = total(parts.sums[share, row, column] * decay for share, decay in decays)
        weight = total(parts.statistics[share, row, 1] * decay for share, decay in decays)
        run_stages(w, group, at, w.value(_mean(group, weighted, weight)))
    return w.kernel("merge_of_splits")


class _Attention:
    def __init__(self, group: Group, setting: Setting, blocking: Blocking, parts: _Parts | None = None) -> None:
        assert group.attention is not None
        self.scoring, self.scores = group.attention.scoring, group.attention.scores
        self.group, self.parts = group, parts
        first, second = self.scoring.root, group.root
        assert isinstance(first, Contraction) and isinstance(second, Contraction)
        self.first, self.second, self.blocking = first, second, blocking
        self.w = Writer(setting)
        self.w.node = second.node
        self.tile = Tile(self.w, "f32")
        self.epilogue = Epilogue(self.w, group, parts.sums if parts else None)
        self.blocks = -(-first.shape[2] // (blocking.keys * blocking.splits))  # for each workgroup
        self.quads = range(blocking.thread_rows // 4)  # a thread's statistics are vectors, of four rows each

    def write(self) -> Kernel:
        w, b, tile = self.w, self.blocking, self.tile
        batches, queries, _ = self.first.shape
        self.epilogue.define()
        self._define_score()
        grid = (b.splits, batches, -(-queries // b.rows))
        with w.main(b.threads, math.prod(grid)) as (workgroup, thread):
            split, self.batch, tile_row = map(w.name, ("split", "batch", "tile_row"), unravel(workgroup, grid))
            start = split * self.blocks
            self.corner = tile_row * b.rows
            self.seat = Seat.take(w, thread, b.across, b.rows // b.thread_rows)
            self._lay_out()
            self.query.deposit(self.query.fetch(thread, self.corner, ZERO))
            self.key.deposit(self.key.fetch(thread, start * b.keys, ZERO))
            self.sums = Sums.declare(w, "f32", "sum", b.thread_rows, b.width // b.across)
            for n in self.quads:
                w.line(f"var top{n} = vec4({literal(_LOWEST, 'f32')}); var weight{n} = vec4<f32>();")
            with w.loop("block", self.blocks) as block:
                values = self.value.fetch(thread, ZERO, (start + block) * b.keys)
                tile.barrier()
                products = Sums.declare(w, "f32", "product", b.thread_rows, b.keys // b.across)
                self._multiply(products, self.query, self.key)
                scores = self._score(products, (start + block) * b.keys)
                self.value.deposit(values)
                following = self.key.fetch(thread, (start + confine(block + 1, self.blocks)) * b.keys, ZERO)
                self._weigh(scores)
                self._multiply(self.sums, self.weights, self.value)
                self.key.deposit(following)
            self._deliver(split * batches + self.batch)
        return w.kernel(f"attention_{b}", tile.declarations(4 * self.board + b.across * b.rows))

    def _lay_out(self) -> None:
        b, tile = self.blocking, self.tile
        (query, key), (weights, value) = operands(self.first, self.batch), operands(self.second, self.batch)
        self.query = Panel.of(tile, query, b.rows, b.depth, 0)
        self.key = Panel.of(tile, key, b.keys, b.depth, self.query.end)
        self.value = Panel.of(tile, value, b.width, b.keys, self.key.end)
        self.weights = Panel(tile, weights, b.rows, b.keys, self.value.end, along_depth=True)
        self.board = self.weights.end  # where the threads of a row tell each other their maxima and totals

    def _row(self, number: int) -> Index:
        return self.w.ragged(self.corner + self.seat.row(number), self.first.shape[1], self.blocking.rows)

    def _define_score(self) -> None:
        """A function for the stages between the first product and the softmax, such as a scale and a mask."""
        w = self.w
        batches, queries, keys = self.first.shape
        with w.block("fn score(batch: u32, row: u32, quad: u32, product: vec4<f32>) -> vec4<f32>"):
            key = variable("quad", self.blocks * self.blocking.splits * self.blocking.keys // 4) * 4 + LANE
            at = (variable("batch", batches), variable("row", queries), confine(key, keys))
            score = opaque(Named("f32", *run_stages(w, self.scoring, at, Value("product", True))[self.scores]))
            w.line(f"return {w.value(where(inside(key, keys), score, -math.inf)).widened()};")
        w.line()

    def _multiply(self, sums: Sums, left: Panel, right: Panel) -> None:
        with self.w.loop("part", left.depth // _UNROLLED) as part:
            for k in range(_UNROLLED):
                sums.add_staged(left, right, self.seat, part * _UNROLLED + k)

    def _score(self, products: Sums, first_key: Index) -> list[list[tuple[Index, Value]]]:
        """For each four of the thread's rows: each of its keys in the block, with their scores."""
        w, seat = self.w, self.seat
        scores: list[list[tuple[Index, Value]]] = [[] for _ in self.quads]
        for n in self.quads:
            for column in range(len(products.names[0])):
                by_row = []
                for number in range(4 * n, 4 * n + 4):
                    row = confine(self._row(number), self.first.shape[1])
                    place = ", ".join(w.inline(i) for i in (self.batch, row, first_key // 4 + seat.column_quad(column)))
                    by_row.append(w.snapshot(f"score({place}, {products.names[number][column]})", True))
                for lane in range(4):
                    by_key = w.snapshot(f"vec4({', '.join(row.lane(lane) for row in by_row)})", True)
                    scores[n].append((seat.column_quad(column) * 4 + lane, by_key))
        return scores

    def _pool(self, own: list[str], combine: Callable[[list[str]], str]) -> list[str]:
        """Combines, for each four rows, what every thread of those rows holds."""

        def place(x: Index | int, n: int) -> Index:
            return self.seat.row_quad(n) + x * (self.blocking.rows // 4) + self.board

        for n in self.quads:
            self.tile.store(place(self.seat.x, n), own[n])
        self.tile.barrier()
        return [combine([self.tile.load(place(x, n)).text for x in range(self.blocking.across)]) for n in self.quads]

    def _largest(self, names: list[str]) -> str:
        """A NaN may be lost here. It comes back through the exponential."""
        largest = names[0]
        for name in names[1:]:
            largest = self.w.snapshot(f"max({largest}, {name})", True).text
        return largest

    def _weigh(self, scores: list[list[tuple[Index, Value]]]) -> None:
        w = self.w
        own = [self._largest([f"top{n}", *(score.text for _, score in scores[n])]) for n in self.quads]
        for n, top in enumerate(self._pool(own, self._largest)):
            decay = w.snapshot(f"exp(top{n} - {top})", True)
            w.line(f"top{n} = {top}; weight{n} *= {decay.text};")
            for lane in range(4):
                w.line(" ".join(f"{name} *= {decay.lane(lane)};" for name in self.sums.names[4 * n + lane]))
            for key, score in scores[n]:
                weight = w.value(exp(Named("f32", score.text, True) - Named("f32", top, True))).text
                w.line(f"weight{n} += {weight};")
                self.tile.store(self.weights.vector(self.seat.row_quad(n), key), weight)
        self.tile.barrier()

    def _deliver(self, batch: Index) -> None:
        w, seat = self.w, self.seat
        totals = self._pool([f"weight{n}" for n in self.quads], lambda names: w.snapshot(" + ".join(names)).text)
        for number, names in enumerate(self.sums.names):
            row, quad = self._row(number), number // 4
            top, weight = (Value(name, True).lane(number % 4) for name in (f"top{quad}", totals[quad]))
            for column, name in enumerate(names):
                weighted = Named("f32", name, True)
                result = weighted if self.parts else _mean(self.group, weighted, Named("f32", weight))
                self.epilogue.call(batch, row, seat.column_quad(column), w.value(result))
            if self.parts:
                self._note(self.parts.statistics, batch, row, (top, weight))

    def _note(self, statistics: Tensor, batch: Index, row: Index, values: tuple[str, str]) -> None:
        w, queries = self.w, statistics.shape[1]
        with w.only_if(inside(row, queries) & inside(self.seat.x, 1)):
            for place, value in enumerate(values):
                w.write(statistics, w.address(statistics, (batch, confine(row, queries), ZERO + place)), Value(value))
