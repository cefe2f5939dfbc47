"""Gathering primitives into kernels.

A kernel runs over the coordinates of its first primitive. A later one joins it as a further *stage* if those
coordinates can be mapped one to one onto its own elements such that it needs only values that the same thread has just
made. That one rule gives epilogues after matrix products (through any reshape or transposition), elementwise chains,
and softmax and the norms as single kernels, however the model spells them.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from ulpine.engine.attention import recognise
from ulpine.engine.groups import Attention, Group, Schedule, Stage
from ulpine.engine.ir.index import ZERO, Index, Point, Variable, solve, substitute, unravel, variable
from ulpine.engine.ir.scalar import Apply, Load, walk
from ulpine.engine.ir.tensor import Constant, Contraction, Input, Map, Procedure, Reduction, Tensor
from ulpine.engine.layout import Layouts
from ulpine.engine.plan import Target
from ulpine.engine.tiling import blockings, faster_together, problem_of

_MOST_STAGES = 48  # keeps a shader quick to compile
_MOST_INLINED = 24  # these are written by recursion, one inside another
_MOST_SIBLINGS = 3  # each adds its whole text to the shader
_EPILOGUE_LOADS = 6  # an epilogue is repeated for each of a thread's results
_SMALL_PRODUCT = 1 << 26  # multiply-adds, below which a dispatch costs more than a slower inner loop


def schedule(outputs: Collection[Tensor], exposed: Collection[Tensor], target: Target, fuse: bool) -> Schedule:
    """`exposed` tensors reach the caller, so their readers must see the very value that was stored."""
    fuser = _Fuser(outputs, exposed, target, fuse)
    for tensor in fuser.tensors:
        fuser.add(tensor)
    return fuser.finish()


def _reachable(outputs: Iterable[Tensor]) -> list[Tensor]:
    found = set(outputs)
    pending = list(found)
    while pending:
        fresh = set(pending.pop().sources) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda tensor: tensor.serial)


def _read_by(operand: Tensor) -> Iterator[Tensor]:
    return (part.tensor for part in walk(operand.at(operand.axes)) if isinstance(part, Load))


def _domain(tensor: Tensor) -> Tensor:
    """The tensor over whose elements a stage's work is spread."""
    return tensor.source if isinstance(tensor, Reduction) else tensor


def _depends(index: Index, coordinate: Index) -> bool:
    return any(isinstance(atom, Variable) and variable(*atom) is coordinate for atom in index.atoms())


def _spread(shape: Sequence[int], *parts: tuple[Index, Sequence[int]]) -> Point:
    """The point at which each coordinate runs over its list of axes."""
    point = [ZERO] * len(shape)
    for coordinate, axes in parts:
        for axis, index in zip(axes, unravel(coordinate, [shape[axis] for axis in axes]), strict=True):
            point[axis] = index
    return tuple(point)


