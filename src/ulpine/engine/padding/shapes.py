"""Shape arithmetic on open sizes. It is done on the tape, and reaches the GPU only where a kernel reads its result."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpine.engine.ir import build
from ulpine.engine.ir.index import Point, ravel
from ulpine.engine.ir.scalar import Scalar, inside, where
from ulpine.engine.ir.tensor import Constant, Map, Tensor
from ulpine.engine.ir.types import BOOL, INT32, INT64, UnsupportedError, kind_of
from ulpine.engine.lowering import movement
from ulpine.engine.padding.rule import Padded, is_open, pads
from ulpine.engine.padding.sizes import Extent, product
from ulpine.graph.evaluate import call_of, declared_step, typed
from ulpine.numerics.formats import Array, DType

_LONGEST = 16  # a longer list is data, and not a shape


@dataclass(eq=False, kw_only=True)
class Listed(Map):
    """A few integers, of which some are open sizes."""

    entries: Array  # of objects


def listed(p: Padded, entries: Any, dtype: DType = INT64) -> Tensor:
    array = np.array(entries, object)
    if not is_open(array.flat):
        return build.constant(array.astype(dtype))

    def element(point: Point) -> Scalar:
        value, *others = (p.scalar(entry, kind_of(dtype)) for entry in array.flat)
        for place, other in enumerate(others, 1):
            value = where(inside(ravel(point, array.shape) - place, 1), other, value)
        return value

    return Listed(array.shape, dtype, element, entries=array)


def integers(p: Padded, index: int, attr: str = "") -> list[Extent]:
    """As `Op.integers`, with open sizes among them."""
    operand = p.op.optional(index)
    return list(operand.entries.flat) if isinstance(operand, Listed) else list(p.op.integers(index, attr))


@pads(movement.shape)
def shape(p: Padded) -> Tensor:
    return listed(p, p.of(p.op[0])[p.op.attr("start", 0) : p.op.attr("end")])


@pads(movement.size)
def size(p: Padded) -> Tensor:
    return listed(p, product(p.of(p.op[0])))


def _quotient(a: Extent, b: Extent) -> Extent:
    if a < 0 or b <= 0:
        raise UnsupportedError("a quotient of sizes that are not positive")
    return a // b


_ARITHMETIC: dict[str, Callable[..., Extent]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Mod": lambda a, b: a - _quotient(a, b) * b,
    "Neg": operator.neg,
    "Min": lambda *sizes: min(sizes),
    "Max": lambda *sizes: max(sizes),
}
_COMPARISONS: dict[str, Callable[..., Extent]] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
# The operands whose elements each of these moves. The others steer it.
_MOVING = {
    **dict.fromkeys(("Identity", "Gather", "Slice", "Split", "Reshape", "Squeeze", "Unsqueeze"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, None),
}


def folded(p: Padded) -> Sequence[Tensor] | None:
    """The node's results, if it is shape arithmetic."""
    op, name = p.op, p.op.node.op
    for x in op.tensors:
        if not isinstance(x, Listed | Constant) or x in p.padding.extents or x.size > _LONGEST:
            return None
        if x.dtype not in (INT64, INT32, BOOL):
            return None
    if op.node.domain or op.attr("broadcast"):
        return None
    if name == "Cast" and op.dtype("to") in (INT64, INT32):
        return [listed(p, _entries(op[0]), op.dtype("to"))]
    if formula := (_ARITHMETIC | _COMPARISONS).get(name):
        results = np.frompyfunc(formula, len(op.tensors), 1)(*map(_entries, op.tensors))
        return [listed(p, results, BOOL if name in _COMPARISONS else op[0].dtype)]
    return _moved(p, _MOVING[name]) if name in _MOVING else None


def _entries(x: Tensor) -> Array:
    assert isinstance(x, Listed | Constant)
    return x.entries if isinstance(x, Listed) else x.value.astype(object)


def _moved(p: Padded, data: slice) -> list[Tensor] | None:
    """The reference moves the entries' numbers in their place."""
    node = p.op.node
    given = {name: x for name, x in zip(node.inputs, p.op.operands, strict=True) if x is not None}
    moved = node.inputs[data]
    steering = [name for place, name in enumerate(node.inputs) if name and place not in range(len(node.inputs))[data]]
    if any(isinstance(given[name], Listed) or name in moved for name in steering):
        return None
    scope = {name: typed(p.op.contents(given[name])) for name in steering}
    entries: list[Extent] = []
    for name in moved:
        scope[name] = typed(len(entries) + np.arange(given[name].size).reshape(given[name].shape))
        entries += _entries(given[name]).flat
    table = np.array(entries, object)
    return [listed(p, table[numbers], given[moved[0]].dtype) for numbers, _ in declared_step(call_of(node, scope))]
