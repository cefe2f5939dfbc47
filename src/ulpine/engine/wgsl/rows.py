"""The kernel for reductions and what follows them, such as softmax and the norms: a team of threads for each row."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from ulpine.engine.groups import Group, Stage
from ulpine.engine.ir.index import ZERO, Index, confine, pace, substitute
from ulpine.engine.ir.scalar import Literal, Named, Scalar, inside, where
from ulpine.engine.ir.tensor import Map, Reduction, Tensor
from ulpine.engine.wgsl.code import Value
from ulpine.engine.wgsl.writer import LANE, Kernel, Setting, Writer, power_of_two

_MOST_THREADS = 256
_UNROLLED = 4  # up to this many turns, a thread keeps its part of the row in registers
_GATHERED = 16  # how many partial results one thread combines


def rows(group: Group, setting: Setting) -> list[Kernel]:
    return [_Rows(group, setting).write()]


class _Rows:
    def __init__(self, group: Group, setting: Setting) -> None:
        self.group, self.w = group, Writer(setting)
        self.count, self.length = group.extents
        self.across = self._rows_are_adjacent()
        self.wide = not self.across and self.length % 4 == 0
        self.items = self.length // 4 if self.wide else self.length
        self.team = self._team_size(setting.target.cores)
        self.teams = max((_MOST_THREADS if self.across else 64) // self.team, 1)
        self.turns = -(-self.items // self.team)
        self.shared: list[str] = []
        self.per_row: dict[Tensor, Value] = {}
        self.per_turn: list[dict[Tensor, Value]] = [{} for _ in range(min(self.turns, _UNROLLED))]

    def _team_size(self, cores: int) -> int:
        """Few rows need many threads each to fill the device; many rows are better served by long turns."""
        crowded = self.count * self.items > cores * 2048
        team = min(power_of_two(self.items / (_UNROLLED if crowded or self.across else 1)), _MOST_THREADS)
        if not self.across:
            return team
        # Small teams put many adjacent rows in a workgroup, which then reads whole lines of memory.
        filling = power_of_two(2 * cores * _MOST_THREADS / self.count)
        return min(team, max(8 if crowded else 32, filling), _MOST_THREADS)

    def _rows_are_adjacent(self) -> bool:
        """Whether neighbouring rows, not neighbouring columns, lie side by side in memory."""
        root, (row, column) = self.group.root, self.group.coordinates
        assert isinstance(root, Reduction)
        loads = self.w.reads(root.source.at(self.group.stages[0].point))
        load = max(loads, key=lambda load: load.tensor.size, default=None)
        address = ZERO if load is None else self.w.address(load.tensor, load.point)
        return pace(address, row) < pace(address, column)

    def write(self) -> Kernel:
        w = self.w
        with w.main(self.team * self.teams, -(-self.count // self.teams)) as (workgroup, thread):
            self.thread = thread
            self.member = thread // self.teams if self.across else thread % self.team
            number = workgroup * self.teams + (thread % self.teams if self.across else thread // self.team)
            # Threads past the last row repeat another one, because all must reach the barriers.
            self.row = w.name("row", confine(number, self.count))
            real = inside(number, self.count)
            earlier: list[Stage] = []
            for stage in self.group.stages:
                if stage.tensor.size > self.count:
                    earlier.append(stage)
                    continue
                if isinstance(stage.tensor, Reduction):
                    self.per_row[stage.tensor] = self._reduce(stage, stage.tensor, earlier)
                w.held = self.per_row
                if isinstance(stage.tensor, Map):
                    w.compute(stage, self.group.coordinates, (self.row, ZERO))
                self._store([stage], ZERO, real & inside(self.member, 1))
            if any(stage.tensor in w.setting.schedule.stored for stage in earlier):
                for column, present in self._columns(earlier):
                    self._store(earlier, column, real & present)
        return w.kernel(f"rows_{self.team}", self.shared)

    def _store(self, stages: Sequence[Stage], column: Index, condition: Scalar) -> None:
        if any(stage.tensor in self.w.setting.schedule.stored for stage in stages):
            with self.w.only_if(condition):
                for stage in stages:
                    self.w.store(stage, self.group.coordinates, (self.row, column))

    def _columns(self, stages: Sequence[Stage]) -> Iterator[tuple[Index, Scalar]]:
        """Visits the thread's columns with the values of `stages` at hand. Yields each, and whether it exists."""
        for turn, held in enumerate(self.per_turn if self.turns <= _UNROLLED else [{}]):
            with self._turn(turn) as number:
                item = number * self.team + self.member
                column = confine(item, self.items) * 4 + LANE if self.wide else confine(item, self.items)
                held.update(self.per_row)
                self.w.held = held
                for stage in stages:
                    if stage.tensor not in held:
                        self.w.compute(stage, self.group.coordinates, (self.row, column))
                yield column, inside(item, self.items)

    @contextmanager
    def _turn(self, turn: int) -> Iterator[Index]:
        if self.turns <= _UNROLLED:
            yield ZERO + turn
        else:
            with self.w.loop("turn", self.turns) as number:
                yield number

    def _reduce(self, stage: Stage, tensor: Reduction, earlier: Sequence[Stage]) -> Value:
        w, kind = self.w, tensor.kind
        w.node = tensor.node
        total, identity = w.fresh("total"), Literal(kind, tensor.identity)
        start = w.value(identity)
        w.line(f"var {total} = {start.widened() if self.wide else start.text};")
        for column, present in self._columns(earlier):
            point = tuple(substitute(index, self.group.coordinates, (self.row, column)) for index in stage.point)
            term = where(present, tensor.source.at(point), identity)
            so_far = Named(kind, *w.snapshot(total, self.wide))
            w.line(f"{total} = {w.value(tensor.combine(so_far, term)).text};")
        own = w.snapshot(total, self.wide)
        result = self._combine(tensor, [own.lane(lane) for lane in range(4 if self.wide else 1)])
        spacing, unit = 1, self.teams if self.across else 1
        while spacing < self.team:  # each round leaves every thread with the result of `gathered` times as many
            gathered = min(_GATHERED, self.team // spacing)
            if self.team // spacing > _GATHERED:
                gathered = power_of_two(math.sqrt(self.team))
            board = w.fresh("partial")
            self.shared.append(f"var<workgroup> {board}: array<{w.type_of(kind)}, {self.team * self.teams}>;")
            w.line(f"{board}[thread] = {result.text};")
            w.line("workgroupBarrier();")
            step = spacing * unit
            first = w.index(self.thread // (step * gathered) * (step * gathered) + self.thread % step).text
            result = self._combine(tensor, [f"{board}[{first} + {step * other}u]" for other in range(gathered)])
            spacing *= gathered
        return result

    def _combine(self, tensor: Reduction, terms: Sequence[str]) -> Value:
        values: list[Scalar] = [Named(tensor.kind, self.w.let(term).text) for term in terms]
        return self.w.value(reduce(tensor.combine, values))