class _Fuser:
    def __init__(self, outputs: Collection[Tensor], exposed: Collection[Tensor], target: Target, fuse: bool) -> None:
        self.tensors = _reachable(outputs)
        self.outputs, self.exposed, self.fuse = set(outputs), set(exposed), fuse
        self.target = target
        self.layouts = Layouts()
        self.home: dict[Tensor, Group] = {}
        self.turns = itertools.count(1)
        self.readers: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor in self.tensors:
            for source in tensor.sources:
                self.readers[source].append(tensor)

    def add(self, tensor: Tensor) -> None:
        order = self.layouts.place(tensor)
        if isinstance(tensor, Input | Constant):
            return
        producers = {self.home[source] for source in tensor.sources if source in self.home}
        latest_first = sorted(producers, key=lambda group: -group.turn)
        for group in latest_first if isinstance(tensor, Map | Reduction) else ():
            postponed = group is not latest_first[0]
            if postponed and self._is_awaited(group):
                continue
            if self._admits(group, tensor) and (point := self._match(group, tensor)) is not None:
                group.turn = next(self.turns) if postponed else group.turn
                self._append(group, Stage(tensor, point))
                return
        self._start(tensor, order)

    def _start(self, tensor: Tensor, order: list[int]) -> None:
        coordinates: Point
        if isinstance(tensor, Contraction):
            coordinates = point = tuple(map(variable, ("batch", "row", "column"), tensor.shape))
        elif isinstance(tensor, Reduction):
            row, column = variable("row", tensor.size), variable("column", tensor.source.size // tensor.size)
            kept, over = [a for a in order if a not in tensor.over], [a for a in order if a in tensor.over]
            coordinates, point = (row, column), _spread(tensor.source.shape, (row, kept), (column, over))
        else:
            coordinates = (variable("element", tensor.size),)
            point = _spread(tensor.shape, (coordinates[0], order))
        self._append(Group(coordinates, turn=next(self.turns)), Stage(tensor, point))

    def _append(self, group: Group, stage: Stage) -> None:
        tensor = stage.tensor
        group.stages.append(stage)
        group.members.add(tensor)
        self.home[tensor] = group
        group.anchors[tensor] = self.layouts.address(tensor, stage.written), tensor.size
        if isinstance(group.root, Reduction):  # softmax and the norms come back to what they have reduced
            whole = math.prod(group.extents)
            for source, address in self._addresses(tensor, stage.point):
                if source not in group.anchors and solve(address, group.coordinates, address) == group.coordinates:
                    group.anchors[source] = address, whole

    def _addresses(self, tensor: Tensor, point: Point) -> Iterator[tuple[Tensor, Index]]:
        axes = _domain(tensor).axes
        for load in tensor.loads:
            yield load.tensor, substitute(self.layouts.address(load.tensor, load.point), axes, point)

    def _is_awaited(self, group: Group) -> bool:
        """Whether another kernel reads its results already, so that it cannot be put off."""
        readers = (reader for tensor in group.members for reader in self.readers[tensor])
        return any(self.home.get(reader, group) is not group for reader in readers)

    def _admits(self, group: Group, tensor: Tensor) -> bool:
        root = group.root
        if isinstance(root, Procedure) or len(group.stages) >= _MOST_STAGES:
            return False
        if isinstance(tensor, Reduction) and not isinstance(root, Reduction):
            return False
        if isinstance(root, Contraction) and len(tensor.loads) > _EPILOGUE_LOADS:
            return False
        if tensor not in self.outputs:
            if not self.fuse and tensor.node != root.node:
                return False
            if any(source in self.exposed and self.home.get(source) is group for source in tensor.sources):
                return False
        return self._fits(group.members | {tensor})

    def _fits(self, members: Collection[Tensor]) -> bool:
        inside = set(members)
        read = {source for tensor in members for source in tensor.sources} - inside
        written = sum(self._escapes(tensor, inside) for tensor in members)
        return len(read) + written < self.target.storage_buffers  # one is for faults

    def _escapes(self, tensor: Tensor, members: set[Tensor]) -> bool:
        return tensor in self.outputs or not members.issuperset(self.readers[tensor])

    def _match(self, group: Group, tensor: Tensor) -> Point | None:
        """The element of `tensor` that each of the group's threads could compute from what it holds."""
        domain = _domain(tensor)
        for load in tensor.loads:
            anchor, count = group.anchors.get(load.tensor, (ZERO, 0))
            if count != domain.size:
                continue
            point = solve(self.layouts.address(load.tensor, load.point), domain.axes, anchor)
            if point is None or (isinstance(tensor, Reduction) and not self._folds_columns(group, tensor, point)):
                continue
            inner = (read for read in self._addresses(tensor, point) if self.home.get(read[0]) is group)
            if all(address is group.anchors[source][0] for source, address in inner):
                return point
        return None

    @staticmethod
    def _folds_columns(group: Group, tensor: Reduction, point: Point) -> bool:
        row, column = group.coordinates
        crossed = any(_depends(index, row if axis in tensor.over else column) for axis, index in enumerate(point))
        return not crossed and (tensor.size, tensor.source.size // tensor.size) == group.extents

    def finish(self) -> Schedule:
        groups = dict.fromkeys(sorted(set(self.home.values()), key=lambda group: group.turn))
        stored = {tensor for tensor, group in self.home.items() if self._escapes(tensor, group.members)}
        inlined: set[Tensor] = set()

        def absorb(host: Group, part: Group) -> None:
            host.members |= part.members
            stored.difference_update(part.members)
            del groups[part]

        for group in list(groups):
            if reader := self._absorber(group, group.members & stored):
                absorb(reader, group)
                inlined |= group.members
        for group in list(groups) if self.fuse else ():
            found = recognise(group.root, self.home, self.layouts)
            if found and self._encloses(group, found, stored):
                group.attention = found
                absorb(group, found.scoring)
                absorb(group, found.softmax)
        for first, *others in self._families(list(groups)) if self.fuse else ():
            first.siblings = others
            for other in others:
                first.members |= other.members
                del groups[other]
        return Schedule(list(groups), self.layouts, stored, inlined)

    def _families(self, groups: Sequence[Group]) -> list[list[Group]]:
        """Products of one size and one left operand, such as Q, K and V, that had better run where the first does."""
        turns = {tensor: turn for turn, group in enumerate(groups) for tensor in group.members}
        families: defaultdict[Hashable, list[Group]] = defaultdict(list)
        for group in groups:
            if not isinstance(group.root, Contraction) or group.attention:
                continue
            family = families[problem_of(group.root), group.root.kind, frozenset(_read_by(group.root.left))]
            read = {source for tensor in group.members for source in tensor.sources} - group.members
            ready = not family or all(turns.get(source, -1) < turns[family[0].root] for source in read)
            members = group.members.union(*(sibling.members for sibling in family))
            if ready and len(family) < _MOST_SIBLINGS and self._fits(members):
                family.append(group)
        return [family for family in families.values() if len(family) > 1 and self._gains(family)]

    def _gains(self, family: Sequence[Group]) -> bool:
        root = family[0].root
        assert isinstance(root, Contraction)
        return faster_together(root, len(family), self.target)

    def _encloses(self, group: Group, attention: Attention, stored: set[Tensor]) -> bool:
        """Whether one kernel can do the attention, with nothing else in need of its scores or weights."""
        first, second = attention.scoring.root, group.root
        assert isinstance(first, Contraction) and isinstance(second, Contraction)
        inner, weights = attention.scoring.members | attention.softmax.members, attention.weights
        return (
            inner & stored == {attention.scores, weights}
            and not inner & (self.exposed | self.outputs)
            and attention.softmax.members.issuperset(self.readers[attention.scores])
            and self.readers[weights] == [second]
            and all(source is not weights for source in _read_by(second.right))
            and self._fits(inner | group.members)
            and bool(blockings(first, second, self.target))
        )

    def _absorber(self, group: Group, results: set[Tensor]) -> Group | None:
        """The kernel that had better compute an elementwise kernel's one result as it reads it."""
        if not isinstance(group.root, Map) or len(results) != 1 or results & (self.outputs | self.exposed):
            return None
        if len(group.members) > _MOST_INLINED:
            return None
        (result,) = results
        reader, *others = self.readers[result]
        if others or isinstance(reader, Procedure) or not (self.fuse or reader.node == group.root.node):
            return None
        host = self.home[reader]
        loads = sum(load.tensor not in group.members for tensor in group.members for load in tensor.loads)
        steps = sum(isinstance(part, Apply) for tensor in group.members for part in tensor.parts)
        if isinstance(reader, Contraction):
            small = reader.size * reader.left.shape[2] < _SMALL_PRODUCT
            worthwhile = loads <= 1 + small and steps <= 2
        else:
            reads = sum(load.tensor is result for load in reader.loads)
            worthwhile = reads == 1 and (_domain(reader).size <= result.size or (loads <= 1 and steps <= 4))
            worthwhile &= not isinstance(host.root, Contraction) or loads <= 2
        return host if worthwhile and self._fits(host.members | group.members) else None
