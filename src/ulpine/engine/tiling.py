"""How a matrix product is divided among workgroups and threads, and which division to take without measuring."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from ulpine.engine.ir.tensor import Contraction
from ulpine.engine.plan import Target


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    splittable: bool = True


def problem_of(root: Contraction, count: int = 1) -> Problem:
    """Of `count` such products in one kernel."""
    batch, rows, columns = root.shape
    return Problem(count * batch, rows, columns, root.left.shape[2], splittable=count == 1)


@dataclass(frozen=True)
class Blocking:
    """Attention's division: a workgroup takes `rows` queries through the keys, `keys` at a time."""

    rows: int
    keys: int
    thread_rows: int
    across: int  # threads that share a row
    depth: int  # of a query, padded
    width: int  # of a value, padded
    splits: int = 1  # workgroups that share out a query's keys; a second kernel merges their parts

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * self.across

    @property
    def shared_floats(self) -> int:
        operands = self.depth * (self.rows + self.keys + 8) + self.keys * (self.width + self.rows + 8)
        return operands + self.across * self.rows

    def __str__(self) -> str:
        name = f"{self.rows}x{self.keys}_{self.thread_rows}x{self.keys // self.across}"
        return name if self.splits == 1 else f"{name}_splits{self.splits}"


def blockings(first: Contraction, second: Contraction, target: Target) -> list[Blocking]:
    """The candidates, the best first; none if separate kernels are the better way."""
    depth, width = first.left.shape[2], second.shape[2]
    if max(depth, width) > 128:
        return []
    batches, queries, _ = first.shape
    # Rows and keys of a block, rows of a thread, and threads that share a row.
    shapes = [(64, 32, 4, 8), (32, 32, 4, 8), (16, 32, 4, 8), (16, 16, 4, 4)]
    if batches * -(-queries // 16) <= target.cores:
        shapes = [(16, 64, 4, 16), *(shapes[2:] if queries <= 16 else shapes)]
    elif width <= 16 and batches * -(-queries // 64) >= 2 * target.cores:  # eight threads would leave half idle
        shapes.insert(0, (64, 32, 4, 4))
    padded = -(-depth // 8) * 8
    found = (Blocking(*shape, padded, -(-width // (4 * shape[3])) * 4 * shape[3]) for shape in shapes)
    fitting = [blocking for blocking in found if 4 * blocking.shared_floats <= target.shared_bytes]
    return [replace(blocking, splits=_key_splits(first, blocking, target)) for blocking in fitting]


def _key_splits(first: Contraction, blocking: Blocking, target: Target) -> int:
    batches, queries, keys = first.shape
    workgroups, blocks = batches * -(-queries // blocking.rows), -(-keys // blocking.keys)

    def steps(splits: int) -> float:
        """The time taken, in blocks of one workgroup that has a processor to itself. The weights are an H200's."""
        queue = -(-workgroups * splits // target.cores)
        attending = (-(-blocks // splits) + 0.8) * max(1, 0.8 * queue + 0.1)
        return attending if splits == 1 else 1.05 * attending + 1.5 + queue

    parts = 4 * batches * queries * blocking.width
    return min((n for n in (1, 2, 4, 8, 16) if n == 1 or n * parts <= target.binding_bytes), key=steps)


@dataclass(frozen=True)
class Tiling:
    rows: int  # of a workgroup's tile
    columns: int
    depth: int  # of one step
    thread_rows: int
    thread_columns: int
    slices: int = 1  # teams of one workgroup that share out the depth of each step
    splits: int = 1  # workgroups that share out the steps; a second kernel adds up their parts
    staged: bool = True  # operands pass through workgroup memory

    @property
    def team(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    @property
    def threads(self) -> int:
        return self.team * self.slices

    @property
    def shared_floats(self) -> int:
        operands = self.depth * (self.rows + self.columns + 8) * self.staged
        return max(operands, self.rows * self.columns * self.slices * (self.slices > 1))

    def __str__(self) -> str:
        name = f"{self.rows}x{self.columns}x{self.depth}_{self.thread_rows}x{self.thread_columns}"
        extras = {f"slices{self.slices}": self.slices > 1, f"splits{self.splits}": self.splits > 1}
        return "_".join([name, *(extra for extra, used in (extras | {"direct": not self.staged}).items() if used)])


Division = Tiling | Blocking


# Rows, columns and depth of a tile, rows and columns of a thread, and slices.
_STAGED = (
    (128, 128, 16, 8, 8, 1),
    (128, 64, 16, 8, 8, 1),
    (64, 64, 8, 8, 8, 1),
    (64, 64, 16, 8, 4, 1),
    (128, 48, 16, 4, 12, 1),
    (64, 96, 16, 4, 12, 1),
    (32, 64, 16, 4, 4, 1),
    (32, 32, 32, 8, 4, 4),
    (32, 32, 32, 4, 4, 2),
    (32, 32, 32, 4, 4, 4),
    (32, 16, 32, 4, 4, 4),
)
_DIRECT = (
    (16, 32, 64, 4, 4, 8),
    (8, 32, 128, 4, 4, 16),
    (4, 32, 256, 4, 4, 32),
    (1, 32, 128, 1, 4, 32),
    (1, 16, 256, 1, 4, 64),
)
_DISPATCH_MICROSECONDS = 2.3  # on an H200
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_SHAPES = [*(Tiling(*shape) for shape in _STAGED), *(Tiling(*shape, staged=False) for shape in _DIRECT)]


@lru_cache(maxsize=4096)
def tilings(problem: Problem, target: Target) -> list[Tiling]:
    """The candidates, the likeliest to be fastest first."""
    if target.software:
        return [_on_processor(problem, height) for height in ((1, 4) if problem.rows <= 2 else (4, 8))]
    found = []
    for shape in (shape for shape in _SHAPES if 4 * shape.shared_floats <= target.shared_bytes):
        steps = -(-problem.depth // shape.depth)
        # Splitting pays only while the device is short of workgroups, and each split must have work.
        most = min(steps, 16 * target.cores // _tiles(problem, shape)) if problem.splittable else 1
        parts = 4 * problem.batch * problem.rows * problem.columns
        fitting = (n for n in _SPLITS if n == 1 or (n <= most and n * parts <= target.binding_bytes))
        ranked = sorted((_microseconds(problem, shape, n, target.cores), n) for n in fitting)
        found += [(time, n, shape) for time, n in ranked[:2]]
    return [replace(shape, splits=n) for _, n, shape in sorted(found, key=lambda entry: entry[0])]


def faster_together(root: Contraction, count: int, target: Target) -> bool:
    """Whether `count` such products are done sooner by one kernel, because each alone leaves the device half idle."""

    def least(problem: Problem) -> float:
        best = tilings(problem, target)[0]
        return _microseconds(problem, best, best.splits, target.cores) + _DISPATCH_MICROSECONDS

    return not target.software and least(problem_of(root, count)) < 0.9 * count * least(problem_of(root))


def _on_processor(problem: Problem, thread_rows: int) -> Tiling:
    """A software driver runs eight threads as one vector. They lie along the columns as far as those reach."""
    across = next(n for n in (1, 2, 4, 8) if 8 * n >= min(problem.columns, 64))
    down = 1 if thread_rows == 1 else 32 // across
    return Tiling(down * thread_rows, 8 * across, 4, thread_rows, 8, staged=False)


def _tiles(problem: Problem, t: Tiling) -> int:
    return problem.batch * -(-problem.rows // t.rows) * -(-problem.columns // t.columns)


def _microseconds(problem: Problem, t: Tiling, splits: int, cores: int) -> float:
    """A model of the time taken. Its weights are a least-squares fit to the benchmark's layers on an H200."""
    steps, share = -(-problem.depth // (t.depth * splits)), t.depth // t.slices
    vectors = (t.thread_rows + t.thread_columns) / 4 * share
    fetched = math.ceil((t.rows + t.columns) * t.depth / 4 / t.threads)
    loading = 0.29 * vectors + 58 * fetched if t.staged else 13 * vectors
    instructions = t.thread_rows * t.thread_columns * share + loading + 48  # of one thread in one step
    # A processor holds as many workgroups as its registers allow. The others queue.
    resident = max(65536 // ((t.thread_rows * t.thread_columns * 1.25 + 48) * t.threads), 1)
    queue = -(-_tiles(problem, t) * splits // cores)
    busy = queue * math.ceil(t.threads / 32) * instructions * 1.1e-4
    waiting = math.ceil(queue / resident) * (instructions * 7.1e-4 + 0.19)
    storing = queue * t.rows * t.columns * t.slices * 1.2e-4
    adding = 3.8 + problem.batch * problem.rows * problem.columns * splits * 1.6e-6 if splits > 1 else 0
    return steps * math.hypot(busy, waiting) + storing + adding
