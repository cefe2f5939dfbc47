"""One plan for many sizes of the inputs.

An input's axis whose size changes is *open*. The plan is made for a *capacity* along it, and each run says how much of
that is in use. The rest is padding, which may hold anything. The rules here wrap the lowering rules, so that padding
never reaches a real element. A graph with an operator that has no such rule gets a plan for each shape instead.
"""

from __future__ import annotations

from collections.abc import Sequence

from ulpine.engine.ir.tensor import Tensor
from ulpine.engine.ir.types import UnsupportedError
from ulpine.engine.lowering.rule import Op, Rule
from ulpine.engine.padding import arithmetic, attention, indexing, movement  # noqa: F401 (they register their rules)
from ulpine.engine.padding.rule import RULES, Padded, Padding
from ulpine.engine.padding.shapes import Listed, folded


def lower_padded(op: Op, plain: Rule, padding: Padding) -> Tensor | Sequence[Tensor]:
    """Raises `UnsupportedError` if the node cannot be computed on padded operands."""
    if op.node.has_bodies:
        if op.node.op != "If":  # a loop would stack the results of its body, and forget their sizes
            raise UnsupportedError("a loop in a padded plan")
        return plain(op)
    if not any(x in padding.extents or isinstance(x, Listed) for x in op.tensors):
        return plain(op)
    given = Padded(op, plain, padding)
    if (results := folded(given)) is not None:
        return results
    if plain in RULES:
        return RULES[plain](given)
    given.require_fixed(*op.tensors)
    return plain(op)
