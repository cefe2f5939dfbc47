"""Sizes that change from run to run, and the conditions on them under which a plan holds."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias, cast

import numpy as np

from ulpine.engine.ir.types import UnsupportedError
from ulpine.numerics.formats import Array

MOST_SENT = 128
_Operation: TypeAlias = Callable[[int, int], int]
Extent: TypeAlias = "int | Size"


class Size:
    """An integer whose arithmetic is recorded on a tape.

    A comparison gives its answer for the sizes being traced, and the plan then holds only while the answer stays the
    same. It has no conversion to `int`, so no code can rest on its value unnoticed.
    """

    def __init__(self, tape: Tape, slot: int) -> None:
        self.tape, self.slot = tape, slot

    def __add__(self, other: Extent) -> Size:
        return self if _is(other, 0) else self.tape.record(operator.add, self, other)

    def __sub__(self, other: Extent) -> Size:
        return self if _is(other, 0) else self.tape.record(operator.sub, self, other)

    def __rsub__(self, other: int) -> Size:
        return self.tape.record(operator.sub, other, self)

    def __mul__(self, other: Extent) -> Size:
        return self if _is(other, 1) else self.tape.record(operator.mul, self, other)

    def __floordiv__(self, other: Extent) -> Size:
        return self if _is(other, 1) else self.tape.record(operator.floordiv, self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return self.tape.record(operator.floordiv, other, self)

    def __neg__(self) -> Size:
        return 0 - self

    __radd__ = __add__
    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return self.tape.test(operator.eq, self, cast(Extent, other))

    def __lt__(self, other: Extent) -> bool:
        return self.tape.test(operator.lt, self, other)

    def __gt__(self, other: Extent) -> bool:
        return self.tape.test(operator.lt, other, self)

    def __le__(self, other: Extent) -> bool:
        return not self > other

    def __ge__(self, other: Extent) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0


def _is(extent: Extent, number: int) -> bool:
    return not isinstance(extent, Size) and extent == number


def product(extents: Sequence[Extent]) -> Extent:
    return reduce(operator.mul, extents, 1)


class Tape:
    """What a trace did with the open sizes, to be done again with those of each run. Every value has a slot."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.variables = [Size(self, slot) for slot in range(len(sizes))]
        self._values = list(sizes)
        self._constants: dict[int, int] = {}
        self._steps: dict[tuple[_Operation, int, int], int] = {}
        self._tests: set[int] = set()
        self._sent: dict[int, int] = {}

    def traced(self, size: Size) -> int:
        """Its value in the run being traced. The caller must add the tests on which its use of that rests."""
        return self._values[size.slot]

    def pinned(self, extent: Extent) -> int:
        """Its value, for which alone the plan then holds."""
        if not isinstance(extent, Size):
            return extent
        self.test(operator.eq, extent, self.traced(extent))
        return self.traced(extent)

    def record(self, operation: _Operation, a: Extent, b: Extent) -> Size:
        step = operation, self._slot(a), self._slot(b)
        if step not in self._steps:
            self._values.append(operation(self._values[step[1]], self._values[step[2]]))
            self._steps[step] = len(self._values) - 1
        return Size(self, self._steps[step])

    def test(self, comparison: _Operation, a: Extent, b: Extent) -> bool:
        slot = self.record(comparison, a, b).slot
        self._tests.add(slot)
        return bool(self._values[slot])

    def send(self, size: Size) -> int:
        """Its place among the numbers that each run gives the GPU."""
        if size.slot not in self._sent and len(self._sent) == MOST_SENT:
            raise UnsupportedError("too many sizes")
        return self._sent.setdefault(size.slot, len(self._sent))

    def replay(self, sizes: Sequence[int]) -> Array | None:
        """The numbers for the GPU; None if the plan does not hold for these sizes."""
        values = [*sizes, *self._values[len(sizes) :]]
        for (operation, a, b), slot in self._steps.items():
            values[slot] = operation(values[a], values[b])
            if slot in self._tests and values[slot] != self._values[slot]:
                return None
        sent = [values[slot] for slot in self._sent]
        if any(abs(number) >= 1 << 31 for number in sent):
            return None
        numbers = np.zeros(MOST_SENT, np.int32)
        numbers[: len(sent)] = sent
        return numbers

    def _slot(self, extent: Extent) -> int:
        if isinstance(extent, Size):
            return extent.slot
        if extent not in self._constants:
            self._constants[extent] = len(self._values)
            self._values.append(int(extent))
        return self._constants[extent]
