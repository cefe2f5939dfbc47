"""What the body of a `Procedure` can do."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

from ulpine.engine.ir.index import Index, Point
from ulpine.engine.ir.scalar import Scalar


class Cell(Protocol):
    """A thread's variable."""

    def get(self) -> Scalar: ...

    def set(self, value: Scalar) -> None: ...


class Thread(Protocol):
    """Its statements run in the order of the calls."""

    @property
    def number(self) -> Index: ...

    def cell(self, initial: Scalar) -> Cell: ...

    def loop(self, count: int) -> AbstractContextManager[Index]: ...

    def when(self, condition: Scalar) -> AbstractContextManager[None]: ...

    def load(self, point: Point) -> Scalar:
        """What the output holds now. No other thread may be storing there."""

    def store(self, point: Point, value: Scalar) -> None: ...
