"""Which axes of a model's inputs are open, and how much room a plan leaves along them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from ulpine.engine.ir.tensor import Shape
from ulpine.graph.model import Graph

# A cache grows with every token, and its padding costs little beside the weights that each token reads.
_LEAST_CACHE = 256
_APPENDING = ("Concat", "If", "Attention", "MultiHeadAttention", "GroupQueryAttention")


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@dataclass(frozen=True)
class Opening:
    """The shapes of one feed, with its open sizes set apart. Open axes of equal size share a variable."""

    sizes: list[int]  # of the variables
    variables: dict[str, tuple[int | None, ...]]  # for each axis of each input
    cached: int  # the length of the model's cache of keys and values, if that is open
    shapes: Mapping[str, Shape]

    def capacity(self, size: int) -> int:
        """It depends on the size alone, so that axes of equal size are padded alike."""
        if self.cached and self.cached <= size <= (room := max(_power_of_two(self.cached + 1), _LEAST_CACHE)):
            return room
        whole = _power_of_two(size)
        return whole * 3 // 4 if whole > 16 and size <= whole * 3 // 4 else whole

    @property
    def signature(self) -> Hashable:
        """Equal for feeds that are padded to the same shapes."""
        pairs = (zip(self.shapes[name], numbers, strict=True) for name, numbers in self.variables.items())
        axes = tuple(tuple([size if number is None else ~number for size, number in pair]) for pair in pairs)
        return axes, tuple(map(self.capacity, self.sizes))


class OpenAxes:
    """An axis is open from the first time that its size changes."""

    def __init__(self, graph: Graph) -> None:
        self._first: dict[str, Shape] = {}
        self._open: dict[str, set[int]] = {port.name: set() for port in graph.inputs}
        readers = {name: graph.consumers.get(name, ()) for name in self._open}
        self._appended = [name for name, nodes in readers.items() if any(node.op in _APPENDING for node in nodes)]

    def opening(self, shapes: Mapping[str, Shape]) -> Opening:
        """Sizes of 0 and 1 are never open: operators treat them differently."""
        numbers: dict[int, int] = {}
        variables = {}
        for name, shape in shapes.items():
            axes, found = self._open[name], []
            first = self._first.setdefault(name, shape)
            for axis, size in enumerate(shape):
                if len(first) == len(shape) and size != first[axis]:
                    axes.add(axis)
                found.append(numbers.setdefault(size, len(numbers)) if size > 1 and axis in axes else None)
            variables[name] = tuple(found)
        # A cache is (batch, heads, tokens, width), or several of those.
        caches = (name for name in self._appended if len(shapes[name]) >= 4 and variables[name][-2] is not None)
        return Opening(list(numbers), variables, min((shapes[name][-2] for name in caches), default=0), shapes)
